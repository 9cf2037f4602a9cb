"""The steps of a plan that run in Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.devices.protocol import Call, Program, State
from strop.errors import ModelError
from strop.ir import Expr, TensorType
from strop.ir.dims import evaluate, symbols_of
from strop.passes.objects import NumPyStep


@dataclass(eq=False)
class PythonProgram(Program):
    """A Python function as a program: a `NumPyStep` of strop's own, or any other."""

    name: str
    function: Any
    types: list[TensorType]

    def __post_init__(self) -> None:
        self.cacheable = isinstance(self.function, NumPyStep)

    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        results = (self.function.at(sizes) if self.cacheable else self.function)(*inputs)
        results = results if isinstance(results, list | tuple) else [results]
        arrays = [np.array(result, type.dtype.type, order="C") for result, type in zip(results, self.types)]
        wanted = [[evaluate(dim, sizes) for dim in type.shape] for type in self.types]
        fits = len(results) == len(wanted) and all(
            array.ndim == len(shape) and all(isinstance(dim, Expr) or dim == n for dim, n in zip(shape, array.shape))
            for array, shape in zip(arrays, wanted)
        )
        if not fits:
            raise ModelError(f"{self.name}: returned shapes {[list(a.shape) for a in arrays]}, not {wanted}")
        return arrays

    def bind(
        self, sizes: Mapping[str, int], state: State, pinned: Mapping[int, np.ndarray] | None = None, into: bool = False
    ) -> Call:
        """A step of strop's own with one result of a known shape needs no checks."""
        if not self.cacheable or len(self.types) != 1 or not symbols_of(self.types[0].shape) <= sizes.keys():
            return super().bind(sizes, state)
        function = self.function.at(sizes)
        dtype = np.dtype(self.types[0].dtype.type)  # generated code knows a type by identity, which pickling loses
        if isinstance(self.function.op, str):  # a primitive may give a view or a scalar
            return lambda *inputs: [np.array(function(*inputs), dtype, order="C")]
        return lambda *inputs: [np.asarray(function(*inputs), dtype, order="C")]
