"""Sums of products, and reductions over sliding windows. Images are NHWC.

Integer contractions take operands with their zero points already subtracted (see `quantized.centered`), so padding
is always zero. Code generation takes the bytes underneath where the target has a byte dot product.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import Shape, TensorType, Value
from strop.operators.primitives.elementwise import broadcast_shapes, cast, is_native
from strop.operators.primitives.movement import as_shape
from strop.operators.primitives.reduction import COMBINE, identity
from strop.operators.registry import PRIMITIVES, Primitive, apply
from strop.operators.tape import assume_at_least, assume_equal

Pair = tuple[int, ...]
Pads = tuple[Shape, ...]
NO_PADS = ((0, 0), (0, 0))


def contract(a: Value, b: Value, dtype: DTypeLike | None = None) -> Value:
    """[..., M, K] times [..., K, N]; batch axes broadcast. Integers sum in `dtype`, by default 32 bits or more."""
    return _contraction("contract", a, b, dtype)


def convolve(
    x: Value,
    weights: Value,
    strides: Iterable[int] = (1, 1),
    dilations: Iterable[int] = (1, 1),
    pads: Iterable[Iterable[Any]] = NO_PADS,
    groups: int = 1,
    dtype: DTypeLike | None = None,
) -> Value:
    """`weights` is [out, height, width, in / groups]; `pads` is ((top, bottom), (left, right))."""
    return _contraction("convolve", x, weights, dtype, **_geometry(strides, dilations, pads), groups=int(groups))


def window(
    x: Value,
    kind: Literal["sum", "max"],
    size: Iterable[int],
    strides: Iterable[int] = (1, 1),
    dilations: Iterable[int] = (1, 1),
    pads: Iterable[Iterable[Any]] = NO_PADS,
) -> Value:
    """The sum or maximum of each window, in the type of `x`. Padding takes no part."""
    return apply("window", x, kind=kind, size=tuple(map(int, size)), **_geometry(strides, dilations, pads))


def is_pointwise(weights: Value, geometry: Mapping[str, Any]) -> bool:
    """Whether a convolution takes each pixel alone."""
    return weights.shape[1:3] == geometry["strides"] == (1, 1) and geometry["pads"] == NO_PADS


def _geometry(strides: Iterable[int], dilations: Iterable[int], pads: Iterable[Iterable[Any]]) -> dict[str, Any]:
    return {
        "strides": tuple(map(int, strides)),
        "dilations": tuple(map(int, dilations)),
        "pads": tuple(map(as_shape, pads)),
    }


def _contraction(op: str, a: Value, b: Value, dtype: DTypeLike | None, **attrs: Any) -> Value:
    if a.dtype != b.dtype or a.dtype == bool or not is_native(a.dtype):
        raise ModelError(f"a product needs numeric operands of one type, not {a.dtype.name} and {b.dtype.name}")
    if a.dtype == np.float16:
        return cast(_contraction(op, cast(a, np.float32), cast(b, np.float32), None, **attrs), dtype or np.float16)
    return apply(op, a, b, dtype=np.dtype(dtype or (np.int32 if a.dtype.itemsize < 4 else a.dtype)), **attrs)


def _contract_type(a: TensorType, b: TensorType, dtype: np.dtype) -> TensorType:
    problem = f"cannot multiply matrices {list(a.shape)} and {list(b.shape)}"
    assume_at_least(min(len(a.shape), len(b.shape)), 2, problem)
    assume_equal(a.shape[-1], b.shape[-2], problem)
    return TensorType(dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


def _matmul(a: np.ndarray, b: np.ndarray, dtype: np.dtype) -> np.ndarray:
    # Products of 16-bit integers sum exactly in float64, where NumPy has a fast routine.
    if dtype.kind == "f" or a.itemsize <= 2:
        result = a.astype(np.float64) @ b.astype(np.float64)
        return (result if dtype.kind == "f" else result.astype(np.int64)).astype(dtype)
    return a.astype(dtype) @ b.astype(dtype)


def slide(shape: Shape, size: Shape, strides: Pair, dilations: Pair, pads: Pads) -> Shape:
    """Batch, height and width of the result of sliding a window over an image."""
    if len(shape) != 4 or any(len(pair) != 2 for pair in (size, strides, dilations, pads, *pads)):
        raise ModelError(f"a 2-D window needs a rank-4 image and two of each parameter, not {list(shape)} and {size}")
    problem = f"window {list(size)}, strides {list(strides)}, dilations {list(dilations)} and padding {list(pads)}"
    result = [shape[0]]
    for dim, taps, stride, dilation, (before, after) in zip(shape[1:], size, strides, dilations, pads):
        for amount in (taps - 1, stride - 1, dilation - 1, before, after):
            assume_at_least(amount, 0, f"{problem} are out of range")
        result.append((dim + before + after - (taps - 1) * dilation - 1) // stride + 1)
        assume_at_least(result[-1], 0, f"{problem} do not fit an image of {list(shape)}")
    return tuple(result)


def _taps(x: np.ndarray, fill: Any, size: Sequence[int], **geometry: Any) -> Iterator[tuple[int, int, np.ndarray]]:
    """For each position in the window, the elements that it meets."""
    _, height, width = map(int, slide(x.shape, tuple(size), **geometry))
    (sy, sx), (dy, dx) = geometry["strides"], geometry["dilations"]
    padded = np.pad(x, ((0, 0), *geometry["pads"], (0, 0)), constant_values=fill)
    for i, j in np.ndindex(*size):
        yield i, j, padded[:, i * dy :: sy, j * dx :: sx][:, :height, :width]


def _convolve_type(x: TensorType, weights: TensorType, dtype: np.dtype, groups: int, **geometry: Any) -> TensorType:
    problem = f"weights {list(weights.shape)} in {groups} group(s) do not suit an image of {list(x.shape)}"
    if len(weights.shape) != 4 or groups < 1 or weights.shape[0] % groups:
        raise ModelError(problem)
    pixels = slide(x.shape, weights.shape[1:3], **geometry)
    assume_equal(x.shape[3], weights.shape[3] * groups, problem)
    return TensorType(dtype, (*pixels, weights.shape[0]))


def _convolve(x: np.ndarray, weights: np.ndarray, dtype: np.dtype, groups: int, **geometry: Any) -> np.ndarray:
    wide = np.dtype(np.float64) if dtype.kind == "f" else dtype
    out, height, width, depth = weights.shape
    grouped = weights.reshape(groups, out // groups, height, width, depth)
    total: Any = 0
    for i, j, tap in _taps(x, 0, (height, width), **geometry):
        pixels = tap.shape[:3]
        if depth == 1:
            total = total + tap[..., None].astype(wide) * grouped[:, :, i, j, 0].astype(wide)
        else:
            rows = tap.reshape(np.prod(pixels), groups, depth).transpose(1, 0, 2)
            total = total + _matmul(rows, grouped[:, :, i, j].transpose(0, 2, 1), wide).transpose(1, 0, 2)
    return total.reshape(*pixels, out).astype(dtype)


def _window_type(x: TensorType, kind: str, size: Pair, **geometry: Any) -> TensorType:
    if not is_native(x.dtype):
        raise ModelError(f"pooling does not take {x.dtype.name}")
    return TensorType(x.dtype, (*slide(x.shape, size, **geometry), x.shape[3]))


def _window(x: np.ndarray, kind: str, size: Pair, **geometry: Any) -> np.ndarray:
    start = identity(kind, x.dtype)
    total = start.astype(np.float64) if x.dtype.kind == "f" else start
    for _, _, tap in _taps(x, start, size, **geometry):
        total = COMBINE[kind](total, tap)
    return total.astype(x.dtype)


PRIMITIVES["contract"] = Primitive("contraction", _contract_type, _matmul)
PRIMITIVES["convolve"] = Primitive("contraction", _convolve_type, _convolve)
PRIMITIVES["window"] = Primitive("window", _window_type, _window)
