"""Constant matrices with a scale for each block of a row, in the form that keeps them compact."""

from __future__ import annotations

import numpy as np

from strop.formats.tflite.records import FileTensor, stored_type
from strop.formats.tflite.storage import GGML
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.numbers import block_quantized


def compact(x: Value) -> Value | None:
    """The real values of TFLite's blockwise integers or of Circle's GGML types; `None` for any other tensor."""
    if x.data is None or x.rank != 2 or x.size == 0:
        return None
    if isinstance(x, FileTensor) and stored_type(x) in GGML and x.data is x.original and not x.table["sparsity"]:
        return _from_ggml(x)
    blocks = x.quantization
    if blocks is None or not blocks.block_size or blocks.axis != 1 or blocks.per_tensor:
        return None
    return block_quantized.from_integers(x.data, blocks.scale, blocks.zero_point, blocks.block_size)


def _from_ggml(x: FileTensor) -> Value | None:
    form, (rows, length) = GGML[stored_type(x)], map(int, x.shape)
    if length % form.weights:
        return None
    stored = np.frombuffer(x.stored, np.uint8, rows * length // form.weights * form.size)
    codes, *parameters = form.unpack(stored.reshape(rows, -1))
    return block_quantized.dequantize(p.constant(codes), *parameters, bits=form.bits)
