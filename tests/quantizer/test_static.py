"""Quantised files, judged in their formats' own runtimes against the float model."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from float_networks import F, decibels, detector, images, mobile, network, operators, results, unlike
from onnxruntime import quantization

import strop
from strop.tools.peers import PEERS
from strop.tools.quantize.compare import Runner
from strop.tools.verify import verify

SEEN, UNSEEN = images(36), images(12, seed=1)


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter(SEEN)

    def get_next(self):
        return next(({"x": x[None]} for x in self.left), None)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return mobile(tmp_path_factory.mktemp("float") / "mobile.onnx", "n, 3, h, w")


def test_onnx_beats_onnxruntime_and_keeps_its_open_sizes(original, tmp_path):
    ours, theirs, wanted = tmp_path / "ours.onnx", tmp_path / "theirs.onnx", results(original, UNSEEN)
    quantization.quantize_static(original, theirs, Reader(), per_channel=True)
    report = strop.quantize(original, ours, SEEN)
    onnx.checker.check_model(ours, full_check=True)
    measured = decibels(results(ours, UNSEEN), wanted)
    assert measured > max(27, 6 + decibels(results(theirs, UNSEEN), wanted))
    assert report.held_out and abs(report.outputs[0].decibels - measured) < 4
    assert report.sizes == (original.stat().st_size, ours.stat().st_size)
    assert "HardSwish" in operators(ours) and "BatchNormalization" not in operators(ours)
    larger = images(2, size=24)
    assert decibels(results(ours, larger), results(original, larger)) > 27
    assert verify(ours, [[larger]]).passed
    exact = PEERS["onnxruntime"].open(ours, [larger], variant="ORT_ENABLE_ALL")  # as on a CPU without VNNI
    assert decibels(exact(larger)[0], results(original, larger)) > 27


def test_onnx_weights_cannot_saturate_without_vnni(original, tmp_path):
    strop.quantize(original, path := tmp_path / "ours.onnx", SEEN)
    constants = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    filters = [x for x in constants if x.dtype == np.int8 and x.ndim == 4 and x.shape[1] > 1]
    assert len(filters) > 2
    for weights in filters:
        rows = np.moveaxis(weights, 1, -1).reshape(len(weights), -1).astype(int)
        sums = np.add.reduceat(rows, np.arange(0, rows.shape[1], 2), 1)
        assert 120 < np.abs(sums).max() <= 128


def test_full_integer_gives_the_bytes_of_tflite_micro(original, tmp_path):
    path = tmp_path / "ours.tflite"
    strop.quantize(original, path, SEEN, full_integer=True, io="int8", shapes={"x": [1, 3, 16, 16]})
    model = strop.load(path, rounding="micro", device="reference")
    assert {x.dtype.name for x in model.graph.values()} == {"int8", "int32"}
    assert set(operators(path)) <= {
        *("ADD", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "HARD_SWISH", "MAX_POOL_2D", "MEAN", "MUL"),
        *("PAD", "PADV2", "RESHAPE", "TRANSPOSE"),
    }
    assert operators(path).count("TRANSPOSE") == 1
    assert decibels(results(path, UNSEEN), results(original, UNSEEN)) > 27
    x = np.random.default_rng(0).integers(-60, 60, (1, 3, 16, 16), np.int8)
    assert verify(path, [[x]], rounding="micro", device="reference").passed


@pytest.mark.parametrize(("name", "full_integer"), [("ours.onnx", False), ("ours.tflite", True)])
def test_boxes_and_scores_do_not_share_a_scale(tmp_path, name, full_integer):
    strop.quantize(original := detector(tmp_path / "float.onnx"), tmp_path / name, SEEN, full_integer=full_integer)
    found, wanted = results(tmp_path / name, UNSEEN), results(original, UNSEEN)
    assert decibels(found[:, :4], wanted[:, :4]) > 25 and decibels(found[:, 4:], wanted[:, 4:]) > 35
    if full_integer:
        assert {"TRANSPOSE_CONV", "RESIZE_NEAREST_NEIGHBOR", "LEAKY_RELU"} < set(operators(tmp_path / name))
        assert decibels(results(tmp_path / name, UNSEEN, "micro"), wanted) > 25


def two_layers(path, middle="b = Relu(a)", opset=17, **constants):
    text = f"""g (float[1, 3, 16, 16] x) => (float[1, 4, 14, 14] y) {{ a = Conv(x, w1) {middle} y = Conv(b, w2) }}"""
    rng, gains = np.random.default_rng(0), unlike(8, 1)
    first, second = F(rng.normal(size=(8, 3, 3, 3))) * gains[:, None, None, None], F(rng.normal(size=(4, 8))) / gains
    return network(path, text, opset, w1=first, w2=second[..., None, None], **constants)


@pytest.mark.parametrize(
    ("middle", "opset"),
    [
        ("b = Clip<min = 0.0, max = 6.0>(a)", 9),
        ("u = Unsqueeze<axes = [0]>(a) s = Squeeze<axes = [0]>(u) m = Softmax<axis = 2>(s) b = Mul(a, m)", 11),
        ("p = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 0], value = 0.01>(a) "
         "b = Slice<starts = [0], ends = [14], axes = [2]>(p)", 9),
        ("s = ReduceSum<keepdims = 0>(x) c = Less(s, k) b = If(c) <then_branch = t () => (float[1, 8, 14, 14] r) "
         "{ r = Mul(a, k) }, else_branch = e () => (float[1, 8, 14, 14] r) { r = Neg(a) }>", 12),
    ],
)  # fmt: skip
def test_old_opsets_and_control_flow_keep_their_meaning(tmp_path, middle, opset):
    original = two_layers(tmp_path / "float.onnx", middle, opset, k=F(2))
    strop.quantize(original, tmp_path / "ours.onnx", SEEN, max_error=0.04)
    assert decibels(results(tmp_path / "ours.onnx", UNSEEN), results(original, UNSEEN)) > 27


@pytest.mark.parametrize("suffix", [".circle", ".tosa", ".onnx"])
def test_other_formats_with_integer_ends(tmp_path, suffix):
    original, path = two_layers(tmp_path / "float.onnx"), tmp_path / f"ours{suffix}"
    strop.quantize(original, path, SEEN, io="float" if suffix == ".tosa" else "int8")
    model = strop.load(path, device="reference")
    assert model.inputs[0].dtype == model.outputs[0].dtype == (F if suffix == ".tosa" else np.int8)
    assert decibels(Runner(model).run([UNSEEN[:1]])[0], results(original, UNSEEN[:1])) > 27


def test_a_tflite_model_keeps_its_signature(tmp_path):
    graph = strop.load(original := two_layers(tmp_path / "float.onnx"), device="reference").graph
    strop.save(replace(graph, entries={"serve": graph}), tmp_path / "float.tflite")
    strop.quantize(tmp_path / "float.tflite", tmp_path / "ours.tflite", SEEN)
    found = Interpreter(str(tmp_path / "ours.tflite")).get_signature_runner("serve")(x=UNSEEN[:1])["y"]
    assert decibels(found, results(original, UNSEEN[:1])) > 27


def test_half_precision_and_an_infinite_mask(tmp_path):
    text = """g (float16[1, 6, 16] x) => (float16[1, 6, 16] y) {
        q = MatMul(x, w) biased = Add(q, b) k = Transpose<perm = [0, 2, 1]>(biased) scores = MatMul(x, k)
        masked = Add(scores, mask) shares = Softmax(masked) mixed = MatMul(shares, x) y = MatMul(mixed, w) }"""
    rng, half = np.random.default_rng(0), np.float16
    constants = {"w": half(rng.normal(size=(16, 16)) / 8), "b": half(rng.normal(size=16) / 8)}
    original = network(tmp_path / "float.onnx", text, **constants, mask=np.triu(np.full((6, 6), -np.inf, half), 1))
    samples = half(rng.normal(size=(40, 6, 16)))
    strop.quantize(original, tmp_path / "ours.onnx", samples[:32])
    assert decibels(results(tmp_path / "ours.onnx", samples[32:]), results(original, samples[32:])) > 28


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_a_table_shrinks_and_a_mask_that_no_sample_used_still_works(tmp_path, suffix):
    text = """g (int64[1, 6] ids) => (float[1, 6, 32] y) {
        x = Gather(table, ids) q = MatMul(x, w) k = Transpose<perm = [0, 2, 1]>(q) scores = MatMul(q, k)
        padding = Equal(ids, zero) ones = Cast<to = 1>(padding) mask = Mul(ones, huge) masked = Add(scores, mask)
        shares = Softmax(masked) mixed = MatMul(shares, q) y = MatMul(mixed, w) }"""
    original = network(tmp_path / "float.onnx", text, table=[600, 32], w=[32, 32], zero=np.int64(0), huge=F(-1e4))
    ids = np.random.default_rng(0).integers(1, 600, (40, 6))
    report = strop.quantize(original, path := tmp_path / f"ours{suffix}", ids[:32])
    ids[32:, 3:] = 0
    assert decibels(results(path, ids[32:]), results(original, ids[32:])) > 25
    assert report.sizes[1] < 0.4 * report.sizes[0]


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_an_open_length_that_equals_the_channels_in_the_first_sample(tmp_path, suffix):
    text = """g (float[1, t, 16] x) => (float[1, t, 16] y) {
        q = MatMul(x, w) k = Transpose<perm = [0, 2, 1]>(q) scores = MatMul(q, k)
        shares = Softmax(scores) mixed = MatMul(shares, q) y = MatMul(mixed, w) }"""
    original, rng = network(tmp_path / "float.onnx", text, w=[16, 16]), np.random.default_rng(0)
    samples = [F(rng.normal(size=(1, 16 + i % 5, 16))) for i in range(24)]
    strop.quantize(original, path := tmp_path / f"ours{suffix}", samples)
    shorter = F(rng.normal(size=(4, 9, 16)))
    assert decibels(results(path, shorter), results(original, shorter)) > 27


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_a_fixed_size_can_be_changed(tmp_path, suffix):
    text = "g (float[1, 3, {0}, {0}] x) => (float[1, 4, {0}, {0}] y) {{ a = Conv(x, w1) y = Conv(a, w2) }}"
    weights = {"w1": [8, 3, 1, 1], "w2": [4, 8, 1, 1]}
    large, small = (network(tmp_path / f"{size}.onnx", text.format(size), **weights) for size in (32, 16))
    strop.quantize(large, path := tmp_path / f"ours{suffix}", SEEN, shapes={"x": [1, 3, 16, 16]})
    assert decibels(results(path, UNSEEN), results(small, UNSEEN)) > 27
    if suffix == ".onnx":
        onnx.checker.check_model(path, full_check=True)


def test_a_transposed_convolution_with_an_open_batch(tmp_path):
    text = """g (float[n, 3, 16, 16] x) => (float[n, 4, 32, 32] y) {
        a = Conv(x, w1) y = ConvTranspose<strides = [2, 2]>(a, w2) }"""
    original = network(tmp_path / "float.onnx", text, w1=[8, 3, 1, 1], w2=[8, 4, 2, 2])
    strop.quantize(original, path := tmp_path / "ours.tflite", SEEN)
    assert decibels(results(path, UNSEEN), results(original, UNSEEN)) > 27


def test_a_dense_layer_that_flattens_its_image(tmp_path):
    text = "g (float[1, 3, 16, 16] x) => (float[1, 4] y) { a = Conv(x, w1) t = Transpose<perm = [0, 2, 3, 1]>(a) "
    text += "f = Flatten(t) y = Gemm<transB = 1>(f, w2) }"
    original = network(tmp_path / "float.onnx", text, w1=[2, 3, 3, 3], w2=[4, 392])
    strop.save(strop.load(original, device="reference"), tmp_path / "float.tflite")
    graph = strop.load(tmp_path / "float.tflite", device="reference").graph
    graph.nodes[-1].inputs[0] = graph.nodes.pop(-2).inputs[0]  # TensorFlow's converter leaves the RESHAPE out
    strop.quantize(graph, tmp_path / "ours.tflite", SEEN, full_integer=True)
    assert decibels(results(tmp_path / "ours.tflite", UNSEEN), results(original, UNSEEN)) > 27


def test_max_error_finds_a_mix_or_writes_nothing(tmp_path):
    original, path = two_layers(tmp_path / "float.onnx", "b = Tanh(a)"), tmp_path / "ours.onnx"
    with pytest.raises(strop.AccuracyError, match="the least error that was reached is") as caught:
        strop.quantize(original, path, SEEN, max_error=1e-7)
    assert not path.exists() and 1e-7 < caught.value.report.error < 0.01
    loose, tight = (strop.quantize(original, path, SEEN, max_error=each) for each in (0.9, 0.01))
    assert tight.error <= 0.01 < loose.error
    assert sum(x.type == "int8" for x in loose.layers) > sum(x.type == "int8" for x in tight.layers)


def test_an_activation_that_tflite_micro_lacks_becomes_a_table(tmp_path):
    original = two_layers(tmp_path / "float.onnx", "d = Div(a, k) b = Exp(d)", k=F(16))
    strop.quantize(original, tmp_path / "ours.tflite", SEEN, full_integer=True)
    assert "GATHER" in operators(tmp_path / "ours.tflite")
    assert decibels(results(tmp_path / "ours.tflite", UNSEEN, "micro"), results(original, UNSEEN)) > 27


def test_full_integer_names_what_has_no_kernel(tmp_path):
    with pytest.raises(strop.ModelError, match="no integer kernel, such as SIN 'b'"):
        strop.quantize(
            two_layers(tmp_path / "float.onnx", "b = Sin(a)"), tmp_path / "ours.tflite", SEEN, full_integer=True
        )


def test_a_qdq_model_is_written_with_integer_builtins(tmp_path):
    text = """g (float[1, 3, 16, 16] x) => (float[1, 10] y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w1, b1) b = Clip(a, zero, six)
        c = Conv<group = 8, pads = [1, 1, 1, 1]>(b, w2, b1) d = Add(b, c) e = Relu(d) s = Sigmoid(e) f = Mul(e, s)
        j = Concat<axis = 1>(f, b) m = MaxPool<kernel_shape = [2, 2]>(j) p = GlobalAveragePool(m) flat = Flatten(p)
        logits = Gemm<transB = 1>(flat, w3, b3) y = Softmax(logits) }"""
    weights = {"w1": [8, 3, 3, 3], "b1": [8], "w2": [8, 1, 3, 3], "w3": [10, 16], "b3": [10]}
    original, qdq, path = (
        network(tmp_path / "float.onnx", text, **weights, zero=F(0), six=F(6)),
        tmp_path / "qdq.onnx",
        tmp_path / "qdq.tflite",
    )
    quantization.quantize_static(
        original, qdq, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    strop.save(strop.load(qdq, device="reference"), path)
    nodes = strop.load(path, device="reference").graph.nodes
    assert [node.op for node in nodes if node.output.dtype == F] == ["tflite.DEQUANTIZE"]
    assert len(nodes) < 20
    assert np.abs(results(path, UNSEEN, "micro") - results(qdq, UNSEEN)).max() < 3 / 255
