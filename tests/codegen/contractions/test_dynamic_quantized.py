"""`precision=16` and `precision=8`, against float64."""

from functools import partial

import contract
import numpy as np
import pytest
from guarded import KERNEL_TARGETS, Guarded, noise

import strop
from strop.operators import primitives as p
from strop.operators.layers.normalization import layer_norm
from strop.settings import Settings

SATURATING = [name for name in ("avx2", "sse41") if name in KERNEL_TARGETS]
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
    rows, channels = 10 ** rng.uniform(-14, 14, (64, 1)), 10 ** rng.uniform(-9, 9, 256)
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


@pytest.mark.parametrize("kind", ["nan", "infinity", "no-data", "lowest", "feature"])
def test_winograd_on_int16_keeps_an_odd_pixel_to_the_results_that_read_it(kind):
    rng = np.random.default_rng(3)
    weights, x = noise(rng, (128, 3, 3, 128), "f"), contract.awkward(rng, (1, 16, 16, 128), kind)
    guarded = Guarded(
        lambda x: p.convolve(x, p.constant(weights), **WINDOW), [x], "wide-adders", 1, Settings(16, ("winograd/4x4",))
    )
    assert any(name.startswith("int16_gemm") for names in guarded.generated.kernels for name in names)
    expected = contract.summed(partial(contract.convolve, **WINDOW), contract.exact(x), weights, 16)
    contract.assert_meets(guarded.run([x], True)[0], expected)


@pytest.mark.parametrize("precision", [16, 8])
def test_features_that_nothing_reads_disturb_nothing(precision):
    rng = np.random.default_rng(6)
    x, weights = noise(rng, (32, 256), "f"), noise(rng, (256, 64), "f")
    weights[5:9] = 0
    clean, chosen = run(lambda x: x @ weights, x, precision)
    x[:, 5:9] = [1.7e9, -9999, -3.4e38, 1e3]
    assert chosen[0].startswith("dynamic-quantized")
    np.testing.assert_array_equal(run(lambda x: x @ weights, x, precision)[0], clean)


@pytest.mark.parametrize("precision", [16, 8])
def test_features_that_some_results_do_not_read_do_not_disturb_those(precision):
    rng = np.random.default_rng(7)
    for count in (1, 128):
        x, weights = noise(rng, (32, 256), "f"), noise(rng, (256, 64), "f")
        weights[:count, :20], x[::2, :count] = 0, x[::2, :count] * 1e6
        got, _ = run(lambda x, weights=weights: x @ weights, x, precision)
        assert relative_error(got[:, :20], (x.astype(float) @ weights)[:, :20]) < 4e-3


@pytest.mark.parametrize("target", ["wide-adders", "host"])
@pytest.mark.parametrize("spikes", [1, 3, 12])
@pytest.mark.parametrize("depth", [33, 1024])
def test_rows_with_spikes_of_every_size_meet_the_contract(depth, spikes, target):
    """Most rows are plain, so that the median of the terms is no help."""
    rng = np.random.default_rng(depth + spikes)
    x, weights = noise(rng, (400, depth), "f"), noise(rng, (depth, 101), "f")
    for row, size in zip(x[::4], np.geomspace(1, 1e7, 100)):
        row[rng.choice(depth, spikes, replace=False)] *= size
    got, _ = run(lambda x: x @ weights, x, 16, "dynamic-quantized", target=target)
    contract.assert_meets(got, contract.summed(np.matmul, contract.exact(x), weights, 16))


@pytest.mark.parametrize("channels", [1, 5, 19])
def test_rows_with_spikes_reach_a_result_whose_channels_lie_apart(channels):
    rng = np.random.default_rng(channels)
    x, weights = noise(rng, (40, 64), "f"), noise(rng, (64, channels), "f")
    x[::3, 7] *= 1e4

    def interleaved(x):
        return p.concat([(x @ weights)[..., None], p.full((40, channels, 1), 7, np.float32)], 2)

    got, _ = run(interleaved, x, 16, "dynamic-quantized", target="host")
    contract.assert_meets(got[..., 0], contract.summed(np.matmul, contract.exact(x), weights, 16))
    assert (got[..., 1] == 7).all()


def test_a_few_channels_with_towering_weights_are_right_where_those_meet_zeros():
    rng = np.random.default_rng(8)
    x, weights = noise(rng, (200, 192), "f"), noise(rng, (192, 33), "f")
    weights[:64, :4] *= 2e4
    x[::10, :64] = 0
    got, _ = run(lambda x: x @ weights, x, 16, "dynamic-quantized")
    contract.assert_meets(got, contract.summed(np.matmul, contract.exact(x), weights, 16))


@pytest.mark.parametrize("target", SATURATING)
@pytest.mark.parametrize("depth", [17, 64, 203])
@pytest.mark.parametrize("name", ["dynamic-quantized/uint8x4", "dynamic-quantized/uint8x4-long"])
def test_bytes_never_saturate(name, depth, target):
    """Rows of 0 and 255 meet all of a channel's positive weights, or all of its negative ones."""
    weights = noise(np.random.default_rng(depth), (depth, 40), "f")
    weights[:, 0] *= 8  # as in trained layers; were all channels alike, one scale would do better, and int16 be chosen
    x = np.concatenate([weights.T > 0, weights.T < 0]).astype("f")
    guarded = Guarded(lambda x: x @ weights, [x], target, 1, Settings(8, (name,)))
    assert guarded.chosen == [name]
    np.testing.assert_allclose(guarded.run([x], True), guarded.run_prepared([x]), rtol=1e-5, atol=1e-4)
    assert relative_error(guarded.run([x], True)[0], x @ weights) < 0.03


def test_raw_features_whose_weights_undo_their_units():
    rng = np.random.default_rng(8)
    units = 10 ** rng.uniform(-6, 6, 128)
    x, weights = (noise(rng, (32, 128), "f") * units).astype("f"), (noise(rng, (64, 128), "f") / units).T.astype("f")
    got, _ = run(lambda x: x @ weights, x, 16, "dynamic-quantized")
    contract.assert_meets(got, contract.summed(np.matmul, contract.exact(x), weights, 16))


def test_layers_that_would_not_gain_or_not_survive_keep_more_bits():
    rng = np.random.default_rng(4)
    x, weights = noise(rng, (64, 256), "f"), noise(rng, (256, 256), "f")
    spiked, uneven, gains = (
        weights + 300 * np.eye(256, dtype="f"),
        weights * np.geomspace(1, 1e3, 256, dtype="f")[:, None],
        np.ones(256, "f"),
    )
    gains[7] = 30
    on_int16 = [
        lambda x: x @ spiked,
        lambda x: x @ uneven,
        lambda x: layer_norm(x, p.constant(gains), p.constant(gains / 9)) @ weights,
    ]
    for function in on_int16:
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
