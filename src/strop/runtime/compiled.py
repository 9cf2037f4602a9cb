"""A model's plans, one for each set of facts: in memory, on disk, or compiled. All copies of a model share them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from strop import limits
from strop.ir import Graph
from strop.ir.facts import Facts
from strop.runtime.bounded import BoundedTable
from strop.runtime.compiler import COMPILING, Compiler
from strop.runtime.options import Options
from strop.runtime.plan import Plan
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
        self.plans: BoundedTable[Any, Plan] = BoundedTable()
        self.dropped = 0  # how many plans have been forgotten, to stay within the limits
        self._recompiled = 0  # how many plans calls have had to wait for
        with COMPILING:
            self.summary = self.store.summary(self.compiler.summarize)

    def with_part(self, **changes: Any) -> Compiled:
        return Compiled(self.source, self.options, replace(self.part, **changes), self.place)

    def plan(self, facts: Facts, cause: Callable[[], str] | None = None) -> Plan:
        """The plan for these facts. `cause` tells why a call needs them, for the log."""
        if (plan := self.plans.get(facts.key)) is not None:
            return plan
        with COMPILING:
            if (plan := self.plans.get(facts.key)) is None:
                self.store.warm(facts, self.compiler.compile)
                plan = self.store.find(facts) or self._compile(facts, cause)
                self._keep(plan)
                self.compiler.release_graph()
            return plan

    def _keep(self, plan: Plan) -> None:
        count = len(self.plans) + 1
        self.plans.put(plan.facts.key, plan, limits.max_specializations)
        while _bytes_beyond_largest(self.plans.values()) > limits.max_specialization_bytes:
            self.plans.drop_oldest()
        self.dropped += count - len(self.plans)

    def _compile(self, facts: Facts, cause: Callable[[], str] | None) -> Plan:
        self.store.check_may_compile(facts)
        plan = self.compiler.compile(facts)
        if cause and plan.programs:
            self._report(cause())
        self.store.store(facts, plan)
        return plan

    def _report(self, cause: str) -> None:
        import logging

        logger, name = logging.getLogger("strop"), self.source.label or "The model"
        self._recompiled += 1
        logger.info("%s was compiled for a call, because of %s", name, cause)
        if self._recompiled == OFTEN:
            message = "%s keeps being compiled for new calls, this time because of %s. The INFO level shows every time"
            logger.warning(message, name, cause)


def _bytes_beyond_largest(plans: Iterable[Plan]) -> int:
    """The memory that the plans keep, less that of the largest. What they share counts once."""
    held = [ChainMap(*[program.memory() for program in plan.programs]) for plan in plans]
    return sum(ChainMap(*held).values()) - max(sum(each.values()) for each in held)
