"""Options of sessions and runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from strop.compat.onnxruntime.environment import PROVIDER
from strop.settings import PRECISIONS

DEFAULTS: dict[str, Any] = {}  # options of `strop.load`; `install` sets them
# strop's session entries: the option of `strop.load` that each sets, and what its values mean.
ENTRIES: dict[str, tuple[str, Mapping[str, Any]]] = {
    "strop.precision": ("precision", {str(bits): bits for bits in PRECISIONS}),
    "strop.skip_padding": ("skip_padding", {"0": False, "1": True}),
    "strop.cache": ("cache", {"0": False, "1": True}),
}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the options have no entry {key!r}")
        return self._entries[key]


@dataclass(slots=True)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0  # 0 leaves the choice to strop
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _dimensions: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, np.ndarray] = field(default_factory=dict)
    _external: set[str] = field(default_factory=set)  # those initializers that stand for external data
    _libraries: list[str] = field(default_factory=list)
    _providers: list[str] = field(default_factory=list)

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dimensions[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Do nothing, since code is compiled for any size."""

    def add_initializer(self, name: str, value: Any) -> None:
        self._initializers[name] = np.asarray(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)
        self._external.update(names)

    def register_custom_ops_library(self, path: str) -> None:
        """Note a library for a model that falls back to ONNX Runtime. strop itself loads none."""
        self._libraries.append(path)

    def add_provider(self, name: str = PROVIDER, options: Mapping[str, str] | None = None) -> None:
        self._providers.append(name)

    def has_providers(self) -> bool:
        return bool(self._providers)


@dataclass(slots=True)
class RunOptions(_Options):
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._get_entry
