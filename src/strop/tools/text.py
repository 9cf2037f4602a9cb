"""Names, numbers and data as text that is safe to show."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from strop.terminal import printable as printable


def to_json(data: Any) -> str:
    """Strict JSON, in which NaN and the infinities are null."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda name: None))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ["ns", "us", "ms", "s"])


def amount(count: float, unit: str) -> str:
    """A count with its unit and a metric prefix, as in `1.5 MB`."""
    return _scaled(count, [prefix + unit for prefix in ("", "k", "M", "G", "T")])


def table(rows: Sequence[Sequence[Any]], align: str = "") -> list[str]:
    """Lines of padded columns; `align` has `>` for each that is set to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    formats = [f"{side}{width}" for side, width in zip(align.ljust(len(widths), "<"), widths)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in cells]


def _scaled(number: float, units: Sequence[str]) -> str:
    power = min(len(units) - 1, int(math.log10(max(number * 1.0005, 1))) // 3)
    return f"{number / 1000**power:.3g} {units[power]}"
