"""Subgraphs and variables."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from strop.errors import ModelError
from strop.formats.tflite.operators.registry import builtin
from strop.formats.tflite.records import VARIABLE
from strop.ir import Graph, Node, Value, Variable
from strop.operators import primitives as p
from strop.operators.registry import decomposition
from strop.operators.replay import call
from strop.operators.tape import SideTable, current
from strop.operators.tensors.loops import while_loop


@builtin("IF")
def if_(node: Node, condition: Value, *inputs: Value) -> list[Value]:
    first, second = node.attrs["then_subgraph"], node.attrs["else_subgraph"]
    return p.cond(condition, partial(call, first, inputs, 0), partial(call, second, inputs, 1))


@builtin("STABLEHLO_CASE")
def case(node: Node, index: Value, *inputs: Value) -> list[Value]:
    """Run the branch that `index` names. An index out of range takes the last branch."""
    branches, index = node.subgraphs, p.reshape(index, ())
    index = p.where(index < 0, len(branches) - 1, index)

    def among(low: int, high: int) -> list[Value]:
        if high - low <= 1:
            return call(branches[low], inputs, low)
        middle = (low + high) // 2
        return p.cond(index < middle, partial(among, low, middle), partial(among, middle, high))

    return among(0, len(branches))


@builtin("STABLEHLO_COMPOSITE")
def composite(node: Node, *inputs: Value) -> list[Value]:
    return call(node.attrs["decomposition_subgraph"], inputs)


@builtin("WHILE")
def while_(node: Node, *inputs: Value) -> list[Value]:
    test: Graph = node.attrs["cond_subgraph"]
    body: Graph = node.attrs["body_subgraph"]
    if not len(inputs) == len(body.inputs) == len(body.outputs) or len(test.outputs) != 1:
        raise ModelError(f"its body must take and give {len(inputs)} tensors, and its condition give one")
    # What the body hands on untouched stays outside the loop, where weights and variable handles are still constants.
    changing = [i for i in range(len(inputs)) if body.outputs[i] is not body.inputs[i]]
    fixed = [i for i in range(len(inputs)) if body.outputs[i] is body.inputs[i]]

    def in_order(values: tuple[Value, ...]) -> list[Value]:
        placed = dict(zip(changing + fixed, values))
        return [placed[i] for i in range(len(placed))]

    def step(*values: Value) -> list[Value]:
        results = call(body, in_order(values), 1)
        return [*call(test, results), *[results[i] for i in changing]]

    kept = [inputs[i] for i in fixed]
    return in_order((*while_loop(call(test, inputs)[0], step, [inputs[i] for i in changing], kept), *kept))


@dataclass
class _Resources:
    """The resource variables of one lowering. A handle is a constant: the position of the variable's name."""

    names: list[str] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    initialising: bool = False
    initialisers: set[Graph] = field(default_factory=set)

    def name(self, handle: Value) -> str:
        if handle.data is None:
            raise ModelError("which variable it uses is decided only as the model runs, which is not supported")
        return self.names[handle.data.item()]

    def variable(self, handle: Value, like: Value) -> Variable:
        """The variable that a handle names. One that nothing initialises starts as zeros."""
        name = self.name(handle)
        if name not in self.variables:
            self.variables[name] = Variable(name, np.zeros([int(dim) for dim in like.shape], like.dtype))
        return self.variables[name]


RESOURCES = SideTable(_Resources)


@builtin("VAR_HANDLE")
def var_handle(node: Node) -> Value:
    names, name = RESOURCES.get().names, f"{node.attrs['container'] or ''}/{node.attrs['shared_name'] or ''}"
    if name not in names:
        names.append(name)
    return p.constant(names.index(name), np.int32)


@builtin("READ_VARIABLE")
def read_variable(node: Node, handle: Value) -> Value:
    variable = RESOURCES.get().variable(handle, node.output)
    return p.constant(variable.initial) if RESOURCES.get().initialising else p.read_state(variable)


@builtin("ASSIGN_VARIABLE")
def assign_variable(node: Node, handle: Value, x: Value) -> None:
    resources = RESOURCES.get()
    if not resources.initialising:
        p.write_state(resources.variable(handle, x), x)
    elif x.data is None:
        raise ModelError("a variable's first value must be a constant")
    else:
        resources.variables[resources.name(handle)] = Variable(resources.name(handle), x.data)


@builtin("CALL_ONCE")
def call_once(node: Node) -> None:
    """Run an initialising subgraph at compile time.

    What the subgraph assigns becomes the variables' first values, so a run has nothing to test.
    """
    resources, context, graph = RESOURCES.get(), current().context, node.attrs["init_subgraph"]
    if graph not in resources.initialisers:
        resources.initialisers.add(graph)
        outer = resources.initialising, context.folds_all
        resources.initialising = context.folds_all = True
        try:
            call(graph, [])
        finally:
            resources.initialising, context.folds_all = outer


@decomposition(VARIABLE)
def variable_tensor(node: Node, _: Value) -> Value:
    return p.read_state(node.attrs["variables"][0])
