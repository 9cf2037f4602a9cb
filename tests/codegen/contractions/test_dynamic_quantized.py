"""`precision=16` and `precision=8`, against float64."""

from functools import partial

import contract
import numpy as np
import pytest
from guarded import Guarded, noise

import strop
from strop.operators import primitives as p
from strop.operators.layers.normalization import layer_norm
from strop.settings import Settings

WINDOW = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (1, 1))}


def run(function, x, precision, *force, target="wide-unsigned-dot"):
    guarded = Guarded(function, [x], target, 1, Settings(precision, force))
    return guarded.run([x], True)[0], [choice.chosen for choice in guarded.generated.choices]


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("precision", "name", "error"), [(16, "dynamic-quantized/int16x2", 3e-4), (8, "dynamic-quantized/uint8x4", 1.5e-2)]
)
def test_rows_and_channels_of_any_size_keep_their_precision(precision, name, error):
    rng = np.random.default_rng(1)
    rows, channels = 10 ** rng.uniform(-25, 25, (64, 1)), 10 ** rng.uniform(-9, 9, 256)
    x, weights = (noise(rng, (64, 384), "f") * rows).astype("f"), (noise(rng, (384, 256), "f") * channels).astype("f")
    got, chosen = run(lambda x: x @ weights, x, precision)
    assert chosen == [name]
    assert relative_error(got / rows / channels, x.astype(float) @ weights / rows / channels) < error


@pytest.mark.parametrize("target", ["wide-adders", "wide-unsigned-dot"])
@pytest.mark.parametrize("precision", [16, 8])
@pytest.mark.parametrize("depth", [16, 4099])
def test_a_row_that_follows_its_weights_does_not_overflow(target, precision, depth):
    weights = np.random.default_rng(2).choice(np.float32([-0.3, 0.3]), (depth, 32))
    x = np.concatenate([weights.T, -weights.T, np.eye(8, depth, dtype="f")])
    got, _ = run(lambda x: x @ weights, x, precision, "dynamic-quantized", target=target)
    np.testing.assert_allclose(got, x.astype(float) @ weights, atol=1e-2 * 0.09 * depth)


def test_winograd_on_words_keeps_what_is_not_a_number():
    rng = np.random.default_rng(3)
    weights, x = noise(rng, (256, 3, 3, 256), "f"), noise(rng, (1, 24, 24, 256), "f")
    x[0, 5, 5, 0], x[0, 13, 13, 1] = np.nan, np.inf
    guarded = Guarded(
        lambda x: p.convolve(x, p.constant(weights), **WINDOW), [x], "wide-adders", 1, Settings(16, ("winograd/4x4",))
    )
    assert "_scaled" in str(guarded.generated.module)
    (got,), expected = (
        guarded.run([x], True),
        contract.summed(partial(contract.convolve, **WINDOW), contract.exact(x), weights).value,
    )
    assert np.isnan(got[~np.isfinite(expected)]).all() and np.isfinite(got).mean() > 0.7
    assert relative_error(got[np.isfinite(got)], expected[np.isfinite(got)]) < 2e-3


def test_layers_that_would_not_gain_or_not_survive_keep_more_bits():
    rng = np.random.default_rng(4)
    x, weights = noise(rng, (64, 256), "f"), noise(rng, (256, 256), "f")
    spiked, uneven, gains = (
        weights + 300 * np.eye(256, dtype="f"),
        weights * np.geomspace(1, 1e3, 256, dtype="f")[:, None],
        np.ones(256, "f"),
    )
    gains[7] = 30
    words = [
        lambda x: x @ spiked,
        lambda x: x @ uneven,
        lambda x: layer_norm(x, p.constant(gains), p.constant(gains / 9)) @ weights,
    ]
    for function in words:
        assert run(function, x, 8)[1] == ["dynamic-quantized/int16x2"]
    for function in (lambda x: x[:, :8] @ weights[:8], lambda x: p.log(x @ weights), lambda x: x @ np.abs(weights)):
        assert not run(function, x, 8)[1][0].startswith("dynamic-quantized")
    assert not run(lambda x: x @ weights, x, 32)[1][0].startswith("dynamic-quantized")


def test_edge_filters_on_a_bright_image_keep_its_faint_detail():
    rng = np.random.default_rng(5)
    x, weights = 200 + noise(rng, (1, 40, 40, 3), "f"), noise(rng, (64, 7, 7, 3), "f")
    weights -= weights.mean((1, 2, 3), keepdims=True)
    window = WINDOW | {"strides": (2, 2), "pads": ((0, 0), (0, 0))}
    got, _ = run(lambda x: p.convolve(x, p.constant(weights), **window), x, 8, "dynamic-quantized")
    expected = contract.summed(partial(contract.convolve, **window), contract.exact(x), weights).value
    assert relative_error(got, expected) < 0.05


def test_other_precisions_are_refused():
    with pytest.raises(strop.InputError, match="precision must be 32, 16 or 8, not 4"):
        strop.load(strop.trace(lambda x: -x, np.zeros(1)), precision=4)
