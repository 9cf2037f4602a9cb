"""The options of `strop.load`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from strop.errors import InputError
from strop.settings import DEFAULT, Settings

if TYPE_CHECKING:
    from strop.devices.protocol import Device


@dataclass(frozen=True)
class Options:
    threads: int = 1
    rounding: Literal["fast", "reference", "micro"] = "fast"
    target: str = "host"
    device: str = "native"
    compile: bool = field(default=True, repr=False, compare=False)  # the code is the same either way
    settings: Settings = DEFAULT
    cache: bool | None = field(default=None, repr=False, compare=False)  # nor does this change it

    def __post_init__(self) -> None:
        if self.rounding not in ("fast", "reference", "micro"):
            raise InputError(f"rounding must be 'fast', 'reference' or 'micro', not {self.rounding!r}")
        if not isinstance(self.threads, int) or self.threads < 1:
            raise InputError(f"threads must be a positive integer, not {self.threads!r}")
        if not isinstance(self.target, str):
            raise InputError(f"target must be a name, such as 'host', not {self.target!r}")
        if self.cache is not None and not isinstance(self.cache, bool):
            raise InputError(f"cache must be True, False or None, not {self.cache!r}")

    def open_device(self) -> Device:
        if self.device == "reference":
            from strop.devices.reference import ReferenceDevice

            return ReferenceDevice()
        from strop.devices.native import NativeDevice
        from strop.simd.targets import find_target, runs_here

        target = find_target(self.target)
        if self.device == "prepared":
            from strop.devices.prepared import PreparedDevice

            return PreparedDevice(target, self.settings)
        if runs_here(target):
            return NativeDevice(target, self.threads, self.settings)
        from strop.devices.emulated import EmulatedDevice

        return EmulatedDevice(target, self.settings)
