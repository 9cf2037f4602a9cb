"""LiteRT's Python interface: `from strop.compat.litert import Interpreter`."""

from strop.compat.litert.buffers import TensorBuffer
from strop.compat.litert.compiled_model import CompiledModel
from strop.compat.litert.fallback import LITERT, TFLITE_RUNTIME
from strop.compat.litert.interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate
from strop.compat.litert.options import (
    DEFAULTS,
    AppleCoreAiOptions,
    CpuKernelMode,
    CpuOptions,
    Environment,
    EnvironmentOptions,
    GpuOptions,
    HardwareAccelerator,
    IntelOpenVinoOptions,
    LogSeverity,
    Options,
    QualcommOptions,
)
from strop.compat.standin import load_defaults

__all__ = [
    "AppleCoreAiOptions", "CompiledModel", "CpuKernelMode", "CpuOptions", "Environment", "EnvironmentOptions",
    "GpuOptions", "HardwareAccelerator", "IntelOpenVinoOptions", "Interpreter", "LogSeverity", "OpResolverType",
    "Options", "QualcommOptions", "SignatureRunner", "TensorBuffer", "install", "load_delegate", "uninstall",
]  # fmt: skip

MODULES = {  # by package, those that run models
    LITERT: "interpreter compiled_model tensor_buffer hardware_accelerator environment options cpu_options "
    "cpu_kernel_mode",
    TFLITE_RUNTIME: "interpreter",
}


def install(precision: int = 32, *, cache: bool | None = None, fallback: bool = True) -> None:
    """Make every later import of `ai_edge_litert` or `tflite_runtime` run models on strop.

    It is for libraries that you cannot edit. Where LiteRT is installed, its schema and its tools stay its own, and
    with `fallback` it runs the models that strop cannot, with a warning. `precision` and `cache` are for every later
    `Interpreter` and `CompiledModel`.
    """
    DEFAULTS.update(load_defaults(precision, cache))
    names = {name: globals()[name] for name in __all__}
    for stand_in, modules in MODULES.items():
        stand_in.install({"": {}} | dict.fromkeys(modules.split(), names), fallback)


def uninstall() -> None:
    """Undo `install` for later imports. Modules that have already imported LiteRT keep what they got."""
    DEFAULTS.clear()
    for stand_in in MODULES:
        stand_in.uninstall()
