"""An exported program as a model: weights are constants, changed buffers are state, and sizes are checked."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.builder import Body, Builder, Declared, Tensor
from strop.formats.aten.conditions import Size, linear_form
from strop.ir import Graph, Node, TensorType, Value, Variable


@dataclass(frozen=True)
class Input:
    """`sizes` are numbers, or SymPy's `srepr` of expressions; an integer input has one, itself.

    A parameter, a buffer or a constant has `data`, and its name in the module as `target`.
    """

    declared: Declared
    sizes: Sequence[int | str]
    data: np.ndarray | None = None
    target: str | None = None


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Any]  # an `Input`, or the value at which an argument was fixed
    writes: Sequence[str | None]  # for each result, the tensor that it replaces, or `None` for an output
    ranges: Mapping[str, tuple[int | None, ...]]  # the least and greatest value of each symbol
    guards: Sequence[str]  # further conditions on sizes, as Python expressions


def build_program(signature: Signature, body: Body) -> Graph:
    builder = Builder()
    operands: list[Any] = []
    stored: dict[str, tuple[Tensor, Value]] = {}
    sizes: list[Size] = []
    for each in signature.inputs:
        if not isinstance(each, Input):
            operands.append(each)
        elif each.data is None:
            operands.append(builder.input(_with_symbols(each, len(builder.inputs), sizes)))
        else:
            operands.append(tensor := builder.constant(each.declared, each.data))
            stored[str(each.target)] = tensor, tensor.value
    inputs = [value for _, value in builder.inputs]
    limits = {
        "sizes": [tuple(each) for each in sizes],
        "ranges": dict(signature.ranges),
        "guards": _guards_by_name(signature),
    }
    if sizes:
        builder.nodes.append(Node("aten.require", inputs, [], limits))
    outputs = []
    for result, target in zip(body.build(builder, operands), signature.writes, strict=True):
        if target is None:
            outputs += [] if result is None else [result]
        elif target in stored:
            builder.write(stored[target][0], builder.read(result))
        else:
            raise ModelError(f"it changes its input {target!r} in place; have it work on a clone, and return that")
    graph = builder.finish(outputs)
    for target, (tensor, initial) in stored.items():
        if tensor.written:
            _keep_as_state(graph, target, initial, tensor.value)
    graph.outputs = [_named(builder, value, f"output{i}") for i, value in enumerate(graph.outputs)]
    return graph


def _guards_by_name(signature: Signature) -> list[str]:
    """A strict export refers to inputs by their positions, among which the fixed ones count."""
    given = [each for each in signature.inputs if not isinstance(each, Input) or each.data is None]
    texts = [f"L[{each.declared.name!r}]" if isinstance(each, Input) else repr(each) for each in given]
    return [re.sub(r"L\['flat_args'\]\[(\d+)\]", lambda found: texts[int(found[1])], each) for each in signature.guards]


def _with_symbols(given: Input, position: int, sizes: list[Size]) -> Declared:
    """Each axis that varies gets a symbol: PyTorch's, or its own if PyTorch derives it from another."""
    shape: list[int | str] = []
    for axis, text in enumerate(given.sizes):
        if isinstance(text, int):
            shape.append(text)
            continue
        name, factor, offset = linear_form(text)
        sizes.append(Size(position, None if given.declared.scalar else axis, name, factor, offset))
        shape.append(name if (factor, offset) == (1, 0) else f"{given.declared.name}_{axis}")
    if given.declared.scalar:
        return given.declared
    return replace(given.declared, type=TensorType(given.declared.type.dtype, shape))


def _keep_as_state(graph: Graph, name: str, initial: Value, final: Value) -> None:
    assert initial.data is not None
    attrs = {"variable": Variable(name, initial.data)}
    initial.data = None
    graph.nodes.insert(0, Node("read_state", [], [initial], attrs))
    graph.nodes.append(Node("aten.write_state", [final], [], attrs))


def _named(builder: Builder, value: Value, name: str) -> Value:
    """An output of its own, since inputs, constants and inner tensors keep their names."""
    result = builder.emit("aten.alias.default", [value], value.type)
    result.name = name
    return result
