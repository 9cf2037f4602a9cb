"""Operators that take another way for wide windows, few channels or many samples, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from ort_oracle import Net, assert_alike, session

import strop


@pytest.mark.parametrize("dims", [None, ["n", 3, "h", "w"]], ids=["fixed", "open"])
def test_wide_pools(dims):
    net = Net()
    x = net.input(net.floats(2, 3, 37, 41), dims)
    mixed, results = net.Conv(x, net.floats(5, 3, 1, 1)), []  # this one lies channels-last
    for image, size in [(x, [31, 19]), (mixed, [5, 25]), (x, [3, 3]), (mixed, [16, 1])]:
        geometry = {"kernel_shape": size, "pads": [size[0] // 2, size[1] // 3, size[0] // 4, size[1] // 2]}
        results += [net.MaxPool(image, **geometry), net.AveragePool(image, **geometry)]
    results.append(net.MaxPool(x, kernel_shape=[14, 5], dilations=[2, 3]))
    results.append(net.MaxPool(net.input(net.integers(np.int8, 1, 2, 300)), kernel_shape=[101], pads=[50, 50]))
    net.check(results, "native")


def test_a_nan_reaches_only_the_windows_that_hold_it():
    net, x = Net(), np.zeros((1, 1, 60, 60), np.float32)
    x[0, 0, 30, 25] = np.nan
    results = [net.node(op, net.input(x), kernel_shape=[25, 25]) for op in ("MaxPool", "AveragePool")]
    expected = np.isnan(np.lib.stride_tricks.sliding_window_view(x, (25, 25), (2, 3))).any((-1, -2))
    for y in strop.load(net.model(results).SerializeToString()).run(net.feed):
        np.testing.assert_array_equal(np.isnan(y), expected)


@pytest.mark.parametrize("device", ["reference", "native"])
def test_columns_of_few_channels_fold_into_images(device):
    net, results = Net(), []
    for image, block, strides, dilations, pads in [
        ([9, 20], [3, 4], [1, 1], [1, 1], [0, 0, 0, 0]),
        ([11, 23], [5, 2], [2, 3], [1, 1], [1, 0, 2, 1]),
        ([10, 12], [2, 3], [2, 2], [3, 2], [1, 1, 0, 2]),
        ([4, 5, 6], [2, 3, 2], [1, 2, 2], [1, 1, 2], [0, 1, 0, 1, 1, 0]),
    ]:
        spans = (np.array(block) - 1) * dilations + 1
        count = np.prod((np.array(image) + np.reshape(pads, (2, -1)).sum(0) - spans) // strides + 1)
        x = net.input(net.floats(2, 3 * np.prod(block), count))
        results.append(net.Col2Im(x, image, block, strides=strides, dilations=dilations, pads=pads))
    model = net.model(results)  # ONNX Runtime is wrong on a batch in three dimensions
    got = strop.load(model.SerializeToString(), device=device).run(net.feed)
    assert_alike(got, ReferenceEvaluator(model).run(None, net.feed))


@pytest.mark.parametrize("samples", [2, 30])
def test_samples_outside_an_image_are_zero(samples):
    net = Net()
    x, grid = net.input(net.floats(2, 3, 9, 8)), net.input(net.floats(2, samples, 3, 2, scale=1.2))
    results = [net.GridSample(x, grid, mode=mode) for mode in ("nearest", "linear", "cubic")]
    net.check(results, "native")


def test_whole_rows_are_reversed_and_truths_are_found():
    net = Net()
    x, lengths = net.input(net.floats(5, 5, 2, 3)), net.input(np.array([5, 1, 3, 2, 4]))
    results = [net.ReverseSequence(x, lengths, time_axis=axis, batch_axis=1 - axis) for axis in (0, 1)]
    results.append(net.NonZero(net.Greater(x, np.float32(0))))
    model, oracle = net.check(results, "native"), session(net.model(results).SerializeToString())
    for offset in (-9, -2, 9):
        feed = net.feed | {x: net.floats(5, 5, 2, 3) + np.float32(offset)}
        assert_alike(model.run(feed), oracle.run(None, feed))
