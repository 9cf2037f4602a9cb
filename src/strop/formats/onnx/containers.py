"""Sequences and optionals at a model's edges, where they are Python objects.

An input is one object: a list of arrays, an array or `None`. The model is specialised on the number and the ranks of
its items, but not on their sizes. An output sequence is a vector of arrays, and an optional is one object again.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from strop.errors import InputError, ModelError
from strop.formats.onnx.operators.lists import Packed, TensorList
from strop.formats.onnx.operators.sequences import Nothing
from strop.formats.onnx.tensors import dtype_named
from strop.ir import UNKNOWN, Graph, Node, TensorType, Value
from strop.operators import primitives as p
from strop.operators.classical.objects import OBJECT, in_python
from strop.operators.registry import decomposition

CONTAINER = re.compile(r"(?=seq|optional)(?P<optional>optional\()?(?P<sequence>seq\()?(?P<item>tensor\(\w+\))\)+")
EMPTY = -1  # in place of the ranks of its items, for an empty optional


def box_containers(graph: Graph) -> None:
    """Make each input and output of `graph` that is a sequence or an optional a tensor of Python objects."""
    for i, (value, declared) in enumerate(zip(graph.inputs, graph.metadata["inputs"])):
        if attrs := _attributes(declared["type"]):
            graph.inputs[i] = Value(TensorType(np.dtype(object, metadata={"container": True}), ()), value.name)
            graph.nodes.insert(0, Node("container.unbox", [graph.inputs[i]], [value], attrs, value.name))
    for i, (value, declared) in enumerate(zip(graph.outputs, graph.metadata["outputs"])):
        if attrs := _attributes(declared["type"]):
            graph.outputs[i] = Value(UNKNOWN, value.name)
            graph.nodes.append(Node("container.box", [value], [graph.outputs[i]], attrs, value.name))


def _attributes(type: str) -> dict[str, Any]:
    found = CONTAINER.fullmatch(type)
    return {"optional": bool(found[1]), "sequence": bool(found[2]), "item": found[3]} if found else {}


@decomposition("container.unbox")
def _unbox(node: Node, box: Value) -> Value:
    dtype, is_sequence = dtype_named(node.attrs["item"]), node.attrs["sequence"]
    options = {"name": node.name, "dtype": dtype, "is_sequence": is_sequence, "is_optional": node.attrs["optional"]}
    (found,) = in_python(_ranks, [box], TensorType(np.int64, [p.unknown_size()]), **options)
    ranks = p.static(found).tolist()
    if ranks == [EMPTY]:
        return Nothing()
    types = [TensorType(dtype, [p.unknown_size() for _ in range(rank)]) for rank in ranks]
    items = in_python(_results, [box], *types, **options) if types else []
    return TensorList(items) if is_sequence else items[0]


@decomposition("container.box")
def _box(node: Node, x: Value) -> Value:
    if isinstance(x, Nothing):
        return p.constant(None, OBJECT)
    if isinstance(x, TensorList) != node.attrs["sequence"]:
        raise ModelError("the result does not have the type that the model declares")
    if not isinstance(x, TensorList):
        return in_python(_one_object, [x], TensorType(OBJECT, ()))[0]
    type = TensorType(OBJECT, [x.length])
    if not isinstance(x, Packed):
        return in_python(_vector, x.items, type)[0] if x.items else p.constant([], OBJECT)
    if x.starts is None:
        return in_python(_unstacked, [x.whole], type)[0]
    return in_python(_cut, [x.whole, x.starts], type, axis=x.form.ragged)[0]


def _ranks(box: np.ndarray, **options: Any) -> np.ndarray:
    if box.item() is None and options["is_optional"]:
        return np.array([EMPTY], np.int64)
    return np.array([item.ndim for item in _items(box, **options)], np.int64)


def _results(box: np.ndarray, **options: Any) -> np.ndarray | list[np.ndarray]:
    """The items, as a step in Python gives its results: a single one is not in a list."""
    items = _items(box, **options)
    return items[0] if len(items) == 1 else items


def _items(box: np.ndarray, name: str, dtype: np.dtype, is_sequence: bool, is_optional: bool) -> list[np.ndarray]:
    given = box.item()
    is_list = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.dtype == OBJECT)
    if (is_sequence and not is_list) or given is None:
        wanted = "a list of arrays" if is_sequence else "an array or None"
        raise InputError(f"input {name!r}: expected {wanted}, got {type(given).__name__}")
    return [_converted(item, name, dtype) for item in (given if is_sequence else [given])]


def _converted(item: Any, name: str, dtype: np.dtype) -> np.ndarray:
    """An item as a new array of `dtype`, unless that would change what its numbers mean."""
    try:
        array = np.asarray(item)
    except ValueError as error:
        raise InputError(f"input {name!r}: cannot read a {type(item).__name__} as an array: {error}") from error
    problem = f"input {name!r}: expected arrays of {dtype.name}, got {array.dtype.name}"
    if array.size and array.dtype.kind not in ("OU" if dtype == OBJECT else dtype.kind):
        raise InputError(problem)
    converted = np.array(array, dtype, order="C")
    if dtype.kind in "iu" and not np.array_equal(converted, array):
        raise InputError(f"{problem} with values outside its range")
    return converted


def _vector(*items: np.ndarray) -> np.ndarray:
    return np.fromiter((np.array(item, order="C") for item in items), OBJECT, len(items))


def _one_object(x: np.ndarray) -> np.ndarray:
    return _vector(x).reshape(())


def _unstacked(whole: np.ndarray) -> np.ndarray:
    return _vector(*[whole[i, ...] for i in range(len(whole))])


def _cut(whole: np.ndarray, starts: np.ndarray, axis: int) -> np.ndarray:
    return _vector(*np.split(whole, starts, axis)[1:-1])
