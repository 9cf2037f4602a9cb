"""ONNX Runtime's Python interface, running on strop: `import strop.compat.onnxruntime as ort`."""

from __future__ import annotations

import sys

from strop.compat.onnxruntime import capi
from strop.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from strop.compat.onnxruntime.session import PROVIDER, InferenceSession, ModelMetadata, NodeArg
from strop.compat.onnxruntime.values import IOBinding, OrtValue

__version__ = "1.22.0"  # scripts compare this with ONNX Runtime's releases to see what they may call
__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding", "InferenceSession", "ModelMetadata",
    "NodeArg", "OrtValue", "RunOptions", "SessionOptions", "capi", "disable_telemetry_events",
    "enable_telemetry_events", "get_all_providers", "get_available_providers", "get_device", "get_version_string",
    "install", "preload_dlls", "set_default_logger_severity", "set_default_logger_verbosity",
]  # fmt: skip


def install() -> None:
    """Make every later `import onnxruntime` in this process give this package, for libraries that you cannot edit."""
    for suffix in ("", ".capi", ".capi.onnxruntime_pybind11_state"):
        sys.modules[f"onnxruntime{suffix}"] = sys.modules[__name__ + suffix]


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def _ignore(*arguments: object, **options: object) -> None:
    """strop has no log, no telemetry and no GPU libraries."""


get_all_providers = get_available_providers
set_default_logger_severity = set_default_logger_verbosity = preload_dlls = _ignore
disable_telemetry_events = enable_telemetry_events = _ignore
