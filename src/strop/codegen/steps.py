"""The step that stores one value: its anchor, if it has one, and the term of everything fused into it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from strop.codegen.fuse import ANCHORS, is_table
from strop.codegen.views import broadcast_strides, is_dense, windows
from strop.ir import Dim, Node, Shape, Value
from strop.ir.dims import bounds, ceil_div
from strop.kernels import terms
from strop.kernels.loops import Loops
from strop.kernels.narrowing import narrowed
from strop.kernels.paired import Balance
from strop.kernels.step import Kernel, Step, View, dense_strides
from strop.kernels.terms import Term, carrier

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
    strides: Callable[[Shape], Sequence[Dim]]
    known: dict[Value, Term] = field(default_factory=dict)


class StepBuilder:
    def __init__(self, memory: Memory, value: Value, destination: View) -> None:
        self.memory, self.value = memory, value
        self.views = [destination]
        self.layers: dict[str, None] = {}
        self.step = Step(Loops(), value.shape, (), terms.total(carrier(value.dtype)))

    def build(self) -> Step:
        anchor = self._find_anchor()
        arrange = getattr(self, f"_{anchor.op}")(anchor) if anchor else tuple
        frame = _Frame(self.value.rank, lambda strides: (*arrange(strides), *[0] * len(self.step.inner)))
        self.views[0] = self.views[0].with_strides(frame.strides(self.views[0].strides))
        if anchor:
            self.layers[anchor.name] = None
            bound = anchor.attrs.get("bound")
            frame.known[anchor.output] = terms.total(anchor.output.dtype, bound and terms.Span(-bound, bound))
        result = narrowed(frame.known.get(self.value) or self._compute(self.value, frame))
        macs = anchor.attrs.get("macs", 0) if anchor else 0
        return replace(self.step, views=tuple(self.views), result=result, layers=tuple(self.layers), macs=macs)

    def _find_anchor(self) -> Node | None:
        pending, seen = [self.value], set()
        while pending:
            node = pending.pop().producer
            assert node
            if node.op in ANCHORS:
                return node
            pending += [value for value in node.inputs if value in self.memory.fused and value not in seen]
            seen.update(node.inputs)
        return None

    def _start(self, kernel: Kernel, space: Sequence[Dim], inner: Sequence[Dim]) -> None:
        self.step = replace(self.step, kernel=kernel, space=tuple(space), inner=tuple(inner))

    def _reduce(self, node: Node) -> Callable[[Shape], Shape]:
        (x,), axes = node.inputs, node.attrs["axes"]
        self._start(Loops(node.attrs["kind"]), node.output.shape, [x.shape[axis] for axis in axes])
        frame = _Frame(x.rank, lambda s: [0 if i in axes else n for i, n in enumerate(s)] + [s[axis] for axis in axes])
        self.step = replace(self.step, summand=self._term(x, frame))
        return tuple

    def _balance(self, node: Node) -> Callable[[Shape], Shape]:
        (x,) = node.inputs
        self._start(Balance(), x.shape, ())
        self.step = replace(self.step, summand=self._term(x, _Frame(x.rank, tuple)))
        return tuple

    def _window(self, node: Node) -> Callable[[Shape], Shape]:
        self._start(Loops(node.attrs["kind"]), node.output.shape, node.attrs["size"])
        frame = _Frame(4, lambda strides: windows(strides, node.attrs["strides"], node.attrs["dilations"]))
        self.step = replace(self.step, summand=self._term(node.inputs[0], frame))
        return tuple

    def _depthwise(self, node: Node) -> Callable[[Shape], Shape]:
        (x, weights), kernel = node.inputs, node.attrs["kernel"]
        self._start(kernel, node.output.shape, node.attrs["size"])
        source, packed = self._dense(x, 3), self._dense(weights, 0)
        per_vector, per_rows, per_column = dense_strides(weights.shape)[:3]
        self.views.append(source.with_strides(windows(source.strides, node.attrs["strides"], node.attrs["dilations"])))
        self.views.append(
            packed.with_strides((0, 0, 0, per_vector // kernel.lanes, per_rows // kernel.product.group, per_column))
        )
        return tuple

    def _tiles_in(self, node: Node) -> Callable[[Shape], Shape]:
        source, shape, kernel = self._dense(node.inputs[0], 3), node.output.shape, node.attrs["kernel"]
        self._start(kernel, (*shape[:5], *kernel.results, shape[7]), kernel.operands)
        *tiles, row, column, channel = _by_tile(source.strides, node)
        self.views.append(source.with_strides((*tiles, 0, 0, channel, row, column)))
        return lambda s: (*s[:5], s[5] * kernel.results[1], s[5], s[7])

    def _tiles_out(self, node: Node) -> Callable[[Shape], Shape]:
        (x,), kernel = node.inputs, node.attrs["kernel"]
        source = self._dense(x, 7)
        self._start(kernel, (*x.shape[:5], *kernel.results, x.shape[7]), kernel.operands)
        *tiles, point, _, channel = source.strides
        self.views.append(source.with_strides((*tiles, 0, 0, channel, point * kernel.operands[1], point)))
        return lambda strides: _by_tile(strides, node)

    def _matrix(self, node: Node) -> Callable[[Shape], Shape]:
        if "size" in node.attrs:
            return self._convolution(node)
        (x, *tables), kernel, shape = node.inputs, node.attrs["kernel"], node.output.shape
        group = kernel.group
        source = self._source(x, x.rank - 1 if group > 1 else x.rank, x.shape[-1], group)
        self._start(kernel.for_depth(x.shape[-1]), shape, [ceil_div(x.shape[-1], group)])
        pixels = broadcast_strides(source.strides[:-1], x.shape[:-1], len(shape) - 1)
        self.views.append(source.with_strides((*pixels, 0, source.strides[-1] if group == 1 else group)))
        for table in tables:
            packed, (per_block, _, per_step) = self._dense(table, table.rank - 5), dense_strides(table.shape)[-5:-2]
            batch = broadcast_strides(packed.strides[:-5], table.shape[:-5], len(shape) - 2)
            self.views.append(packed.with_strides((*batch, 0, per_block // kernel.block, per_step)))
        return tuple

    def _convolution(self, node: Node) -> Callable[[Shape], Shape]:
        """The space is (image, row, column, group, channel). A row of taps is one run of the depth where it can be."""
        (x, *tables), kernel, shape = node.inputs, node.attrs["kernel"], node.output.shape
        (height, width), groups, group = node.attrs["size"], tables[0].shape[0], kernel.group
        depth, channels, joined = x.shape[3] // groups, shape[3] // groups, node.attrs["joined"]
        inseparable = joined and width > 1 and (depth % group != 0 or len(tables) > 1)
        source = self._source(x, 2 if inseparable else 3, depth * width if inseparable else depth, group)
        *pixels, _, per_row, per_column = windows(source.strides, node.attrs["strides"], node.attrs["dilations"])
        columns = 1 if joined and is_dense(source, x.shape, 2) else width
        run = depth * width // columns
        steps = ceil_div(run, group)
        self._start(kernel.for_depth(run), (*shape[:3], groups, channels), (height, columns, steps))
        self.views.append(source.with_strides((*pixels, depth, 0, per_row, per_column, group)))
        for table in tables:
            per_group, per_block, per_tap, per_step = dense_strides(table.shape)[:4]
            taps = (per_tap, per_step * steps) if joined else (per_tap * width, per_tap)
            strides = (0, 0, 0, per_group, per_block // kernel.block, *taps, per_step)
            self.views.append(self._dense(table, 0).with_strides(strides))
        return lambda strides: (*strides[:3], strides[3] * channels, strides[3])

    def _dense(self, value: Value, first: int) -> View:
        view = self.memory.view(value)
        return view if is_dense(view, value.shape, first) else self.memory.copy(value)

    def _source(self, x: Value, first: int, run: Dim, group: int) -> View:
        """Integers are read in whole groups, past the end of a run, which only the arena has room for."""
        view, exact = self._dense(x, first), run % group == 0 or x.dtype.kind == "f"
        return view if exact or (view.buffer and view.buffer.region == "arena") else self.memory.copy(x)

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
        table = self._dense(x, x.rank)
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


def _by_tile(image_strides: Shape, node: Node) -> Shape:
    """Strides over the five axes of Winograd's tiles, then over a tile's rows, columns and channels."""
    image, row, column, channel = image_strides
    (height, width), (down, across) = node.attrs["sizes"], node.attrs["dilations"]
    return image, row * down * height, row, column * across * width, column, row * down, column * across, channel


def copy_step(source: View, destination: View, shape: Shape, layer: str = "") -> Step:
    return Step(Loops(), shape, (destination, source), terms.load(1, source.dtype), layers=(layer,))
