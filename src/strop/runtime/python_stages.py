"""The steps of a plan that run in Python, and a short way through a plan that has some."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Expr, TensorType
from strop.ir.dims import evaluate
from strop.runtime.binding import is_text
from strop.runtime.plan import Nothing, Plan

if TYPE_CHECKING:
    from strop.devices.protocol import State

Call = Callable[..., list[np.ndarray] | None]


@dataclass
class HostCall:
    """A Python function as a program. One of strop's own is cacheable, and gives a function `at` each set of sizes."""

    name: str
    function: Any
    types: list[TensorType]

    @property
    def cacheable(self) -> bool:
        return getattr(self.function, "cacheable", False)

    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        results = (self.function.at(sizes) if self.cacheable else self.function)(*inputs)
        results = results if isinstance(results, list | tuple) else [results]
        arrays = [np.array(result, type.dtype, order="C") for result, type in zip(results, self.types)]
        wanted = [[evaluate(dim, sizes) for dim in type.shape] for type in self.types]
        fits = len(results) == len(wanted) and all(
            array.ndim == len(shape) and all(isinstance(dim, Expr) or dim == n for dim, n in zip(shape, array.shape))
            for array, shape in zip(arrays, wanted)
        )
        if not fits:
            raise ModelError(f"{self.name}: returned shapes {[list(a.shape) for a in arrays]}, not {wanted}")
        return arrays


def chained(plan: Plan, arrays: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> Call | None:
    """A call that takes inputs like `arrays` through every stage, if their shapes decide all that the stages need."""
    stages = [stage for stage in plan.stages if not isinstance(stage.program, Nothing)]
    programs: list[Any] = [stage.program for stage in stages]
    if (
        plan.stateful
        or not plan.cacheable
        or any(stage.binds or stage.measures or plan.failed_guard(stage, sizes) for stage in plan.stages)
        or not all(len(each.types) == 1 if isinstance(each, HostCall) else hasattr(each, "bind") for each in programs)
    ):
        return None
    calls = [_bound(each, sizes) if isinstance(each, HostCall) else each.bind(sizes, state) for each in programs]
    steps = [(call, stage.inputs) for call, stage in zip(calls, stages)]
    # Generated code checks its own inputs.
    checked = stages[0].inputs if stages and not isinstance(programs[0], HostCall) else ()
    unchecked = [(i, x.shape, x.dtype) for i, x in enumerate(arrays) if i not in checked]
    count, outputs = len(arrays), plan.outputs

    def run(*inputs: Any) -> list[np.ndarray] | None:
        if len(inputs) != count:
            return None
        for i, shape, dtype in unchecked:
            x = inputs[i]
            if (
                type(x) is not np.ndarray
                or x.shape != shape
                or x.dtype != dtype
                or (dtype.hasobject and not is_text(x))
            ):
                return None
        slots = list(inputs)
        get = slots.__getitem__
        for call, places in steps:
            if (results := call(*map(get, places))) is None:
                return None
            slots += results
        return list(map(get, outputs))

    return run


def _bound(call: HostCall, sizes: Mapping[str, int]) -> Call:
    function, dtype = call.function.at(sizes), call.types[0].dtype
    if isinstance(call.function.op, str):  # a primitive may give a view or a scalar
        return lambda *inputs: [np.array(function(*inputs), dtype, order="C")]
    return lambda *inputs: [function(*inputs)]
