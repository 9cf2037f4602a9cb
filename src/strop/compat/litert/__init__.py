"""LiteRT's Python interface: `from strop.compat.litert import Interpreter`."""

from strop.compat.litert.buffers import TensorBuffer
from strop.compat.litert.compiled_model import CompiledModel
from strop.compat.litert.interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate
from strop.compat.litert.options import (
    DEFAULTS,
    CpuKernelMode,
    CpuOptions,
    Environment,
    EnvironmentOptions,
    GpuOptions,
    HardwareAccelerator,
    IntelOpenVinoOptions,
    Options,
    QualcommOptions,
)
from strop.settings import Settings

__all__ = [
    "CompiledModel", "CpuKernelMode", "CpuOptions", "Environment", "EnvironmentOptions", "GpuOptions",
    "HardwareAccelerator", "IntelOpenVinoOptions", "Interpreter", "OpResolverType", "Options", "QualcommOptions",
    "SignatureRunner", "TensorBuffer", "install", "load_delegate",
]  # fmt: skip

# By package: the release that it stands in for, and the modules that run models.
PACKAGES = {
    "ai_edge_litert": (
        "2.4.1",
        "interpreter compiled_model tensor_buffer hardware_accelerator environment options cpu_options cpu_kernel_mode",
    ),
    "tflite_runtime": ("2.14.0", "interpreter"),
}


def install(precision: int = 32) -> None:
    """Make every later import of `ai_edge_litert` or `tflite_runtime` run models on strop.

    It is for libraries that you cannot edit. Where LiteRT is installed, its schema and its tools stay its own.
    `precision` is that of every later `Interpreter` and `CompiledModel`.
    """
    from strop.compat.standin import stand_in

    DEFAULTS["precision"] = Settings(precision).precision
    names = {name: globals()[name] for name in __all__}
    for package, (version, modules) in PACKAGES.items():
        stand_in(package, {"": {}} | dict.fromkeys(modules.split(), names), version)
