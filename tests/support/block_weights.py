"""Block-quantised weights with their values in float64, and a check of a product with them."""

import numpy as np
from guarded import Guarded

from strop.operators import primitives as p
from strop.operators.numbers import block_quantized as blocks


def weights(rng, channels, depth, bits, block, zeros=False, offsets=False, scales="float32"):
    """A function that records them, and their values."""
    count = -(-depth // block)
    codes = rng.integers(0, 1 << bits, (channels, depth)).astype(np.uint8)
    codes[0], codes[-1] = (1 << bits) - 1, 0
    scale = rng.standard_normal((channels, count)).astype(np.float32)
    scale = {"float32": scale, "float16": scale.astype("f2").astype("f4"), "bfloat16": np.round(scale * 8) / 8}[scales]
    zero = rng.integers(0, 1 << bits, scale.shape) if zeros else np.full(scale.shape, 1 << bits - 1)
    offset = rng.standard_normal(scale.shape).astype(np.float32) * offsets
    each_scale, each_zero, each_offset = (each.repeat(block, 1)[:, :depth] for each in (scale, zero, offset))
    real = (codes.astype(float) - each_zero) * each_scale + each_offset
    return lambda: blocks.from_integers(codes, scale, zero, block, offset), real


def rounded(x, block):
    parts = np.split(x, range(block, x.shape[-1], block), -1)
    sizes = [np.abs(part).max(-1, keepdims=True) for part in parts]
    steps = [np.rint(part * (127 / np.where(size, size, 1))) for part, size in zip(parts, sizes)]
    return np.concatenate([part.astype(float) * size / 127 for part, size in zip(steps, sizes)], -1)


def source(rng, *shape):
    """An input with a row of zeros, and one whose integer sums are as large as they can be."""
    x = rng.standard_normal(shape, np.float32)
    x.reshape(-1, shape[-1])[1:3] = np.array([[-3], [0]])[: x.size // shape[-1] - 1]
    return x


CASES = [
    (4, 32, 96, 70, {"scales": "float16"}),
    (4, 16, 40, 33, {"zeros": True, "scales": "bfloat16"}),
    (2, 128, 256, 19, {"zeros": True}),
    (8, 32, 64, 64, {}),
    (8, 64, 100, 5, {"zeros": True}),
    (4, 32, 64, 37, {"offsets": True}),
]


def check_product(target, rounds, case, row_counts=(1, 2, 7, 11, 12)):
    (bits, block, depth, channels, traits), rng = case, np.random.default_rng(0)
    record, real = weights(rng, channels, depth, bits, block, **traits)
    bias = rng.standard_normal(channels, np.float32)

    def layer(x):
        return (blocks.rounded(x, block) if rounds else x) @ p.transpose(record(), (1, 0)) + bias

    guarded = Guarded(layer, [((2, "n", depth), np.float32)], target)
    assert guarded.chosen[0].startswith("block-quantized/")
    for rows in row_counts:
        x = source(rng, 2, rows, depth)
        exact = rounded(x, block) if rounds else x
        (got,), size = guarded.run([x], at_end=rows % 2), np.abs(exact) @ np.abs(real).T + np.abs(bias)
        assert (np.abs(got - (exact @ real.T + bias)) <= depth * 2**-24 * size).all()
