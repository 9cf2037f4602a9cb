"""What is exact in a plain sum stays exact, and faster methods keep away from results that could show them."""

from functools import partial

import contract
import numpy as np
import pytest
from guarded import Guarded, noise

from strop import TensorType
from strop.operators import primitives as p
from strop.operators.layers import activations
from strop.operators.layers.convolution import convolve_transposed
from strop.operators.layers.normalization import layer_norm, softmax
from strop.settings import Settings

WINDOW = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (1, 1))}
CONVOLVE = partial(contract.convolve, **WINDOW)
SHARING = Settings(force=("winograd/4x4", "paired"))


def run(function, x, settings=SHARING, shape=None):
    """The result, and the methods that gave it."""
    guarded = Guarded(function, [TensorType(x.dtype, shape or x.shape)], "wide-adders", 1, settings)
    return guarded.run([x], True)[0], {choice.chosen.partition("/")[0] for choice in guarded.generated.choices}


def layer(weights):
    return lambda x: p.convolve(x, p.constant(weights), **WINDOW) if weights.ndim == 4 else x @ weights


@pytest.mark.parametrize("shape", [(24, 3, 3, 96), (96, 48)])
def test_sharing_keeps_away_from_counts_one_sign_and_abrupt_uses(shape):
    rng = np.random.default_rng(1)
    weights, x = noise(rng, shape, "f"), noise(rng, (1, 8, 8, 96), "f")
    one_positive = weights.copy()
    (one_positive if len(shape) == 4 else one_positive.T)[3] **= 2
    for each in (np.round(3 * weights), one_positive):
        assert run(layer(each), x)[1] == {"direct"}
    uses = [lambda y: y > 0, p.floor, lambda y: p.cast(y * 2, "int32"), p.sqrt, lambda y: p.log(y + 1), lambda y: 1 / y]
    for use in uses:
        assert run(lambda x, use=use: use(p.maximum(layer(weights)(x), -9.0)), x)[1] == {"direct"}
    for use in (softmax, lambda y: activations.leaky_relu(y, 0.1), lambda y: layer_norm(y, None, None)):
        assert run(lambda x, use=use: use(layer(weights)(x)), x)[1] <= {"winograd", "paired"}


def test_a_one_hot_row_looks_its_weights_up_exactly():
    rng = np.random.default_rng(2)
    weights, x = noise(rng, (200, 99), "f"), noise(rng, (50, 200), "f")
    x[::3] = np.eye(200, dtype="f")[:50:3]
    got, methods = run(layer(weights), x)
    assert methods == {"paired"}
    np.testing.assert_array_equal(got[::3], weights[:50:3])


def test_a_filter_over_zeros_gives_zeros():
    rng = np.random.default_rng(3)
    x = noise(rng, (1, 19, 21, 32), "f")
    x[:, 6:, 9:] = 0
    got, methods = run(layer(noise(rng, (20, 3, 3, 32), "f")), x)
    assert methods == {"winograd"} and not got[:, 7:, 10:].any()


@pytest.mark.parametrize("precision", [32, 16])
@pytest.mark.parametrize("depth", [24, 512])
@pytest.mark.parametrize("form", ["2x2", "4x4"])
def test_winograd_beside_pixels_of_every_contrast(form, depth, precision):
    """Just under the size that sends a tile to the plain sum is the worst case."""
    rng = np.random.default_rng(4)
    weights, x = noise(rng, (96, 3, 3, depth), "f"), np.maximum(noise(rng, (12, 16, 16, depth), "f"), 0)
    sizes = np.geomspace(0.5, 30, len(x))[:, None, None] * 9 * 0.4 * depth
    x[:, ::5, ::5, 0] = sizes
    x[::2, 8:, :, 0] = sizes[::2]
    got, methods = run(layer(weights), x, Settings(precision, force=(f"winograd/{form}",)))
    assert methods == {"winograd"}
    contract.assert_meets(got, contract.summed(CONVOLVE, contract.exact(x), weights, precision))


@pytest.mark.parametrize("size", [3, 10, 30, 100, 1e3, 1e4, 1e6])
@pytest.mark.parametrize("place", [(5, 0, 0, 7), (5, 0, 0), (5, 2), (slice(None), 0, 0)], ids=str)
def test_winograd_with_weights_that_tower_over_the_rest(place, size):
    """They meet the padding, and the zeros of a ReLU."""
    rng = np.random.default_rng(7)
    weights, x = noise(rng, (16, 3, 3, 32), "f"), np.maximum(noise(rng, (4, 12, 12, 32), "f"), 0)
    weights[place] *= size
    got, _ = run(layer(weights), x)
    contract.assert_meets(got, contract.summed(CONVOLVE, contract.exact(x), weights))


@pytest.mark.parametrize("shift", [80, -86])
def test_a_softmax_whose_maximum_was_not_subtracted(shift):
    rng = np.random.default_rng(8)
    x, weights = noise(rng, (9, 256), "f") + shift, noise(rng, (256, 32), "f") * 100
    got, _ = run(lambda x: p.exp(x) * (1 / p.reduce(p.exp(x), "sum", [-1])) @ weights, x)
    powers = np.exp(x.astype(float))
    contract.assert_meets(got, contract.summed(np.matmul, contract.exact(powers / powers.sum(-1)[:, None]), weights))


def test_a_softmax_averages_the_largest_floats_without_overflow():
    got, _ = run(lambda x: softmax(x) @ np.full((50, 3), -3e38, "f"), np.zeros((4, 50), "f"))
    np.testing.assert_allclose(got, -3e38, rtol=1e-5)


@pytest.mark.parametrize("depth", [96, 3072])
def test_pairs_beside_features_of_every_size_that_some_results_ignore(depth):
    rng = np.random.default_rng(5)
    weights, x = noise(rng, (depth, 96), "f"), noise(rng, (240, depth), "f")
    features = [3, 3 + depth // 3, 17, depth - 1]
    weights[features, :40] *= 1e-6
    x[:, features] *= np.geomspace(1, 1e7, len(x))[:, None]
    got, methods = run(layer(weights), x)
    assert methods == {"paired"}
    assert (np.abs(got - x.astype(float) @ weights) <= contract.SHARES[32] * np.abs(x) @ np.abs(weights)).all()


def test_a_division_is_not_folded_into_a_count():
    x, ones = np.full((1, 9, 9, 1), 255, "f"), p.constant(np.ones((1, 7, 7, 1), "f"))
    assert (run(lambda x: p.convolve(x, ones) / 49, x)[0] == 255).all()


def test_denormals_are_kept():
    got, _ = run(lambda x: p.log(x @ np.eye(2, dtype="f") + 1e-38), np.float32([[0, 1e-39]]))
    np.testing.assert_allclose(got, np.log([[1e-38, 1.1e-38]]), rtol=1e-6)


@pytest.mark.parametrize(("taps", "strides", "dilations"), [((3, 3), (2, 2), (1, 1)), ((2, 5), (3, 2), (1, 2))])
def test_a_transposed_convolution_spreads_nan_only_under_its_filter(taps, strides, dilations):
    rng = np.random.default_rng(6)
    weights, x = noise(rng, (5, *taps, 7), "f"), contract.awkward(rng, (1, 9, 8, 7), "nan")
    got, _ = run(lambda x: convolve_transposed(x, p.constant(weights), strides, dilations), x)
    linear = partial(contract.convolve_transposed, strides=strides, dilations=dilations)
    contract.assert_meets(got, contract.summed(linear, contract.exact(x), weights))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(1, 1_000_003, 1), (1, 300_001, 19), (1, 3, 400_009), (200_003, 5, 3)])
def test_long_sums_of_like_terms_do_not_drift(shape, symbolic):
    x, open_shape = np.full(shape, 0.1, "f"), ("a", "b", shape[2]) if symbolic else None
    for axes in [(0, 1), (1, 2), (0, 1, 2)]:
        got, _ = run(partial(p.reduce, kind="sum", axes=axes), x, shape=open_shape)
        np.testing.assert_allclose(got, x.sum(axes, float, keepdims=True), rtol=1e-6)
    x.flat[5] = np.inf
    assert run(partial(p.reduce, kind="sum"), x, shape=open_shape)[0] == np.inf


@pytest.mark.parametrize("depth", [100_003, "k"])
def test_long_products_of_like_terms_do_not_drift(depth):
    x = np.full((7, 100_003), 0.1, "f")
    got, _ = run(lambda x: x @ p.transpose(x, (1, 0)), x, shape=(7, depth))
    np.testing.assert_allclose(got, x.astype(float) @ x.T.astype(float), rtol=1e-5)


@pytest.mark.parametrize("taps", [(1, 20_005), (20_005, 1)])
def test_long_depthwise_filters_do_not_drift(taps):
    x, weights = np.full((1, taps[0] + 1, taps[1] + 2, 3), 0.1, "f"), np.ones((3, *taps, 1), "f")
    got, methods = run(lambda x: p.convolve(x, p.constant(weights), groups=3), x, Settings(force=("depthwise",)))
    assert methods == {"depthwise"}
    np.testing.assert_allclose(got, 20_005 * float(x.flat[0]), rtol=1e-5)
