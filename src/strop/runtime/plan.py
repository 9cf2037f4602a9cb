"""A plan: a model compiled under one set of facts, as programs with the steps that Python must take between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from strop.errors import InputError
from strop.ir import Expr, TensorType
from strop.ir.check import check_type
from strop.ir.dims import evaluate, symbols_of
from strop.ir.facts import CAUTIOUS, Guard
from strop.ir.formulas import Formulas
from strop.ir.inner import LOOP_CAPACITY, MISJUDGED, UNROLLED, Retry

if TYPE_CHECKING:
    from strop.codegen.interface import Interface
    from strop.devices.protocol import Program, State


class Nothing:
    """The program of a region that has no work."""

    cacheable = True

    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        return []


class MissingFacts(NamedTuple):
    """A plan's answer when it cannot go on: the names of the facts to pin, in order of preference.

    They follow from `symbols`, and those from the inputs and sizes in `origins`.
    """

    choices: list[set[str]]
    node: str
    symbols: frozenset[str]
    origins: frozenset[str]


@dataclass
class Stage:
    """A program over numbered slots, valid where `guards` are non-negative.

    Afterwards, `binds` give names to the contents of slots, and `measures` to (slot, axis) sizes.
    """

    program: Program
    inputs: list[int]
    outputs: list[int]
    guards: dict[Expr, Guard] = field(default_factory=dict)
    binds: dict[str, int] = field(default_factory=dict)
    measures: dict[str, tuple[int, int]] = field(default_factory=dict)

    @cached_property
    def margins(self) -> Formulas:
        return Formulas(self.guards)


@dataclass
class Plan:
    """The first slots are the model's inputs. A plan with `needs` has no outputs: it only finds those facts.

    The values of the sizes in `asked` may do in their place. `node` is the one that needs them.
    """

    stages: list[Stage]
    outputs: list[int]
    types: list[TensorType]
    needs: frozenset[str] = frozenset()
    native: bool = True  # no step computes in Python
    stateful: bool = False
    asked: tuple[Expr, ...] = ()
    node: str = ""
    origins: Mapping[str, frozenset[str]] = field(default_factory=dict)  # of each name that a stage binds
    loop_capacity: int = 1 << 20  # bytes for each tensor of unbounded size; it stays as large as any call has needed

    @property
    def cacheable(self) -> bool:
        return all(getattr(stage.program, "cacheable", False) for stage in self.stages)

    @property
    def interfaces(self) -> list[Interface]:
        """Those of the regions that are generated code."""
        return [stage.program.interface for stage in self.stages if hasattr(stage.program, "interface")]

    @property
    def native_programs(self) -> list[Any]:
        return [stage.program for stage in self.stages if hasattr(stage.program, "use_threads")]

    def use_threads(self, threads: int) -> None:
        for program in self.native_programs:
            program.use_threads(threads)

    @cached_property
    def is_certain(self) -> bool:
        """Whether the inputs' shapes alone tell if a call will come to its end."""
        return not self.may_retry and not any(stage.binds for stage in self.stages)

    @cached_property
    def may_retry(self) -> bool:
        """Whether its code may stop with a setback."""
        return any(isinstance(problem, Retry) for interface in self.interfaces for problem in interface.problems)

    def run(self, inputs: Sequence[np.ndarray], found: dict[str, Any], state: State) -> list[np.ndarray] | MissingFacts:
        """The outputs, or the facts to pin before trying again. What it learns goes into `found`."""
        before = state.snapshot() if self.stateful and self.may_retry else {}
        while True:
            found[LOOP_CAPACITY.text] = room = self.loop_capacity
            try:
                return self.run_stages(inputs, found, state)
            except InputError as error:
                if not _is_retry(error):
                    raise
                if error.args[0] == MISJUDGED:
                    return self._demand([{UNROLLED}], "", frozenset([UNROLLED]))
            if self.stateful:
                state.restore(before)
            check_type(TensorType(np.uint8, [room * 4]), "the memory for a tensor that a loop extends")
            self.loop_capacity = room * 4

    def run_stages(
        self, inputs: Sequence[np.ndarray], found: dict[str, Any], state: State, done: list[np.ndarray] | None = None
    ) -> list[np.ndarray] | MissingFacts:
        """One try. `done` has the results of the first stage, if that has run."""
        slots = dict(enumerate(inputs))
        for stage in self.stages:
            if done is None:
                if demand := self.failed_guard(stage, found):
                    return demand
                done = stage.program.run([slots[i] for i in stage.inputs], found, state)
            slots.update(zip(stage.outputs, done))
            done = None
            for name, (i, axis) in stage.measures.items():
                found[name] = slots[i].shape[axis]
            for name, i in stage.binds.items():
                found[name] = _fact(slots[i])
        if not self.needs:
            return [slots[i] for i in self.outputs]
        found.update(zip(map(str, self.asked), self._answers(found)))
        return self._demand([set(map(str, self.asked)), set(self.needs)], self.node, self.needs)

    def failed_guard(self, stage: Stage, found: Mapping[str, Any]) -> MissingFacts | None:
        """What to pin for the first guard that fails. A 1 that broadcasts, or a 0, is pinned alone."""
        if not stage.guards or min(margins := stage.margins(found)) >= 0:
            return None
        dim, guard = next(item for item, margin in zip(stage.guards.items(), margins) if margin < 0)
        units = symbols_of(
            side for side in guard.sides if symbols_of([side]) <= found.keys() and evaluate(side, found) <= 1
        )
        choices = [{CAUTIOUS}] if guard.optional else [units, set(dim.symbols)]
        return self._demand(choices, guard.node, dim.symbols)

    @cached_property
    def _answers(self) -> Formulas:
        return Formulas(self.asked)

    def _demand(self, choices: list[set[str]], node: str, symbols: frozenset[str]) -> MissingFacts:
        origins = frozenset(origin for name in symbols for origin in self.origins.get(name, [name]))
        return MissingFacts(choices, node, symbols, origins)


def resuming(plan: Plan, first: Callable[..., Any], sizes: Mapping[str, int], state: State) -> Callable[..., Any]:
    """A bound call of the first stage, and then the other stages. It gives `None` as `declining_retries` does."""
    spent = False

    def run(*arrays: Any) -> Any:
        nonlocal spent
        if spent or (done := first(*arrays)) is None:
            return None
        result = plan.run_stages(arrays, dict(sizes), state, done)
        spent = not isinstance(result, list)
        return result if isinstance(result, list) else None

    return run


def declining_retries(call: Callable[..., Any]) -> Callable[..., Any]:
    """A bound call that gives `None` after a setback, and at once from then on; `Plan.run` then copes."""
    spent = False

    def run(*arrays: Any) -> Any:
        nonlocal spent
        try:
            return None if spent else call(*arrays)
        except InputError as error:
            if not (spent := _is_retry(error)):
                raise
            return None

    return run


def _is_retry(error: InputError) -> bool:
    return any(isinstance(problem, Retry) for problem in error.args)


def _fact(array: np.ndarray) -> Any:
    return int(array) if array.shape == () and array.dtype == np.int64 else array
