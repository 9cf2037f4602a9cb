"""Matching the lines of a label file to a model's classes."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from functools import lru_cache

PLACEHOLDERS = ("", "???", "background", "__background__")  # a first label, for a class that many models leave out
NUMBERED = re.compile(r"(\d{1,9})(?:\s*[:,;|=)]|\.(?=\s)|\s+-(?=\s)|(?=\s))\s*(.*)")
NUMBER_TITLE, NAME_TITLE = re.compile(r"(?i)(\b|_)(id|index|number)\s*$"), re.compile("(?i)name|label|class")


def class_names(lines: Sequence[str], count: int) -> Sequence[str]:
    """A name, perhaps empty, for each of `count` classes; or none, if no reading of the lines gives that many."""
    return _class_names(tuple(lines), count)


def without_background(names: Sequence[str]) -> Sequence[str]:
    return names[1:] if names and names[0].lower() in PLACEHOLDERS else names


@lru_cache(maxsize=16)
def _class_names(lines: tuple[str, ...], count: int) -> Sequence[str]:
    filled = [line for line in lines if line]
    spaced = lines[: max((i + 1 for i, line in enumerate(lines) if line), default=0)]
    # Blank lines at the end stand for classes only in a file that has others.
    readings = [_by_number(_from_table(filled) or filled, count), filled, spaced, lines if "" in spaced else ()]
    return next((names for each in readings for names in (each, without_background(each)) if len(names) == count), ())


def _by_number(lines: Sequence[str], count: int) -> list[str]:
    """Class names from lines such as "16 cat", each at the index that its line gives."""
    found = [match for line in lines if (match := NUMBERED.fullmatch(line))]
    names = {int(match[1]): match[2] for match in found}
    if not names or len(names) != len(lines) or max(names) > count:
        return []
    return [names.get(i, "") for i in range(max(names) + 1)]


def _from_table(lines: Sequence[str]) -> list[str]:
    """A table's rows as numbered lines, if its header has a column of numbers and one of names."""
    if not lines or not (mark := re.search(r"[,;\t]", lines[0])) or max(map(len, lines)) > csv.field_size_limit():
        return []
    header, *rows = (next(csv.reader([line], delimiter=mark[0], skipinitialspace=True)) for line in lines)
    numbers = [i for i, title in enumerate(header) if NUMBER_TITLE.search(title)]
    names = [i for i, title in enumerate(header) if i not in numbers and NAME_TITLE.search(title)]
    if not numbers or len(names) != 1 or any(len(row) <= max(numbers[0], names[0]) for row in rows):
        return []
    return [f"{row[numbers[0]]}:{row[names[0]]}" for row in rows if row[numbers[0]]]
