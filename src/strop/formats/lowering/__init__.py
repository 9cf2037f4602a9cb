"""Any graph to the operators of one format: decompose it, then apply that format's rules to each primitive."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from strop.errors import ModelError
from strop.formats.lowering.generic import GENERIC
from strop.formats.lowering.rules import Rules
from strop.ir import Graph, NeedsFacts, Node, Value
from strop.ir.dims import is_static
from strop.operators import primitives as p
from strop.operators.replay import call, substitute
from strop.operators.tape import Context, Rounding, recording

WRITES = ("write_state", "tosa.variable_write")


@dataclass(frozen=True)
class Lowering:
    """`name`, in lower case, is the prefix of the format's operators. `stored` copies a value as the file has it."""

    name: str
    rules: Rules
    stored: Callable[[Value], Value]

    def __call__(self, graph: Graph, rounding: Rounding) -> Graph:
        primitives = self.decompose(graph, rounding)
        try:
            lowered = self.lower(primitives)
        except ModelError as error:
            raise ModelError(f"{self.name} cannot express {error}") from error
        for new, old in zip(lowered.outputs, graph.outputs):
            new.name = new.name or old.name
        return lowered

    def decompose(self, graph: Graph, rounding: Rounding) -> Graph:
        inputs = [Value(substitute(value.type, graph.usual), value.name) for value in graph.inputs]
        for value in inputs:
            if not (value.type.ranked and is_static(value.shape)):
                raise ModelError(f"input {value.name!r} is {value.type}; fix its shape first (strop opt --shape)")
        with recording(Context(rounding, graph.usual)) as tape:
            try:
                return tape.graph(inputs, call(graph, inputs))
            except (NeedsFacts, p.NeedsCut) as error:
                raise ModelError(
                    f"{self.name} cannot express a shape that depends on the contents of a tensor"
                ) from error

    def lower(self, graph: Graph) -> Graph:
        """Work backwards, so that a rule which takes in the nodes before its own leaves them unused."""
        pending, needed = list(graph.nodes), set(graph.outputs)
        replaced: dict[Value, Value] = {}
        nodes: list[Node] = []
        while pending:
            node = pending.pop()
            if needed.isdisjoint(node.outputs) and not any(each.op in WRITES for each in Graph([], [], [node]).walk()):
                continue
            if node.op.startswith(f"{self.name.lower()}."):
                nodes.append(node)
                needed.update(node.inputs)
                continue
            with recording(Context(layer=node.name)) as tape:
                results = self.apply(node)
            pending += tape.nodes
            replaced.update(zip(node.outputs, results, strict=True))
            needed.update(results)
        return self.assemble(graph, nodes[::-1], replaced)

    def apply(self, node: Node) -> list[Value]:
        try:
            if not all(is_static(value.shape) for value in (*node.inputs, *node.outputs)):
                raise ModelError("a shape that depends on the contents of a tensor")
            for rule in (*self.rules.get(node.op, ()), *GENERIC.get(node.op, ())):
                if (results := rule(node, *node.inputs)) is not None:
                    return [results] if isinstance(results, Value) else results
            raise ModelError(f"{node.op} of {', '.join(str(value.type) for value in node.inputs) or 'a variable'}")
        except ModelError as error:
            raise ModelError(f"{error}, in layer {node.name!r}" if node.name else error) from error

    def assemble(self, graph: Graph, nodes: list[Node], replaced: dict[Value, Value]) -> Graph:
        values: dict[Value, Value] = {}

        def final(value: Value) -> Value:
            while value in replaced:
                value = replaced[value]
            if value not in values:
                values[value] = self.stored(value)
            return values[value]

        result = Graph(list(map(final, graph.inputs)), list(map(final, graph.outputs)), [])
        for node in nodes:
            attrs = {name: self.lower(attr) if isinstance(attr, Graph) else attr for name, attr in node.attrs.items()}
            result.nodes.append(
                Node(node.op, [*map(final, node.inputs)], [*map(final, node.outputs)], attrs, node.name)
            )
        return result
