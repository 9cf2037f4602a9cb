"""What operators take and give."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from strop.ir import Quantization


class Role(enum.Enum):
    """What an operator's tensor is for."""

    DATA = enum.auto()  # numbers, which may be quantised
    INDICES = enum.auto()  # integers that say where
    MASK = enum.auto()  # truth values


# Each of these is a graph value, an array or Python numbers. A parameter with any other annotation is an attribute.
Tensor: TypeAlias = Annotated[Any, Role.DATA]
Indices: TypeAlias = Annotated[Any, Role.INDICES]
Mask: TypeAlias = Annotated[Any, Role.MASK]

Layout: TypeAlias = Literal["NCHW", "NHWC"]

# The kinds of element that an operator's data may have. With "f" go float16 and quantised tensors.
FLOAT, NUMBER, BITS, ANY = "f", "fiu", "iub", "fiub"


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    """Stored integers and what they stand for. `np.asarray` gives the integers, and `ops.dequantize` the reals."""

    data: np.ndarray
    quantization: Quantization

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.data, dtype, copy=copy)
