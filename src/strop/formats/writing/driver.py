"""Any graph to one format's operators: decompose it, then apply rules until no primitive is left."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from strop.errors import ModelError
from strop.formats.writing.generic import GENERIC
from strop.formats.writing.rules import Rules
from strop.ir import Graph, NeedsFacts, Node, Value
from strop.ir.dims import is_static
from strop.ir.facts import Facts
from strop.operators.primitives import NeedsCut
from strop.operators.replay import call, substitute
from strop.operators.tape import Context, Rounding, SideTable, recording
from strop.operators.tracing import as_list
from strop.passes.dequantize import expand_blocks

STATE_WRITES = ("write_state", "tosa.variable_write", "tflite.ASSIGN_VARIABLE")


class Inexpressible(ModelError):
    """A refusal that already names the format and the layer."""


@dataclass(frozen=True)
class Format:
    name: str
    prefixes: tuple[str, ...]  # of its own operators
    rules: Rules
    open_sizes: bool

    def refusal(self, what: object, layer: str = "") -> Inexpressible:
        return Inexpressible(f"{self.name} cannot express {what}{f', in layer {layer!r}' if layer else ''}")

    def decompose(self, graph: Graph, rounding: Rounding) -> Graph:
        inputs = [Value(substitute(x.type, graph.usual), x.name) for x in graph.inputs]
        for x in inputs:
            if not (x.type.ranked and (self.open_sizes or is_static(x.shape))):
                raise ModelError(f"input {x.name!r} is {x.type}; fix its shape first (strop opt --shape)")
        with recording(Context(rounding, Facts(graph.usual), has_float64=False)) as tape:
            try:
                return expand_blocks(tape.graph(inputs, call(graph, inputs)))
            except (NeedsFacts, NeedsCut) as error:
                near = f", at or after layer {tape.nodes[-1].name!r}" if tape.nodes else ""
                raise self.refusal(
                    f"a rank, a type or a size that only a run decides{near}; "
                    "if the inputs' shapes settle it, save strop.load(model, shapes=...)"
                ) from error

    def rewrite(self, graph: Graph) -> Graph:
        """A graph of primitives in this format's operators. Run-time checks are dropped."""
        return Rewrite(self, graph).run()


class Rewrite:
    """One graph being rewritten. Its primitives stay as they are, so rules can look at their neighbours."""

    def __init__(self, format: Format, graph: Graph) -> None:
        self.format, self.graph = format, graph
        self.users = graph.users()
        self.users.update({x: [] for x in graph.outputs})  # an output is never fused away
        self.sizes = {node.attrs["name"]: node.inputs[0] for node in graph.nodes if node.op == "bind"}
        self.replaced: dict[Value, Value] = {}
        self.nodes: list[Node] = []
        self.problems: dict[Node, ModelError] = {}

    def run(self) -> Graph:
        self._add(self.graph.nodes)
        outputs = [self.replaced.get(x, x) for x in self.graph.outputs]
        for node in self.nodes:
            node.inputs = [self.replaced.get(x, x) for x in node.inputs]
        nodes = needed_nodes(self.nodes, outputs)
        # Only now is a primitive without a rule an error, since the rule for a later one may have taken it in.
        for node in nodes:
            if problem := self.problems.get(node):
                raise problem if isinstance(problem, Inexpressible) else self.format.refusal(problem, node.name)
        return Graph(self.graph.inputs, outputs, nodes)

    def _add(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op.startswith(self.format.prefixes):
                self.nodes.append(node)
            elif not (node.outputs and node.output in self.replaced):
                self._replace(node)

    def _replace(self, node: Node) -> None:
        try:
            with recording(Context(layer=node.name, tables={_CALLER: [self]})) as tape:
                found = self._first_rule(node)
        except (ModelError, NeedsFacts) as error:
            self.problems[node] = error if isinstance(error, ModelError) else ModelError(f"a {node.op} that {error}")
            self.nodes.append(node)
            return
        self._add(needed_nodes(tape.nodes, found.values()))
        self.replaced.update({old: self.replaced.get(new, new) for old, new in found.items()})

    def _first_rule(self, node: Node) -> dict[Value, Value]:
        if not (self.format.open_sizes or all(is_static(x.shape) for x in (*node.inputs, *node.outputs))):
            raise ModelError("a shape that depends on the contents of a tensor")
        for rule in (*self.format.rules.get(node.op, ()), *GENERIC.get(node.op, ())):
            if (found := rule(node, *node.inputs)) is not None:
                return found if isinstance(found, dict) else dict(zip(node.outputs, as_list(found), strict=True))
        raise ModelError(f"{node.op} of {', '.join(str(x.type) for x in node.inputs)}")


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """As `live_nodes`, but the one effect that counts is a write of state, in whichever format."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or any(each.op in STATE_WRITES for each in Graph([], [], [node]).walk()):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]


_CALLER = SideTable(list[Rewrite])


def rewriting() -> Rewrite:
    """For a rule: the rewrite that called it."""
    return _CALLER.get()[0]


def translated(x: Value) -> Value:
    """For a rule: what stands for an earlier value in the format's operators."""
    return rewriting().replaced.get(x, x)


def only_user(x: Value) -> Node | None:
    users = rewriting().users.get(x, [])
    return users[0] if len(users) == 1 else None
