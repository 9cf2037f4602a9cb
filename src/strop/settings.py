"""What the code generator is told, besides the graph and the target."""

from __future__ import annotations

from dataclasses import dataclass

from strop.errors import InputError

PRECISIONS = (32, 16, 8)


@dataclass(frozen=True)
class Settings:
    """`force` and `skip` name methods ("winograd") or their candidates ("winograd/4x4"); `skip` names passes too."""

    precision: int = 32  # the bits in which a float model's large products may be multiplied
    force: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision must be 32, 16 or 8, not {self.precision!r}")

    def forces(self, name: str) -> bool:
        return _is_among(name, self.force)

    def skips(self, name: str) -> bool:
        return _is_among(name, self.skip)


DEFAULT = Settings()


def _is_among(name: str, names: tuple[str, ...]) -> bool:
    return any(f"{name}/".startswith(f"{each}/") for each in names)
