"""`TensorBuffer`: the memory of one of a `CompiledModel`'s inputs or outputs."""

from __future__ import annotations

from typing import Any

import numpy as np


class TensorBuffer:
    """A tensor's memory. As in LiteRT, it is so many bytes: `write` and `read` may name any type."""

    def __init__(self, array: np.ndarray) -> None:
        self._array: np.ndarray | None = array

    @classmethod
    def create_from_host_memory(cls, data_array: np.ndarray) -> TensorBuffer:
        """A buffer that shares the array's memory."""
        if not _checked(data_array).flags.c_contiguous:
            raise ValueError("only a C-contiguous array can be shared")
        return cls(data_array.reshape(-1))

    @property
    def array(self) -> np.ndarray:
        if self._array is None:
            raise ValueError("this TensorBuffer was destroyed")
        return self._array

    def view(self, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
        """The buffer's first bytes as a tensor of this type and shape."""
        array = self.array
        if array.dtype == dtype and array.shape == shape:
            return array
        try:
            return np.ndarray(shape, dtype, array.reshape(-1).view(np.uint8))
        except TypeError:
            raise RuntimeError(f"a buffer of {array.nbytes} bytes cannot hold {np.dtype(dtype)}{list(shape)}") from None

    def write(self, data_array: np.ndarray) -> None:
        self.view(_checked(data_array).dtype, data_array.shape)[...] = data_array

    def read(self, num_elements: int, output_dtype: Any) -> np.ndarray:
        return self.view(output_dtype, (num_elements,)).copy()

    def get_tensor_details(self) -> dict[str, Any]:
        return {"dtype": self.array.dtype.name, "shape": list(self.array.shape)}

    def destroy(self) -> None:
        self._array = None


def _checked(array: Any) -> np.ndarray:
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        raise ValueError(f"expected a NumPy array of numbers, not a {type(array).__name__}")
    return array
