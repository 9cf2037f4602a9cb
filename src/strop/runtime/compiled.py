"""A model's plans, one for each set of facts: in memory, on disk, or compiled. All copies of a model share them."""

from __future__ import annotations

import gc
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from strop import limits, system
from strop.errors import InputError, ModelError
from strop.ir import Graph, Value
from strop.ir.facts import fact_key
from strop.runtime import warmed
from strop.runtime.binding import Spec
from strop.runtime.options import Options
from strop.runtime.plan import Nothing, Plan
from strop.runtime.source import Source
from strop.storage import cache
from strop.storage.memory import spilling

if TYPE_CHECKING:
    from strop.devices.protocol import Device

OFTEN = 5  # compilations after loading that earn a warning
HEAVY = 16 << 20  # bytes of constants, beyond which their memory does not wait for the next garbage collection
FEW_COLLECTIONS = 100_000  # new objects between them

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
    files: list[str]  # the names of those that hold its weights


class Compiled:
    _heavy = False

    def __init__(self, source: Source, options: Options, part: Part, place: Callable[[Graph], Graph] | None) -> None:
        """`place` hands regions to custom devices."""
        self.source, self.options, self.part, self.place = source, options, part, place
        self.plans: dict[Any, Plan] = {}
        self._recompiled = 0  # how many plans calls have had to wait for
        self._graph: Graph | None = None
        self._shown = False  # whether a user has had the graph
        cacheable = source.digest and not place and options.device == "native"
        self._key: Any = (source.digest, source.rewrites, part) if cacheable else None
        with _COMPILING:
            self.summary = self._summary()
            if self._key and (names := self.summary.files):
                self._key = (self._key, source.named(lambda: [source.folder.file(name).digest for name in names]))
                self.summary = self._summary()
        if "files" in self.summary.metadata:
            self.summary.metadata |= source.folder.metadata()
        if not self.summary.metadata.get("cacheable", True):
            self._key = None

    @property
    def graph(self) -> Graph:
        """The graph as read."""
        self._shown = True
        return self._read()

    def _read(self) -> Graph:
        if (graph := self._graph) is None:
            with _COMPILING, self._bounded():
                graph = self.source.named(lambda: self.source.read(any_operators=self.place is not None))
            if self.part.entry is not None and self.part.entry not in graph.entries:
                raise InputError(f"no signature is called {self.part.entry!r}; the model has {list(graph.entries)}")
            graph = graph if self.part.entry is None else graph.entries[self.part.entry]
            self._heavy = sum(value.data.nbytes for value in graph.values() if value.data is not None) > HEAVY
            self._graph = graph = graph.with_outputs(_find(graph, self.part.tensors)) if self.part.tensors else graph
        return graph

    def __del__(self) -> None:
        self._shown = False
        self._collect()

    def _collect(self) -> None:
        """Graphs have cycles, and Python schedules collections by the number of objects, not by their size."""
        if self._heavy:
            self._graph, self._heavy = (self._graph, True) if self._shown else (None, False)
            gc.collect()
            system.trim_heap()

    def with_part(self, **changes: Any) -> Compiled:
        return Compiled(self.source, self.options, replace(self.part, **changes), self.place)

    def plan(self, facts: Mapping[str, Any], cause: Callable[[], object] | None = None) -> Plan:
        """`cause` tells why a call needs these facts, for the log."""
        key = fact_key(facts)
        if (plan := self.plans.get(key)) is not None:
            return plan
        with _COMPILING:
            if key not in self.plans:
                if warming := warmed.WARMING.get():
                    self._warm(warming, facts)
                self.plans = _bounded_plans(self.plans | {key: self._find(key) or self._make(facts, cause)})
                self._collect()
            return self.plans[key]

    def compile(self, facts: Mapping[str, Any], device: Device | None = None) -> Plan:
        from strop.devices.native import NativeDevice
        from strop.runtime.planner import make_plan

        device, graph = device or self.options.open_device(), self._read()
        if place := self.place:
            graph = self.source.named(lambda: place(graph))
        if self._key and isinstance(device, NativeDevice):
            device = replace(device, on_disk=True)
        with _COMPILING, self._bounded():
            return self.source.named(lambda: make_plan(graph, device, self.options.rounding, facts))

    @contextmanager
    def _bounded(self) -> Iterator[None]:
        """For the compiler's work. Its many small objects would start a collection every moment."""
        thresholds, folder = gc.get_threshold(), next(iter(cache.readable_folders()), None) if self._key else None
        gc.set_threshold(thresholds[0] and max(thresholds[0], FEW_COLLECTIONS), *thresholds[1:])
        try:
            with spilling(folder, self.source.nbytes * 4 // 5) if self._key else nullcontext():
                yield
        finally:
            gc.set_threshold(*thresholds)

    def _find(self, key: Any) -> Plan | None:
        if self._key is None:
            return None
        for build in warmed.suitable(self._key, self.options):
            if plan := cache.find((self._key, build, key)):
                for program in _native_programs(plan):
                    program.use_threads(self.options.threads)
                return plan
        return None

    def _make(self, facts: Mapping[str, Any], cause: Callable[[], object] | None) -> Plan:
        if not self.options.compile and self.options.device == "native":
            self.source.named(lambda: _refuse(self._key is not None, facts))
        plan = self.compile(facts)
        if cause and not all(isinstance(stage.program, Nothing) for stage in plan.stages):
            self._report(cause())
        if self._key and plan.cacheable:
            cache.store((self._key, warmed.Build.here(self.options), fact_key(facts)), plan)
        return plan

    def _report(self, cause: object) -> None:
        import logging

        logger, name = logging.getLogger("strop"), self.source.path or "The model"
        self._recompiled += 1
        logger.info("%s was compiled for a call, because of %s", name, cause)
        if self._recompiled == OFTEN:
            message = "%s keeps being compiled for new calls, this time because of %s. The INFO level shows every time"
            logger.warning(message, name, cause)

    def _warm(self, warming: warmed.Warming, facts: Mapping[str, Any]) -> None:
        for build in (builds := warming.builds(self.options)):
            key = (self._key, build, fact_key(facts))
            plan = self._key and (cache.find(key) or self.compile(facts, build.open_device()))
            if not plan or not plan.cacheable:
                return self.source.named(lambda: _refuse(False, facts))
            cache.store(key, plan)
            warming.plans.append(plan)
        warmed.record(self._key, builds)

    def _summary(self) -> Summary:
        if self._key is None:
            return self._summarize()
        return cache.cached((self._key, "summary"), self._summarize, lambda each: each.metadata.get("cacheable", True))

    def _summarize(self) -> Summary:
        graph = self._read()
        inputs, outputs = ([_spec(value) for value in values] for values in (graph.inputs, graph.outputs))
        return Summary(inputs, outputs, graph.usual, dict(graph.metadata), list(self.source.folder.places))


def _refuse(cacheable: bool, facts: Mapping[str, Any]) -> None:
    if not cacheable:
        raise ModelError("its code cannot be cached, as it is a Graph or has an operator or a device in Python")
    remedy = "`strop warm`" + " with these inputs or shapes" * bool(facts)
    raise ModelError(f"compile=False, but {cache.root()} has no code for this CPU and these options; run {remedy}")


def _bounded_plans(plans: dict[Any, Plan]) -> dict[Any, Plan]:
    """The latest that fit the limits."""
    plans = latest(plans, limits.max_specializations)
    held = [_memory(plan) for plan in plans.values()]
    while sum(ChainMap(*held).values()) - max(sum(each.values()) for each in held) > limits.max_specialization_bytes:
        del held[0]
    return latest(plans, len(held))


def _memory(plan: Plan) -> dict[Any, int]:
    """The bytes that a plan keeps, by what holds them, which other plans may keep too."""
    programs = _native_programs(plan)
    packs = {pack: pack.blob.data.size for program in programs for pack in getattr(program.weights, "packs", ())}
    arenas = {id(each): each.arena for each in plan.interfaces if isinstance(each.arena, int)}
    code = {program.library: sum(map(len, program.library.objects)) for program in programs}
    return packs | arenas | code | {id(program): program.weights.nbytes for program in programs}


def latest(items: dict[Any, Any], count: int) -> dict[Any, Any]:
    """The last items, in a new dict, since other threads read the old one."""
    return dict(list(items.items())[-max(count, 1) :])


def _native_programs(plan: Plan) -> list[Any]:
    return [stage.program for stage in plan.stages if hasattr(stage.program, "use_threads")]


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
