"""Float products on the paired kernel, against NumPy in float64."""

import numpy as np
import pytest
from guarded import Guarded, noise

from strop import TensorType
from strop.operators import primitives as p
from strop.settings import Settings

EPS = np.finfo("f").eps


def product(weights, x, paired=True, threads=1):
    guarded = Guarded(lambda x: x @ weights, [x], "wide-adders", threads, Settings(force=("paired",)))
    assert ("paired" in str(guarded.generated.module)) == paired
    first, second = (guarded.run([x], at_end)[0] for at_end in (True, False))
    np.testing.assert_array_equal(first, second)
    return first


def errors(weights, x, **options):
    """The errors, in units of the last place of each sum of the terms' sizes."""
    wide = x.astype(float)
    return np.abs(product(weights, x, **options) - wide @ weights) / (EPS * np.abs(wide) @ np.abs(weights))


@pytest.mark.parametrize(("rows", "depth", "channels"), [(16, 48, 192), (37, 101, 131), (23, 770, 200), (49, 64, 257)])
def test_sizes_around_the_tiles(rows, depth, channels):
    rng = np.random.default_rng(depth)
    assert errors(noise(rng, (depth, channels), "f"), noise(rng, (rows, depth), "f"), threads=depth % 3 + 1).max() < 8


def test_rows_and_channels_of_very_different_sizes():
    rng = np.random.default_rng(1)
    rows, depth, channels = (10 ** rng.uniform(-6, 6, shape) for shape in [(40, 1), (200, 1), 160])
    x, weights = np.abs(noise(rng, (40, 200), "f")) * rows / depth.T, noise(rng, (200, 160), "f") * depth * channels
    assert errors(weights.astype("f"), x.astype("f")).max() < 8


def test_zeros_and_whole_numbers_stay_exact():
    rng = np.random.default_rng(3)
    weights, x = rng.integers(-20, 21, (96, 160)).astype("f"), rng.integers(-9, 10, (24, 96)).astype("f")
    x[3], weights[5], weights[:, 7] = 0, 0, 0
    np.testing.assert_array_equal(product(weights, x, paired=False), x.astype(int) @ weights.astype(int))


def test_infinities_and_nan_stay_in_their_rows_with_their_signs():
    rng = np.random.default_rng(4)
    weights, x = noise(rng, (96, 160), "f"), noise(rng, (24, 96), "f")
    weights[0, 3], x[1, 0], x[2, 40], x[3, 95], x[4, 9], x[5, :2] = 0, np.inf, -np.inf, np.inf, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(product(weights, x), (x[..., None].astype(float) * weights).sum(1), atol=3e-5)


def test_a_filter_bank_keeps_its_quiet_bands():
    rng = np.random.default_rng(5)
    bank = np.maximum(3 - np.abs(np.arange(256)[:, None] - 2 * np.arange(128)), 1e-12).astype("f")
    assert errors(bank, 10 ** rng.uniform(-9, 3, (32, 256)).astype("f"), paired=False).max() < 8


def test_convolutions_of_any_size_from_one_compilation():
    rng = np.random.default_rng(6)
    first, second = noise(rng, (160, 1, 1, 52), "f"), noise(rng, (144, 1, 1, 160), "f")

    def layers(x):
        return p.convolve(p.maximum(p.convolve(x, p.constant(first)), 0.0), p.constant(second), strides=(2, 3))

    guarded = Guarded(layers, [TensorType("f", ("n", "h", "w", 52))], "wide-adders", 2)
    assert len({name for names in guarded.generated.kernels for name in names if "paired" in name}) >= 2
    for shape in [(1, 1, 1), (2, 5, 3), (1, 31, 70)]:
        guarded.check(noise(rng, (*shape, 52), "f"), terms=160)
