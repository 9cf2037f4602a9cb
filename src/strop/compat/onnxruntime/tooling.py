"""What ONNX Runtime's tools need of its own binary, where that is installed: weight packers and the graph optimiser."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strop.compat.onnxruntime.options import SessionOptions

BINARY = "onnxruntime.capi.onnxruntime_pybind11_state"
_kept: dict[str, Any] = {}


def keep_tools() -> None:
    """Note where the binary is before its name is taken, since it cannot be loaded twice."""
    from strop.compat.standin import installed_folder

    if not _kept and (folder := installed_folder("onnxruntime")):
        _kept.update(spec=PathFinder.find_spec(BINARY, [str(folder / "capi")]), module=sys.modules.get(BINARY))


def binary() -> ModuleType | None:
    """`None` unless `install` found ONNX Runtime. It is loaded only when a tool asks for it."""
    if _kept.get("spec") and not _kept["module"]:
        ours = sys.modules.pop(BINARY)
        try:
            module = importlib.util.module_from_spec(_kept["spec"])
            _kept["spec"].loader.exec_module(module)
        finally:
            sys.modules[BINARY] = ours
        _kept["module"] = module
    return _kept.get("module")


def write_optimized(theirs: Any, model: str | bytes, options: SessionOptions, disabled: Any) -> None:
    """Have the optimiser write `optimized_model_filepath`, short of the level that ties a file to one CPU's layout."""
    wanted = theirs.SessionOptions()
    wanted.optimized_model_filepath = options.optimized_model_filepath
    wanted.graph_optimization_level = theirs.GraphOptimizationLevel(min(options.graph_optimization_level, 2))
    for key, value in options._entries.items():
        wanted.add_session_config_entry(key, value)
    for name, size in options._dimensions.items():
        wanted.add_free_dimension_override_by_name(name, size)
    session = theirs.InferenceSession(wanted, model, isinstance(model, str), False)
    session.initialize_session(["CPUExecutionProvider"], [{}], set(disabled or ()))
