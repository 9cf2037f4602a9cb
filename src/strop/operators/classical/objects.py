"""Strings and maps: tensors of Python objects. Whatever touches one runs in Python, between regions of generated code.

Movement, `take` and `where` work on them as on numbers. The functions on arrays here are kept in the code cache with
the plans that call them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import InputError, ModelError
from strop.ir import TensorType, Value
from strop.operators import primitives as p

OBJECT = np.dtype(object)


def strings(items: Any) -> Value:
    return p.constant(np.array(items, OBJECT), OBJECT)


def in_python(function: Callable[..., Any], inputs: Sequence[Value], *types: TensorType, **options: Any) -> list[Value]:
    """Record a step that runs in Python.

    `function(*arrays, **options)`, on or to objects. It is defined at the top of a module, and has no effects.

    Its results are new arrays of exactly these types.
    """
    try:
        return p.host(partial(function, **options), inputs, types)
    except p.NeedsCut:
        raise ModelError("strings and maps cannot be used inside a loop or a branch") from None


def look_up(x: Value, keys: Sequence[str]) -> Value:
    """The int32 position of each string among `keys`, or `len(keys)`."""
    places = {key: i for i, key in enumerate(keys)}
    return in_python(_look_up, [x], TensorType(np.int32, x.shape), places=places, absent=len(keys))[0]


def pairwise(function: np.ufunc, a: Value, b: Value, dtype: DTypeLike) -> Value:
    if a.dtype != OBJECT or b.dtype != OBJECT:
        raise ModelError(f"expected two tensors of strings, not {a.type} and {b.type}")
    return in_python(_pairwise, [a, b], TensorType(dtype, p.broadcast_shapes(a.shape, b.shape)), ufunc=function)[0]


def cast(x: Value, dtype: np.dtype) -> Value:
    """A cast between strings and numbers."""
    return x if x.dtype == dtype else in_python(_cast, [x], TensorType(dtype, x.shape), dtype=dtype)[0]


def each(function: Callable[[Any], Any], x: np.ndarray, dtype: DTypeLike = OBJECT) -> np.ndarray:
    return np.fromiter(map(function, x.ravel().tolist()), dtype, x.size).reshape(x.shape)


def zipped(x: np.ndarray, labels: Sequence[Any]) -> np.ndarray:
    return np.fromiter([dict(zip(labels, row)) for row in x.tolist()], OBJECT, len(x))


def map_values(x: np.ndarray, keys: Iterable[Any], absent: Any, dtype: np.dtype) -> np.ndarray:
    given = _mapping(x)
    try:
        return np.array([[given.get(key, absent) for key in keys]], dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"the values of a map must be {dtype.name}: {error}") from error


def cast_map(x: np.ndarray, keys: range | None, own: np.dtype, dtype: np.dtype) -> np.ndarray:
    given = _mapping(x)
    if not all(isinstance(key, int | np.integer) for key in given):
        raise InputError("the keys of this map must be integers")
    wanted = sorted(given) if keys is None else keys
    values = map_values(x, wanted, "0" if own == OBJECT else 0, own)
    if dtype != OBJECT:
        return _cast(values, dtype) if own == OBJECT else values.astype(dtype)
    texts = values if own == OBJECT else each("{:f}".format, values)
    return np.where([key in given for key in wanted], texts, "0.f")  # the filler is ONNX Runtime's


def _mapping(x: np.ndarray) -> Mapping[Any, Any]:
    if not isinstance(given := x.item(), Mapping):
        raise InputError(f"expected a dict, not {given!r}")
    return given


def _look_up(x: np.ndarray, places: Mapping[str, int], absent: int) -> np.ndarray:
    return np.fromiter(map(places.get, x.ravel().tolist(), repeat(absent)), np.int32, x.size).reshape(x.shape)


def _pairwise(a: np.ndarray, b: np.ndarray, ufunc: np.ufunc) -> np.ndarray:
    return ufunc(a[None], b[None])[0, ...]  # an array, even of rank 0


def _cast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == OBJECT:
        return each(_spelled if x.dtype.kind == "f" else "{:d}".format, x)
    try:
        return each(float, x, np.float64).astype(dtype) if dtype.kind == "f" else each(_whole, x).astype(dtype)
    except (OverflowError, ValueError) as error:
        raise InputError(f"cannot read a string as {dtype.name}: {error}") from error


def _spelled(number: float) -> str:
    text = f"{number:.8g}"
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def _whole(text: str) -> int:
    return int(text.partition(".")[0])
