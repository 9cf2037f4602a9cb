"""Results go to stdout as plain text. Progress and complaints go to stderr, and progress only to a terminal."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from strop.errors import StropError
from strop.terminal import track as track
from strop.terminal import working as working
from strop.tools.text import printable, table, to_json

MISTAKES = (StropError, OSError, MemoryError)  # what ends a command with a message and status 2


def explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def say(*lines: str) -> None:
    for line in lines:
        _write(printable(line) + "\n")


def say_as_it_comes(pieces: Iterable[str], end: str = "\n") -> None:
    """Print a model's text piece by piece. Control characters are escaped, except for newlines and tabs."""
    for piece in pieces:
        _write(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: printable(match[0]), piece))
    _write(end)


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def say_table(rows: Sequence[Sequence[Any]], align: str = "", indent: str = "") -> None:
    say(*(indent + line for line in table(rows, align)))


def say_json(data: Any) -> None:
    say(to_json(data))


def complain(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
