"""A checkpoint's tensors, under transformers' names, and how each enters a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.numbers import block_quantized, ggml
from strop.quantizer.blocks import quantize_blocks


@dataclass(frozen=True)
class Tensor:
    """`data` is floats. With a `form`, its last axis is instead the bytes of whole GGML blocks."""

    data: np.ndarray
    form: ggml.Format | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, last = self.data.shape
        return (*outer, last // self.form.size * self.form.weights if self.form else last)

    def __getitem__(self, rows: Any) -> Tensor:
        return replace(self, data=self.data[rows])

    def floats(self) -> Value:
        if self.form:
            return p.reshape(self.form.decode(p.constant(self.data.reshape(-1, self.form.size))), self.shape)
        return p.constant(self.data.astype(np.float32))

    def matrix(self, bits: int | None) -> Matrix:
        """Blocks keep their bits. Floats get `bits`, if that is given."""
        if self.form:
            codes, *parameters = arrays = self.form.unpack(self.data)
            weights = block_quantized.dequantize(p.constant(codes), *parameters, bits=self.form.bits)
            return Matrix(weights, self.shape[1] // arrays.scales.shape[1])
        if bits:
            blocks = quantize_blocks(self.data, bits)
            compact = block_quantized.from_integers(blocks.codes, blocks.scales, 0, blocks.block)
            if compact is not None:
                return Matrix(compact, min(blocks.block, self.shape[1]))
        return Matrix(self.floats())


@dataclass(frozen=True)
class Matrix:
    """`weights` are [outputs, inputs], with a scale for each `block` of inputs if they are quantised."""

    weights: Value
    block: int | None = None

    def source(self, x: Value) -> Value:
        """Quantised weights meet inputs that are rounded to bytes in the same blocks, as in llama.cpp."""
        return block_quantized.rounded(x, self.block) if self.block else x

    def __call__(self, x: Value) -> Value:
        return p.contract(self.source(x), p.transpose(self.weights, (1, 0)))


def joined(tensors: Sequence[Tensor]) -> Tensor | None:
    """The rows of all of them, if they are stored alike."""
    if len(tensors) == 1:
        return tensors[0]
    if len({(each.form, each.data.dtype) for each in tensors}) > 1:
        return None
    return replace(tensors[0], data=np.concatenate([each.data for each in tensors]))


class Tensors:
    """Each is read when it is asked for. One that is never asked for would be a part of the model left out."""

    def __init__(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._readers, self._unread = readers, set(readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def get(self, name: str, *shape: int | None) -> Tensor:
        """A size of `None` may be any."""
        if name not in self._readers:
            raise ModelError(f"its weights lack the tensor {name!r}")
        self._unread.discard(name)
        tensor = self._readers[name]()
        sizes = tensor.shape if tensor.data.ndim else ()
        if len(sizes) != len(shape) or 0 in sizes or any(each not in (size, None) for size, each in zip(sizes, shape)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ModelError(f"the tensor {name!r} has the shape {list(sizes)}, where the model needs [{wanted}]")
        return tensor

    def ignore(self, name: str) -> None:
        self._unread.discard(name)

    def check_all_read(self) -> None:
        if self._unread:
            raise ModelError(f"the tensor {min(self._unread)!r} has no place in this architecture")
