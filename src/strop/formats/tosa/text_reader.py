"""MLIR text to a graph."""

from __future__ import annotations

from collections import ChainMap
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.tosa.legacy import upgrade
from strop.formats.tosa.schema import REGIONS
from strop.formats.tosa.syntax import Block, Operation, Parser
from strop.formats.tosa.types import TosaType
from strop.ir import Graph, Node, Value, Variable, symbol
from strop.operators.primitives.control import close

CONSTANTS = ("tosa.const", "tosa.const_shape", "arith.constant")


def read_text(text: str) -> Graph:
    """The function called `main`, or else the first. The others become its entries."""
    parser = Parser(text)
    reader, functions = _Reader(parser), {}
    operations = list(parser.program().walk())
    for op in operations:
        if op.name == "tosa.variable":
            reader.declare(op)
    for op in operations:
        if op.name == "func" and op.regions:
            graph = reader.function(op)
            functions[graph.name] = graph
    if not functions:
        parser.expected("a function")
    main = functions.pop("main" if "main" in functions else next(iter(functions)))
    main.entries = functions
    return main


class _Reader:
    def __init__(self, parser: Parser) -> None:
        self.parser = parser
        self.variables: dict[str, Variable] = {}

    def declare(self, op: Operation) -> None:
        with self.parser.located(op.position):
            name = str(op.attrs.get("sym_name", op.attrs.get("name")))
            if "initial_value" in op.attrs:
                self.variables[name] = Variable(name, op.attrs["initial_value"].data.copy())
                return
            type = op.attrs["type"]
            type = TosaType(type, op.attrs["var_shape"].data) if isinstance(type, str) else type
            self.variables[name] = Variable(name, np.zeros(type.shape, type.dtype))

    def function(self, op: Operation) -> Graph:
        graph = self.block(op.regions[0], ChainMap(), op)
        with self.parser.located(op.position):
            graph.name = str(op.attrs["sym_name"])
            _name(graph.inputs, op.attrs, "arg_attrs", "inputs")
            _name(graph.outputs, op.attrs, "res_attrs", "outputs")
        for i, value in enumerate(graph.inputs):
            if isinstance(value.type, TosaType):
                shape = [
                    dim if isinstance(dim, int) else symbol(f"d{i}_{axis}") for axis, dim in enumerate(value.shape)
                ]
                value.type = TosaType(value.type.element, shape, value.quantization, value.type.ranked)
        return graph

    def block(self, block: Block, outer: ChainMap[str, Value], owner: Operation) -> Graph:
        """The block as a graph, which may still use values from outside."""
        if not block.operations or block.operations[-1].name not in ("return", "tosa.yield"):
            self.parser.fail(f"a block of {owner.name} must end with return or tosa.yield", owner.position)
        scope = outer.new_child({name: Value(type, name[1:]) for name, type in block.arguments})
        graph = Graph(list(scope.maps[0].values()), [], [])
        for op in block.operations[:-1]:
            if op.name == "tosa.variable":
                continue
            inputs, regions = self.operands(op, scope), [self.block(region, scope, op) for region in op.regions]
            outputs = [
                Value(type, name[1:]) for type, name in zip(op.result_types, op.results or ["%"] * len(op.result_types))
            ]
            with self.parser.located(op.position):
                if op.name in CONSTANTS:
                    _fill(outputs[0], op.attrs.get("values", op.attrs.get("value")))
                else:
                    graph.nodes.append(self.node(op, inputs, outputs, regions))
                if again := set(op.results) & scope.maps[0].keys():
                    raise ModelError(f"{min(again)} is defined twice")
            scope.update(zip(op.results, outputs))
        graph.outputs = self.operands(block.operations[-1], scope)
        return graph

    def operands(self, op: Operation, scope: ChainMap[str, Value]) -> list[Value]:
        for use in op.operands:
            if use.name not in scope:
                self.parser.fail(f"{use.name} is not defined", use.position)
        values = [scope[use.name] for use in op.operands]
        for use, value, written in zip(op.operands, values, op.operand_types):
            if _outline(value.type) != _outline(written.type):
                self.parser.fail(f"{use.name} is {value.type}, not {written.type}", written.start)
        return values

    def node(self, op: Operation, inputs: list[Value], outputs: list[Value], regions: list[Graph]) -> Node:
        attrs = {name: attr.data.tolist() if _is_short(attr) else attr for name, attr in op.attrs.items()}
        node = Node(op.name, inputs, list(outputs), attrs, op.results[0] if op.results else "")
        if op.name.startswith("tosa."):
            upgrade(node)
        if op.name in ("tosa.variable_read", "tosa.variable_write"):
            if (name := attrs.pop("name")) not in self.variables:
                raise ModelError(f"variable @{name} is not declared")
            node.attrs = {"variable": self.variables[name]}
        if op.name in REGIONS:
            _attach(node, regions)
        return node


def _attach(node: Node, regions: list[Graph]) -> None:
    """Make the regions subgraphs of the node: what they use from outside becomes an operand."""
    node.attrs = dict(zip(REGIONS[node.op], regions, strict=True))
    captured = close(regions)
    node.inputs += captured
    if captured and node.op == "tosa.while_loop":  # a loop can only carry them through
        regions[1].outputs += regions[1].inputs[-len(captured) :]
        node.outputs += [Value(value.type) for value in captured]


def _is_short(attr: Any) -> bool:
    """Whether it is a list of numbers written as a tensor."""
    return isinstance(attr, Value) and attr.size <= 4096


def _outline(type: Any) -> tuple[Any, ...]:
    return type.dtype, type.ranked, [dim if isinstance(dim, int) else None for dim in type.shape]


def _fill(value: Value, dense: Any) -> None:
    if not isinstance(dense, Value) or dense.data is None:
        raise ModelError("a constant needs a dense tensor as its values")
    if dense.shape != value.shape or dense.dtype.itemsize != value.dtype.itemsize:
        raise ModelError(f"the values of a {value.type} constant are {dense.type}")
    value.data = dense.data.view(value.dtype) if value.quantization else dense.data


def _name(values: list[Value], attrs: dict[str, Any], each: str, listed: str) -> None:
    """Give a function's arguments or results the names that its attributes hold."""
    for value, name in zip(values, attrs.get("tf.entry_function", {}).get(listed, "").split(",")):
        value.name = name or value.name
    for value, own in zip(values, attrs.get(each, [])):
        value.name = str(own.get("tosa.tensor_name", value.name))
