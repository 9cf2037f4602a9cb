"""A decoder's graph, rewritten as one step of one sequence.

    as exported:  (input_ids, attention_mask, position_ids, past...)  -> (logits[1, n, vocabulary], present...)
    as a step:    (tokens[1, n], past_length[1, seen + 1], caches...) -> (logits[vocabulary], caches...)

Only the shape of `past_length` is read. It counts one more than the tokens seen, since a symbol is at least 1; so the
prompt and every later step share their code. A cache has room for more tokens than it holds, and is written in place:

    present = Concat(past, new)   ->   cache[seen : seen + n] = new; present = cache[: seen + n]
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import UNKNOWN, Expr, Graph, Node, TensorType, Value, symbol

PAST = re.compile(r"past_key_values(\.\d+\.(?:key|value|key_value))")
PRODUCTS = {"MatMul", "MatMulInteger", "MatMulNBits", "MatMulBnb4", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
ELEMENTWISE = {"Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh"}
ROTATING = {"GroupQueryAttention", "RotaryEmbedding"}
DERIVED = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "use_cache_branch")


@dataclass(frozen=True)
class Stepped:
    """The rewrite of an exported decoder into one step. `head_size` is for files that leave it open."""

    head_size: int | None = None

    def __call__(self, graph: Graph) -> Graph:
        from strop.generation import operators  # noqa: F401
        from strop.operators.tape import live_nodes

        if graph.metadata.get("format") != "onnx":
            raise ModelError("only ONNX decoders can generate")
        step = _Step(graph, self.head_size)
        outputs = [step.logits(), *step.updated]
        metadata = graph.metadata | {"takes_chunks": _takes_chunks(graph), "rope_switch": _rope_switch(graph)}
        return replace(
            graph, inputs=step.inputs, outputs=outputs, nodes=live_nodes(step.nodes, outputs), metadata=metadata
        )


def _takes_chunks(graph: Graph) -> bool:
    """Whether several tokens can follow a cache that is not empty.

    Not in optimum's merged decoders, whose second branch was traced for one token, nor where onnxruntime-genai builds
    the mask of a MultiHeadAttention, which it does with no columns for the past.
    """
    if any(value.name == "use_cache_branch" for value in graph.inputs):
        return False
    masks = [mask for node in graph.nodes if _kind(node) == "MultiHeadAttention" for mask in node.inputs[5:6]]
    return all(mask is None for mask in masks)


def _rope_switch(graph: Graph) -> int | None:
    """The length beyond which a long-rope model takes other rotary tables: `If(Greater(length, constant))`."""
    tables = {value for node in graph.nodes if _kind(node) in ROTATING for value in node.inputs}
    for node in graph.nodes:
        if _kind(node) == "If" and tables.intersection(node.outputs):
            test: Any = node.inputs[0].producer
            if _kind(test) == "Greater" and (limit := test.inputs[1].data) is not None:
                return int(limit.item())
    return None


class _Step:
    """The step's graph as it is built. `first` has the nodes that make the exported graph's inputs."""

    def __init__(self, graph: Graph, head_size: int | None) -> None:
        self.head_size, self.results = head_size, {value.name: value for value in graph.outputs}
        tokens = Value(TensorType(np.dtype(np.int64), (1, symbol("tokens"))), "tokens")
        past_length = Value(TensorType(np.dtype(np.uint8), (1, symbol("past_length"))), "past_length")
        self.inputs = [tokens, past_length]
        self.updated: list[Value] = []
        self.first: list[Node] = []
        self.nodes = list(graph.nodes)
        for value in graph.inputs:
            if value.name in DERIVED:
                self.first.append(self.node(value.name, [], [value], dtype=value.dtype))
            elif (match := PAST.fullmatch(value.name)) and f"present{match[1]}" in self.results:
                self.cache(value, self.results[f"present{match[1]}"])
            else:
                raise ModelError(f"it is not a decoder that strop can drive: what to feed {value.name!r} is unknown")
        if not self.updated or "logits" not in self.results:
            raise ModelError("it has no cache or no logits; export it with `--task text-generation-with-past`")
        self.nodes = self.first + self.nodes

    def node(self, op: str, inputs: list[Value], outputs: list[Value], **attrs: Any) -> Node:
        return Node(f"step.{op}", [*self.inputs[:2], *inputs], outputs, attrs, outputs[0].name)

    def cache(self, past: Value, present: Value) -> None:
        axis, shape = self.layout(past)
        cache, updated = Value(TensorType(past.dtype, shape), past.name), Value(UNKNOWN, present.name)
        self.inputs.append(cache)
        writer: Any = present.producer
        if _kind(writer) == "GroupQueryAttention" and past in writer.inputs:  # which shares buffers as it is
            self.first.append(self.node("shared", [cache], [past], axis=axis))
            self.updated.append(present)
            return
        self.first.append(self.node("past", [cache], [past], axis=axis))
        self.updated.append(updated)
        if _kind(writer) == "Concat" and writer.inputs[:-1] == [past]:
            append = self.node("append", [cache, writer.inputs[1]], [updated, present], axis=axis)
            self.nodes[self.nodes.index(writer)] = append
        else:  # the graph makes a whole new cache, of which only the end is news
            self.nodes.append(self.node("keep", [cache, present], [updated], axis=axis))

    def layout(self, past: Value) -> tuple[int, list[Any]]:
        """The axis along which a cache grows, and its shape for one sequence."""
        shape: list[Any] = [1, *past.shape[1:]]
        open_axes = [axis for axis, dim in enumerate(shape) if isinstance(dim, Expr)]
        if len(open_axes) == 2 and open_axes[1] == len(shape) - 1 and self.head_size:
            shape[open_axes.pop()] = self.head_size
        if len(open_axes) != 1:
            raise ModelError(f"cannot tell how the cache {past.name!r} of {past.type} grows")
        shape[open_axes[0]] = symbol("capacity")
        return open_axes[0], shape

    def logits(self) -> Value:
        result = Value(TensorType(np.dtype(np.float32), (symbol("vocabulary"),)), "logits")
        self.nodes.append(self.node("logits", [self.last(self.results["logits"], {})], [result]))
        return result

    def last(self, value: Value, done: dict[Value, Value]) -> Value:
        """The last position of `value`, taken before the product with the vocabulary where the graph shows one."""
        if value not in done:
            writer: Any = value.producer
            if _kind(writer) in ELEMENTWISE:
                done[value] = self.again(writer, [self.last(each, done) for each in writer.inputs])
            elif _kind(writer) in PRODUCTS:
                done[value] = self.again(writer, [self.sliced(writer.inputs[0]), *writer.inputs[1:]])
            else:
                done[value] = self.sliced(value)
        return done[value]

    def again(self, node: Node, inputs: list[Value]) -> Value:
        self.nodes.append(replace(node, inputs=inputs, outputs=[Value(UNKNOWN)]))
        return self.nodes[-1].output

    def sliced(self, value: Value) -> Value:
        self.nodes.append(self.node("last", [value], [Value(UNKNOWN)]))
        return self.nodes[-1].output


def _kind(node: Node | None) -> str:
    return node.op.rpartition(".")[2] if node else ""
