"""Bound calls: a plan with its sizes worked out, as a function of the arrays alone.

A bound call checks its arguments, and declines with `None`, having changed nothing, if they are not what it was bound
for. Most are a program's own call, with no Python in it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import proxy

import numpy as np

from strop.devices.protocol import Call, Program, State
from strop.errors import InputError
from strop.ir.inner import is_retry
from strop.runtime.binding import is_clean
from strop.runtime.bounded import BoundedTable
from strop.runtime.plan import MissingFacts, Plan
from strop.runtime.recycling import Recycler

CALLS_KEPT = 256


@dataclass(frozen=True)
class Refusal:
    """Stands in for a call that could not be bound, and declines everything."""

    reason: str

    def __call__(self, *arguments: Any) -> None:
        return None


class Calls(BoundedTable[Any, Call]):
    """The bound calls of one stream: of whole plans by their inputs' shapes, and of later stages by their sizes."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._recycler = Recycler()
        self._weak_self = proxy(self)  # for the calls: a cycle would keep the code of a dropped model alive

    def bind(self, plan: Plan, sizes: dict[str, int], into: bool) -> Call:
        """The plan's call for these sizes. With `into`, an array or `None` for each output follows its inputs."""
        if plan.needs:
            return Refusal("the plan only finds facts")
        if not plan.accepts(sizes):
            return Refusal("a guard of the plan fails")
        if plan.stateful and (plan.may_stop or len(plan.stages) > 1):
            return Refusal("the state must be saved first, since the call may stop halfway")
        if into and (plan.may_stop or not plan.is_direct):
            return Refusal("only a single region that cannot stop halfway writes straight to `out`")
        if plan.stateful:
            with self.state.lock:
                return _in_turn(self._unguarded(plan, sizes, into), self.state)
        call = self._unguarded(plan, sizes, into)
        return _until_stopped(call) if plan.may_stop else call

    def run_stage(self, program: Program, inputs: Sequence[np.ndarray], sizes: Mapping[str, int]) -> list[np.ndarray]:
        """Run a stage whose sizes were not known when the call began."""
        if program.interface and program.interface.variables:  # they move whenever another program uses the state
            return program.run(inputs, sizes, self.state)
        key = (program, *sizes.values())
        if (call := self.get(key)) is None:
            self.put(key, call := program.bind(dict(sizes), self.state), CALLS_KEPT)
        results = call(*inputs)
        return program.run(inputs, sizes, self.state) if results is None else results

    def _unguarded(self, plan: Plan, sizes: dict[str, int], into: bool) -> Call:
        """The call, without what keeps it safe from other threads and from stopping halfway."""
        if not plan.is_direct:
            return self._staged(plan, sizes)
        program = plan.stages[0].program
        may_recycle = not (into or plan.stateful or plan.may_stop)
        if may_recycle and program.interface and (recycling := self._recycler.wrap(program.interface, sizes)):
            return partial(recycling, program.bind(sizes, self.state, plan.pinned_inputs, into=True))
        return program.bind(sizes, self.state, plan.pinned_inputs, into)

    def _staged(self, plan: Plan, sizes: dict[str, int]) -> Any:
        """A call that leads the arrays from stage to stage. Those that need no size from data are bound now."""
        steps = [(stage.program.bind(sizes, self.state), stage.pick_inputs) for stage in plan.opening]
        unchecked = plan.unchecked_inputs(sizes)
        count, cut, calls = len(plan.inputs), plan.first_cut, self._weak_self

        def run(*inputs: Any) -> list[np.ndarray] | MissingFacts | None:
            if len(inputs) != count:
                return None
            for i, shape in unchecked:
                if not is_clean(inputs[i], shape, plan.inputs[i].dtype):
                    return None
            if plan.pinned_inputs and not _hold(inputs, plan.pinned_inputs):
                return None
            slots = list(inputs)
            for call, pick_inputs in steps:
                if (results := call(*pick_inputs(slots))) is None:
                    return None
                slots += results
            if cut is None:
                return list(plan.pick_outputs(slots))
            plan.stages[cut - 1].read_sizes(slots, found := dict(sizes))
            return plan.run_from(cut, slots, found, calls)

        return run


def _hold(inputs: Sequence[np.ndarray], pinned: Mapping[int, np.ndarray]) -> bool:
    return all(inputs[i].tobytes() == array.tobytes() for i, array in pinned.items())


def _in_turn(call: Call, state: State) -> Call:
    """The call under the state's lock, for as long as the variables lie where it was told."""
    memory = state.memory

    def run(*arguments: Any) -> list[np.ndarray] | None:
        with state.lock:
            return call(*arguments) if state.memory is memory else None

    return run


def _until_stopped(call: Any) -> Call:
    """The call until it first stops halfway. From then on it declines at once, and the search for a plan copes."""
    stopped = False

    def run(*arguments: Any) -> list[np.ndarray] | None:
        nonlocal stopped
        if stopped:
            return None
        try:
            result = call(*arguments)
        except InputError as error:
            if not is_retry(error):
                raise
        else:
            if not isinstance(result, MissingFacts):
                return result
        stopped = True
        return None

    return run
