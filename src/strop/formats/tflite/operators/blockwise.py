"""Constant matrices with a scale for each block of a row, in the form that keeps them compact."""

from __future__ import annotations

import numpy as np

from strop.formats.tflite.records import FileTensor, stored_type
from strop.formats.tflite.storage import GGML
from strop.ir import Value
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
    """A block starts with its scale. In Q4_1 an offset follows, and the low halves of the bytes come first."""
    name, (rows, length) = stored_type(x), map(int, x.shape)
    count, size, _ = GGML[name]
    if length % count:
        return None
    blocks = np.frombuffer(x.stored, np.uint8, rows * length // count * size).reshape(rows, -1, size)
    scales, offsets = (blocks[..., start : start + 2].view("<f2")[..., 0].astype(np.float32) for start in (0, 2))
    if name.startswith("GGML_Q8"):
        return block_quantized.from_integers(blocks[..., -count:].reshape(rows, -1).view(np.int8), scales, 0, count)
    codes = np.concatenate([blocks[..., -16:] & 15, blocks[..., -16:] >> 4], -1).reshape(rows, -1)
    if name == "GGML_Q4_0":
        return block_quantized.from_integers(codes, scales, 8, count)
    return block_quantized.from_integers(codes, scales, 0, count, offsets)
