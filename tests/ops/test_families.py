"""What the shared families offer to formats beyond strop.ops, on seeded random problems."""

import numpy as np
import pytest
from ops.oracles import nchw, nhwc, ort
from scipy import special

import strop
from strop import InputError
from strop.operators import primitives as p
from strop.operators.layers import activations, convolution, detection, normalization, pooling
from strop.operators.layers.windows import sliding
from strop.operators.tensors import indexing, reductions, shapes, space_depth


def run(device, function, *arrays, vary=()):
    """The results, with the axes in `vary` of the first array symbolic."""
    first = [f"d{axis}" if axis in vary else dim for axis, dim in enumerate(arrays[0].shape)]
    graph = strop.trace(function, (first, arrays[0].dtype), *arrays[1:])
    return strop.load(graph, device=device, threads=1).run(*arrays)


def check(results, wanted, tolerance=1e-5):
    for result, want in zip(results, wanted, strict=True):
        assert result.shape == np.shape(want)
        np.testing.assert_allclose(result, want, tolerance, tolerance)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


class Problem:
    """An NCHW image of one to three dimensions, and a window that fits it."""

    def __init__(self, seed):
        self.rng, self.rank = np.random.default_rng(seed), seed % 3 + 1
        self.size, self.strides, self.dilations = self.draw(1, 4), self.draw(1, 4), self.draw(1, 3)
        self.before, self.after = self.draw(0, self.size), self.draw(0, self.size)
        self.groups = int(self.rng.integers(1, 3))
        self.x = self.numbers(2, 2 * self.groups, *self.draw(5, 9))
        self.pads = list(zip(self.before, self.after))
        self.attrs = {"strides": self.strides, "dilations": self.dilations, "pads": self.before + self.after}
        self.vary = range(self.rank + 1) if seed % 2 else ()

    def draw(self, low, high):
        return self.rng.integers(low, high, self.rank).tolist()

    def numbers(self, *shape):
        return self.rng.integers(-9, 9, shape).astype(np.float32)


@pytest.mark.parametrize("seed", range(12))
def test_convolution(seed, device):
    q, dtype = Problem(seed), np.int16 if seed % 4 < 2 else np.float32
    weights = q.numbers(3 * q.groups, 2, *q.size)

    def function(x):
        return convolution.convolve(x, p.constant(nhwc(weights), dtype), q.strides, q.dilations, q.pads, q.groups)

    wanted = ort("Conv", q.x, weights, group=q.groups, **q.attrs)
    check(run(device, function, nhwc(q.x).astype(dtype), vary=q.vary), [nhwc(wanted)])


@pytest.mark.parametrize("seed", range(24))
def test_transposed_convolution(seed, device):
    q, dtype = Problem(seed), np.int16 if seed % 4 < 2 else np.float32
    weights, extra = q.numbers(q.groups, 2, 3, *q.size), q.draw(0, q.strides)
    ours = p.constant(nhwc(weights.swapaxes(1, 2).reshape(-1, 2, *q.size)), dtype)

    def function(x):
        return convolution.convolve_transposed(x, ours, q.strides, q.dilations, q.pads, q.groups, extra)

    theirs = weights.reshape(-1, 3, *q.size)
    wanted = ort("ConvTranspose", q.x, theirs, group=q.groups, output_padding=extra, **q.attrs)
    check(run(device, function, nhwc(q.x).astype(dtype), vary=q.vary), [nhwc(wanted)])


@pytest.mark.parametrize("mode", ["same", "same_lower"])
def test_same_padding(mode, device):
    x, weights = random(1, 3, 7, 6), random(3, 3, 4, 3)
    attrs = {"strides": [2, 3], "auto_pad": "SAME_UPPER" if mode == "same" else "SAME_LOWER"}

    def function(x, weights):
        return [f(x, weights, (2, 3), pads=mode) for f in (convolution.convolve, convolution.convolve_transposed)]

    wanted = [ort("Conv", x, weights, **attrs), ort("ConvTranspose", x, weights.swapaxes(0, 1).copy(), **attrs)]
    check(run(device, function, nhwc(x), nhwc(weights), vary=(1, 2)), map(nhwc, wanted))


@pytest.mark.parametrize("seed", range(12))
def test_pooling(seed, device):
    q, ceil_mode, include_pad = Problem(seed), seed % 4 < 2, seed % 5 < 2
    x = random(*q.x.shape)

    def function(x):
        window = sliding(x.shape[1:-1], q.size, q.strides, q.dilations, q.pads, ceil_mode)
        return pooling.max_pool(x, window), pooling.argmax_pool(x, window), pooling.average_pool(x, window, include_pad)

    attrs = {"kernel_shape": q.size, "ceil_mode": ceil_mode, **q.attrs}
    peaks, places = ort("MaxPool", x, outputs=2, **attrs)
    wanted = [peaks, places % x[0, 0].size, ort("AveragePool", x, count_include_pad=include_pad, **attrs)]
    check(run(device, function, nhwc(x), vary=q.vary), map(nhwc, wanted))


def test_a_window_over_the_whole_image_is_a_reduction():
    graph = strop.trace(lambda x: pooling.max_pool(x, sliding((7, 5), (7, 5))), random(1, 7, 5, 3))
    assert [node.op for node in graph.nodes] == ["reduce"]


def test_lp_pooling_and_blocks_in_channel_order(device):
    x = random(2, 8, 4, 6)

    def function(x):
        spread = space_depth.depth_to_space(x, 2, "CRD")
        return pooling.lp_pool(x, sliding((4, 6), 2), 3), spread, space_depth.space_to_depth(spread, 2, "CRD")

    wanted = [ort("LpPool", x, kernel_shape=[2, 2], p=3), ort("DepthToSpace", x, blocksize=2, mode="CRD"), x]
    check(run(device, function, nhwc(x)), map(nhwc, wanted))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding_crops_first_and_may_exceed_the_axis(mode, device):
    x = random(5, 3, 1)
    results = run(device, lambda x: shapes.pad(x, [(-1, 2), (8, 7), (2, 0)], mode), x, vary=[1])
    check(results, [np.pad(x[1:], [(0, 2), (8, 7), (2, 0)], mode)])


@pytest.mark.parametrize("numbers", [np.int32([2, 11, 4]), np.int64([5, -4, -3]), np.float32([1, 0, 0.5])])
def test_a_range_of_run_time_numbers(numbers, device):
    check(run(device, lambda x: shapes.arange(*shapes.unstack(x)), numbers), [np.arange(*numbers)])


def test_batched_and_elementwise_indexing(device):
    x, updates = random(2, 3, 5), random(2, 3, 2)
    indices = np.random.default_rng(0).integers(-3, 3, (2, 3, 2))

    def function(x, indices, updates):
        return [
            indexing.gather(x, indices, 2, batch_dims=1, negative=True),
            indexing.gather_nd(x, indices, batch_dims=1, negative=True),
            indexing.gather_elements(x, indices, 1, negative=True),
            indexing.scatter_elements(x, indices, updates, 1, "sum", negative=True),
            indexing.scatter_nd(x, indices % 2, shapes.tile(updates[..., :1], (1, 1, 5)), "max"),
        ]

    wanted = [
        np.stack([row.take(index, 1) for row, index in zip(x, indices)]),
        ort("GatherND", x, indices, batch_dims=1),
        ort("GatherElements", x, indices, axis=1),
        ort("ScatterElements", x, indices, updates, axis=1, reduction="add"),
        ort("ScatterND", x, indices % 2, updates[..., :1].repeat(5, 2), reduction="max"),
    ]
    check(run(device, function, x, indices, updates), wanted)


@pytest.mark.parametrize("index", [3, -1, 2**32])
def test_a_bad_index_is_an_error(index, device):
    with pytest.raises(InputError, match="out of range"):
        run(device, indexing.gather, random(3), np.int64([0, index]))


@pytest.mark.parametrize("threshold", [0, 9])
def test_sizes_that_depend_on_data(threshold, device):
    x = random(4, 5)
    results = run(device, lambda x: [indexing.nonzero(x > threshold), indexing.compress(x, x[0] > threshold, 1)], x)
    check(results, [np.argwhere(x > threshold), x[:, x[0] > threshold]])


@pytest.mark.parametrize("ascending", [True, False])
def test_unique(ascending, device):
    x = np.random.default_rng(1).integers(0, 2, (3, 20)).astype(np.float32)
    check(
        run(device, lambda x: indexing.unique(x, 1, ascending), x),
        ort("Unique", x, outputs=4, axis=1, sorted=ascending),
    )


def test_order_along_an_axis(device):
    x, lengths = np.round(random(6, 4)), np.int64([6, 1, 3, 4])

    def function(x, lengths):
        return [
            *indexing.top_k(x, 3, 0, largest=False),
            reductions.argmax(x, 0, last=True),
            reductions.scan(x, "sum", 0, exclusive=True, reverse=True),
            indexing.reverse_sequence(x, lengths, 0, 1),
            indexing.triangle(x, -1, upper=False),
        ]

    wanted = [
        *ort("TopK", x, np.int64([3]), outputs=2, axis=0, largest=0),
        ort("ArgMax", x, keepdims=0, select_last_index=1),
        ort("CumSum", x, np.array(0), exclusive=1, reverse=1),
        ort("ReverseSequence", x, lengths),
        np.tril(x, -1),
    ]
    check(run(device, function, x, lengths, vary=[0]), wanted)


def test_normalisations_of_images(device):
    x, scale, bias = random(2, 6, 3, 4), random(6), random(1, 6)[0]

    def function(x, scale, bias):
        return normalization.layer_norm(x, scale, bias, (1, 2)), normalization.group_norm(x, scale, bias, 2)

    groups = x.reshape(2, 2, -1)
    groups = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    wanted = [nhwc(ort("InstanceNormalization", x, scale, bias)), nhwc(groups.reshape(x.shape)) * scale + bias]
    check(run(device, function, nhwc(x), scale, bias), wanted)


def test_extreme_values(device):
    x = np.float32([[0, -18, -18], [-np.inf] * 3, [np.inf, 1, 2], [1, np.nan, 5], [-0.49999997, 8388609, 2.5]])

    def function(x):
        return [
            reductions.logsumexp(x, 1),
            normalization.log_softmax(x[:1]),
            reductions.argmax(x, 1),
            p.round_half_away(x),
            activations.gelu(x[:1] / 9 + 1, approximate=True),
        ]

    wide, near = x.astype(float), x[0] / 9.0 + 1
    wanted = [
        special.logsumexp(wide, 1, keepdims=True),
        special.log_softmax(wide[:1]),
        x.argmax(1),
        np.copysign(np.floor(abs(wide) + 0.5), wide),
        [near * (1 + np.tanh(np.sqrt(2 / np.pi) * (near + 0.044715 * near**3))) / 2],
    ]
    for result, want in zip(run(device, function, x), wanted, strict=True):
        np.testing.assert_allclose(result, want, 1e-6)


def test_soft_suppression(device):
    boxes = np.float32([[0, 0, 2, 2], [2, 1, 0, 3], [5, 5, 6, 6], [0, 0, 2, 2.1]])
    scores = np.float32([0.9, 0.8, 0.7, 0.6])
    results = run(device, lambda *both: detection.non_max_suppression(*both, 4, 0.9, 0.1, sigma=0.25), boxes, scores)
    check(results, [[0, 2, 1, 0], [0.9, 0.7, 0.8 * np.exp(-2 / 9), 0], 3])


@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("max", 2), ("max", 0)])
def test_half_pixel_roi_align(mode, ratio, device):
    x, images = random(2, 3, 9, 8), np.int64([1, 0, 1])
    regions = np.float32([[0.5, 1, 7, 8], [2, 2, 2.5, 3], [-3, 4, 12, 6]])
    (result,) = run(
        device, lambda *all: detection.roi_align(*all, (2, 3), 1, ratio, True, mode), nhwc(x), regions, images
    )
    attrs = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio, "mode": mode}
    check([nchw(result)], [ort("RoiAlign", x, regions, images, **attrs)])
