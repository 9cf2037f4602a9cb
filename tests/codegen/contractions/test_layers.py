"""Matrix, convolution and depthwise kernels, at sizes under, at and over their tiles."""

import numpy as np
import pytest
from guarded import HOST, KERNEL_TARGETS, Guarded, check, noise

from strop import TensorType
from strop.codegen.bands.chain import Chain
from strop.operators import primitives as p
from strop.operators.layers.normalization import softmax
from strop.operators.numbers.quantized import centered, requantize_float
from strop.settings import Settings, Workload

each_target = pytest.mark.parametrize("target", KERNEL_TARGETS)
each_type = pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])


def layer(rng, contraction, x, weights, channels, **geometry):
    """A layer with a bias and an activation; on bytes, with zero points and a requantisation."""
    weights = p.as_values(weights)[0]
    if x.dtype.kind == "f":
        return p.maximum(contraction(x, weights, **geometry) + noise(rng, channels, "f"), -1.0)
    zeros = [noise(rng, (), x.dtype), noise(rng, (), x.dtype) if x.dtype.kind == "u" else 0]
    total = contraction(centered(x, zeros[0]), centered(weights, zeros[1]), **geometry)
    return requantize_float(
        total + rng.integers(-999, 999, channels, np.int32), 1e-3 * rng.random(channels), 3, x.dtype
    )


@each_target
@each_type
def test_matrix_products(target, dtype):
    rng, lanes = np.random.default_rng(1), KERNEL_TARGETS[target].lanes(np.dtype("f"))
    sizes = [
        (1, 9, 8 * lanes + 1),
        (5, 1, 1),
        (6, 4, 2 * lanes),
        (7, 7, 2 * lanes + 3),
        (29, 18, max(3 * lanes - 1, 5)),
    ]
    arrays = [noise(rng, (rows, depth), dtype) for rows, depth, _ in sizes]

    def products(*xs):
        return [layer(rng, p.contract, x, noise(rng, (k, n), dtype), n) for x, (_, k, n) in zip(xs, sizes)]

    check(products, *arrays, target=target, terms=18)


@each_target
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_products_of_any_size_from_one_compilation(target, dtype):
    rng = np.random.default_rng(2)

    def product(a, b):
        return p.contract(a, b) if dtype == "float32" else p.contract(centered(a, 3), centered(b, 200))

    guarded = Guarded(product, [TensorType(dtype, (2, "m", "k")), TensorType(dtype, (2, "k", "n"))], target)
    for m, k, n in [(1, 1, 1), (5, 3, 15), (6, 4, 16), (7, 5, 17), (17, 8, 64), (9, 33, 131)]:
        guarded.check(noise(rng, (2, m, k), dtype), noise(rng, (2, k, n), dtype), terms=33)


def random_geometry(rng):
    size = rng.choice([1, 2, 3, 3, 5], 2).tolist()
    geometry = {"strides": rng.choice([1, 1, 2, 3], 2), "dilations": rng.choice([1, 1, 1, 2], 2)}
    geometry["pads"] = rng.integers(0, 3, (2, 2))
    image = [
        int((taps - 1) * d + 1 + rng.integers(0, most)) for taps, d, most in zip(size, geometry["dilations"], (4, 19))
    ]
    return size, image, geometry


@each_target
@each_type
@pytest.mark.parametrize("depthwise", [False, True])
def test_convolutions(target, dtype, depthwise):
    rng = np.random.default_rng([3, depthwise, *f"{target}{dtype}".encode()])
    lanes = KERNEL_TARGETS[target].lanes(np.dtype("f"))
    for width in (max(lanes - 1, 2), 2 * lanes, 2 * lanes + 3):
        size, image, geometry = random_geometry(rng)
        groups, depth = (width, 1) if depthwise else (int(rng.choice([1, 1, 2])), int(rng.choice([1, 3, 4, 7])))
        channels = groups * (int(rng.choice([1, 1, 2])) if depthwise else width)
        weights, x = noise(rng, (channels, *size, depth), dtype), noise(rng, (2, *image, groups * depth), dtype)
        geometry |= {"groups": groups, "weights": weights, "channels": channels}
        check(lambda x, geometry=geometry: layer(rng, p.convolve, x, **geometry), x, target=target, terms=175)


@each_target
def test_byte_products_never_saturate(target):
    x = np.full((1, 3, 9, 64), 255, np.uint8)

    def sums(x):
        dense = [np.full((17, 3, 3, 64), extreme, np.int8) for extreme in (-128, 127)]
        results = [p.convolve(centered(x, 0), centered(p.constant(w), 0)) for w in dense]
        return [*results, p.convolve(centered(x, 0), p.constant(np.full((64, 3, 3, 1), -128, np.int16)), groups=64)]

    outputs = Guarded(sums, [x], target).run([x], True)
    assert [np.unique(output).tolist() for output in outputs] == [
        [-128 * 255 * 576],
        [127 * 255 * 576],
        [-128 * 255 * 9],
    ]


@each_target
def test_zero_points_known_only_at_run_time(target):
    rng = np.random.default_rng(4)
    arrays = [noise(rng, shape, "uint8") for shape in [(1, 5, 6, 5), (), (9, 3, 3, 5), ()]]
    check(lambda x, a, w, b: p.convolve(centered(x, a), centered(w, b), pads=((1, 1), (2, 0))), *arrays, target=target)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("seed", range(4))
def test_chains_over_bands_of_rows(dtype, seed):
    """A small cache makes even these images run in bands. Parts run one after another, as when the pool is busy."""
    rng = np.random.default_rng([5, seed])

    def block(x, channels, taps, stride):
        wide = layer(rng, p.convolve, x, noise(rng, (32, 1, 1, x.shape[3]), dtype), 32)
        geometry = {"groups": 32, "strides": (stride, stride), "pads": ((taps // 2, taps // 2),) * 2}
        wide = layer(rng, p.convolve, wide, noise(rng, (32, taps, taps, 1), dtype), 32, **geometry)
        return layer(rng, p.convolve, wide, noise(rng, (channels, 1, 1, 32), dtype), channels)

    def network(x):
        x = block(x, 8, 3, 1 + seed % 2)
        x = p.concat([p.maximum(block(x, 8, 5, 1), x), x], 3)
        return p.window(block(x, 4, 3, 1), "max", (3, 3), (2, 2), pads=((0, 1), (1, 1)))

    shape = ("n", "h", "w", 3) if seed < 2 else (2, 83, 61, 3)
    target = "narrow-int16"
    guarded = Guarded(
        network, [TensorType(dtype, shape)], target, threads=seed % 3 + 1, l2_bytes=(900 if seed < 2 else 150) << 10
    )
    assert any(isinstance(item, Chain) for item in guarded.generated.items)
    for shape in [(2, 83, 61, 3), (1, 4, 5, 3), (1, 30, 17, 3)][: 3 if seed < 2 else 1]:
        guarded.check(noise(rng, shape, dtype), share=1e-5)


@each_type
@pytest.mark.parametrize("shape", [(1, 16, 12, 64), (2, 13, 18, 53), ("n", "h", "w", 48)])
def test_winograd_convolutions(dtype, shape):
    rng = np.random.default_rng(6)
    weights = noise(rng, (51, 3, 3, shape[3]), dtype)

    def network(x):
        y = layer(rng, p.convolve, x, weights, 51, pads=((1, 1), (0, 1)))
        return y, y[..., 3:] + y[..., :-3]

    guarded = Guarded(network, [TensorType(dtype, shape)], "narrow-int16", threads=2)
    assert guarded.chosen[0].startswith("winograd/")
    for each in [(1, 1, 2, 48), (2, 7, 10, 48)] if shape[0] == "n" else [shape]:
        guarded.check(noise(rng, each, dtype), share=1e-5)


@pytest.mark.parametrize(
    ("dtype", "size", "dilations", "image"),
    [
        ("float32", (5, 5), (1, 1), (15, 14)),
        ("float32", (2, 3), (2, 3), (21, 25)),
        ("float32", (7, 1), (1, 1), (30, 9)),
        ("float32", (1, 5), (1, 4), (1, 211)),
        ("int8", (1, 3), (1, 2), (1, 211)),
        ("int8", (2, 2), (1, 1), (14, 16)),
        ("uint8", (3, 3), (2, 1), (16, 14)),
    ],
)
def test_winograd_on_other_filters(dtype, size, dilations, image):
    rng = np.random.default_rng(11)
    weights, geometry = noise(rng, (96, *size, 96), dtype), {"dilations": dilations, "pads": ((0, size[0] - 1), (1, 2))}
    x = noise(rng, (2, *image, 96), dtype)
    generated = check(
        lambda x: layer(rng, p.convolve, x, weights, 96, **geometry), x, target="narrow-int16", share=1e-5
    )
    assert generated.choices[0].chosen.startswith("winograd/")


@pytest.mark.parametrize(("depth", "form"), [(112, "winograd/4x4"), (120, "winograd/2x2")])
def test_integer_winograd_is_exact_at_the_end_of_its_range(depth, form):
    """The largest tile leaves 26 bits for a result: 112 channels of extremes just fit, and 120 need another form."""
    weights = np.full((64, 3, 3, depth), 127, np.int16) * np.resize(np.int16([1, -1]), (64, 1, 1, 1))
    x = np.full((1, 18, 18, depth), 255, np.uint8)
    x[0, 9:, ::2] = 0
    settings = Settings(force=("winograd/4x4", "winograd/2x2"))
    generated = check(
        lambda x: p.convolve(centered(x, 0), p.constant(weights)), x, target="narrow-int16", settings=settings
    )
    assert generated.choices[0].chosen == form


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("symbolic", [False, True])
def test_attention_runs_over_bands_of_queries(threads, symbolic):
    rng = np.random.default_rng(12)

    def attention(x):
        query, key, value = (x @ noise(rng, (8, 8), "f") / 3 for _ in range(3))
        return softmax(query @ p.transpose(key, (0, 1, 3, 2))) @ value

    shape = ("n", 2, "t", 8) if symbolic else (2, 2, 400, 8)
    plain = Settings(skip=("attention",), workload=Workload(typical={"t": 400}))
    guarded = Guarded(
        attention, [TensorType("f", shape)], "narrow-int16", threads, plain, l2_bytes=(32 if symbolic else 128) << 10
    )
    chains = [item for item in guarded.generated.items if isinstance(item, Chain)]
    assert any(chain.links[-1].axis == 2 and len(chain.links) > 4 for chain in chains)
    for shape in [(2, 2, 400, 8), (1, 2, 1, 8), (3, 2, 25, 8)][: 3 if symbolic else 1]:
        guarded.check(noise(rng, shape, "f"), share=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("threads", [1, 2])
def test_signals_run_over_bands_of_samples(dtype, threads):
    rng = np.random.default_rng(13)

    def network(x):
        for channels, taps, stride, groups in [(32, 4, 2, 1), (32, 5, 1, 32), (16, 1, 1, 1), (4, 3, 3, 1)]:
            weights = noise(rng, (channels, 1, taps, x.shape[3] // groups), dtype)
            geometry = {"strides": (1, stride), "pads": ((0, 0), (taps - 1, 1)), "groups": groups}
            x = layer(rng, p.convolve, x, weights, channels, **geometry)
        return x

    generated = check(
        network,
        noise(rng, (2, 1, 3001, 2), dtype),
        target="narrow-int16",
        threads=threads,
        share=1e-5,
        l2_bytes=99 << 10,
    )
    assert any(isinstance(item, Chain) for item in generated.items)


@each_target
@each_type
def test_a_varying_batch_against_constant_weights(target, dtype):
    rng = np.random.default_rng(14)
    weights = noise(rng, (21, 171), dtype) // (1 if dtype == "uint8" else 8)
    guarded = Guarded(lambda x: layer(rng, p.contract, x, weights, 171), [TensorType(dtype, ("n", 21))], target)
    for rows in (1, 2, 13):
        guarded.check(noise(rng, (rows, 21), dtype), terms=21)


@each_target
@pytest.mark.parametrize("rows", [1, 23])
def test_small_weights_with_outliers_stay_exact(target, rows):
    """Inputs of 0 and 255 that follow the weights' signs reach the largest sums that any 16-bit lane can see."""
    rng = np.random.default_rng(7)
    weights = np.clip(rng.standard_t(3, (37, 1, 3, 150)) * 7, -255, 255).astype(np.int16)
    weights[0, 0, 0, :8] = [255, 255, -255, -255, 64, 64, 64, 65]
    signs = np.concatenate([weights > 0, weights < 0]).reshape(-1, 1, 3, 150)
    guarded = Guarded(
        lambda x: p.convolve(centered(x, 9), p.constant(weights)), [TensorType("uint8", (rows, 1, 3, 150))], target
    )
    assert ("sparse" in str(guarded.generated.module)) == (target in ("sse41", "avx", "avx2", "avx512f"))
    for start in range(0, len(signs) - rows + 1, rows):
        guarded.check((255 * signs[start : start + rows]).astype(np.uint8))


@each_type
def test_pruned_weights_are_skipped(dtype):
    rng = np.random.default_rng(8)
    weights = noise(rng, (35, 3, 2, 64), "int8" if dtype == "uint8" else dtype)
    weights[..., np.arange(64) // 8 % 3 > 0] = weights[:, 1] = 0

    def network(x):
        operands = (
            (x, p.constant(weights)) if dtype == "float32" else (centered(x, 5), centered(p.constant(weights), 0))
        )
        return p.convolve(*operands, pads=((1, 1), (1, 0)))

    for target in ("narrow-int16", "wide-unsigned-dot"):
        assert "sparse" in str(check(network, noise(rng, (1, 4, 9, 64), dtype), target=target, terms=99).module)


@each_target
def test_weights_that_bfloat16_holds_are_stored_in_it(target):
    rng = np.random.default_rng(9)
    weights = noise(rng, (700, 99), "f") * np.float32(2.0) ** rng.integers(-60, 60, 99).astype("f")
    weights = (weights.view("u4") & 0xFFFF0000).view("f")
    guarded = Guarded(lambda x: x @ weights, [x := np.eye(700, dtype="f")[[0, 333, 699]]], target)
    for got in (guarded.run([x], at_end=True), guarded.run_prepared([x])):
        np.testing.assert_array_equal(got[0], weights[[0, 333, 699]])
    assert (guarded.generated.weights.nbytes < 0.7 * weights.nbytes) == bool(guarded.target.vector_bytes)


def test_weights_that_float16_holds_are_stored_in_it():
    rng = np.random.default_rng(9)
    weights = p.constant(noise(rng, (200, 99), "float16").astype("f"))
    generated = check(lambda x: x @ weights, noise(rng, (1, 200), "f"), target="narrow-int16", terms=200, has_half=True)
    assert generated.weights.nbytes < 0.6 * weights.data.nbytes


@each_target
def test_layers_with_few_channels(target):
    rng = np.random.default_rng(10)
    filters = [(1, 2, 9, 1, 1), (3, 3, 5, 1, 2), (1, 1, 40, 1, 3), (2, 1, 1, 1, 1)]

    def layers(x):
        return [
            layer(
                rng, p.convolve, x, noise(rng, (n, h, w, 67), "f"), n, strides=strides, pads=((0, 0), (w // 2, w - 1))
            )
            for n, h, w, *strides in filters
        ] + [x @ p.transpose(x[:, :, :1], (0, 1, 3, 2))]

    guarded = Guarded(layers, [TensorType("f", (1, 3, "w", 67))], target)
    for width in (1, 8, 37):
        guarded.check(noise(rng, (1, 3, width, 67), "f"), terms=40 * 67)


def test_a_large_bias_does_not_cost_the_products_their_precision():
    weights = p.constant(np.full((1000, 8), 0.03, "f"))
    (y,) = Guarded(lambda x: x @ weights + np.full(8, 2**20, "f"), [TensorType("f", (1, 1000))], "narrow-int16").run(
        [np.ones((1, 1000), "f")], True
    )
    np.testing.assert_array_equal(y, 2**20 + 30)


@each_target
@each_type
def test_long_depthwise_filters(target, dtype):
    rng = np.random.default_rng(15)

    def layers(x):
        return [layer(rng, p.convolve, x, noise(rng, (9, 2, taps, 1), dtype), 9, groups=9) for taps in (16, 37)]

    check(layers, noise(rng, (1, 2, 47, 9), dtype), target=target, terms=74)


@each_target
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_channels_that_share_a_vector_with_the_depth(target, dtype):
    """The arena is full of NaN, which a float must not meet past the end of its depth."""
    rng, lanes = np.random.default_rng(22), max(KERNEL_TARGETS[target].lanes(np.dtype("f")), 4)
    filters = [(lanes // 2, 3, 2), (lanes // 4, 5, 2), (3 * lanes // 2, 3, 1), (5 * lanes // 4, 7, 3)]

    def layers(x):
        return [layer(rng, p.convolve, x, noise(rng, (n, k, k, 11), dtype), n, strides=(2, s)) for n, k, s in filters]

    target_lanes = KERNEL_TARGETS[target].lanes(np.dtype("f" if dtype == "float32" else "i4"))
    folds = tuple(f"direct/{product.name}/fold4" for product in KERNEL_TARGETS[target].products)
    generated = check(
        layers, noise(rng, (1, 9, 41, 11), dtype), target=target, terms=49 * 11, settings=Settings(force=folds)
    )
    assert all(choice.chosen.endswith("/fold4") == (target_lanes >= 8) for choice in generated.choices)


@pytest.mark.parametrize("target", ["wide-unsigned-dot", "narrow-signed-dot", HOST])
@pytest.mark.parametrize("seed", range(6))
def test_byte_depthwise_layers_on_whole_vectors(target, seed):
    """Their lanes are out of order, which every kind of operand in the tail must follow."""
    rng, dtype = np.random.default_rng([23, seed]), ["int8", "uint8"][seed % 2]
    channels, (size, image, geometry) = int(rng.choice([32, 48, 64, 99, 176])), random_geometry(rng)
    geometry["pads"] *= seed < 4  # a padded copy would hide the flip
    tables = noise(rng, (256, channels), "int16")

    def layers(x):
        weights = noise(rng, (3, channels, *size, 1), dtype)
        y, z, w = (
            layer(rng, p.convolve, x[:, :, ::-1], each, channels, groups=channels, **geometry) for each in weights
        )
        by_channel = p.take(tables.ravel(), p.cast(p.bitcast(w, np.uint8), np.int32) * channels + p.iota(channels))
        return y, p.take(noise(rng, 256, "int8"), p.bitcast(p.maximum(z, y), np.uint8)), by_channel

    check(layers, noise(rng, (2, *image, channels), dtype), target=target, threads=seed % 3 + 1)


def test_bands_of_an_image_that_shrinks_to_no_width():
    rng = np.random.default_rng(24)

    def network(x):
        wide = layer(rng, p.convolve, x, noise(rng, (32, 1, 3, 4), "f"), 32)
        return layer(rng, p.convolve, wide, noise(rng, (4, 1, 1, 32), "f"), 4)

    guarded = Guarded(network, [TensorType("f", (1, "h", "w", 4))], "narrow-int16")
    assert any(isinstance(item, Chain) for item in guarded.generated.items)
    for width in (2, 9):
        guarded.check(noise(rng, (1, 5, width, 4), "f"), share=1e-5)


@pytest.mark.parametrize(("dtype", "channels"), [("float32", 1), ("float32", 2), ("float32", 3), ("uint8", 2)])
def test_a_band_holds_all_of_a_step_that_spans_several_samples(dtype, channels):
    rng = np.random.default_rng(25)

    def network(x):
        x = p.transpose(x, (0, 2, 3, 1))
        for taps in (9, 4):
            x = layer(rng, p.convolve, x, noise(rng, (2, 1, taps, x.shape[3]), dtype), 2, pads=((0, 0), (4, 4)))
        return x

    x = noise(rng, (1, channels, 1, 48000), dtype)
    generated = check(
        network, x, target="wide-unsigned-dot", terms=27, l2_bytes=(256 if dtype == "float32" else 64) << 10
    )
    assert any(isinstance(item, Chain) for item in generated.items)
