"""Objects as plain data, and back: numbers, strings, bytes, lists, dicts and tuples, which any Python can unpickle.

A tuple is a tag and its parts. So `{"axes": (1, 2), "to": np.dtype("f4")}` becomes

    {"axes": ("tuple", [1, 2]), "to": ("dtype", "<f4")}

Arrays and the objects of `homes.STORED` are numbered as they end, and ("again", 7) repeats one. An object of a user's
own class, such as a device, is left as it is for `pickle`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from strop import homes
from strop.ir import Value

ATOMS = (type(None), bool, int, float, str, bytes)
COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
SPANS = {"slice": slice, "range": range}
USER_DEFINED = 2  # `dtype.isbuiltin` for the types of ml_dtypes


class Encoder:
    def __init__(self, array_data: Callable[[np.ndarray], Any] = np.ndarray.tobytes) -> None:
        """`array_data` gives what stands for an array's elements."""
        self._array_data = array_data
        self.has_foreign = False  # whether it has met an object that it cannot make plain
        self._numbers: dict[int, tuple[int, Any]] = {}  # by id; the object is kept so that its id stays its own

    def encode(self, item: Any) -> Any:
        kind = type(item)
        if kind in ATOMS:
            return item
        if kind is list:
            return [self.encode(each) for each in item]
        if kind is dict:
            if all(type(key) is str for key in item):
                return {key: self.encode(value) for key, value in item.items()}
            return "dict", self.encode(list(map(list, item.items())))
        if kind in COLLECTIONS.values():
            return kind.__name__, self.encode(list(item))
        if kind in SPANS.values():
            return kind.__name__, self.encode([item.start, item.stop, item.step])
        if kind in (memoryview, bytearray):
            return bytes(item)
        if item is Ellipsis:
            return ("ellipsis",)
        if isinstance(item, np.dtype):
            return self._dtype(item)
        if isinstance(item, type) and issubclass(item, np.generic):
            return "scalar type", self.encode(np.dtype(item))
        if isinstance(item, np.generic):
            return "scalar", self.encode(np.asarray(item))
        is_stored = homes.STORED.get(kind.__name__) == kind.__module__
        if is_stored and isinstance(item, str):
            return "text", kind.__name__, str(item)
        if is_stored or isinstance(item, np.ndarray):
            return self._numbered(item)
        self.has_foreign = True
        return "foreign", item

    def _dtype(self, dtype: np.dtype) -> tuple[Any, ...]:
        if dtype.metadata:  # it tells a map or a sequence from strings
            return "dtype", dtype.str, self.encode(dict(dtype.metadata))
        return "dtype", dtype.name if dtype.isbuiltin == USER_DEFINED else dtype.str

    def _numbered(self, item: Any) -> tuple[Any, ...]:
        if id(item) in self._numbers:
            return "again", self._numbers[id(item)][0]
        encoded: tuple[Any, ...]
        if isinstance(item, np.ndarray):
            data = self.encode(list(item.flat)) if item.dtype.hasobject else self._array_data(item)
            encoded = "array", self.encode(item.dtype), list(item.shape), data
        else:
            fields = {name: getattr(item, name) for name in _field_names(type(item))}  # type: ignore[arg-type]
            encoded = "object", type(item).__name__, self.encode(fields)
        self._numbers[id(item)] = len(self._numbers), item
        return encoded


class Decoder:
    def __init__(self) -> None:
        self._numbered: list[Any] = []

    def decode(self, item: Any) -> Any:
        if type(item) is list:
            return [self.decode(each) for each in item]
        if type(item) is dict:
            return {key: self.decode(value) for key, value in item.items()}
        if type(item) is not tuple:
            return item
        tag, *parts = item
        if tag == "foreign":
            return parts[0]
        if tag == "again":
            return self._numbered[parts[0]]
        result = _build(tag, *self.decode(parts))
        if tag in ("array", "object"):
            self._numbered.append(result)
        return result


@functools.cache
def _field_names(kind: type) -> list[str]:
    """The attributes that stand for an object: those that its class takes as arguments."""
    if not issubclass(kind, Value):
        return list(inspect.signature(kind).parameters)
    # A value goes without its producer, which the node restores, so that a long graph does not nest.
    return [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name != "producer"]


def _build(tag: str, *parts: Any) -> Any:
    if tag in COLLECTIONS:
        return COLLECTIONS[tag](*parts)
    if tag in SPANS:
        return SPANS[tag](*parts[0])
    builders: dict[str, Any] = {
        "dict": dict,
        "ellipsis": lambda: Ellipsis,
        "dtype": _dtype,
        "scalar type": lambda dtype: dtype.type,
        "scalar": lambda array: array[()],
        "text": lambda name, text: homes.stored_class(name)(text),
        "array": _array,
        "object": _object,
    }
    return builders[tag](*parts)


def _dtype(name: str, metadata: dict[str, Any] | None = None) -> np.dtype:
    if metadata:
        return np.dtype(name, metadata=metadata)
    if name[0].isalpha():
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def _array(dtype: np.dtype, shape: list[int], data: Any) -> np.ndarray:
    if dtype.hasobject:
        return np.fromiter(data, object, len(data)).reshape(shape)
    return np.ndarray(shape, dtype, data).copy()


def _object(name: str, fields: dict[str, Any]) -> Any:
    kind = homes.stored_class(name)
    if not issubclass(kind, Value):
        return kind(**fields)
    value = kind.__new__(kind)
    for key, field in {"producer": None, **fields}.items():
        setattr(value, key, field)
    return value
