"""Scalers, imputers, encoders and the other steps before a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice
from strop.formats.onnx.operators.ml.scores import Numbers, as_rows, listed, ml_operator
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.classical import objects
from strop.operators.classical.objects import OBJECT
from strop.operators.tensors import indexing, shapes

SMALL_KEY = 4096  # integer keys under this index a table, with no search


@ml_operator
def ArrayFeatureExtractor(x: Value, indices: Value) -> Value:
    return indexing.gather(x[None] if x.rank == 1 else x, shapes.ravel(indices), -1)


@ml_operator
def FeatureVectorizer(*parts: Value, inputdimensions: np.ndarray) -> Value:
    rows = [as_rows(shapes.flatten(x, 1) if x.rank > 1 else x) for x in parts]
    sized = zip(rows, inputdimensions.tolist(), strict=True)
    return p.concat([shapes.pad(x, [(0, 0), (0, size - x.shape[1])]) for x, size in sized], 1)


@ml_operator
def Binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return p.cast(_real(x) > threshold, x.dtype)


@ml_operator
def Scaler(x: Value, *, offset: Any = (0,), scale: Any = (1,)) -> Value:
    x = _real(x)
    return p.cast((x - _by_feature(offset, x)) * _by_feature(scale, x), np.float32)


@ml_operator
def Normalizer(x: Value, *, norm: str = "MAX") -> Value:
    x = p.cast(x, np.float32)
    numbers = p.where(p.equal(x, x), x, -np.inf)  # as in ONNX Runtime, the maximum passes over a NaN
    kind, terms = choice("norm", norm, {"MAX": ("max", numbers), "L1": ("sum", abs(x)), "L2": ("sum", x * x)})
    size = p.reduce(terms, kind, [-1])
    return p.where(p.equal(size, 0), x, x / (p.sqrt(size) if norm == "L2" else size))


@ml_operator
def Imputer(
    x: Value,
    *,
    imputed_value_floats: Numbers = (),
    imputed_value_int64s: Numbers = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    floats = x.dtype.kind == "f"
    old, new = (replaced_value_float, imputed_value_floats) if floats else (replaced_value_int64, imputed_value_int64s)
    if not len(new):
        raise ModelError(f"has no values to impute in {x.type}")
    return p.where(p.equal(x, old) if old == old else p.not_equal(x, x), _by_feature(new, x), x)


@ml_operator
def OneHotEncoder(x: Value, *, cats_int64s: Numbers = (), cats_strings: Sequence[str] = (), zeros: int = 1) -> Value:
    categories = listed(cats_int64s, cats_strings)
    places = positions_in(categories, x if x.dtype == OBJECT else p.cast(x, np.int64))
    if not zeros:
        p.check(places < len(categories), "a category is unknown")
    return p.cast(p.equal(places[..., None], p.iota(len(categories))), np.float32)


@ml_operator
def CategoryMapper(
    x: Value,
    *,
    cats_int64s: np.ndarray,
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    names = np.array(cats_strings, OBJECT)
    if x.dtype == OBJECT:
        return _mapped(x, names, cats_int64s, default_int64)
    return _mapped(x, cats_int64s, names, default_string)


@ml_operator
def LabelEncoder(
    x: Value,
    *,
    classes_strings: Sequence[str] = (),
    keys_strings: Sequence[str] = (),
    keys_int64s: Numbers = (),
    keys_floats: Numbers = (),
    keys_tensor: Numbers = (),
    values_strings: Sequence[str] = (),
    values_int64s: Numbers = (),
    values_floats: Numbers = (),
    values_tensor: Numbers = (),
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Numbers = (),
) -> Value:
    if classes_strings:  # the first version
        defaults: Any = {"default_int64": default_int64, "default_string": default_string}
        return CategoryMapper(x, cats_int64s=np.arange(len(classes_strings)), cats_strings=classes_strings, **defaults)
    keys = _only("keys", np.array(keys_strings, OBJECT), keys_int64s, keys_floats, keys_tensor)
    values = _only("values", np.array(values_strings, OBJECT), values_int64s, values_floats, values_tensor)
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return _mapped(x, keys, values, np.ravel(default_tensor)[0] if np.size(default_tensor) else default)


def positions_in(keys: np.ndarray, x: Value) -> Value:
    """The int32 position of each element among `keys`: the last if there are several, `len(keys)` if there is none.
    NaN matches NaN."""
    if (x.dtype == OBJECT) != (keys.dtype == OBJECT):
        raise ModelError(f"cannot look up {x.type} among keys of {keys.dtype.name}")
    if x.dtype == OBJECT:
        return objects.look_up(x, keys.tolist())
    keys = keys.astype(x.dtype)
    order = np.argsort(keys, kind="stable").astype(np.int32)  # NaN comes last
    ranked, place = p.constant(keys[order]), p.constant(0, np.int32)
    for bit in reversed(range((len(keys) - 1).bit_length())):
        further = p.minimum(place + (1 << bit), len(keys) - 1)
        place = p.where(p.take(ranked, further) <= x, further, place)
    found = p.where(p.equal(p.take(ranked, place), x), p.take(order, place), len(keys))
    return p.where(p.equal(x, x), found, order[-1]) if np.isnan(keys).any() else found


def _mapped(x: Value, keys: np.ndarray, values: np.ndarray, default: Any) -> Value:
    if len(keys) != len(values):
        raise ModelError(f"has {len(keys)} keys and {len(values)} values")
    table = np.append(values, np.array([default], values.dtype))
    if x.dtype == keys.dtype == np.int64 and len(keys) and keys.min() >= 0 and keys.max() < SMALL_KEY:
        # Looked up directly. Indices are clamped to the table, both of whose ends hold the default.
        places = np.full(max(256, 1 << int(keys.max() + 2).bit_length()), len(keys))
        places[keys + 1] = np.arange(len(keys))
        return p.take(p.constant(table[places], table.dtype), p.minimum(x, len(places)) + 1)
    return p.take(p.constant(table, table.dtype), positions_in(keys, x))


def _only(what: str, *lists: Any) -> np.ndarray:
    if len(given := [np.ravel(each) for each in lists if np.size(each)]) != 1:
        raise ModelError(f"needs one list of {what}, not {len(given)}")
    return given[0]


def _real(x: Value) -> Value:
    return x if x.dtype.kind == "f" else p.cast(x, np.float32)


def _by_feature(numbers: Numbers, x: Value) -> Value:
    """A parameter as a constant: one number for all features, or one for each."""
    values = p.constant(np.asarray(numbers, x.dtype))
    return p.reshape(values, ()) if len(numbers) == 1 else p.broadcast_to(values, x.shape)
