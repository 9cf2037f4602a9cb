"""How the elements of a constant are stored: plain, several to a byte, in GGML blocks, or sparse."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.flatbuffer import Table
from strop.formats.packed import unpack_bits
from strop.operators.numbers import ggml
from strop.operators.replay import compute

PACKED = {"INT4": 4, "UINT4": 4, "INT2": 2}  # bits per element, lowest first
GGML = {f"GGML_{name.upper()}": ggml.FORMATS[name] for name in ("q4_0", "q4_1", "q8_0", "q8_1")}
# A resource is a number that stands for a variable.
WIDENED = {"INT4": "int8", "INT2": "int8", "UINT4": "uint8", "RESOURCE": "int32"} | dict.fromkeys(GGML, "float32")
UNSUPPORTED = ("STRING", "VARIANT", "MXINT8", "MXFP4")


def dtype_of(type: str) -> np.dtype:
    """The NumPy type that operators see for one of the file's types."""
    if type in UNSUPPORTED:
        return np.dtype(object)
    if type == "BFLOAT16" or type.startswith("FLOAT8"):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, type.lower()))
    return np.dtype(WIDENED.get(type, type.lower()))


def decode(stored: memoryview, tensor: Table, shape: tuple[int, ...]) -> np.ndarray:
    """A constant as a plain array: a view of `stored` where it is one already."""
    if tensor.get("compression_type", "NONE") != "NONE":
        raise ModelError(f"{tensor['compression_type']} compression is not supported")
    if not tensor["sparsity"]:
        return _elements(stored, tensor["type"], math.prod(shape)).reshape(shape)
    positions = _positions(tensor["sparsity"], shape, 8 * len(stored))
    values = _elements(stored, tensor["type"], len(positions))
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[positions] = values
    return dense.reshape(shape)


def span_of(type: str) -> tuple[int, int]:
    """The least and the greatest number of a `PACKED` type."""
    least = 0 if type.startswith("U") else -(1 << PACKED[type] - 1)
    return least, least + (1 << PACKED[type]) - 1


def _elements(stored: memoryview, type: str, count: int) -> np.ndarray:
    dtype = dtype_of(type)
    if type in PACKED:
        return unpack_bits(_octets(stored, -(-count * PACKED[type] // 8)), PACKED[type], dtype.kind == "i")[:count]
    if type in GGML:
        weights, size = GGML[type].weights, GGML[type].size
        if count % weights:
            raise ModelError(f"{count} elements do not fill {type} blocks of {weights}")
        blocks = _octets(stored, count // weights * size).reshape(-1, size)
        return compute(lambda x: [GGML[type].decode(x)], blocks)[0].ravel()
    octets = _octets(stored, count * dtype.itemsize)
    return octets != 0 if dtype == bool else octets.view(dtype)


def _octets(stored: memoryview, count: int) -> np.ndarray:
    if len(stored) < count:
        raise ModelError(f"its shape needs {count} bytes, but its buffer has {len(stored)}")
    return np.frombuffer(stored, np.uint8, count)


def _positions(sparsity: Table, shape: tuple[int, ...], most: int) -> np.ndarray:
    """Where each stored element of a sparse tensor lies in the flat dense one."""
    order, blocked, levels = (sparsity[key] or () for key in ("traversal_order", "block_map", "dim_metadata"))
    rank = len(shape)
    if not (
        sorted(order) == list(range(rank + len(blocked)))
        and len(levels) == len(order)
        and len(set(blocked) & set(range(rank))) == len(blocked)
    ):
        raise ModelError("its sparsity does not describe each axis once")
    # Each blocked axis is split in two: the block's number stays in place, and the place within it goes last.
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for extra, axis in enumerate(blocked, rank):
        block = levels[order.index(extra)]["dense_size"]
        if block < 1 or shape[axis] % block:
            raise ModelError(f"its sparse blocks of {block} do not divide axis {axis}")
        sizes, strides = [*sizes, block], [*strides, strides[axis]]
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels):
        if level["format"] != "DENSE":
            counts, indices = _compressed(level, len(positions), sizes[axis])
            positions = np.repeat(positions, counts) + indices * strides[axis]
        elif len(positions) * sizes[axis] <= max(most, *map(_segment_count, levels)):
            positions = (positions[:, None] + np.arange(sizes[axis]) * strides[axis]).ravel()
        else:
            raise ModelError("its sparsity describes more elements than the file holds")
    return positions


def _indices(vector: Any) -> np.ndarray:
    values = vector and vector[1].get("values")
    return np.asarray(() if values is None else values, np.int64)


def _segment_count(level: Table) -> int:
    return len(_indices(level["array_segments"]))


def _compressed(level: Table, rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """How many elements each row has, and their indices."""
    segments, indices = _indices(level["array_segments"])[: rows + 1], _indices(level["array_indices"])
    counts = np.diff(segments)
    ordered = len(segments) == rows + 1 and segments[0] == 0 and segments[-1] <= len(indices) and (counts >= 0).all()
    if not ordered or ((indices < 0) | (indices >= size)).any():
        raise ModelError("its sparse indices are out of order or out of range")
    return counts, indices[: segments[-1]]
