"""The options of a `CompiledModel`. The CPU's threads and kernel mode are those that change how it runs."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

DEFAULTS: dict[str, Any] = {}  # of `strop.load`; `install` sets them

# These configure accelerators and their libraries, so they keep whatever they are given.
GpuOptions = QualcommOptions = IntelOpenVinoOptions = AppleCoreAiOptions = EnvironmentOptions = SimpleNamespace


class HardwareAccelerator(enum.IntFlag):
    CPU = 1
    GPU = 2
    NPU = 4


class LogSeverity(enum.IntEnum):
    DEBUG = -1
    VERBOSE = 0
    INFO = 1
    WARNING = 2
    ERROR = 3
    SILENT = 4


class CpuKernelMode(enum.IntEnum):
    DELEGATE = XNNPACK = 0
    REFERENCE = 1
    BUILTIN = 2


@dataclass
class CpuOptions:
    num_threads: int = 0
    kernel_mode: CpuKernelMode | None = None
    enable_ynnpack: bool = False
    xnnpack_flags: int | None = None
    xnnpack_weight_cache_path: str = ""


@dataclass
class Options:
    hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU
    cpu_options: CpuOptions = field(default_factory=CpuOptions)
    gpu_options: Any = field(default_factory=GpuOptions)
    qualcomm_options: Any = field(default_factory=QualcommOptions)
    intel_openvino_options: Any = field(default_factory=IntelOpenVinoOptions)
    apple_coreai_options: Any = field(default_factory=AppleCoreAiOptions)

    @classmethod
    def create(cls) -> Options:
        return cls()


class Closing:
    def close(self) -> None:
        """Nothing is held that outlives the object."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@dataclass
class Environment(Closing):
    options: Any

    @classmethod
    def create(cls, options: Any = None, **settings: Any) -> Environment:
        return cls(options or EnvironmentOptions(**settings))
