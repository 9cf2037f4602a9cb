"""TOSA's element types, and how its constants are stored."""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.packed import pack_bits, unpack_bits
from strop.ir import Quantization, TensorType, Value
from strop.ir.check import check_type

# MLIR's name for each element type, and the NumPy type that holds it. The first name of a NumPy type is its default.
ELEMENTS = {
    "i1": "bool",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "ui8": "uint8",
    "ui16": "uint16",
    "ui32": "uint32",
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "bf16": "bfloat16",
    "f8E4M3FN": "float8_e4m3fn",
    "f8E5M2": "float8_e5m2",
    "i4": "int8",
    "i48": "int64",
    "index": "int64",
    "shape": "int64",
}


class TosaType(TensorType):
    """A type that remembers which of TOSA's elements it stands for: NumPy has no `i4`, `i48` or `shape`."""

    element: str

    def __init__(self, element: str, shape: Any, quantization: Quantization | None = None, ranked: bool = True) -> None:
        super().__init__(dtype_of(element), shape, quantization, ranked)
        self.__dict__["element"] = element
        check_type(self, "a tensor")


def dtype_of(element: str) -> np.dtype:
    if element not in ELEMENTS:
        raise ModelError(f"unsupported element type {element}")
    if element.startswith(("bf", "f8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, ELEMENTS[element]))
    return np.dtype(ELEMENTS[element])


def element_of(type: TensorType) -> str:
    if isinstance(type, TosaType):
        return type.element
    for element, name in ELEMENTS.items():
        if name == type.dtype.name:
            return element
    raise ModelError(f"TOSA has no type for {type.dtype.name}")


def is_float(element: str) -> bool:
    return element.startswith(("f", "bf"))


def accumulator(x: Value) -> str:
    """The usual `acc_type` of a layer."""
    return "i32" if x.dtype.kind in "iu" else "f32"


def shape_constant(dims: Any) -> Value:
    data = np.array(dims, np.int64).ravel()
    return Value(TosaType("shape", data.shape), data=data)


def unpack(raw: Any, element: str, count: int, nibbles: bool = False) -> np.ndarray:
    """The first `count` elements of little-endian data. With `nibbles`, an `i4` takes half a byte, not a whole one."""
    data, dtype = np.frombuffer(raw, np.uint8), dtype_of(element)
    if element == "i4" and nibbles:
        data = unpack_bits(data, 4)
    size = count * width_of(element)
    if data.size < size:
        raise ModelError(f"{len(raw)} bytes are too few for {count} elements of {element}")
    data = data[:size]
    if element == "i48":
        return np.pad(data.reshape(count, 6), ((0, 0), (2, 0))).view(dtype).ravel() >> 16
    if element == "i4":
        return (data << 4).view(dtype) >> 4
    return data != 0 if element == "i1" else data.view(dtype)


def pack(data: np.ndarray, element: str, nibbles: bool = False) -> bytes:
    if element == "i4" and nibbles:
        return pack_bits(data, 4)
    raw: np.ndarray = np.ascontiguousarray(data).ravel().view(np.uint8)
    if element == "i48":
        raw = raw.reshape(-1, 8)[:, :6]
    elif element == "i4":
        raw = raw & 15
    return raw.tobytes()


def width_of(element: str) -> int:
    return 6 if element == "i48" else dtype_of(element).itemsize
