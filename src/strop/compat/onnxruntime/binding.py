"""`IOBinding`: inputs and outputs bound ahead of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.compat.onnxruntime.environment import check_cpu
from strop.compat.onnxruntime.values import OrtValue, array_at


class IOBinding:
    """The inputs and outputs of a run. An output that is bound to `None` is a new array on every run."""

    def __init__(self, session: object = None) -> None:
        self.inputs: dict[str, np.ndarray] = {}
        self.outputs: dict[str, np.ndarray | None] = {}
        self.results: dict[str, Any] = {}  # before a run, the memory that is bound

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        check_cpu(device_type)
        self.inputs[name] = array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_cpu(device_type)
        if buffer_ptr is None:
            self._bind_output(name, None)
        elif element_type is None or shape is None:
            raise ValueError(f"output {name!r} is bound to an address, so it needs `element_type` and `shape`")
        else:
            self._bind_output(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, ortvalue.numpy())

    def _bind_output(self, name: str, memory: np.ndarray | None) -> None:
        self.outputs[name] = self.results[name] = memory

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self.results.clear()

    def synchronize_inputs(self) -> None:
        """Do nothing, since there is no device to wait for."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result) for result in self.results.values()]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [result.copy() for result in self.results.values()]
