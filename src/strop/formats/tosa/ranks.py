"""Equal ranks for the operands of elementwise operators, which TOSA requires."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import combinations

from strop.errors import ModelError
from strop.formats.tosa.types import TosaType, element_of, shape_constant
from strop.ir import Graph, Node, Quantization, Shape, TensorType, Value
from strop.ir.dims import is_static

BINARY = (
    "add sub mul intdiv int_div div pow maximum minimum equal greater greater_equal arithmetic_right_shift "
    "bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor logical_left_shift logical_right_shift"
)
OPERANDS = {f"tosa.{name}": 2 for name in BINARY.split()} | {"tosa.select": 3}  # how many of them broadcast


@dataclass(frozen=True)
class Broadcasting:
    """How an operator broadcasts: over how many operands (`None`: all), with `reshape(x, result)` in its format."""

    count: int | None
    reshape: Callable[[Value, Value], Node]


def leading_ones(types: Sequence[TensorType]) -> list[int]:
    """How many axes each operand lacks. Raises `ModelError` if the shapes do not broadcast."""
    if not all(type.ranked for type in types):
        return [0] * len(types)
    for first, second in combinations([type.shape for type in types], 2):
        if any(a != b and 1 not in (a, b) and is_static((a, b)) for a, b in zip(first[::-1], second[::-1])):
            raise ModelError(f"shapes {list(first)} and {list(second)} do not broadcast")
    return [max(len(other.shape) for other in types) - len(type.shape) for type in types]


def reshape_target(shape: Shape) -> list[int]:
    """The shape as a reshape takes it, with -1 for a size that varies."""
    if sum(not isinstance(dim, int) for dim in shape) > 1:
        raise ModelError(f"cannot reshape to {list(shape)}, in which more than one size varies")
    return [dim if isinstance(dim, int) else -1 for dim in shape]


def _reshape(x: Value, result: Value) -> Node:
    return Node("tosa.reshape", [x, shape_constant(reshape_target(result.shape))], [result])


TOSA = {op: Broadcasting(count, _reshape) for op, count in OPERANDS.items()}


def equalize_ranks(graph: Graph, operators: Mapping[str, Broadcasting] = TOSA) -> Graph:
    """A copy of the graph in which operands of lower rank are reshaped, with 1s in front."""
    copies: dict[Value, Value] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        inputs = [copies.get(value, value) for value in node.inputs]
        if rule := operators.get(node.op):
            try:
                for i, missing in enumerate(leading_ones([value.type for value in inputs[: rule.count]])):
                    if missing:
                        lower, inputs[i] = inputs[i], _raised(inputs[i], missing)
                        nodes += [rule.reshape(lower, inputs[i])] if lower.data is None else []
            except ModelError as error:
                raise ModelError(f"{node}: {error}") from None
        inner = {name: equalize_ranks(attr, operators) for name, attr in node.attrs.items() if isinstance(attr, Graph)}
        copies.update({value: copy(value) for value in node.outputs})
        nodes.append(replace(node, inputs=inputs, outputs=[copies[x] for x in node.outputs], attrs=node.attrs | inner))
    entries = {name: equalize_ranks(replace(entry, entries={}), operators) for name, entry in graph.entries.items()}
    return replace(graph, nodes=nodes, outputs=[copies.get(value, value) for value in graph.outputs], entries=entries)


def _raised(x: Value, missing: int) -> Value:
    shape, marks = (1,) * missing + x.shape, x.quantization
    if marks and not marks.per_tensor:
        marks = Quantization(marks.scale, marks.zero_point, marks.axis % x.rank + missing)
    raised = (
        TosaType(element_of(x.type), shape, marks)
        if isinstance(x.type, TosaType)
        else TensorType(x.dtype, shape, marks)
    )
    return Value(raised, data=None if x.data is None else x.data[(None,) * missing])
