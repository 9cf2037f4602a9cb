"""`skip_padding=True`: outputs get zeros at the tokens that attention masks out, so that nothing need compute those."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from strop.ir import Graph, Node, Value
from strop.operators import primitives as p
from strop.operators.tape import recording
from strop.operators.tensors import shapes
from strop.passes.attention import Attention, attention_ending_in
from strop.passes.rows import Rows, rows_read

HIDDEN = 5000.0  # masks take off 10,000 or more, and a score that is 104 below another gets no weight in float32


def zero_padding(graph: Graph) -> Graph:
    """An output changes if its first two axes are the sequences and the tokens of a masked self-attention."""
    users = graph.users()
    with recording() as tape:
        for node in graph.nodes:
            tape.append(node)
        found = {node: attention_ending_in(node, node.inputs, users, graph.outputs) for node in graph.nodes}
        masked = {node: each for node, each in found.items() if each and _has_padding_mask(each)}
        outputs = [_zeroed(output, masked) for output in graph.outputs]
        return replace(graph, outputs=outputs, nodes=tape.graph(graph.inputs, outputs).nodes)


def _has_padding_mask(attention: Attention) -> bool:
    shape, biases = attention.masks.shape, attention.masks.biases
    return len(shape) == 4 and shape[2] == shape[3] and any(bias.data is None for bias in biases)


def _zeroed(output: Value, masked: dict[Node, Attention]) -> Value:
    if output.rank < 2 or output.shape[1] == 1 or output.dtype.kind not in "fiu":
        return output
    attention = _attention_before(output, Rows.along(output.shape, 0, 1), masked)
    if attention is None or output.shape[:2] != attention.masks.shape[::2]:
        return output
    real = _sees_itself(attention)
    zeroed = p.where(p.reshape(real, real.shape + (1,) * (output.rank - 2)), output, p.constant(0, output.dtype))
    zeroed = p.annotate(zeroed, output.quantization)
    zeroed.name = output.name
    return zeroed


def _attention_before(output: Value, rows: Rows, masked: dict[Node, Attention]) -> Attention | None:
    """One whose queries these rows are. Equal sizes alone could be chance, as with 384 tokens and 384 features."""
    pending, seen = [(output, rows)], set()
    while pending:
        value, rows = place = pending.pop()
        if place in seen or not (node := value.producer):
            continue
        seen.add(place)
        if node in masked and rows.axes[-1] == value.rank - 2:
            return masked[node]
        reads = rows_read(node, rows) or ()
        pending += [(x, own) for x, own in zip(node.inputs, reads) if own and not own.spread]
    return None


def _sees_itself(attention: Attention) -> Value:
    """bool [sequences or 1, tokens], which tells the real tokens under any pattern of windows and causality."""
    bias, length = reduce(p.add, attention.masks.biases), attention.masks.shape[-1]
    bias = p.reshape(bias, (1,) * (4 - bias.rank) + bias.shape)[:, 0]
    if 1 in bias.shape[1:]:
        return shapes.flatten(bias, 1) > -HIDDEN
    return p.take(shapes.flatten(bias, 1), p.iota(length) * (length + 1), 1) > -HIDDEN
