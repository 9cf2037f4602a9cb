"""`OrtValue`: an array in the CPU's memory."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.compat import dlpack
from strop.compat.onnxruntime.capi import onnxruntime_pybind11_state as errors
from strop.compat.onnxruntime.environment import check_cpu

_Memory: Any = ctypes.c_char * sys.maxsize  # one type for every length: ctypes is slow to make types


@functools.cache
def numpy_type(element_type: Any) -> np.dtype:
    """The dtype for a NumPy type or for one of ONNX's type numbers."""
    from strop.formats.onnx.tensors import dtype_of

    return dtype_of(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def type_number(dtype: np.dtype) -> int:
    from strop.formats.onnx.tensors import STRING, TYPES

    return next((number for number, (_, name) in TYPES.items() if name == dtype.name), STRING)


def type_name(dtype: np.dtype) -> str:
    from strop.formats.onnx.tensors import TYPES

    return f"tensor({TYPES.get(type_number(dtype), ['string'])[0]})"


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> np.ndarray:
    """An array over memory that the caller keeps alive."""
    if not address:
        if 0 not in shape:
            raise errors.InvalidArgument(f"a tensor of shape {list(shape)} cannot lie at address 0")
        return np.empty(shape, numpy_type(element_type))
    return np.ndarray(shape, numpy_type(element_type), _Memory.from_address(address))


class OrtValue:
    def __init__(self, array: Any) -> None:
        self._array: Any = array.numpy() if isinstance(array, OrtValue) else array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, onnx_element_type: int) -> OrtValue:
        """The same bits, as a type that NumPy may lack."""
        dtype = numpy_type(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise errors.InvalidArgument(f"the elements of a {type_name(dtype)} are not as wide as {data.dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, numpy_type(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        array = dlpack.to_array(data)
        if not array.flags.c_contiguous:
            raise errors.InvalidArgument("only a contiguous tensor can be shared")
        return cls(array)

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return dlpack.to_capsule(self._array)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    to_dlpack = __dlpack__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)

    def _get_c_value(self) -> OrtValue:
        """This value itself. ONNX Runtime has an inner class with the same name and methods."""
        return self

    _ortvalue = property(_get_c_value)

    def numpy(self) -> np.ndarray:
        return self._array

    def data_ptr(self) -> int:
        return self._array.ctypes.data if self._array.size else 0

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        return type_number(self._array.dtype)

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._array is not None

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._array, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError(f"expected an array or an OrtValue, not a {type(data).__name__}")
        array = np.asarray(data)
        if (array.size, array.dtype) != (self._array.size, self._array.dtype):
            raise errors.InvalidArgument(
                f"a {self.data_type()} of {self.shape()} cannot hold {array.dtype}{list(array.shape)}"
            )
        self._array[...] = array.reshape(self._array.shape)


class SparseTensor:
    """A class that only refuses, since libraries name it in their annotations."""

    def __init__(self, *arguments: Any) -> None:
        raise errors.NotImplemented("strop takes dense tensors only")


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: Any = None) -> None:
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)
