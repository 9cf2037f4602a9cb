"""ONNX Runtime's Python interface, running on strop: `import strop.compat.onnxruntime as ort`."""

from __future__ import annotations

from strop.compat.onnxruntime import capi, tooling
from strop.compat.onnxruntime.binding import IOBinding
from strop.compat.onnxruntime.description import ModelMetadata, NodeArg
from strop.compat.onnxruntime.environment import *  # noqa: F403
from strop.compat.onnxruntime.options import (
    DEFAULTS,
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from strop.compat.onnxruntime.session import InferenceSession
from strop.compat.onnxruntime.values import OrtValue, SparseTensor, copy_tensors
from strop.compat.standin import load_defaults

__version__ = version = tooling.VERSION
package_name, cuda_version = "onnxruntime", ""
Session, SessionIOBinding = InferenceSession, IOBinding
CAPI = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")


def install(precision: int = 32, *, cache: bool | None = None, fallback: bool = True) -> None:
    """Make every later `import onnxruntime` in this process run models on strop, for libraries that you cannot edit.

    ONNX Runtime's tools stay its own. `precision` and `cache` are for sessions whose options do not give them. With
    `fallback`, an installed ONNX Runtime runs the models that strop cannot, with a warning.
    """
    DEFAULTS.update(load_defaults(precision, cache))
    modules = {f"capi.{name}": vars(capi.onnxruntime_pybind11_state) for name in CAPI}
    tooling.STAND_IN.install({"": globals(), "capi": {}, **modules}, fallback)


def uninstall() -> None:
    """Undo `install` for later imports. Modules that have already imported `onnxruntime` keep what they got."""
    DEFAULTS.clear()
    tooling.STAND_IN.uninstall()
