"""Tensor types and their quantisation."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from strop.ir.dims import Dim, Shape, as_dim


class Quantization:
    """`real = scale * (stored - zero_point)`.

    Per tensor, `scale` and `zero_point` have one element. Per channel, they are vectors along `axis`. With a
    `block_size`, they have the tensor's rank, and each element serves that many neighbours along `axis`.
    """

    def __init__(self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int = 0, block_size: int = 0) -> None:
        self.scale = np.atleast_1d(np.asarray(scale, np.float32))
        self.zero_point = np.broadcast_to(np.asarray(zero_point, np.int64), self.scale.shape)
        self.axis = axis
        self.block_size = block_size

    @property
    def per_tensor(self) -> bool:
        return self.scale.size == 1

    def _key(self) -> tuple[Any, ...]:
        layout = () if self.per_tensor else (self.axis, self.block_size)
        return self.scale.tobytes(), self.zero_point.tobytes(), layout

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        if self.per_tensor:
            return f"Quantization(scale={self.scale.item():.9g}, zero_point={self.zero_point.item()})"
        return f"Quantization({self.scale.size} scales along axis {self.axis})"


@dataclass(frozen=True, init=False)
class TensorType:
    """Element type, shape and quantisation. A file may leave the rank open: then `ranked` is false."""

    dtype: np.dtype
    shape: Shape
    quantization: Quantization | None
    ranked: bool

    def __init__(
        self, dtype: DTypeLike, shape: Any, quantization: Quantization | None = None, ranked: bool = True
    ) -> None:
        dims = tuple([dim if type(dim) is int else as_dim(dim) for dim in shape])
        self.__dict__.update(dtype=np.dtype(dtype), shape=dims, quantization=quantization, ranked=ranked)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape)) if self.ranked else '...'}]"


UNKNOWN = TensorType("V0", (), ranked=False)  # an inner tensor whose type the file does not declare
