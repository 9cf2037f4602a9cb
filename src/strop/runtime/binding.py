"""Users' inputs to the contiguous arrays that programs take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.ir import Expr, Quantization, Shape, TensorType
from strop.ir.dims import evaluate

Out = Sequence[np.ndarray | None]
_TEXT = frozenset([str])


@dataclass(frozen=True)
class Spec:
    """An input or output of a model. A dimension that may vary is an expression, which prints as its name."""

    name: str
    shape: Shape
    dtype: np.dtype
    quantization: Quantization | None = None
    ranked: bool = True
    container: bool = False  # one object stands for a sequence of arrays or an optional

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Arrays made with a pickled dtype would miss the fast call, which knows a type by identity."""
        vars(self).update(fields, dtype=np.dtype(fields["dtype"].type))

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape, self.quantization, self.ranked)


def arrange(specs: Sequence[Spec], given: Sequence[Any]) -> list[np.ndarray]:
    """Positional inputs, or one dict of them, as clean arrays in the model's order."""
    names = [spec.name for spec in specs]
    if len(given) == 1 and isinstance(given[0], Mapping) and (list(given[0]) == names or not _takes_map(specs)):
        if set(given[0]) != set(names):
            raise InputError(f"expected the inputs {names}, got {list(given[0])}")
        given = [given[0][name] for name in names]
    if len(given) != len(specs):
        raise InputError(f"expected {len(specs)} input(s) {names}, got {len(given)}")
    return [_clean(spec, item) for spec, item in zip(specs, given)]


def deliver(specs: Sequence[Spec], results: list[Any], out: Out) -> list[Any]:
    """`results`, with each that has an array in `out` and is not yet there copied into it."""
    moves = [(i, array) for i, array in enumerate(out) if array is not None and array is not results[i]]
    for i, array in moves:
        wanted = TensorType(results[i].dtype, results[i].shape)
        if not isinstance(array, np.ndarray) or not array.flags.writeable:
            raise InputError(f"output {specs[i].name!r}: expected a writable array of {wanted}")
        if (array.dtype, array.shape) != (wanted.dtype, wanted.shape):
            raise InputError(f"output {specs[i].name!r} is {wanted}, not {TensorType(array.dtype, array.shape)}")
    for i, array in moves:
        array[...] = results[i]
        results[i] = array
    return results


def check_shape(spec: Spec, array: np.ndarray) -> None:
    """Refuse an array of another rank than the spec's, or of another size along a fixed axis."""
    if not spec.ranked:
        return
    sizes = zip(spec.shape, array.shape)
    if array.ndim != len(spec.shape) or any(dim != size for dim, size in sizes if not isinstance(dim, Expr)):
        problem = f"input {spec.name!r}: expected {spec.type}, got {TensorType(array.dtype, array.shape)}"
        if array.ndim + 1 == len(spec.shape):
            problem += "; add a batch axis with x[None]"
        raise InputError(problem)


def is_clean(item: Any, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether an input has this shape and type, and is already as `arrange` would leave it."""
    if type(item) is not np.ndarray or item.shape != shape or item.dtype != dtype:
        return False
    if dtype.hasobject:
        return set(map(type, item.flat)) <= _TEXT or (not shape and isinstance(item.item(), Mapping))
    return item.flags.c_contiguous and item.flags.aligned


def batch_of(specs: Sequence[Spec], shapes: Sequence[Shape], usual: Mapping[str, int]) -> int:
    """N if the model declares a batch of 1, and every shape is as declared but for a batch of N; else 1."""
    declared = [tuple(evaluate(dim, usual) for dim in spec.shape) for spec in specs]
    batches = {shape[0] if shape and own == (1, *shape[1:]) else 1 for own, shape in zip(declared, shapes)}
    batch = batches.pop() if len(batches) == 1 else 1
    return batch if isinstance(batch, int) else 1


def _takes_map(specs: Sequence[Spec]) -> bool:
    return [spec.type for spec in specs] == [TensorType(object, ())]


def _objects(spec: Spec, array: np.ndarray) -> np.ndarray:
    """Strings, or one dict. As in ONNX Runtime, another object among strings counts as its `str`: NaN is "nan"."""
    if array.dtype.kind not in "OUST" and array.size:
        raise InputError(f"input {spec.name!r}: expected strings, got {array.dtype.name}")
    array = array.astype(object, copy=False)
    is_map = not spec.shape and array.size == 1 and isinstance(array.item(), Mapping)
    if is_map or set(map(type, array.flat)) <= _TEXT:
        return array
    texts = [str(item, "utf-8", "replace") if isinstance(item, bytes) else str(item) for item in array.flat]
    return np.array(texts, object).reshape(array.shape)


def _clean(spec: Spec, item: Any) -> np.ndarray:
    if spec.container:
        is_boxed = isinstance(item, np.ndarray) and item.dtype.hasobject and not item.shape
        return item if is_boxed else np.fromiter([item], object).reshape(())
    try:
        array = np.from_dlpack(item) if hasattr(item, "__dlpack__") and not isinstance(item, np.ndarray) else item
        array = np.asarray(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"input {spec.name!r}: cannot read a {type(item).__name__} as an array: {error}") from error
    if spec.dtype.hasobject:
        array = _objects(spec, array)
    elif array.dtype != spec.dtype:
        _check_cast(spec, array, typed=hasattr(item, "dtype"))
        with np.errstate(over="ignore"):
            array = array.astype(spec.dtype)
    if array.size == 1 and spec.ranked and not spec.shape:  # as ONNX Runtime allows
        array = array.reshape(())
    array = array.view(spec.dtype.type)  # generated code knows a type by identity, which a pickled one has lost
    return array if array.flags.c_contiguous and array.flags.aligned else np.array(array, order="C")


def _check_cast(spec: Spec, array: np.ndarray, typed: bool) -> None:
    """Refuse a conversion that would change what the numbers mean."""
    given, wanted = array.dtype, spec.dtype
    if given == wanted.newbyteorder() or array.size == 0 or (given.kind == wanted.kind and given.kind in "fc"):
        return
    if given.kind in "USO":
        raise InputError(f"input {spec.name!r}: expected an array of {wanted.name}, got {given.type.__name__[:-1]}")
    problem = f"input {spec.name!r}: expected {wanted.name}, got {given.name}"
    if spec.quantization and wanted.kind in "iu" and (typed or given.kind == "f"):
        scale, zero = spec.quantization.scale.flat[0], spec.quantization.zero_point.flat[0]
        span = np.iinfo(wanted)
        raise InputError(
            f"{problem}. It is quantised: pass np.clip(np.round(x / {scale:.9g}) {'-' if zero < 0 else '+'} "
            f"{abs(int(zero))}, {span.min}, {span.max}).astype(np.{wanted.name}) for real values x"
        )
    if given.kind in "iub" and wanted.kind in "iub":
        if not np.array_equal(array.astype(wanted), array):
            raise InputError(f"{problem} with values outside its range")
    elif typed or given.kind not in "iubf" or wanted.kind in "iub":
        raise InputError(f"{problem}; scale it as the model expects, then convert it with astype(np.{wanted.name})")
