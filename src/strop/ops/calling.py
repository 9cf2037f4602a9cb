"""One graph inside another, so that a model and its pre- and post-processing compile as one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from strop.errors import ModelError
from strop.ir import Dim, Expr, Graph, NeedsFacts, Node, TensorType, Value, symbol
from strop.ir.dims import symbols_of
from strop.ir.names import DataName
from strop.operators import primitives as p
from strop.operators import replay
from strop.operators.numbers.promotion import as_operand
from strop.operators.registry import decomposition
from strop.operators.replay import substitute
from strop.operators.tape import assume_equal, current, is_recording
from strop.ops.record import explained, rehearse, unique_name
from strop.ops.tensors import Tensor
from strop.runtime.model import Model, load


def call(model: Graph | Model, *inputs: Tensor) -> list[Tensor]:
    """The outputs of a graph or a loaded model. In a traced function, each call has state of its own."""
    if not isinstance(model, Graph | Model):
        raise ModelError(f"ops.call: expected a Graph or what strop.load gives, not a {type(model).__name__}")
    if not is_recording():
        return (model if isinstance(model, Model) else load(model)).run(*inputs)
    graph = model.graph if isinstance(model, Model) else model
    if len(inputs) != len(graph.inputs):
        raise ModelError(f"ops.call: expected the inputs {[x.name for x in graph.inputs]}, got {len(inputs)}")
    scope = unique_name("call")
    with explained("call"):
        values = [_passed(x, spec) for x, spec in zip(inputs, model.inputs)]
        node = Node("ops.call", values, [], {"graph": graph, "scope": scope})
        try:
            lowered = rehearse(node)
        except NeedsFacts:  # only a run can tell, so the file's word on the outputs has to do
            lowered = None
    if lowered and _can_inline(graph, values, lowered):
        return _inline(graph, values, [x.type for x in lowered.outputs])
    known = symbols_of(dim for x in values for dim in x.shape) if lowered else set()
    types = [_with_own_symbols(x, known, f"{scope}_{i}") for i, x in enumerate((lowered or graph).outputs)]
    node = Node(node.op, values, [Value(type) for type in types], node.attrs, graph.name)
    current().append(node)
    return list(node.outputs)


def _passed(item: Any, spec: Any) -> Value:
    x = as_operand(item, spec.dtype)
    problem = f"input {spec.name!r}: expected {spec.type} {spec.quantization or ''}".strip() + f", got {x.type}"
    if x.dtype != spec.dtype or (spec.quantization and x.quantization not in (None, spec.quantization)):
        raise ModelError(f"{problem}; convert it with {'ops.quantize' if spec.quantization else 'ops.cast'}")
    if spec.type.ranked:
        for dim, wanted in zip((x.rank, *x.shape), (len(spec.shape), *spec.shape)):
            if not isinstance(wanted, Expr):
                assume_equal(dim, wanted, problem)
    return x


def _sizes(declared: Sequence[Value], actual: Sequence[Value]) -> dict[str, Dim]:
    """What the symbols in the declared shapes stand for."""
    pairs = [pair for old, new in zip(declared, actual) for pair in zip(old.shape, new.shape)]
    return {dim.name: size for dim, size in pairs if isinstance(dim, Expr) and dim.name}


def _with_own_symbols(x: Value, known: set[str], prefix: str) -> TensorType:
    """The type of an output, with a new symbol for each size that the caller's symbols do not settle."""
    if not x.type.ranked:
        raise ModelError(f"ops.call: the rank of output {x.name!r} is known only at run time")
    shape = [dim if symbols_of([dim]) <= known else symbol(f"{prefix}_{i}", 0) for i, dim in enumerate(x.shape)]
    return TensorType(x.dtype, shape, x.quantization)


def _can_inline(graph: Graph, inputs: Sequence[Value], lowered: Graph) -> bool:
    """Whether copies of the nodes mean the same: they have no state or bodies, and the inputs settle every size."""
    if any(node.op in ("read_state", "write_state", "bind", "host") for node in lowered.walk()):
        return False
    sizes = _sizes(graph.inputs, inputs)
    fits = all(substitute(old.shape, sizes) == new.shape for old, new in zip(graph.inputs, inputs))
    return fits and not any(node.subgraphs for node in graph.nodes)


def _inline(graph: Graph, inputs: Sequence[Value], types: Sequence[TensorType]) -> list[Value]:
    """Copy the nodes themselves, so that partitioning and writers see each one."""
    sizes, inferred = _sizes(graph.inputs, inputs), dict(zip(graph.outputs, types))
    values = {old: p.annotate(new, old.quantization) for old, new in zip(graph.inputs, inputs)}
    for node in graph.nodes:
        values.update({x: Value(inferred.get(x) or substitute(x.type, sizes)) for x in node.outputs})
        operands, results = ([values.get(x, x) for x in xs] for xs in (node.inputs, node.outputs))
        attrs = {name: substitute(attr, sizes) for name, attr in node.attrs.items()}
        current().append(Node(node.op, operands, results, attrs, node.name))
    return [values.get(x, x) for x in graph.outputs]


@decomposition("ops.call")
def _call(node: Node, *inputs: Value) -> list[Value]:
    tape, graph = current(), node.attrs["graph"]
    context, start = tape.context, len(tape.nodes)
    facts, tables = context.facts, context.tables
    # The graph may use the names of the caller's symbols for something else.
    from_data: dict[str, Dim] = {name: size for name, size in facts.sizes.items() if isinstance(name, DataName)}
    context.facts, context.tables = replace(facts, sizes={**from_data, **_sizes(graph.inputs, inputs)}), {}
    try:
        results = replay.call(graph, inputs)
    finally:
        context.facts, context.tables = facts, tables
    for inner in Graph([], [], tape.nodes[start:]).walk():
        if variable := inner.attrs.get("variable"):
            inner.attrs["variable"] = replace(variable, name=f"{node.attrs['scope']}/{variable.name}")
    # Later nodes speak of the outputs' sizes by the symbols that `call` gave them.
    sizes = _sizes(node.outputs, results)
    context.facts = facts.pinning({name: size for name, size in sizes.items() if name.startswith(node.attrs["scope"])})
    return results
