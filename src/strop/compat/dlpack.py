"""Sharing arrays by DLPack, with the narrow floats that NumPy's own functions refuse."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

CPU = (1, 0)
UNSIGNED = 1
CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
CODE_OFFSET = ctypes.sizeof(ctypes.c_void_p) + 12  # a DLTensor starts with its address, its device and its rank

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_capsule(array: np.ndarray) -> Any:
    if array.dtype.name not in CODES:
        return array.__dlpack__()
    capsule = array.view(f"u{array.itemsize}").__dlpack__()
    _code(capsule).value = CODES[array.dtype.name]
    return capsule


def to_array(tensor: Any) -> np.ndarray:
    """The memory of a capsule, or of anything with `__dlpack__`."""
    capsule = tensor.__dlpack__() if hasattr(tensor, "__dlpack__") else tensor
    narrow = next((name for name, code in CODES.items() if code == _code(capsule).value), None)
    if narrow:
        _code(capsule).value = UNSIGNED
    owner = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule, __dlpack_device__=lambda: CPU))
    # NumPy takes these capsules as read-only, since they cannot say; every other library writes to them.
    interface = owner.__array_interface__ | {"data": (owner.ctypes.data, False)}
    array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    if not narrow:
        return array
    import ml_dtypes

    return array.view(getattr(ml_dtypes, narrow))


def _code(capsule: Any) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(_pointer(capsule, b"dltensor") + CODE_OFFSET)
