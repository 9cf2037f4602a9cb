"""What a model's file declares, and which part of it is to run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from strop.runtime.binding import Spec


@dataclass(frozen=True)
class Part:
    """What to run of a file: one of its signatures, and inner tensors in place of its outputs."""

    entry: str | None = None
    tensors: tuple[str | int, ...] = ()


@dataclass
class Summary:
    """What a file declares, which the cache keeps so that nothing need be parsed."""

    inputs: list[Spec]
    outputs: list[Spec]
    usual: dict[str, int]
    metadata: dict[str, Any]
    files: list[str]  # the names of those that hold its weights
