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
from strop.runtime.plan import MissingFacts, Plan, Shapes

UNBOUND = Refusal("no plan has run yet")
_shape_of = np.ndarray.shape.__get__


class Plans(Protocol):
    dropped: int  # how many plans have been forgotten, to stay within the limits

    def plan(self, facts: Facts, cause: Callable[[], str]) -> Plan:
        """The plan for these facts. `cause` tells why a call needs them."""


class Dispatcher:
    """Runs the calls of one stream. `last_call` is the bound call that served last."""

    def __init__(self, declared: Declared, plans: Plans, state: State, last_plan: Plan | None = None) -> None:
        self.declared, self.plans, self.last_plan = declared, plans, last_plan
        self.calls = Calls(state)
        self.last_call: Call = UNBOUND
        self._dropped = plans.dropped

    def run(self, inputs: Sequence[Any], out: Out = ()) -> list[np.ndarray]:
        """The outputs for inputs in any form. `out` has an array or `None` for each output, or is empty."""
        if (outputs := self._run_bound(inputs, out)) is not None:
            return outputs
        arrays = arrange(self.declared.inputs, inputs)
        if (outputs := self._run_bound(arrays, out)) is not None:
            return outputs
        shapes = tuple(map(_shape_of, arrays))
        if (batch := self.declared.single_runs(shapes)) > 1:
            return deliver(self.declared.outputs, self._run_singles(arrays, batch), out)
        return deliver(self.declared.outputs, self._search(arrays, shapes, out), out)

    def _run_bound(self, inputs: Sequence[Any], out: Out) -> list[np.ndarray] | None:
        """Try the call that is bound to these shapes, or else bind the last plan to them."""
        try:
            shapes = tuple(map(_shape_of, inputs))
        except TypeError:  # not arrays
            return None
        key = (shapes, "out") if out else shapes
        if (call := self.calls.get(key)) is None:
            self.calls.put(key, call := self._bind_last_plan(shapes, bool(out)), CALLS_KEPT)
        outputs = call(*inputs, *out)
        if outputs is not None and not out:
            self.last_call = call
        return outputs

    def _bind_last_plan(self, shapes: Shapes, into: bool) -> Call:
        if (plan := self.last_plan) is None or len(shapes) != len(plan.inputs):
            return UNBOUND
        try:
            sizes = plan.read_sizes(shapes)
            if self.declared.is_usual(sizes):
                return Refusal("the usual sizes have a faster plan")
            return self.calls.bind(plan, sizes, into)
        except (IndexError, ModelError):  # the search will say what is wrong
            return Refusal("the shapes do not suit the last plan")

    def _search(self, arrays: list[np.ndarray], shapes: Shapes, out: Out) -> list[np.ndarray]:
        """Run the most general plan; while one asks for facts, pin them and run the next."""
        facts, missing = self.declared.first_facts(arrays), None
        from_data = False
        while True:
            plan = self.plans.plan(facts, partial(self.declared.cause, facts, missing))
            will_finish = not (from_data or plan.may_stop or plan.needs) and plan.accepts(plan.read_sizes(shapes))
            if will_finish and (outputs := self._bind(plan, shapes, out)(*arrays, *out)) is not None:
                return outputs
            result = plan.run(arrays, shapes, self.calls)
            if not isinstance(result, MissingFacts):
                if from_data:
                    self._keep(shapes, out, Refusal("the data decide which plan runs"))
                elif plan.may_stop:  # only now, so that no work is done twice and a loop's capacity is known
                    self._bind(plan, shapes, out)
                return result
            missing, facts = result, facts.pinning(result.values)
            from_data = from_data or missing.from_data

    def _bind(self, plan: Plan, shapes: Shapes, out: Out) -> Call:
        """Bind the plan that the search has found, and start from it at new sizes if it is the best for those."""
        call = self.calls.bind(plan, plan.read_sizes(shapes), bool(out))
        self._keep(shapes, out, call)
        if not (self.declared.fixed_batch or Mode.CAUTIOUS in plan.facts or self.declared.is_usual(plan.facts.sizes)):
            self.last_plan = plan
        return call

    def _keep(self, shapes: Shapes, out: Out, call: Call) -> None:
        if self._dropped != self.plans.dropped:  # nothing here may keep a forgotten plan alive
            self._dropped, self.last_call, self.last_plan = self.plans.dropped, UNBOUND, None
            self.calls.clear()
        key = (shapes, "out") if out else shapes
        if isinstance(call, Refusal) and call != self.calls.get(key):
            _log_refusal(shapes, call)
        self.calls.put(key, call, CALLS_KEPT)
        if not out:
            self.last_call = call

    def _run_singles(self, arrays: list[np.ndarray], batch: int) -> list[np.ndarray]:
        problem = f"the model is made for a batch of 1, and cannot run {batch}"
        if self.declared.stateful:
            raise InputError(f"{problem}: it keeps state; use `copy` for another stream")
        results = [self.run([array[i : i + 1] for array in arrays]) for i in range(batch)]
        for spec, outputs in zip(self.declared.outputs, zip(*results)):
            if {output.shape for output in outputs} != {(1, *outputs[0].shape[1:])}:
                raise InputError(f"{problem}: the node that gives {spec.name!r} leaves it no batch axis")
        return [np.concatenate(outputs) for outputs in zip(*results)]


def _log_refusal(shapes: Shapes, refusal: Refusal) -> None:
    if logging := sys.modules.get("logging"):  # if nothing has imported it, nothing listens
        logging.getLogger("strop").debug("Each call with the shapes %s takes a search: %s", shapes, refusal.reason)
