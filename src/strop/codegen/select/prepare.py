"""Put a graph in the form that one target's kernels take.

Contractions become `kernel` nodes. Their padding, operand conversion and weight packing are ordinary nodes, which fold
where they are constant and otherwise fuse with their neighbours. The reference device can run the result.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from strop.codegen.contractions import METHODS, Choice, choose, winograd
from strop.codegen.contractions.operands import WHOLE_FLOATS
from strop.codegen.contractions.problem import Problem, Window
from strop.codegen.select.attention import fuse_attention
from strop.codegen.select.block_weights import read_blocks
from strop.codegen.select.padding import pad_once, slide_window
from strop.errors import InputError
from strop.ir import Graph, Node, Value, check_graph
from strop.ir.dims import estimate, product, symbols_of
from strop.kernels.trees.traversal import trees
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.passes import PASSES, simplify
from strop.passes.exactness import delicate_values
from strop.passes.expansion import expand_all
from strop.passes.layout import ALIASES
from strop.passes.rewrite import Rule, is_elementwise, made_by, rewrite
from strop.settings import DEFAULT, Settings
from strop.simd.target import Target

TABLE_ROWS = 1024  # a table that decision trees read is often long, and then worth sharing among threads
SEQUENCE = 64  # the length that code is tuned for where it varies


def prepare(graph: Graph, target: Target, settings: Settings = DEFAULT) -> tuple[Graph, list[Choice]]:
    """The graph, simplified and with its kernels chosen, and what they were chosen from."""
    known = [*PASSES, *METHODS, "attention", "bands"]
    if unknown := [name for name in (*settings.force, *settings.skip) if name.partition("/")[0] not in known]:
        raise InputError(f"no pass or method is called {unknown[0]!r}; there are {', '.join(known)}")
    graph = read_blocks(graph, target, settings)
    graph = fuse_attention(graph, target, settings, typical_sizes(graph))
    chooser = _Chooser(target, settings, typical_sizes(graph), _extends_a_cache(graph))
    prepared = _packing_early(expand_all(rewrite(simplify(graph, settings), chooser.rule)))
    check_graph(prepared)
    return prepared, chooser.choices


def typical_sizes(graph: Graph, sequence: int = SEQUENCE) -> dict[str, int]:
    """Guess sizes from each symbol's name and place: a batch of 1, an image side, a sequence, or a long vector."""
    sizes = {"#count": 4}
    for value in graph.inputs:
        for axis, dim in enumerate(value.shape):
            guess = 1 << 16 if value.rank == 1 else 1 if axis == 0 else 320 if value.rank == 4 else sequence
            for name in symbols_of([dim]):
                sizes[name] = 1 if "batch" in name.lower() else min(sizes.get(name, guess), guess)
    rows = symbols_of(node.output.shape[0] for node in graph.nodes if node.op == "forest")
    return sizes | dict.fromkeys(rows & sizes.keys(), TABLE_ROWS)


def _extends_a_cache(graph: Graph) -> bool:
    """Whether it adds to an input of keys or values, [batch, heads, length, depth], as each step of a decoder does."""
    caches = {x for x in graph.inputs if x.rank == 4 and symbols_of(x.shape[2:3]) and not symbols_of(x.shape[3:])}
    for node in graph.nodes:
        if node.inputs and node.inputs[0] in caches:
            if node.op == "scatter" or (node.op == "concat" and node.attrs["axis"] == 2):
                return True
            caches.update(node.outputs if node.op in ("reshape", "cast") else ())
    return False


@dataclass
class _Chooser:
    target: Target
    settings: Settings
    typical: Mapping[str, int]
    decodes: bool
    choices: list[Choice] = field(default_factory=list)

    def rule(self, graph: Graph) -> Rule:
        return partial(self._rule, graph.users(), delicate_values(graph))

    def _rule(
        self, users: dict[Value, list[Node]], delicate: set[Value], node: Node, inputs: list[Value]
    ) -> Value | None:
        if node.op == "forest":
            return trees(self.target, inputs[0], node.attrs["forest"])
        if node.op not in ("contract", "convolve"):
            return _rule(node, inputs)
        (x, weights), type = inputs, node.output.type
        if 0 in (x.size, weights.size):
            return p.full(type.shape, 0, type.dtype)
        window = Window(*[node.attrs[name] for name in Window._fields]) if node.op == "convolve" else None
        macs = type.size * (product(weights.shape[1:]) if window else x.shape[-1])
        traits = {"delicate": node.output in delicate, "owns_x": len(users[node.inputs[0]]) == 1}
        traits["decodes"] = self.decodes
        problem = Problem(x, weights, window, type, macs, self.target, self.settings, self.typical, **traits)
        result, choice = choose(problem, node.name)
        self.choices.append(choice)
        return result


def _packing_early(graph: Graph) -> Graph:
    """Pack run-time weights as soon as they exist, so that doing so does not cut a chain of bands."""
    early: set[Node | None] = set()
    for node in reversed(graph.nodes):
        if node.op == "measure":  # nothing may pass the node that defines a size
            return graph
        if node.op == "store" or node in early:
            early.update([node, *[made_by(x, *ALIASES, "pad", "cast") for x in node.inputs]])
    times: dict[Node | None, int] = {}
    for i, node in enumerate(graph.nodes):
        times[node] = max(times.get(x.producer, -1) for x in node.inputs) if node in early else i
    return replace(graph, nodes=sorted(graph.nodes, key=times.__getitem__))


def _rule(node: Node, inputs: list[Value]) -> Value | None:
    attrs = node.attrs
    if node.op in ("window", "scan", "sort", "scatter") and inputs[0].dtype == np.float16:
        wide = [p.cast(x, np.float32) if x.dtype == np.float16 else x for x in inputs]
        return p.cast(
            slide_window(*wide, **attrs) if node.op == "window" else apply(node.op, *wide, **attrs), node.output.dtype
        )
    if is_elementwise(node) and (fused := winograd.before_crop(node, inputs)) is not None:
        return fused
    match node.op:
        case "window":
            return slide_window(*inputs, **attrs)
        case "cast" if node.output.dtype == np.float32:
            return _stay_in_floats(inputs[0])
        case "add" if node.output.dtype == np.int32 and inputs[0].shape == node.output.shape:
            return _with_bias(*inputs)
        case "reduce" if node.output.dtype == bool:  # as bytes, which fill vector registers as they fill memory
            return p.cast(apply("reduce", p.cast(inputs[0], np.uint8), **attrs), bool)
        case "pad":
            return pad_once(inputs[0], inputs[1], attrs["pads"])
    return None


# (total + correction) - more + bias -> (total + (correction + bias)) - more, so that sums start from both
def _with_bias(x: Value, bias: Value) -> Value | None:
    node = made_by(x, "add", "sub")
    if not node or bias.data is None or bias.size > estimate(x.shape[-1] if x.rank else 1):
        return None
    first, second = node.inputs
    if node.op == "add":
        return (
            first + (second + bias)
            if (kernel := made_by(first, "kernel")) and "macs" in kernel.attrs and second.data is not None
            else None
        )
    biased = _with_bias(first, bias) if first.op == "add" else None
    return None if biased is None else biased - second


# float(whole(total) + bias) -> total + float(bias), where that is exact
def _stay_in_floats(x: Value) -> Value | None:
    addition = made_by(x, "add")
    summed, bias = (addition.inputs[0], addition.inputs[1].data) if addition else (x, np.zeros((), x.dtype))
    whole = made_by(summed, "whole")
    if (
        not whole
        or bias is None
        or np.abs(bias.astype(float)).max() + whole.inputs[0].producer.attrs["bound"] >= WHOLE_FLOATS
    ):
        return None
    return whole.inputs[0] + bias.astype(np.float32)
