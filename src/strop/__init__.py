"""strop: a neural-network inference compiler and runtime."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from strop.errors import InputError, ModelError, StropError

if TYPE_CHECKING:
    from strop import ops
    from strop.export import compile
    from strop.formats import save
    from strop.formats.tflite import custom_operator
    from strop.generation import Decoder, generate
    from strop.ir import Graph, Quantization, TensorType
    from strop.operators.tracing import trace
    from strop.runtime.model import Model, load
    from strop.runtime.warmed import warm
    from strop.speech import Transcriber
    from strop.tools.quantize import AccuracyError, quantize

__version__ = "0.1.0"
__all__ = [
    "AccuracyError", "Decoder", "Graph", "InputError", "Model", "ModelError", "Quantization", "StropError",
    "TensorType", "Transcriber", "compile", "custom_operator", "generate", "load", "ops", "quantize", "save", "trace",
    "warm",
]  # fmt: skip

# Imported on first use, so that `strop --help` and a cached load pay only for what they need.
_HOMES = {
    "AccuracyError": "strop.tools.quantize",
    "Decoder": "strop.generation",
    "Graph": "strop.ir",
    "Model": "strop.runtime.model",
    "Quantization": "strop.ir",
    "TensorType": "strop.ir",
    "Transcriber": "strop.speech",
    "custom_operator": "strop.formats.tflite",
    "compile": "strop.export",
    "generate": "strop.generation",
    "load": "strop.runtime.model",
    "quantize": "strop.tools.quantize",
    "save": "strop.formats",
    "trace": "strop.operators.tracing",
    "warm": "strop.runtime.warmed",
}
_MODULES = ("devices", "limits", "ops")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_MODULES})


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"strop.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'strop' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]
