"""ONNX's element types, and its stored tensors as arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.protobuf import Message
from strop.formats.packed import unpack_bits
from strop.ir import TensorType
from strop.ir.check import check_type
from strop.storage.external import Folder

# By type number: ONNX's name and NumPy's.
TYPES = {
    1: ("float", "float32"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    8: ("string", "object"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("double", "float64"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    14: ("complex64", "complex64"),
    15: ("complex128", "complex128"),
    16: ("bfloat16", "bfloat16"),
    17: ("float8e4m3fn", "float8_e4m3fn"),
    18: ("float8e4m3fnuz", "float8_e4m3fnuz"),
    19: ("float8e5m2", "float8_e5m2"),
    20: ("float8e5m2fnuz", "float8_e5m2fnuz"),
    21: ("uint4", "uint4"),
    22: ("int4", "int4"),
    23: ("float4e2m1", "float4_e2m1fn"),
    24: ("float8e8m0", "float8_e8m0fnu"),
    25: ("uint2", "uint2"),
    26: ("int2", "int2"),
    27: ("float6e2m3", "float6_e2m3fn"),
    28: ("float6e3m2", "float6_e3m2fn"),
}
STRING, FIRST_NARROW = 8, 16
PACKED_BITS = {21: 4, 22: 4, 23: 4, 25: 2, 26: 2, 27: 6, 28: 6}
EXTERNAL = 1


def dtype_named(name: str) -> np.dtype:
    """The element type of a tensor whose type is spelled as in ONNX Runtime, such as "tensor(float)"."""
    numbers = {f"tensor({spelled})": number for number, (spelled, _) in TYPES.items()}
    return dtype_of(numbers.get(name, 0))


def dtype_of(number: int) -> np.dtype:
    """The NumPy type for one of ONNX's type numbers."""
    if number not in TYPES:
        raise ModelError(f"element type {number} is not supported")
    if number < FIRST_NARROW:
        return np.dtype(TYPES[number][1])
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, TYPES[number][1]))


class Storage:
    """Reads tensors from the model's bytes, or from files inside its folder."""

    def __init__(self, folder: Folder | None) -> None:
        self.folder = folder or Folder()

    def dense(self, tensor: Message) -> np.ndarray:
        try:
            type = TensorType(dtype_of(tensor.data_type), tensor.dims)
            check_type(type, "it")
            if tensor.segment:
                raise ModelError("it is only a segment of a tensor, which is not supported")
            return self._elements(tensor, type.dtype, math.prod(tensor.dims)).reshape(tensor.dims)
        except ModelError as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from error

    def sparse(self, tensor: Message) -> np.ndarray:
        if tensor.values is None or tensor.indices is None:
            raise ModelError("a sparse tensor lacks its values or its indices")
        values, indices, what = self.dense(tensor.values), self.dense(tensor.indices), f"tensor {tensor.values.name!r}"
        check_type(TensorType(values.dtype, tensor.dims), what)
        result = np.zeros(tensor.dims, values.dtype)
        try:
            shape = (result.size,) if indices.ndim == 1 else result.shape
            result.reshape(-1)[np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), shape)] = values
        except (TypeError, ValueError) as error:
            raise ModelError(f"sparse {what}: its indices do not suit its values and shape: {error}") from error
        return result

    def _elements(self, tensor: Message, dtype: np.dtype, count: int) -> np.ndarray:
        if tensor.data_type == STRING:
            if len(tensor.string_data) != count:
                raise ModelError(f"it has {len(tensor.string_data)} strings, not {count}")
            return np.array(tensor.string_data, object)
        bits = PACKED_BITS.get(tensor.data_type, 8 * dtype.itemsize)
        data: Any
        if tensor.data_location == EXTERNAL:
            data = self._external({entry.key: entry.value for entry in tensor.external_data}, -(-count * bits // 8))
        elif tensor.raw_data is not None:
            data = tensor.raw_data
        else:
            data, bits = _listed(tensor, dtype), 8 if bits == 6 else bits  # six-bit numbers are listed one by one
        octets = np.frombuffer(data, np.uint8)
        if len(octets) != -(-count * bits // 8):
            raise ModelError(f"{len(octets)} bytes are not {count} elements of {dtype.name}")
        if dtype == bool:
            return octets != 0
        return (unpack_bits(octets, bits)[:count] if bits < 8 else octets).view(dtype)

    def _external(self, entries: dict[str, str], size: int) -> memoryview:
        location = entries.get("location", "")
        try:
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        except ValueError as error:
            raise ModelError(f"cannot read its data from {location!r}: {error}") from error
        return self.folder.read(location, offset, length)


def _listed(tensor: Message, dtype: np.dtype) -> np.ndarray:
    """The bytes of a tensor that is stored as a list of numbers. Integer lists hold the bits of narrow floats."""
    if dtype.name in ("float32", "complex64"):
        return np.asarray(tensor.float_data, np.float32)
    if dtype.name in ("float64", "complex128"):
        return np.asarray(tensor.double_data, np.float64)
    numbers = max(tensor.int32_data, tensor.int64_data, tensor.uint64_data, key=len)
    return np.array(numbers, np.int64).astype(f"u{dtype.itemsize}")
