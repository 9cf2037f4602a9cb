"""What a model declares of its inputs, and from that the facts with which the search for a call's plan begins.

Take a file that declares `x[batch, n]` and `y[n]`, and names 1 as the usual size of `batch`.

    shapes of x and y    the first facts
    (2, 5), (5,)         None: the most general plan may do
    (1, 5), (5,)         batch = 1, since the usual sizes have a faster plan
    (2, 0), (0,)         n = 0, since code takes an open axis to hold something
    (2, 5), (7,)         y has the shape [input1[0]]: a symbol of its own, since it is not `n` after all

A plan that needs more says so when it runs (`Plan.run`).
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from strop.ir import Expr, Shape, symbol
from strop.ir.dims import bounds, symbols_of
from strop.ir.facts import Contents, Fact, Facts, InputShape, Mode
from strop.ir.names import DataName
from strop.runtime.binding import Spec, batch_of, check_shape
from strop.runtime.plan import MissingFacts
from strop.runtime.summary import Summary


class Declared:
    """`inputs` are the summary's, or others that the user has asked for with `shapes=`."""

    stateful = False  # known once there is a plan

    def __init__(self, summary: Summary, inputs: list[Spec]) -> None:
        self.inputs, self.outputs = inputs, summary.outputs
        self.fixed_batch = summary.metadata.get("fixed_batch", False)  # its reshapes fix the batch at 1
        self.facts = Facts(shapes={i: new.shape for i, new in enumerate(inputs) if new is not summary.inputs[i]})
        self.usual = _usual_sizes(inputs, summary.usual)
        self.telling_inputs = _telling_inputs(inputs)
        self._file_sizes = summary.usual

    def is_usual(self, sizes: Mapping[str, Any]) -> bool:
        return bool(self.usual) and self.usual.items() <= sizes.items()

    def single_runs(self, arrays: Sequence[np.ndarray]) -> int:
        """Into how many calls these inputs must be split, for a model that is made for a batch of 1."""
        if self.fixed_batch or all(spec.shape[:1] == (1,) for spec in self.inputs):
            return batch_of(self.inputs, [array.shape for array in arrays], self._file_sizes)
        return 1

    def first_facts(self, arrays: Sequence[np.ndarray]) -> Facts:
        """What the inputs' shapes alone show must be pinned. Shapes that cannot be right are an `InputError`."""
        sizes: dict[str, int] = {}
        renamed: dict[tuple[Expr, int], Expr] = {}  # for axes that the file wrongly names alike
        pins: dict[Fact, Any] = {}
        for i, (spec, array) in enumerate(zip(self.inputs, arrays)):
            check_shape(spec, array)
            shape = list(spec.shape) if spec.ranked else [_own_symbol(i, axis) for axis in range(array.ndim)]
            for axis, (dim, size) in enumerate(zip(shape, array.shape)):
                if not isinstance(dim, Expr):
                    continue
                if sizes.setdefault(dim.text, size) != size:
                    shape[axis] = dim = renamed.setdefault((dim, size), _own_symbol(i, axis))
                if size == 0 and bounds(dim)[0] > 0:
                    pins[dim.text] = 0
            if not spec.ranked or tuple(shape) != spec.shape:
                pins[InputShape(i)] = tuple(shape)
        if self.is_usual(sizes):
            pins.update(self.usual.items())
        return self.facts.pinning(pins) if pins else self.facts

    def cause(self, facts: Facts, missing: MissingFacts | None) -> str:
        """Why a call needs the plan for `facts`, in words. `missing` has the last of them, if a plan asked for it."""
        shapes = [facts.shapes.get(i, spec.shape) for i, spec in enumerate(self.inputs)]
        if missing:
            values = ", ".join(_describe(fact, value) for fact, value in missing.values.items())
            node = f" at node {missing.node!r}" if missing.node else ""
            return f"{_listed(self._inputs_with(missing.origins, shapes))}{node}: the code depends on {values}"
        if empty := {name for name, size in facts.sizes.items() if size == 0}:
            return f"{_listed(self._inputs_with(empty, shapes))}: an axis is empty"
        if renamed := [spec.name for spec, shape in zip(self.inputs, shapes) if shape != spec.shape]:
            return f"{_listed(renamed)}: its axes are not as the file declares them"
        varying = [spec.name for spec in self.inputs if symbols_of(spec.shape)]
        return f"{_listed(varying)}: its sizes are not those compiled for at load"

    def _inputs_with(self, facts: Collection[Fact], shapes: Sequence[Shape]) -> list[str]:
        """The names of the inputs whose contents or sizes are among the facts."""
        return [
            spec.name
            for i, spec in enumerate(self.inputs)
            if Contents(i) in facts or any(name in facts for name in symbols_of(shapes[i]))
        ]


def _usual_sizes(specs: Sequence[Spec], declared: Mapping[str, int]) -> dict[str, int]:
    """The sizes that get a faster plan of their own: those that the file declares for its open axes.

    A converter writes 1 where it knows none. That is likely for a batch, but an image of one pixel may not even run.
    """
    if any(declared.get(name) == 1 for name in symbols_of(dim for spec in specs for dim in spec.shape[1:])):
        return {}
    names = symbols_of(dim for spec in specs for dim in spec.shape)
    return {name: size for name, size in declared.items() if name in names}


def _telling_inputs(specs: Sequence[Spec]) -> list[int]:
    """The positions of the inputs that are first to have some symbol. Their shapes imply those of the others."""
    first: dict[str, int] = {}
    for position, spec in enumerate(specs):
        for name in symbols_of(spec.shape):
            first.setdefault(name, position)
    return sorted(set(first.values()))


def _own_symbol(position: int, axis: int) -> Expr:
    return symbol(f"input{position}[{axis}]")


def _listed(names: Sequence[str]) -> str:
    if not names:
        return "the call"
    listed = ", ".join(map(repr, names[:3]))
    if len(names) > 3:
        listed += f" and {len(names) - 3} more"
    return f"inputs {listed}" if len(names) > 1 else f"input {listed}"


def _describe(fact: Fact, value: Any) -> str:
    if isinstance(fact, Mode):
        return fact.value
    text = np.array2string(np.asarray(value), threshold=8)
    names = fact.symbols if isinstance(fact, Expr) else [fact]
    if any(isinstance(name, Contents | DataName) for name in names):  # these names mean nothing to a user
        return f"the value {text}"
    return f"{fact} = {text}"
