"""Weights in blocks, against plain rounding as Q4_0 and Q8_0 define it."""

import ml_dtypes
import numpy as np
import pytest

import strop
from strop.quantizer.blocks import quantize_blocks


def plain(weights, bits):
    blocks = weights.reshape(-1, 32)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
    scales = (peaks / -8 if bits == 4 else np.abs(peaks) / 127).astype(np.float16).astype(np.float32)
    return (np.rint(blocks / scales).clip(-128, 7 if bits == 4 else 127) * scales).reshape(weights.shape)


def matrix(outputs=700, depth=128):
    return np.random.default_rng(0).standard_t(6, (outputs, depth)).astype(np.float32) / 20


def test_eight_bits_round_to_nearest():
    assert np.mean(quantize_blocks(matrix(), 8).dequantize() == plain(matrix(), 8)) > 0.9999


def test_four_bits_lose_less_than_plain_rounding():
    blocks = quantize_blocks(matrix(), 4)
    assert (blocks.codes.min(), blocks.codes.max(), blocks.scales.dtype) == (-8, 7, np.float16)
    assert np.square(blocks.dequantize() - matrix()).sum() < 0.95 * np.square(plain(matrix(), 4) - matrix()).sum()


def test_statistics_lower_the_error_on_unseen_inputs():
    rng, weights = np.random.default_rng(1), matrix()
    mixed = rng.normal(size=(4000, 16)) @ rng.normal(size=(16, 128)) + rng.normal(size=(4000, 128))
    seen, unseen = np.split(mixed * rng.lognormal(size=128), 2)
    moments = seen.T @ seen / len(seen)
    none, power, full = (
        np.square(unseen @ (quantize_blocks(weights, 4, moments=each).dequantize() - weights).T).mean()
        for each in (None, moments.diagonal(), moments)
    )
    assert power < 0.8 * none
    assert full < 0.3 * power


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("moments", [None, np.zeros(70), np.zeros((70, 70)), np.ones((70, 70))])
def test_short_blocks_zeros_and_dead_inputs(bits, moments):
    weights = matrix(5, 70).astype(ml_dtypes.bfloat16)
    weights[2] = 0
    restored = quantize_blocks(weights, bits, moments=moments).dequantize()
    assert not restored[2].any()
    assert np.abs(restored - weights.astype(np.float32)).max() < float(np.abs(weights).max()) * 2.0 ** (2 - bits)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e9])
def test_weights_that_no_scale_holds_are_refused(value):
    weights = matrix()
    weights[600, 3] = value
    with pytest.raises(strop.ModelError, match="cannot be quantised"):
        quantize_blocks(weights, 4)
