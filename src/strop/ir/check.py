"""The structural checker, which holds for a graph as read and after every pass."""

from __future__ import annotations

from strop import limits
from strop.errors import ModelError
from strop.ir.dims import Expr
from strop.ir.graph import Graph, Value
from strop.ir.types import TensorType


def check_graph(graph: Graph) -> None:
    """Raise `ModelError` unless each value is defined once, before its use, with a sound type."""
    _check(graph, 0, set())


def check_type(type: TensorType, what: object) -> None:
    if len(type.shape) > limits.max_rank:
        raise ModelError(f"{what} has rank {len(type.shape)}; strop.limits.max_rank is {limits.max_rank}")
    size = type.dtype.itemsize
    for dim in type.shape:
        if not isinstance(dim, Expr):
            if dim < 0:
                raise ModelError(f"{what} has a negative dimension: {type}")
            size *= dim or 1
    if size > limits.max_tensor_bytes:
        raise ModelError(f"{what} is {type}, over strop.limits.max_tensor_bytes ({limits.max_tensor_bytes})")


def check_count(nodes: int) -> None:
    if nodes > limits.max_nodes:
        raise ModelError(f"the model has more nodes than strop.limits.max_nodes ({limits.max_nodes})")


def check_arena(size: int) -> None:
    if size > limits.max_arena_bytes:
        raise ModelError(f"needs {size} bytes to work in, over strop.limits.max_arena_bytes ({limits.max_arena_bytes})")


def _check(graph: Graph, depth: int, checked: set[Graph]) -> None:
    if depth > limits.max_nesting:
        raise ModelError(f"subgraphs nest deeper than strop.limits.max_nesting ({limits.max_nesting})")
    check_count(len(graph.nodes))
    defined: set[Value] = set()

    def define(value: Value, where: object) -> None:
        if value in defined:
            raise ModelError(f"{where}: tensor {value.name!r} is written twice")
        check_type(value.type, f"tensor {value.name!r}")
        defined.add(value)

    def use(value: Value, where: object) -> None:
        if value.data is None and value not in defined:
            raise ModelError(f"{where}: tensor {value.name!r} is read before anything writes it")
        if value.data is not None and (value.data.shape, value.data.dtype) != (value.shape, value.dtype):
            raise ModelError(f"{where}: the data of constant {value.name!r} is not {value.type}")

    for value in graph.inputs:
        define(value, "graph input")
    for node in graph.nodes:
        for value in node.inputs:
            if value is not None:
                use(value, node)
        for subgraph in node.subgraphs:
            if subgraph not in checked:
                _check(subgraph, depth + 1, checked)
        for value in node.outputs:
            define(value, node)
    for value in graph.outputs:
        use(value, "graph output")
    checked.add(graph)
