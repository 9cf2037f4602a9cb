"""Sequences and optionals. They exist only while a graph is lowered: a sequence is held as `lists` describes, and an
optional is its element or `Nothing`. What a packed sequence cannot do specialises the model on its length."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import define, dims, ints
from strop.formats.onnx.operators.lists import Form, Packed, TensorList
from strop.ir import UNKNOWN, Dim, Expr, Graph, Value
from strop.operators import primitives as p
from strop.operators.replay import call
from strop.operators.tensors import shapes

container_operator = partial(define, widen=False, containers=True)


class Nothing(Value):
    def __init__(self) -> None:
        super().__init__(UNKNOWN, "empty optional")


def _sequence(x: Value) -> TensorList:
    if not isinstance(x, TensorList):
        raise ModelError(f"expected a sequence, not {x}")
    return x


def _items(sequence: Value) -> list[Value]:
    return list(_sequence(sequence).items)


def _is(position: Value, index: Dim) -> bool:
    return (known := p.known(position)) is not None and known.item() == index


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
    return p.constant(_sequence(sequence).length, np.int64)


@container_operator
def SequenceAt(sequence: Value, position: Value) -> Value:
    twin = _sequence(sequence).twin
    if twin is not None and (twin is sequence or position.data is None):
        return twin.at(position)
    items = _items(sequence)
    return items[_position(position, len(items), len(items) - 1)]


@container_operator
def SequenceInsert(sequence: Value, item: Value, position: Value | None = None) -> Value:
    if isinstance(sequence, Packed) and (position is None or _is(position, sequence.length)):
        with suppress(p.NeedsCut):
            return sequence.appended(item)
    items = _items(sequence)
    items.insert(_position(position, len(items), len(items)), item)
    return TensorList(items)


@container_operator
def SequenceErase(sequence: Value, position: Value | None = None) -> Value:
    if isinstance(sequence, Packed) and sequence.starts is None and (position is None or _is(position, -1)):
        return Packed(sequence.form, shapes.slice_axis(sequence.whole, 0, 0, sequence.length - 1))
    items = _items(sequence)
    del items[_position(position, len(items), len(items) - 1)]
    return TensorList(items)


@container_operator
def ConcatFromSequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, Packed):
        p.check(p.constant(sequence.length, np.int64) > 0, "the sequence is empty")
        return sequence.stacked(axis) if new_axis else sequence.joined(axis)
    return (shapes.stack if new_axis else p.concat)(_items(sequence), axis)


@container_operator
def SplitToSequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    length = x.shape[p.axis_of(axis, x.rank)]
    if isinstance(length, Expr) and (split is None or (split.rank == 0 and _is(split, 1))):
        rows = shapes.moveaxis(x, axis, 0)
        rows = shapes.expand_dims(rows, p.axis_of(axis, x.rank) + 1) if keepdims or split is not None else rows
        return Packed(Form(x.dtype, rows.shape[1:]), rows)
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
