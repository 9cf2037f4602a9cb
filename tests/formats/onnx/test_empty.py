"""Tensors with no elements, wherever ONNX Runtime takes them."""

import numpy as np
import pytest
from onnx_models import assert_agrees, floats, parse, single
from ort_oracle import Net, assert_alike, on_each_device, session

import strop

NONE = np.zeros(0, np.int64)


@pytest.mark.parametrize(
    ("op", "shape", "constants", "attrs"),
    [
        ("Gather", (0, 3), [NONE], {}),
        ("Gather", (3, 0), [[2, 0]], {}),
        ("GatherND", (0, 3), [NONE[:, None]], {}),
        ("GatherElements", (0, 3), [NONE.reshape(0, 3)], {}),
        ("Compress", (0, 2), [[False, True]], {"axis": 0}),
        ("Hardmax", (4, 0), [], {}),
        ("Softmax", (4, 0), [], {}),
        ("ReduceMean", (3, 0, 2), [[1]], {}),
        ("ReduceMax", (3, 0, 2), [[1]], {}),
        ("ArgMax", (0, 1024), [], {"axis": 1}),
        ("TopK", (0, 300), [[5]], {"outputs": 2}),
        ("DFT", (1, 0, 10, 1), [], {}),
        ("MatMul", (0, 3), [floats(3, 4)], {}),
        ("Pad", (0, 3, 4), [[0, 1, 1, 0, 1, 1]], {"mode": "reflect"}),
        ("ConvTranspose", (0, 4, 5, 5), [floats(4, 3, 4, 4)], {"strides": [2, 2]}),
    ],
)
def test_one_operator(op, shape, constants, attrs):
    x = floats(*shape)
    assert_agrees(single(op, [x], constants, symbolic=[shape.index(0)], **attrs), [x])


def test_gathers_of_what_a_threshold_leaves():
    """Both the table and the indices are empty, and only a run can tell the second."""
    text = """(float[n,4] boxes, float[n] scores) => (float[] y, float[] z, float[] w) <float limit = {0}> {
        high = Greater(scores, limit)  places = NonZero(high)  rows = Transpose(places)
        y = Gather(boxes, places)  z = GatherND(boxes, rows)  w = Compress<axis = 0>(boxes, high)
    }"""
    runs = [[floats(n, 4), floats(n) + shift] for n, shift in [(0, 0), (5, 0), (5, -9), (0, 0)]]
    assert_agrees(parse(text), *runs)


def test_the_mean_of_what_a_threshold_leaves():
    text = """(float[n] x) => (float[] y) <float limit = {0}> {
        high = Greater(x, limit)  kept = Compress(x, high)  y = ReduceMean(kept)
    }"""
    assert_agrees(parse(text), [floats(5)], [floats(5) - 9])


@pytest.mark.parametrize("limits", [[NONE], [[3], floats(0)], [[3], np.float32([0.5]), floats(0)]])
def test_an_empty_limit_of_suppression_is_no_limit(limits):
    corners = floats(1, 9, 2)
    inputs = [np.concatenate([corners, corners + 2], -1), floats(1, 2, 9)]
    assert_agrees(single("NonMaxSuppression", inputs, limits), inputs)


@on_each_device
def test_a_quantised_product_of_no_terms_is_the_zero_point(device):
    """ONNX Runtime leaves its output unwritten."""
    x, parameters = np.zeros((2, 0), np.uint8), [np.float32(0.1), np.uint8(3)]
    model = single("QLinearMatMul", [x], [*parameters, np.zeros((0, 4), np.uint8), *parameters * 2])
    np.testing.assert_array_equal(strop.load(model, device=device).run(x)[0], np.full((2, 4), 3, np.uint8), strict=True)


def test_an_index_into_nothing_is_an_error():
    model = strop.load(parse("(float[n,2] x, int64[k] i) => (float[] y) { y = Gather(x, i) }").SerializeToString())
    with pytest.raises(strop.InputError):
        model.run(floats(0, 2), [0])


@on_each_device
def test_a_batch_of_none_through_squeeze_and_excite(device):
    net = Net()
    x = net.Conv(net.input(net.floats(0, 8, 20, 20), ["n", 8, 20, 20]), net.floats(8, 1, 3, 3), group=8)
    gate = net.Sigmoid(net.Conv(net.GlobalAveragePool(x), net.floats(8, 8, 1, 1)))
    net.check(net.Conv(net.Mul(x, gate), net.floats(4, 8, 1, 1)), device)


@on_each_device
@pytest.mark.parametrize("sizes", [(0, 3, 5), (2, 0, 5), (2, 3, 0)], ids=["batch", "queries", "keys"])
def test_attention_spelled_out(sizes, device):
    net, (batch, queries, keys) = Net(), sizes
    query = net.input(net.floats(batch, 2, queries, 16), ["n", 2, "q", 16])
    key, value = (net.input(net.floats(batch, 2, keys, 16), ["n", 2, "k", 16]) for _ in "kv")
    weights = net.Softmax(net.Mul(net.MatMul(query, net.Transpose(key, perm=[0, 1, 3, 2])), np.float32(0.25)))
    net.check(net.MatMul(weights, value), device)


@on_each_device
@pytest.mark.parametrize("domain", ["", "com.microsoft"])
def test_fused_attention_over_no_keys_gives_zeros(domain, device):
    net = Net(opset=23)
    operands = [net.input(net.floats(2, length, 16), [2, name, 16]) for length, name in [(3, "q"), (0, "k"), (0, "k")]]
    op, heads = (
        ("MultiHeadAttention", {"num_heads": 2}) if domain else ("Attention", {"q_num_heads": 2, "kv_num_heads": 2})
    )
    model = net.model(net.node(op, *operands, domain=domain, **heads)).SerializeToString()
    np.testing.assert_array_equal(strop.load(model, device=device).run(net.feed)[0], np.zeros((2, 3, 16)))


def test_classical_models_on_no_rows():
    net = Net()
    x = net.ml("Scaler", net.input(net.floats(0, 2), ["n", 2]), offset=[1.0], scale=[2.0])
    tree = {"nodes_treeids": [0], "nodes_nodeids": [0], "nodes_modes": ["LEAF"], "nodes_featureids": [0]}
    tree |= {"nodes_values": [0.0], "nodes_truenodeids": [0], "nodes_falsenodeids": [0], "class_weights": [1.0]}
    common = {"classlabels_strings": ["a", "b"], "outputs": 2}
    results = net.ml("TreeEnsembleClassifier", x, class_treeids=[0], class_nodeids=[0], class_ids=[0], **tree, **common)
    results += net.ml("LinearClassifier", x, coefficients=[1.0] * 4, intercepts=[0.0] * 2, **common)
    machine = {"vectors_per_class": [1, 1], "support_vectors": [1.0] * 4, "kernel_params": [1.0] * 3, "rho": [0.0]}
    results += net.ml("SVMClassifier", x, coefficients=[1.0] * 2, prob_a=[1.0], prob_b=[0.0], **machine, **common)
    model = net.model(results).SerializeToString()
    assert_alike(strop.load(model).run(net.feed), session(model).run(None, net.feed))
