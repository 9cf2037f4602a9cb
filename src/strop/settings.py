"""What the code generator is told, besides the graph and the target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral

from strop.errors import InputError

PRECISIONS = (32, 16, 8)
RENAMED = {"excited": "squeeze-excite", "scaled": "dynamic-quantized"}  # methods, by their names in earlier releases


@dataclass(frozen=True)
class Workload:
    """How a model will be called. It decides which kernels are fastest, never what they must compute.

    What it leaves unsaid is guessed from the graph, in `codegen.select.workload`.
    """

    decodes: bool = False  # most calls bring one token, though a prompt brings many
    typical: Mapping[str, int] = field(default_factory=dict, hash=False)  # sizes to tune for, by the symbols' names

    def __post_init__(self) -> None:
        if not isinstance(self.typical, Mapping) or not all(isinstance(n, Integral) for n in self.typical.values()):
            raise InputError(f"typical must give a size for each name of an axis, not {self.typical!r}")


@dataclass(frozen=True)
class Settings:
    """`force` and `skip` name methods ("winograd") or their candidates ("winograd/4x4"); `skip` names passes too."""

    precision: int = 32  # the bits in which a float model's large products may be multiplied
    force: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    workload: Workload = Workload()
    skip_padding: bool = False  # whether outputs may have zeros at masked positions

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision must be 32, 16 or 8, not {self.precision!r}")
        if not isinstance(self.workload, Workload):
            raise InputError(f"workload must be a strop.settings.Workload, not {self.workload!r}")
        if not isinstance(self.skip_padding, bool):
            raise InputError(f"skip_padding must be True or False, not {self.skip_padding!r}")

    def forces(self, name: str) -> bool:
        return _is_among(name, self.force)

    def skips(self, name: str) -> bool:
        return _is_among(name, self.skip)


DEFAULT = Settings()


def _is_among(name: str, names: tuple[str, ...]) -> bool:
    return any(f"{name}/".startswith(f"{each}/") for each in names)
