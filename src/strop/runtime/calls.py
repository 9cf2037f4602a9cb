"""Calls that go straight to a plan's code. Each checks its arguments, and declines with `None` if they are others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from strop.devices.protocol import State
from strop.errors import ModelError
from strop.ir import Expr
from strop.ir.dims import bounds
from strop.ir.facts import CAUTIOUS, input_fact, shape_fact
from strop.ir.inner import LOOP_CAPACITY
from strop.runtime.plan import Plan, declining_retries, resuming
from strop.runtime.python_stages import Call, chained
from strop.runtime.recycling import Recycler
from strop.runtime.search import Search, is_usual

SHAPES_KEPT = 256  # input shapes whose calls stay bound


def decline(*inputs: Any) -> None:
    return None


@dataclass
class _Route:
    """How to bind the last plan again for other sizes, which a decoder needs for every token."""

    plan: Plan
    places: dict[str, tuple[int, int]]  # an input and an axis that show each symbol
    ranges: list[tuple[float, float]]  # the sizes of each that the plan is for
    usual: Mapping[str, int]  # sizes that have a faster plan
    pinned: dict[int, np.ndarray]
    calls: dict[tuple[int, ...], Call]


class Calls:
    """Those of one model. With `into`, each takes an array or `None` for every output after its inputs."""

    def __init__(self, state: State, into: bool) -> None:
        self.state, self.into = state, into
        self.by_shapes: dict[Any, Call] = {}
        self._route: _Route | None = None
        self._recycler = Recycler()
        self._plans: dict[int, Plan] = {}  # by id, those that have calls

    def follow(self, other: Calls) -> None:
        """Start with the plan that another stream used last."""
        if route := other._route:
            self._route, self._plans = replace(route, calls={}), {id(route.plan): route.plan}

    def keep_only(self, plans: Iterable[Plan]) -> None:
        """A call must not keep alive a plan that the model has dropped."""
        if self._plans and self._plans.copy().keys() - map(id, plans):
            self.by_shapes, self._route, self._plans = {}, None, {}

    def bind(self, plan: Plan, search: Search, resizable: bool) -> Call:
        """A call for the search's inputs, if the plan is all native, or native between steps on strings.

        It is `resizable` unless other sizes may have to run as single calls.
        """
        stage, arrays, facts = plan.stages[0], search.arrays, search.facts
        pinned = {i: facts[input_fact(i)] for i in range(len(arrays) if facts else 0) if input_fact(i) in facts}
        if not (plan.native or plan.needs or plan.may_retry or pinned or self.into):
            call = chained(plan, arrays, search.found, self.state) or decline
            _keep(self.by_shapes, tuple([array.shape for array in arrays]), call)
            return call
        if not self._suits(plan, len(arrays)) or plan.failed_guard(stage, search.found):
            return decline
        call, self._plans[id(plan)] = self._make(plan, search.sizes, pinned), plan
        _keep(self.by_shapes, tuple([array.shape for array in arrays]), call)
        if resizable and CAUTIOUS not in facts and not is_usual(search.sizes, search.usual):
            shapes = [facts.get(shape_fact(i), spec.shape) for i, spec in enumerate(search.specs)]
            axes = [(dim, i, axis) for i, shape in enumerate(shapes) for axis, dim in enumerate(shape)]
            places = {dim: (i, axis) for dim, i, axis in axes if isinstance(dim, Expr)}
            ranges = [bounds(facts.get(dim.text, dim)) for dim in places]
            self._route = _Route(
                plan, {dim.text: place for dim, place in places.items()}, ranges, search.usual, pinned, {}
            )
        return call

    def resized(self, inputs: Sequence[Any]) -> Call:
        """The last plan's call for the sizes that these inputs seem to have, if that plan holds for them."""
        if (route := self._route) is None:
            return decline
        try:
            key = tuple([inputs[i].shape[axis] for i, axis in route.places.values()])
            if (call := route.calls.get(key)) is not None:
                return call
        except (AttributeError, LookupError, TypeError):
            return decline
        for size, (low, high) in zip(key, route.ranges):
            if type(size) is not int or not low <= size <= high:
                return decline
        sizes, plan = dict(zip(route.places, key)), route.plan
        if is_usual(sizes, route.usual) or plan.failed_guard(plan.stages[0], sizes):
            return decline
        try:
            call = self._make(plan, sizes, route.pinned)
        except (ModelError, ZeroDivisionError):  # the search will say what is wrong
            return decline
        _keep(route.calls, key, call)
        return call

    def _suits(self, plan: Plan, inputs: int) -> bool:
        """A call that may decline after it has begun must have changed nothing."""
        first, changes = plan.stages[0], plan.stateful or self.into
        if plan.needs or not hasattr(first.program, "bind") or len(first.inputs) != inputs:
            return False
        if len(plan.stages) == 1:
            return not (plan.may_retry and changes)
        return plan.native and not (plan.may_retry or changes)

    def _make(self, plan: Plan, sizes: Mapping[str, int], pinned: Mapping[int, np.ndarray]) -> Call:
        program: Any = plan.stages[0].program
        state, sizes = self.state, {**sizes, LOOP_CAPACITY.text: plan.loop_capacity}
        if plan.stateful:
            with state.lock:
                return _in_turn(program.bind(sizes, state, pinned, self.into), state)
        if plan.may_retry:
            return declining_retries(program.bind(sizes, state, pinned))
        if len(plan.stages) > 1:
            first = program.bind(sizes, state, pinned) if pinned else program.call_for(sizes, state)
            return resuming(plan, first, sizes, state)
        if not self.into and (recycling := self._recycler.wrap(program.interface, sizes)):
            return partial(recycling, program.bind(sizes, state, pinned, True))
        return program.bind(sizes, state, pinned, self.into)


def _keep(calls: dict[Any, Call], key: Any, call: Call) -> None:
    if len(calls) >= SHAPES_KEPT:
        calls.clear()
    calls[key] = call


def _in_turn(call: Call, state: State) -> Call:
    memory = state.memory

    def run(*inputs: Any) -> list[np.ndarray] | None:
        with state.lock:
            return call(*inputs) if state.memory is memory else None

    return run
