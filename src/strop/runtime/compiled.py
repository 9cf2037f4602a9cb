"""A model's plans, one for each set of facts: in memory, on disk, or compiled. All copies of a model share them."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from strop import limits, system
from strop.cache import cached
from strop.errors import InputError
from strop.ir import Graph, Value
from strop.ir.facts import fact_key
from strop.runtime.binding import Spec
from strop.runtime.options import Options
from strop.runtime.plan import Plan
from strop.runtime.source import Source

if TYPE_CHECKING:
    from strop.devices.protocol import Device

HEAVY = 16 << 20  # bytes of constants, beyond which their memory does not wait for the next garbage collection

# A fork waits for the compilation in progress, or the child would inherit the locks of LLVM and of imports held.
_COMPILING = threading.RLock()
system.at_fork(before=_COMPILING.acquire, after_in_parent=_COMPILING.release, after_in_child=_COMPILING.release)


@dataclass(frozen=True)
class Part:
    """What to run of a file: one of its signatures, and inner tensors in place of its outputs."""

    entry: str | None = None
    tensors: tuple[str | int, ...] = ()


@dataclass
class Summary:
    """What a file declares, which the cache keeps so that nothing need be parsed."""

    inputs: list[Spec]
    outputs: list[Spec]
    usual: dict[str, int]
    metadata: dict[str, Any]


class Compiled:
    _heavy = False

    def __init__(self, source: Source, options: Options, part: Part, place: Callable[[Graph], Graph] | None) -> None:
        """`place` hands regions to custom devices."""
        self.source, self.options, self.part, self.place = source, options, part, place
        self.plans: dict[Any, Plan] = {}
        self._graph: Graph | None = None
        self._key: Any = None if place or options.device == "reference" else source.digest
        with _COMPILING:
            self.summary = self._stored("summary", self._summarize, lambda summary: _stands_alone(summary.metadata))
        if self._key and not _stands_alone(metadata := self.summary.metadata):
            self._key = (self._key, metadata["files_digest"]) if metadata.get("cacheable", True) else None

    @property
    def graph(self) -> Graph:
        """The graph as read."""
        if self._graph is None:
            graph = self.source.named(lambda: self.source.read(any_operators=self.place is not None))
            if self.part.entry is not None and self.part.entry not in graph.entries:
                raise InputError(f"no signature is called {self.part.entry!r}; the model has {list(graph.entries)}")
            graph = graph if self.part.entry is None else graph.entries[self.part.entry]
            self._graph = graph.with_outputs(_find(graph, self.part.tensors)) if self.part.tensors else graph
            self._heavy = sum(value.data.nbytes for value in graph.values() if value.data is not None) > HEAVY
        return self._graph

    def __del__(self) -> None:
        self._graph = None
        self._collect()

    def _collect(self) -> None:
        """Graphs have cycles, and Python schedules collections by the number of objects, not by their size."""
        if self._heavy:
            gc.collect()

    def with_part(self, **changes: Any) -> Compiled:
        return Compiled(self.source, self.options, replace(self.part, **changes), self.place)

    def plan(self, facts: Mapping[str, Any]) -> Plan:
        key = fact_key(facts)
        if (plan := self.plans.get(key)) is not None:
            return plan
        with _COMPILING:
            if key not in self.plans:
                plan = self._stored(key, lambda: self.compile(facts), lambda plan: plan.cacheable)
                self.plans = latest(self.plans | {key: plan}, limits.max_specializations)
                self._collect()
            return self.plans[key]

    def compile(self, facts: Mapping[str, Any], device: Device | None = None) -> Plan:
        from strop.runtime.planner import make_plan

        device, graph = device or self.options.open_device(), self.graph
        if place := self.place:
            graph = self.source.named(lambda: place(graph))
        return self.source.named(lambda: make_plan(graph, device, self.options.rounding, facts))

    def _stored(self, name: Any, make: Callable[[], Any], keep: Callable[[Any], bool]) -> Any:
        if self._key is None:
            return make()
        from strop.simd.host import host_key

        return cached((self._key, self.source.rewrites, self.part, self.options, host_key(), name), make, keep)

    def _summarize(self) -> Summary:
        graph = self.graph
        inputs, outputs = ([_spec(value) for value in values] for values in (graph.inputs, graph.outputs))
        return Summary(inputs, outputs, graph.usual, graph.metadata)


def latest(items: dict[Any, Any], count: int) -> dict[Any, Any]:
    """The last items, in a new dict, since other threads read the old one."""
    return dict(list(items.items())[-max(count, 1) :])


def _stands_alone(metadata: Mapping[str, Any]) -> bool:
    """Whether the file's bytes decide the code: no weights in other files, and no operator of the user's."""
    return metadata.get("cacheable", True) and not metadata.get("files")


def _spec(value: Value) -> Spec:
    return Spec(value.name, value.shape, value.dtype, value.quantization, value.type.ranked)


def _find(graph: Graph, wanted: tuple[str | int, ...]) -> list[Value]:
    values = graph.values()
    known = {key: value for value in reversed(values) for key in (value.name, value.index)}
    for key in wanted:
        if key is None or key not in known:
            raise InputError(f"the model computes no tensor {key!r}; `strop inspect --graph` lists them")
        if isinstance(key, str) and len(twins := [value.index for value in values if value.name == key]) > 1:
            raise InputError(f"several tensors are called {key!r}; ask by index: {twins}")
    return [known[key] for key in wanted]
