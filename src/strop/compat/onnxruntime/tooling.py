"""The installed ONNX Runtime, as its tools need it once strop stands in for it: weight packers and the optimiser."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

from strop.compat.standin import StandIn

if TYPE_CHECKING:
    from strop.compat.onnxruntime.options import SessionOptions

VERSION = "1.32.0"  # scripts compare this with ONNX Runtime's releases to see what they may call
STAND_IN = StandIn("onnxruntime", VERSION)
EXTENDED = 2  # the highest level of optimisation that does not tie a file to one CPU's layout
PLAIN_OPTIONS = (
    "intra_op_num_threads", "inter_op_num_threads", "enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse",
    "enable_profiling", "profile_file_prefix", "use_deterministic_compute", "log_severity_level", "logid",
)  # fmt: skip


def binary() -> ModuleType | None:
    """ONNX Runtime's extension module, or `None` unless `install` found it. It is loaded only when it is asked for."""
    return STAND_IN.original("capi.onnxruntime_pybind11_state") if STAND_IN.has_original else None


def original_session(model: str | bytes, options: SessionOptions, *, writes_file: bool = False, **more: Any) -> Any:
    """ONNX Runtime's own session. With `writes_file`, its optimiser writes `optimized_model_filepath`."""
    runtime: Any = STAND_IN.original()
    theirs, level = runtime.SessionOptions(), int(options.graph_optimization_level)
    for name in PLAIN_OPTIONS:
        setattr(theirs, name, getattr(options, name))
    if writes_file:
        theirs.optimized_model_filepath, level = options.optimized_model_filepath, min(level, EXTENDED)
    theirs.graph_optimization_level = runtime.GraphOptimizationLevel(level)
    for key, value in options._entries.items():
        theirs.add_session_config_entry(key, value)
    for name, size in options._dimensions.items():
        theirs.add_free_dimension_override_by_name(name, size)
    for library in options._libraries:
        theirs.register_custom_ops_library(library)
    initializers = {name: runtime.OrtValue.ortvalue_from_numpy(array) for name, array in options._initializers.items()}
    for name, initializer in initializers.items():
        if name in options._external:
            theirs.add_external_initializers([name], [initializer])
        else:
            theirs.add_initializer(name, initializer)
    session = runtime.InferenceSession(model, theirs, ["CPUExecutionProvider"], **more)
    session.initializers = initializers  # ONNX Runtime borrows their memory
    return session
