"""The way from a call to its code. There are three steps, each slower than the one before it.

Take a model with the inputs `a[n]` and `b[m]`, which it adds. Its first plan has the guard `n == m`.

    call     what happens
    3, 3     The search reads n = m = 3, which that plan accepts. The plan is bound to those sizes and kept under the
             inputs' shapes. `Model.run` will try this call first the next time.
    5, 5     That call declines, and the table has none for these shapes. The last plan accepts the sizes and is bound
             again: no search, and no compiling.
    3, 3     The table has the call.
    4, 1     The last plan's guard fails. The search runs that plan, which answers that m = 1 must be pinned. The plan
             for this fact, in which `b` broadcasts, is found or compiled, and is bound.

The table and the last plan are only guesses: a bound call checks its arguments, and a plan its sizes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from strop.devices.protocol import Call, State
from strop.errors import InputError, ModelError
from strop.ir.facts import Facts, Mode
from strop.runtime.binding import Out, arrange, deliver
from strop.runtime.calls import CALLS_KEPT, Calls, Refusal
from strop.runtime.declared import Declared
from strop.runtime.plan import MissingFacts, Plan

UNBOUND = Refusal("no plan has run yet")


class Plans(Protocol):
    dropped: int  # how many plans have been forgotten, to stay within the limits

    def plan(self, facts: Facts, cause: Callable[[], str]) -> Plan:
        """The plan for these facts. `cause` tells why a call needs them."""


class Dispatcher:
    """Runs the calls of one stream. `last_call` is the bound call that served last."""

    def __init__(self, declared: Declared, plans: Plans, state: State) -> None:
        self.declared, self.plans, self.calls = declared, plans, Calls(state)
        self.last_call: Call = UNBOUND
        self._last_plan: Plan | None = None
        self._telling = declared.telling_inputs  # their shapes are a call's key; a decoder has dozens of others
        self._dropped = plans.dropped

    def follow(self, other: Dispatcher) -> None:
        """Start from the plan that another stream used last."""
        self._last_plan, self._telling, self._dropped = other._last_plan, other._telling, other._dropped

    def run(self, inputs: Sequence[Any], out: Out = (), arranged: bool = False) -> list[np.ndarray]:
        """The outputs for inputs in any form. `out` has an array or `None` for each output, or is empty."""
        if (key := self._key(inputs, out)) is not None:
            if (call := self.calls.get(key)) is None:
                self.calls.put(key, call := self._bind_last_plan(inputs, bool(out)), CALLS_KEPT)
            if (outputs := call(*inputs, *out) if out else call(*inputs)) is not None:
                if not out:
                    self.last_call = call
                return outputs
        if not arranged:
            return self.run(arrange(self.declared.inputs, inputs), out, arranged=True)
        batch = self.declared.single_runs(inputs)
        outputs = self._run_singles(inputs, batch) if batch > 1 else self._search(inputs, out)
        return deliver(self.declared.outputs, outputs, out)

    def _key(self, inputs: Sequence[Any], out: Out) -> tuple[Any, ...] | None:
        """Where the table keeps the call for these inputs; `None` if they are not yet one array for each."""
        if len(inputs) != len(self.declared.inputs):
            return None
        key: tuple[Any, ...] = ("out",) if out else ()
        for position in self._telling:
            if type(array := inputs[position]) is not np.ndarray:
                return None
            key += (array.shape,)
        return key

    def _bind_last_plan(self, inputs: Sequence[np.ndarray], into: bool) -> Call:
        if (plan := self._last_plan) is None:
            return UNBOUND
        try:
            sizes = plan.read_sizes(inputs)
            if self.declared.is_usual(sizes):
                return Refusal("the usual sizes have a faster plan")
            return self.calls.bind(plan, sizes, into)
        except (IndexError, ModelError):  # the search will say what is wrong
            return Refusal("the shapes do not suit the last plan")

    def _search(self, arrays: Sequence[np.ndarray], out: Out) -> list[np.ndarray]:
        """Run the most general plan; while one asks for facts, pin them and run the next."""
        facts, missing, from_data = self.declared.first_facts(arrays), None, False
        if facts.shapes:
            self._telling = sorted({*self._telling, *facts.shapes})
        while True:
            plan = self.plans.plan(facts, partial(self.declared.cause, facts, missing))
            will_finish = not (from_data or plan.may_stop or plan.needs) and plan.accepts(plan.read_sizes(arrays))
            if will_finish and (outputs := self._bind(plan, arrays, out)(*arrays, *out)) is not None:
                return outputs
            result = plan.run(arrays, self.calls)
            if not isinstance(result, MissingFacts):
                break
            missing, facts = result, facts.pinning(result.values)
            from_data = from_data or missing.from_data
        if from_data:
            self._keep(arrays, out, Refusal("the data decide which plan runs"))
        elif plan.may_stop:  # only now, so that no work is done twice and a loop's capacity is known
            self._bind(plan, arrays, out)
        return result

    def _bind(self, plan: Plan, arrays: Sequence[np.ndarray], out: Out) -> Call:
        """Bind the plan that the search has found, and start from it at new sizes if it is the best for those."""
        call = self.calls.bind(plan, plan.read_sizes(arrays), bool(out))
        self._keep(arrays, out, call)
        if not (self.declared.fixed_batch or Mode.CAUTIOUS in plan.facts or self.declared.is_usual(plan.facts.sizes)):
            self._last_plan = plan
        return call

    def _keep(self, arrays: Sequence[np.ndarray], out: Out, call: Call) -> None:
        if self._dropped != self.plans.dropped:  # nothing here may keep a forgotten plan alive
            self._dropped, self.last_call, self._last_plan = self.plans.dropped, UNBOUND, None
            self.calls.clear()
        key = self._key(arrays, out)
        if isinstance(call, Refusal) and call != self.calls.get(key):
            _log_refusal(arrays, call)
        self.calls.put(key, call, CALLS_KEPT)
        if not out:
            self.last_call = call

    def _run_singles(self, arrays: Sequence[np.ndarray], batch: int) -> list[np.ndarray]:
        problem = f"the model is made for a batch of 1, and cannot run {batch}"
        if self.declared.stateful:
            raise InputError(f"{problem}: it keeps state; use `copy` for another stream")
        results = [self.run([array[i : i + 1] for array in arrays]) for i in range(batch)]
        for spec, outputs in zip(self.declared.outputs, zip(*results)):
            if {output.shape for output in outputs} != {(1, *outputs[0].shape[1:])}:
                raise InputError(f"{problem}: the node that gives {spec.name!r} leaves it no batch axis")
        return [np.concatenate(outputs) for outputs in zip(*results)]


def _log_refusal(arrays: Sequence[np.ndarray], refusal: Refusal) -> None:
    if logging := sys.modules.get("logging"):  # if nothing has imported it, nothing listens
        shapes = [array.shape for array in arrays]
        logging.getLogger("strop").debug("Each call with the shapes %s takes a search: %s", shapes, refusal.reason)
