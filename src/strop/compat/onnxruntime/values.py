"""Wrapped arrays, and inputs and outputs bound ahead of a run. Everything lives in the CPU's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.compat.onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument


def type_name(dtype: np.dtype) -> str:
    return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(dtype.name, dtype.name) })"


def _check_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise InvalidArgument(f"strop keeps tensors on the 'cpu', not on {device_type!r}")


class OrtValue:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, array: np.ndarray, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _check_cpu(device_type)
        return cls(array)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, element_type), device_type)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)

    def numpy(self) -> np.ndarray:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def update_inplace(self, array: np.ndarray) -> None:
        if (array.shape, array.dtype) != (self._array.shape, self._array.dtype):
            raise InvalidArgument(
                f"a {self.data_type()} of {self.shape()} cannot hold {array.dtype}{list(array.shape)}"
            )
        self._array[...] = array


class IOBinding:
    def __init__(self, session: object = None) -> None:
        self.inputs: dict[str, np.ndarray] = {}
        self.outputs: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue.numpy()

    def bind_output(self, name: str, device_type: str = "cpu", device_id: int = 0) -> None:
        _check_cpu(device_type)
        self.outputs[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.outputs[name] = ortvalue

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [value.numpy().copy() for value in self._results]

    def receive(self, arrays: Sequence[np.ndarray]) -> None:
        """Take the results of a run, in the order in which the outputs were bound."""
        self._results = [value or OrtValue(array) for value, array in zip(self.outputs.values(), arrays)]
        for value, array in zip(self.outputs.values(), arrays):
            if value:
                value.update_inplace(array)
