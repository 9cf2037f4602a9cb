"""Leave the padding of a batch out of every layer, where the graph shows that it cannot reach an output.

The tokens that matter are packed end to end, and the layers run on those. No input has to be known as the mask, since
each place at which tokens mix says, as the model runs, which ones it needs:

| Where | It needs |
|---|---|
| Attention | The keys whose bias is within `HIDDEN` of the highest that some query sees |
| A product with something that the inputs alone decide, as in mean pooling | The tokens at which that is not 0 |
| A slice, as of the first token | Those tokens |

If anything else reads across tokens, or an output has them all, what comes before it is computed whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from strop.codegen.select import attention
from strop.codegen.select.chooser import Chooser
from strop.codegen.select.packing import Packing
from strop.ir import Dim, Graph, Node, Shape, Value
from strop.ir.dims import product
from strop.ir.inner import inner_symbols
from strop.kernels.attention import Attention
from strop.kernels.attention.packed import PackedAttention
from strop.operators import primitives as p
from strop.operators.registry import PRIMITIVES
from strop.operators.tape import recording
from strop.passes.masked_outputs import HIDDEN
from strop.passes.rows import Reads, Rows, rows_read
from strop.passes.selection import Selector, Want, Wants, find_wants, select_early

NAME = "attention/packed"
NAMES = [NAME]


def select(graph: Graph, chooser: Chooser) -> Graph:
    settings = chooser.settings
    if settings.skips(NAME) or chooser.workload.decodes or not _may_gain(graph, settings.skip_padding):
        return graph
    trial = replace(chooser, settings=replace(settings, skip=(*settings.skip, "attention/int16")), choices=[])
    fused = attention.select(graph, trial)
    first = next(filter(_is_masked_attention, fused.nodes), None)
    if first is None:
        return graph
    batch = _Batch(fused, first.inputs[1].shape[0], first.inputs[1].shape[2], settings.skip_padding)
    wants = find_wants(fused, batch.wanted_by, batch.reads_of)
    packed = {node.name for node in wants.nodes if node.op == "kernel"}
    if not packed:
        return graph
    for choice in trial.choices:
        cycles = {NAME: choice.cycles[choice.chosen], **choice.cycles}
        chooser.choices.append(replace(choice, cycles=cycles, chosen=NAME) if choice.layer in packed else choice)
    return select_early(_with_packed_tokens(batch, wants))


def _may_gain(graph: Graph, skip_padding: bool) -> bool:
    """A quick look, for an input like a mask, and for no output with all its tokens."""
    masks = {x.shape for x in graph.inputs if x.rank == 2 and x.shape[1] != 1}
    return bool(masks) and (skip_padding or not any(x.rank > 2 and x.shape[:2] in masks for x in graph.outputs))


def _is_masked_attention(node: Node) -> bool:
    kernel = node.attrs.get("kernel")
    return type(kernel) is Attention and kernel.scoring.biased and node.output.rank == 4 and node.inputs[3].data is None


class _Batch:
    """What the nodes of a graph want of the tokens of `count` sequences of this `length`."""

    def __init__(self, graph: Graph, count: Dim, length: Dim, skip_padding: bool) -> None:
        self.graph, self.count, self.length, self.skip_padding = graph, count, length, skip_padding
        self.early = _cheap_values(graph)

    def tokens_of(self, x: Value, axis: int = 1) -> Want | None:
        """If it has the sequences first, and their tokens along this axis."""
        fits = x.rank > axis and (x.shape[0], x.shape[axis]) == (self.count, self.length) and x not in self.early
        return Want(self, Rows.along(x.shape, 0, axis)) if fits and self.length != 1 else None

    def reads_of(self, node: Node, rows: Rows) -> Reads | None:
        if node.op != "kernel":
            return rows_read(node, rows)
        queries, keys = self.tokens_of(node.inputs[0], 2), self._masked_keys(node)
        if not (queries and keys) or rows != Rows.along(node.output.shape, 0, 1):
            return None
        return [queries.rows, keys.rows, keys.rows, *[None] * len(node.inputs[3:])]

    def wanted_by(self, node: Node) -> Sequence[Want | None] | None:
        if keys := self._masked_keys(node):
            return [None, keys, keys, *[None] * len(node.inputs[3:])]
        if self.mask_of(node) is not None:
            return [self.tokens_of(x) if x.shape == node.output.shape else None for x in node.inputs]
        if (axis := self.sliced_axis(node)) is not None:
            return [Want(self, Rows.along(node.inputs[0].shape, *range(axis + 1)))]
        return [self.tokens_of(node.inputs[0])] if self.finds_range(node) else None

    def sliced_axis(self, node: Node) -> int | None:
        """The axis of tokens, if the node takes one token of each sequence."""
        shape = node.inputs[0].shape if node.op == "slice" else ()
        for axis, size in enumerate(shape):
            if node.output.shape[axis] == 1 != size and (product(shape[:axis]), size) == (self.count, self.length):
                return axis
        return None

    def mask_of(self, node: Node) -> Value | None:
        """The factor that is 0, or the condition that is false, where the node reads nothing of its other operand."""
        if node.op not in ("mul", "where") or not self.tokens_of(node.output):
            return None
        if node.op == "where" and node.inputs[2] not in self.early:
            return None
        candidates = node.inputs if node.op == "mul" else node.inputs[:1]
        masks = [x for x in candidates if x in self.early and x.data is None and x.rank == node.output.rank]
        return next((x for x in masks if x.shape[:2] == (self.count, self.length)), None)

    def finds_range(self, node: Node) -> bool:
        """Whether it is the extreme of a whole tensor, as in dynamic quantisation, and may pass over the padding."""
        is_extreme = node.op == "reduce" and node.attrs["kind"] in ("min", "max")
        return self.skip_padding and is_extreme and node.output.size == 1

    def _masked_keys(self, node: Node) -> Want | None:
        is_known = _is_masked_attention(node) and self.early.issuperset(node.inputs[3:])
        return self.tokens_of(node.inputs[1], 2) if is_known else None

    def needed_by(self, node: Node) -> Value | None:
        """bool that broadcasts against [sequences, tokens]; `None` if it makes do with those that others need."""
        if node.op == "kernel":
            return _keys_with_weight(*node.inputs[3:])
        if (axis := self.sliced_axis(node)) is not None:
            return p.equal(p.iota(self.length), node.attrs["starts"][axis])
        if (mask := self.mask_of(node)) is not None:
            return p.reduce(p.cast(mask, bool), "max", range(2, mask.rank), keepdims=False)
        return None


def _keys_with_weight(bias: Value, *ranges: Value) -> Value:
    positions = p.iota(bias.shape[-1])
    inside = (positions >= ranges[0]) & (positions < ranges[1]) if ranges else p.constant(True)
    peaks = p.reduce(p.where(inside, bias, -np.inf), "max", [3])
    return p.reduce(inside & ~(peaks - bias >= HIDDEN), "max", [1, 2], keepdims=False)


def _with_packed_tokens(batch: _Batch, wants: Wants) -> Graph:
    """Changes the nodes that read packed values, and gives the graph of those that are then still needed."""
    graph = batch.graph
    readers = {node: own for node, own in wants.uses.items() if any(x.producer in wants.nodes for x in node.inputs)}
    mixers = [*[node for node in wants.nodes if node.op == "kernel"], *readers]
    early = {node: None for node in graph.nodes if node.outputs and batch.early.issuperset(node.outputs)}
    with recording() as tape:
        for node in early:
            tape.append(node)
        tape.context.layer = "packed tokens"
        needs = dict.fromkeys(each for node in mixers if (each := batch.needed_by(node)) is not None)
        packing = Packing(p.broadcast_to(reduce(p.bit_or, needs), (batch.count, batch.length)))
        selector = _PackedSelector(graph, wants, packing)
        for node in (node for node in graph.nodes if node not in early):
            for i, want in enumerate(readers.get(node, ())):
                if want and (x := node.inputs[i]).producer in wants.nodes:
                    packed = selector.rows_of(x, want.rows, packing.count, packing.pack)
                    if batch.finds_range(node):
                        node.inputs[i], node.attrs = packed, {**node.attrs, "axes": _wide_axes(packed.shape)}
                    else:
                        node.inputs[i] = want.rows.restore(packed, x.shape, packing.unpack)
            tape.append(node)
        return replace(graph, nodes=tape.graph(graph.inputs, graph.outputs).nodes)


def _wide_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


class _PackedSelector(Selector):
    def __init__(self, graph: Graph, wants: Wants, packing: Packing) -> None:
        super().__init__(graph, wants)
        self.packing = packing

    def build(self, node: Node, inputs: list[Value], shape: Shape) -> Value:
        if node.op != "kernel":
            return super().build(node, inputs, shape)
        (queries, keys, values, bias, *ranges), packing, plain = inputs, self.packing, node.attrs["kernel"]
        masks = [packing.closed_up(bias), packing.segments, *map(packing.closed_up_bound, ranges)]
        kernel = PackedAttention(plain.scoring, plain.rows, plain.depth)
        return kernel(queries, keys, values, *masks, macs=node.attrs["macs"])


def _cheap_values(graph: Graph) -> set[Value]:
    """The values that follow from the inputs and the sizes with no layer between."""
    found = {*graph.inputs, *[x for node in graph.nodes for x in node.inputs if x.data is not None]}
    for node in graph.nodes:
        is_pure = node.op == "dims" or (node.op in PRIMITIVES and node.op not in ("contract", "convolve", "kernel"))
        if is_pure and found.issuperset(node.inputs) and not inner_symbols(node.output.shape):
            found.update(node.outputs)
    return found
