"""Sequences and optionals. They exist only while a graph is lowered: a sequence is a Python list of tensors, so its
length and any position in it specialise the model, and an optional is its element or `Nothing`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import define, dims, ints
from strop.ir import UNKNOWN, Graph, Value
from strop.operators import primitives as p
from strop.operators import shapes
from strop.operators.replay import call

container_operator = partial(define, widen=False, containers=True)


class TensorList(Value):
    def __init__(self, items: Iterable[Value]) -> None:
        super().__init__(UNKNOWN, "sequence")
        self.items = list(items)


class Nothing(Value):
    def __init__(self) -> None:
        super().__init__(UNKNOWN, "empty optional")


def _items(sequence: Value) -> list[Value]:
    if not isinstance(sequence, TensorList):
        raise ModelError(f"expected a sequence, not {sequence}")
    return list(sequence.items)


def _position(position: Value | None, length: int, last: int) -> int:
    (index,) = [last] if position is None else ints(position)
    if not (-length <= index <= last and last >= 0):
        raise ModelError(f"position {index} is outside a sequence of {length}")
    return index + length if index < 0 else index


@container_operator
def Identity(x: Value) -> Value:
    return x


@container_operator
def Optional(x: Value | None = None, *, type: str = "") -> Value:
    return Nothing() if x is None else x


@container_operator
def OptionalHasElement(x: Value | None = None) -> Value:
    return p.constant(x is not None and not isinstance(x, Nothing))


@container_operator
def OptionalGetElement(x: Value) -> Value:
    if isinstance(x, Nothing):
        raise ModelError("the optional is empty")
    return x


@container_operator
def SequenceEmpty(*, dtype: int = 1) -> Value:
    return TensorList([])


@container_operator
def SequenceConstruct(*items: Value) -> Value:
    return TensorList(items)


@container_operator
def SequenceLength(sequence: Value) -> Value:
    return p.constant(len(_items(sequence)), np.int64)


@container_operator
def SequenceAt(sequence: Value, position: Value) -> Value:
    items = _items(sequence)
    return items[_position(position, len(items), len(items) - 1)]


@container_operator
def SequenceInsert(sequence: Value, item: Value, position: Value | None = None) -> Value:
    items = _items(sequence)
    items.insert(_position(position, len(items), len(items)), item)
    return TensorList(items)


@container_operator
def SequenceErase(sequence: Value, position: Value | None = None) -> Value:
    items = _items(sequence)
    del items[_position(position, len(items), len(items) - 1)]
    return TensorList(items)


@container_operator
def ConcatFromSequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    return (shapes.stack if new_axis else p.concat)(_items(sequence), axis)


@container_operator
def SplitToSequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    length = x.shape[p.axis_of(axis, x.rank)]
    sizes: Any = [1] if split is None else dims(split)
    if split is None or split.rank == 0:
        if sizes[0] < 1:
            raise ModelError(f"cannot split into parts of {sizes[0]}")
        sizes = [min(int(sizes[0]), int(length) - start) for start in range(0, length, sizes[0])]
    parts = shapes.split(x, sizes, axis)
    return TensorList(parts if keepdims or split is not None else [shapes.squeeze(part, [axis]) for part in parts])


@container_operator
def SequenceMap(*inputs: Value, body: Graph, captured: int) -> list[Value]:
    length = len(_items(inputs[0]))
    mapped = [isinstance(x, TensorList) and i < len(inputs) - captured for i, x in enumerate(inputs)]
    columns = [_items(x) if each else [x] * length for x, each in zip(inputs, mapped)]
    rows = [call(body, row) for row in zip(*columns, strict=True)]
    return [TensorList(row[i] for row in rows) for i in range(len(body.outputs))]
