"""What a header or a loader tells the caller of exported code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from strop.runtime.binding import Spec


@dataclass(frozen=True)
class Contract:
    prefix: str
    target: str
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    arena_bytes: int
    state_bytes: int
    weight_bytes: int
    problems: Sequence[str]  # what status 1, 2, ... mean
