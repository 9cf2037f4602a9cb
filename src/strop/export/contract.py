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
    arena_bytes: int | None  # `None` where it depends on `sizes`
    state_bytes: int
    weight_bytes: int
    problems: Sequence[str]  # what status 1, 2, ... mean
    sizes: Sequence[str] = ()  # the open dimensions, in the order in which a call gives them
    threads: int = 1

    @property
    def functions(self) -> list[str]:
        """The public symbols."""
        names = ["run"]
        if self.threads > 1:
            names.append("run_parallel")
        if self.state_bytes:
            names.append("reset")
        if self.sizes:
            names += ["arena_bytes", "tensor_bytes"]
        return [f"{self.prefix}_{name}" for name in names]
