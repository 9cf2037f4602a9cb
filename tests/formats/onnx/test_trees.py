"""Random forests of every kind of test, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper
from ort_oracle import Net, assert_alike, on_each_device, session
from scipy.special import expit, softmax

import strop
from strop.formats.onnx.operators.ml.trees import MODES

# Few values, so that rows often lie exactly on a split.
VALUES = np.array([-np.inf, -3e38, -2, -1, -1e-40, -0.0, 0, 1e-40, 0.5, 1, 2, 3, 7, 40, np.inf])
FEATURES, ROWS = 5, 150  # two tiles of a sweep, and some left over


def rows(rng, dtype=np.float32):
    return rng.choice(
        [*VALUES, np.nan, np.nan] if np.dtype(dtype).kind == "f" else range(-3, 9), (ROWS, FEATURES)
    ).astype(dtype)


def grown(rng, count, depth, modes=MODES[:6]):
    """The `nodes_` attributes of the older operators, and each leaf's tree and number."""
    nodes = []

    def grow(tree, first, left):
        own, is_leaf = len(nodes), not left or rng.random() < 0.15
        nodes.append(None)
        links = (0, 0) if is_leaf else [grow(tree, first, left - 1) for _ in range(2)][::-1]
        test = int(rng.integers(FEATURES)), float(rng.choice(VALUES)), int(rng.integers(2))
        nodes[own] = tree, own - first, "LEAF" if is_leaf else str(rng.choice(modes)), *links, *test
        return own - first

    for tree in range(count):
        grow(tree, len(nodes), depth)
    names = "treeids nodeids modes truenodeids falsenodeids featureids values missing_value_tracks_true"
    attrs = {f"nodes_{name}": list(field) for name, field in zip(names.split(), zip(*nodes))}
    return attrs, [node[:2] for node in nodes if node[2] == "LEAF"]


def weighted(rng, prefix, leaves, targets_of, low=-1):
    entries = [(*leaf, int(target), rng.uniform(low, 1)) for leaf in leaves for target in targets_of(leaf[0])]
    return {
        f"{prefix}_{name}": list(field) for name, field in zip(["treeids", "nodeids", "ids", "weights"], zip(*entries))
    }


def check(net, op, x, device="native", outputs=1, tolerance=0, **attrs):
    results = net.ml(op, net.input(x, ["n", FEATURES]), outputs=outputs, **attrs)
    model = net.model(results).SerializeToString()
    loaded, oracle = strop.load(model, device=device), session(model)
    for feed in ({"x0": x}, {"x0": x[:1]}):
        assert_alike(loaded.run(feed), oracle.run(None, feed), tolerance=tolerance)


TARGETS = {
    "one": (1, lambda rng: lambda tree: [0]),
    "one for each tree": (3, lambda rng: lambda tree: [tree % 3]),
    "all": (21, lambda rng: lambda tree: range(21)),
    "some": (4, lambda rng: lambda tree: rng.choice(4, 2, replace=False)),
}


@on_each_device
@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize(("count", "depth"), [(1, 0), (3, 3), (70, 4), (5, 11)])
def test_sums_equal_to_the_bit(count, depth, targets, device):
    net, (width, chooser) = Net(seed=count), TARGETS[targets]
    nodes, leaves = grown(net.rng, count, depth)
    attrs = nodes | weighted(net.rng, "target", leaves, chooser(net.rng))
    check(net, "TreeEnsembleRegressor", rows(net.rng), device, n_targets=width, **attrs)


def test_more_trees_than_one_group_of_runs_holds():
    net = Net()
    nodes, leaves = grown(net.rng, 800, 2, ["BRANCH_LT"])
    check(
        net,
        "TreeEnsembleRegressor",
        rows(net.rng),
        n_targets=1,
        **nodes,
        **weighted(net.rng, "target", leaves, lambda _: [0]),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("targets", ["one", "some"])
@pytest.mark.parametrize("aggregate", ["AVERAGE", "MIN", "MAX"])
def test_aggregates(aggregate, targets, dtype):
    net, (width, chooser) = Net(), TARGETS[targets]
    nodes, leaves = grown(net.rng, 3, 3)
    attrs = nodes | weighted(net.rng, "target", leaves, chooser(net.rng)) | {"base_values": [0.25] * width}
    check(
        net,
        "TreeEnsembleRegressor",
        rows(net.rng, dtype),
        tolerance=1e-6,
        n_targets=width,
        aggregate_function=aggregate,
        **attrs,
    )


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("low", [0, -1])
@pytest.mark.parametrize("base", [0, 1, 2])
@pytest.mark.parametrize("scored", [[0], [1], [0, 1]], ids=str)
def test_two_classes(scored, base, low, transform):
    net = Net()
    nodes, leaves = grown(net.rng, 1, 5)
    attrs = nodes | weighted(net.rng, "class", leaves, lambda _: scored, low) | {"post_transform": transform}
    attrs |= {"base_values": [0.125, -0.25][:base]} if base else {}
    # Where both classes are scored, ONNX Runtime gives 0 or 1 in place of an integer label.
    numbers = base == 0 and len(scored) == 1
    labels = {"classlabels_int64s": [4, 9]} if numbers else {"classlabels_strings": ["no", "yes"]}
    check(net, "TreeEnsembleClassifier", rows(net.rng), "reference", 2, 1e-6, **labels, **attrs)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize(
    "attrs",
    [{}, {"base_values": [0.5, 0, -1, 0], "post_transform": "SOFTMAX"}, {"post_transform": "SOFTMAX_ZERO"}],
    ids=str,
)
def test_many_classes(attrs, dtype):
    net = Net()
    nodes, leaves = grown(net.rng, 2, 4)
    attrs = attrs | nodes | weighted(net.rng, "class", leaves, TARGETS["some"][1](net.rng), low=-5)
    check(
        net, "TreeEnsembleClassifier", rows(net.rng, dtype), "native", 2, 1e-6, classlabels_int64s=[7, 5, 3, 1], **attrs
    )


def newer(rng, dtype, count=9, size=15):
    """Full trees, in which node `i` has the children `2i + 1` and `2i + 2`."""
    total, local = count * size, np.arange(count * size) % size
    modes = rng.integers(7, size=total, dtype=np.uint8)
    sets = [[*rng.choice(VALUES[9:-1], rng.integers(1, 6)), np.nan] for _ in range((modes == 6).sum())]
    attrs = {"nodes_modes": modes, "nodes_splits": rng.choice(VALUES, total).astype(dtype)}
    attrs |= {
        "membership_values": np.concatenate(sets).astype(dtype),
        "leaf_weights": rng.random(2 * total).astype(dtype),
    }
    attrs = {name: numpy_helper.from_array(array) for name, array in attrs.items()}
    for side, name in enumerate(["true", "false"]):
        leafs = 2 * local + 1 >= size
        ids = np.where(leafs, 2 * np.arange(total) + side, np.arange(total) + local + 1 + side)
        attrs |= {f"nodes_{name}leafs": leafs.astype(int).tolist(), f"nodes_{name}nodeids": ids.tolist()}
    return attrs | {
        "tree_roots": list(range(0, total, size)),
        "nodes_featureids": rng.integers(FEATURES, size=total).tolist(),
        "nodes_missing_value_tracks_true": rng.integers(2, size=total).tolist(),
        "leaf_targetids": rng.integers(3, size=2 * total).tolist(),
        "n_targets": 3,
    }


@on_each_device
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("aggregate", "transform"), [(1, 0), (0, 3), (2, 0), (3, 0)])
def test_the_newer_operator(aggregate, transform, dtype, device):
    net = Net()
    attrs = newer(net.rng, dtype) | {"aggregate_function": aggregate, "post_transform": transform}
    check(net, "TreeEnsemble", rows(net.rng, dtype), device, tolerance=1e-6, **attrs)


def test_the_newer_operator_numbers_its_transforms_as_its_schema_does():
    """ONNX Runtime has 1 and 2 the other way round."""
    net = Net()
    x, attrs = net.input(rows(net.rng)), newer(net.rng, np.float32)
    results = [net.ml("TreeEnsemble", x, post_transform=number, **attrs) for number in range(3)]
    plain, first, second = strop.load(net.model(results).SerializeToString()).run(net.feed)
    np.testing.assert_allclose([first, second], [softmax(plain, 1), expit(plain)], rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [5, 0, 0]}, "tree 0 has no node 5"),
        ({"nodes_nodeids": [0, 1, 1]}, "same number"),
        ({"nodes_featureids": [9, 0, 0]}, "read 10 features"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative feature"),
        ({"nodes_values": [1.0]}, "differ in length"),
        ({"nodes_modes": ["BRANCH_IF", "LEAF", "LEAF"]}, "BRANCH_IF"),
        ({"target_ids": [0, 1]}, "not among the 1 results"),
    ],
)
def test_bad_trees_are_refused(change, problem):
    net = Net()
    attrs = {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_modes": ["BRANCH_LT", "LEAF", "LEAF"]}
    attrs |= {"nodes_featureids": [0] * 3, "nodes_values": [0.0] * 3, "n_targets": 1}
    attrs |= {"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0], "target_weights": [1.0, 2.0]}
    attrs |= {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0]}
    with pytest.raises(strop.ModelError, match=problem):
        strop.load(
            net.model(net.ml("TreeEnsembleRegressor", net.input(rows(net.rng)), **attrs | change)).SerializeToString()
        )
