"""A model's plans, one for each set of facts: in memory, on disk, or compiled. All copies of a model share them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from strop import limits
from strop.ir import Graph
from strop.ir.facts import fact_key
from strop.runtime.compiler import COMPILING, Compiler
from strop.runtime.options import Options
from strop.runtime.plan import Nothing, Plan
from strop.runtime.plan_store import PlanStore
from strop.runtime.source import Source
from strop.runtime.summary import Part

OFTEN = 5  # compilations after loading that earn a warning


class Compiled:
    def __init__(self, source: Source, options: Options, part: Part, place: Callable[[Graph], Graph] | None) -> None:
        """`place` hands regions to custom devices."""
        self.source, self.options, self.part, self.place = source, options, part, place
        self.store = PlanStore(source, options, part, custom_devices=place is not None)
        self.compiler = Compiler(self.store, part, place)
        self.plans: dict[Any, Plan] = {}
        self._recompiled = 0  # how many plans calls have had to wait for
        with COMPILING:
            self.summary = self.store.summary(self.compiler.summarize)

    def with_part(self, **changes: Any) -> Compiled:
        return Compiled(self.source, self.options, replace(self.part, **changes), self.place)

    def plan(self, facts: Mapping[str, Any], cause: Callable[[], object] | None = None) -> Plan:
        """The plan for these facts. `cause` tells why a call needs them, for the log."""
        key = fact_key(facts)
        if (plan := self.plans.get(key)) is not None:
            return plan
        with COMPILING:
            if key not in self.plans:
                self.store.warm(facts, self.compiler.compile)
                plan = self.store.find(facts) or self._compile(facts, cause)
                self.plans = _bounded_plans(self.plans | {key: plan})
                self.compiler.release_graph()
            return self.plans[key]

    def _compile(self, facts: Mapping[str, Any], cause: Callable[[], object] | None) -> Plan:
        self.store.check_may_compile(facts)
        plan = self.compiler.compile(facts)
        if cause and not all(isinstance(stage.program, Nothing) for stage in plan.stages):
            self._report(cause())
        self.store.store(facts, plan)
        return plan

    def _report(self, cause: object) -> None:
        import logging

        logger, name = logging.getLogger("strop"), self.source.path or "The model"
        self._recompiled += 1
        logger.info("%s was compiled for a call, because of %s", name, cause)
        if self._recompiled == OFTEN:
            message = "%s keeps being compiled for new calls, this time because of %s. The INFO level shows every time"
            logger.warning(message, name, cause)


def _bounded_plans(plans: dict[Any, Plan]) -> dict[Any, Plan]:
    """The latest that fit the limits."""
    plans = latest(plans, limits.max_specializations)
    held = [_memory(plan) for plan in plans.values()]
    while sum(ChainMap(*held).values()) - max(sum(each.values()) for each in held) > limits.max_specialization_bytes:
        del held[0]
    return latest(plans, len(held))


def _memory(plan: Plan) -> dict[Any, int]:
    """The bytes that a plan keeps, by what holds them, which other plans may keep too."""
    programs = plan.native_programs
    packs = {pack: pack.blob.data.size for program in programs for pack in getattr(program.weights, "packs", ())}
    arenas = {id(each): each.arena for each in plan.interfaces if isinstance(each.arena, int)}
    code = {program.library: sum(map(len, program.library.objects)) for program in programs}
    return packs | arenas | code | {id(program): program.weights.nbytes for program in programs}


def latest(items: dict[Any, Any], count: int) -> dict[Any, Any]:
    """The last items, in a new dict, since other threads read the old one."""
    return dict(list(items.items())[-max(count, 1) :])
