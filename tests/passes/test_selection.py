"""Slices and gathers move up through row-wise work, and the graph still means the same."""

import numpy as np
import pytest

import strop
from strop.operators import primitives as p
from strop.operators.layers.normalization import layer_norm, softmax
from strop.operators.tensors import indexing, shapes
from strop.passes.decompose import decompose
from strop.passes.selection import select_early


def random_step(rng, x, earlier):
    def weights(*shape):
        return rng.standard_normal([dim if isinstance(dim, int) else 1 for dim in shape], np.float32)

    axis, other = (int(each) for each in rng.integers(x.rank, size=2))
    steps = [
        lambda: p.tanh(x),
        lambda: x * weights(*[dim if rng.random() < 0.5 else 1 for dim in x.shape[axis:]]),
        lambda: x + next(each for each in earlier if each.shape == x.shape),
        lambda: x - p.reduce(x, "max", [axis]),
        lambda: p.transpose(x, rng.permutation(x.rank).tolist()),
        lambda: p.reshape(p.tanh(shapes.flatten(x, axis)), x.shape),
        lambda: shapes.flatten(x, axis),
        lambda: p.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])),
        lambda: x @ weights(x.shape[-1], 24) if isinstance(x.shape[-1], int) else x,
        lambda: p.concat([x, -x], axis),
        lambda: shapes.pad_axis(x, axis, 1, 0),
        lambda: shapes.reverse(x, axis),
        lambda: p.scan(x, "sum", axis),
        lambda: p.take(x, [0, 1, 0], axis),
        lambda: p.broadcast_to(p.reduce(x, "sum", [other]), x.shape) * x,
    ]
    return steps[rng.integers(len(steps))]()


def random_graph(seed):
    def network(x):
        rng, values = np.random.default_rng(seed), [x]
        for _ in range(rng.integers(2, 7)):
            values.append(random_step(rng, values[-1], values))
        y = values[-1]
        axis = int(rng.integers(y.rank))
        if rng.random() < 0.5:
            return y[(slice(None),) * axis + (slice(-1, None),)]
        return [p.take(each, np.array([[7], [-3]]), axis) for each in (y, p.exp(y / 100))]

    return strop.trace(network, (("n" if seed % 2 else 3, "m" if seed % 3 else 20, 24), np.float32))


def test_random_graphs_mean_the_same():
    moved = 0
    for seed in range(300):
        before = decompose(random_graph(seed)).graph
        if (after := select_early(before)) is not before:
            x = np.random.default_rng(seed).standard_normal((3, 20, 24), np.float32)
            for got, expected in zip(*(strop.load(g, device="reference").run(x) for g in (after, before)), strict=True):
                np.testing.assert_allclose(got, expected, 1e-4, 1e-4, err_msg=f"seed {seed}", strict=True)
            moved += 1
    assert moved > 100


WEIGHTS = np.random.default_rng(0).standard_normal((3, 16, 16), np.float32) / 4


def classifier(x):
    hidden = layer_norm(x + softmax(x @ WEIGHTS[0] @ p.transpose(x, (0, 2, 1))) @ x, None, None)
    flat = p.maximum(shapes.flatten(hidden, 2) @ WEIGHTS[1], 0) @ WEIGHTS[2]
    return (hidden + p.reshape(flat, x.shape))[:, 0]


def detector(x):
    """It decodes every box, and then keeps the best few."""
    boxes = softmax(x[0] @ WEIGHTS[0]) @ WEIGHTS[1] + np.float32(np.arange(400))[:, None]
    return indexing.gather(boxes, indexing.top_indices(x[0, :, 0], 5))


@pytest.mark.parametrize("network", [classifier, detector])
def test_most_of_the_work_goes(network):
    graph = strop.trace(network, x := np.random.default_rng(0).standard_normal((2, 400, 16), np.float32))
    model, whole = strop.load(graph), strop.load(graph, skip="select-early")
    assert model.macs < whole.macs / 50
    np.testing.assert_allclose(model.run(x)[0], whole.run(x)[0], 1e-5, 1e-5)
