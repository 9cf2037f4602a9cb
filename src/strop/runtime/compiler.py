"""Reads one model's graph and compiles it to plans, holding the graph's memory no longer than it must."""

from __future__ import annotations

import gc
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from strop import system, terminal
from strop.errors import InputError
from strop.ir import Graph, Value
from strop.ir.facts import Facts
from strop.runtime.binding import Spec
from strop.runtime.plan import Plan
from strop.runtime.plan_store import PlanStore
from strop.runtime.summary import Part, Summary

if TYPE_CHECKING:
    from strop.devices.protocol import Device

HEAVY = 16 << 20  # bytes of constants, beyond which their memory does not wait for the next garbage collection
FEW_COLLECTIONS = 100_000  # new objects between them

# A fork waits for the compilation in progress, or the child would inherit the locks of LLVM and of imports held.
# A compilation needs the locks of `logging` and `concurrent.futures`, which their own hooks take at a fork. Hooks run
# in the reverse of their order here, so both modules are imported first, and the fork waits before it takes those.
with suppress(RuntimeError):  # once the main thread has ended, it cannot be imported
    import concurrent.futures.thread  # noqa: F401
COMPILING = threading.RLock()
system.at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)


class Compiler:
    def __init__(self, store: PlanStore, part: Part, place: Callable[[Graph], Graph] | None) -> None:
        """`place` hands regions to custom devices."""
        self._store, self._part, self._place = store, part, place
        self._source, self._options = store.source, store.options
        self._graph: Graph | None = None
        self._heavy = False  # whether the graph has many bytes of constants
        self._shown = False  # whether a user has had the graph

    @property
    def graph(self) -> Graph:
        """The graph as read, for a user: from now on it stays the same object."""
        self._shown = True
        return self._read()

    def summarize(self) -> Summary:
        graph = self._read()
        inputs, outputs = ([_spec(value) for value in values] for values in (graph.inputs, graph.outputs))
        return Summary(inputs, outputs, graph.usual, dict(graph.metadata), list(self._source.folder.places))

    def compile(self, facts: Facts, device: Device | None = None) -> Plan:
        from strop.runtime.planner import make_plan

        device, graph = device or self._options.open_device(), self._read()
        if place := self._place:
            graph = self._source.named(lambda: place(graph))
        logging.getLogger("strop").info("Compiling %s", self._source.name)
        with self._working():
            return self._source.named(lambda: make_plan(graph, device, self._options, facts))

    def release_graph(self) -> None:
        """Free a heavy graph now. It has cycles, and Python schedules collections by count of objects, not by size."""
        if not self._heavy:
            return
        if not self._shown:
            self._graph, self._heavy = None, False
        gc.collect()
        system.trim_heap()

    def __del__(self) -> None:
        self._shown = False
        self.release_graph()

    def _read(self) -> Graph:
        if (graph := self._graph) is not None:
            return graph
        with self._working():
            graph = self._source.named(lambda: self._source.read(any_operators=self._place is not None))
        if (entry := self._part.entry) is not None:
            if entry not in graph.entries:
                raise InputError(f"no signature is called {entry!r}; the model has {list(graph.entries)}")
            graph = graph.entries[entry]
        self._heavy = sum(value.data.nbytes for value in graph.values() if value.data is not None) > HEAVY
        if self._part.tensors:
            graph = graph.with_outputs(_find(graph, self._part.tensors))
        self._graph = graph
        return graph

    @contextmanager
    def _working(self) -> Iterator[None]:
        """A block for the compiler's work, whose many small objects would start a collection every moment."""
        with COMPILING, terminal.when_slow(f"Compiling {self._source.name}"):
            young, *older = gc.get_threshold()
            gc.set_threshold(max(young, FEW_COLLECTIONS) if young else 0, *older)
            try:
                with self._store.compiling():
                    yield
            finally:
                gc.set_threshold(young, *older)


def _spec(value: Value) -> Spec:
    container = "container" in (value.dtype.metadata or ())
    return Spec(value.name, value.shape, value.dtype, value.quantization, value.type.ranked, container)


def _find(graph: Graph, wanted: tuple[str | int, ...]) -> list[Value]:
    values = graph.values()
    known = {key: value for value in reversed(values) for key in (value.name, value.index)}
    for key in wanted:
        if key is None or key not in known:
            raise InputError(f"the model computes no tensor {key!r}; `strop inspect --graph` lists them")
        if isinstance(key, str) and len(twins := [value.index for value in values if value.name == key]) > 1:
            raise InputError(f"several tensors are called {key!r}; ask by index: {twins}")
    return [known[key] for key in wanted]
