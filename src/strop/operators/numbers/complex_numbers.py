"""Complex tensors, which primitives only move: operators compute on their real and imaginary parts."""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.ir import TensorType, Value
from strop.operators import primitives as p
from strop.operators.numbers.reinterpret import reinterpret
from strop.operators.tape import SideTable
from strop.operators.tensors import shapes

PARTS = SideTable(dict[Value, tuple[Value, Value]])  # the real and imaginary parts of what `join_complex` made


def join_complex(real: Value, imaginary: Value) -> Value:
    result = reinterpret(shapes.stack([real, imaginary], -1), np.dtype(np.complex64))
    PARTS.get()[result] = real, imaginary
    return result


def split_complex(x: Value) -> tuple[Value, Value]:
    """The real and imaginary parts. A value that `join_complex` made is never packed just to be taken apart."""
    if x.dtype.kind != "c":
        raise ModelError(f"expected a complex tensor, not {x.type}")
    source = x
    while source.producer and source.op == "reshape":
        source = source.producer.inputs[0]
    if known := PARTS.get().get(source):
        a, b = (p.reshape(part, x.shape) for part in known)
    elif x.dtype == np.complex64:
        a, b = shapes.unstack(reinterpret(x, np.dtype(np.float32)), -1)
    else:  # no lane is as wide as a complex128
        a, b = p.host(_split, [x], [TensorType(np.float64, x.shape)] * 2)
    return a, b


def _split(array: np.ndarray) -> list[np.ndarray]:
    return [array.real, array.imag]


def magnitude(x: Value) -> Value:
    a, b = map(abs, split_complex(x))
    # Scaled by a power of two, so that squares neither overflow nor vanish.
    larger, shift = p.maximum(a, b), 2.0 ** (np.finfo(a.dtype).maxexp * 5 // 8)
    down, up = (p.constant(factor, a.dtype) for factor in (1 / shift, shift))
    scale = p.where(larger > shift**0.75, down, p.where(larger < shift**-0.75, up, 1))
    return p.sqrt((a * scale) ** 2 + (b * scale) ** 2) / scale


def complex_product(a: Value, b: Value) -> Value:
    (ar, ai), (br, bi) = split_complex(a), split_complex(b)
    return join_complex(ar * br - ai * bi, ar * bi + ai * br)
