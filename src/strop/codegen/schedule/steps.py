"""The step that stores one value: its anchor, if it has one, and the term of everything fused into it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from strop.codegen.schedule.fuse import is_table, kernel_of
from strop.ir import Dim, Node, Shape, Value
from strop.ir.dims import bounds
from strop.kernels import terms
from strop.kernels.kernel import Kernel, Strides
from strop.kernels.loops.general import Loops
from strop.kernels.saturation import with_packs
from strop.kernels.step import Step, View
from strop.kernels.terms import Term, carrier
from strop.kernels.views import broadcast_strides, is_dense

SURVEYED = 1 << 14  # constants up to this size tell their range


class Memory(Protocol):
    fused: set[Value]

    def view(self, value: Value) -> View: ...

    def copy(self, value: Value) -> View:
        """A dense copy in the arena."""


@dataclass
class _Frame:
    """An index space in which values are read. `strides` turns strides over it into strides over the step's axes."""

    rank: int
    strides: Strides
    known: dict[Value, Term] = field(default_factory=dict)


class StepBuilder:
    """Builds the step that stores a value. The anchor's kernel lays itself out with this as its `Builder`."""

    def __init__(self, memory: Memory, value: Value, destination: View) -> None:
        self.memory, self.value = memory, value
        self.views = [destination]
        self.layers: dict[str, None] = {}
        self.step = Step(Loops(), value.shape, (), terms.total(carrier(value.dtype)))

    def build(self) -> Step:
        anchor = self._find_anchor()
        arrange = kernel.lay_out(self, anchor) if anchor and (kernel := kernel_of(anchor)) else tuple
        frame = _Frame(self.value.rank, lambda strides: (*arrange(strides), *[0] * len(self.step.inner)))
        self.views[0] = self.views[0].with_strides(frame.strides(self.views[0].strides))
        if anchor:
            self.layers[anchor.name] = None
            bound = anchor.attrs.get("bound")
            frame.known[anchor.output] = terms.total(anchor.output.dtype, bound and terms.Span(-bound, bound))
        result = with_packs(frame.known.get(self.value) or self._compute(self.value, frame))
        macs = anchor.attrs.get("macs", 0) if anchor else 0
        return replace(self.step, views=tuple(self.views), result=result, layers=tuple(self.layers), macs=macs)

    def _find_anchor(self) -> Node | None:
        pending, seen = [self.value], set()
        while pending:
            node = pending.pop().producer
            assert node
            if kernel_of(node):
                return node
            pending += [value for value in node.inputs if value in self.memory.fused and value not in seen]
            seen.update(node.inputs)
        return None

    def start(self, kernel: Kernel, space: Sequence[Dim], inner: Sequence[Dim] = ()) -> None:
        self.step = replace(self.step, kernel=kernel, space=tuple(space), inner=tuple(inner))

    def add(self, view: View, strides: Sequence[Dim]) -> None:
        self.views.append(view.with_strides(strides))

    def dense(self, value: Value, first: int = 0, slack: bool = False) -> View:
        view = self.memory.view(value)
        has_room = not slack or (view.buffer is not None and view.buffer.region == "arena")
        return view if is_dense(view, value.shape, first) and has_room else self.memory.copy(value)

    def summand(self, value: Value, strides: Strides) -> None:
        self.step = replace(self.step, summand=self._term(value, _Frame(value.rank, strides)))

    def _term(self, value: Value, frame: _Frame) -> Term:
        if value not in frame.known:
            frame.known[value] = self._compute(value, frame) if value in self.memory.fused else self._load(value, frame)
        return frame.known[value]

    def _compute(self, value: Value, frame: _Frame) -> Term:
        node = value.producer
        assert node
        if node.op == "gather":
            term = self._gather(node, frame)
        else:
            args = [self._term(operand, frame) for operand in node.inputs]
            term = terms.elementwise(node.op, args, node.inputs[-1].dtype, value.dtype)
        self.layers[node.name] = None
        return term

    def _load(self, value: Value, frame: _Frame) -> Term:
        dtype, data = carrier(value.dtype), value.data
        if data is not None and data.size == 1:
            return terms.constant(data.reshape(()).view(dtype), dtype)
        view = self.memory.view(value)
        span = terms.span_of(data.view(dtype)) if data is not None and 0 < data.size <= SURVEYED else None
        return terms.load(self._add(view, frame, value.shape), dtype, span)

    def _add(self, view: View, frame: _Frame, shape: Shape) -> int:
        self.views.append(view.with_strides(frame.strides(broadcast_strides(view.strides, shape, frame.rank))))
        return len(self.views) - 1

    def _gather(self, node: Node, frame: _Frame) -> Term:
        (x, indices), axis, shape = node.inputs, node.attrs["axis"], node.output.shape
        table = self.dense(x, x.rank)
        before, after = frame.rank - len(shape) + axis, x.rank - axis - 1
        own = _Frame(indices.rank, lambda s: frame.strides((*[0] * before, *s, *[0] * after)))
        index = self._term(indices, frame if is_table(node) else own)
        length, stride = x.shape[axis], table.strides[axis]
        small = table.buffer and bounds(table.buffer.nbytes)[1] < 2**31 and np.can_cast(index.dtype, np.int32)
        dtype = np.dtype(np.int32 if small else np.int64)
        held = terms.make("maximum", terms.cast(index, dtype), terms.constant(0, dtype))
        position = terms.make(
            "mul", terms.make("minimum", held, self._number(length - 1, dtype)), self._number(stride, dtype)
        )
        strides = (*table.strides[:axis], *[0] * indices.rank, *table.strides[axis + 1 :])
        view = self._add(table.with_strides(strides), frame, shape)
        return terms.gather(view, table.dtype, position, length if stride == 1 and isinstance(length, int) else None)

    def _number(self, dim: Dim, dtype: np.dtype) -> Term:
        if isinstance(dim, int):
            return terms.constant(dim, dtype)
        self.views.append(View(None, dtype, dim, (0,) * len(self.step.extents)))
        return terms.load(len(self.views) - 1, dtype)


def copy_step(source: View, destination: View, shape: Shape, layer: str = "") -> Step:
    return Step(Loops(), shape, (destination, source), terms.load(1, source.dtype), layers=(layer,))
