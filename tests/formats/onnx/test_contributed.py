"""ONNX Runtime's own operators for newer decoders and older converters, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from ort_oracle import Net, assert_alike, on_each_device, session

import strop
from strop.formats.onnx.operators.microsoft.blockwise import PACKED_TYPES
from strop.operators.numbers.ggml import FORMATS


def inputs(net, *shapes):
    return [net.input(net.floats(*shape)) for shape in shapes]


@on_each_device
def test_operators_that_left_the_standard(device):
    net = Net(opset=8)
    (x,) = inputs(net, (2, 3, 5, 6))
    results = [net.node(op, x, alpha=0.5, beta=2.0) for op in ("Affine", "ScaledTanh", "ParametricSoftplus")]
    results += [net.Scale(x, scale=3.0), net.ImageScaler(x, scale=0.5, bias=[1.0, 2.0, 3.0])]
    results += [net.Crop(x, border=[1, 2, 0, 1]), net.Crop(x, border=[1, 2, 0, 0], scale=[2, 3])]
    results += [net.DynamicSlice(x, [1], [-1], [3]), net.MeanVarianceNormalization(x)]
    results += [net.MeanVarianceNormalization(x, across_channels=1, normalize_variance=n) for n in (0, 1)]
    net.check(results, device)


@on_each_device
def test_operators_on_tensors(device):
    net = Net()
    x, a, b, square, grid = inputs(net, (2, 3, 5, 6), (7, 9), (4, 9), (2, 5, 5), (2, 3, 4, 2))
    op = net.microsoft
    results = [op("CDist", a, b, metric=metric) for metric in ("euclidean", "sqeuclidean")]
    results += [op("Inverse", square), op("Trilu", x, np.int64(1), upper=0), op("GatherND", x, [[1, 2], [0, 1]])]
    results += [op("ExpandDims", x, np.int32(-2)), op("Pad", a, [1, 0, 2, 3], mode="edge"), op("GridSample", x, grid)]
    results += [op("Range", np.int32(2), net.input(np.int32(9))), op("UnfoldTensor", x, dim=2, size=2, step=2)]
    results += op("Unique", net.input(np.float32([2, 1, 1, 3, 4, 3])), outputs=3)
    results.append(op("ConvTransposeWithDynamicPads", x, net.floats(3, 2, 3, 3), [1, 0, 1, 2], strides=[2, 2]))
    boxes = net.input(np.float32([[0, 0, 1, 1], [0.9, 0.1, 0.2, 0.7], [-0.2, 0.3, 0.8, 1.4]]))
    for mode, size in [("bilinear", [4, 7]), ("nearest", [3, 2]), ("bilinear", [1, 1])]:
        results.append(
            op("CropAndResize", x, boxes, np.int32([1, 0, 1]), np.int32(size), mode=mode, extrapolation_value=7.0)
        )
    net.check(results, device)


@on_each_device
def test_hashes_are_exact(device):
    net = Net()
    texts = np.array([["", "a", "four", "a\0", "Größe", "thirteen bytes"]] * 2, object)
    arrays = [texts, *[net.integers(dtype, 3, 2) for dtype in (np.int32, np.uint32, np.int64)], net.floats(4)]
    results = [
        net.microsoft("MurmurHash3", net.input(x), **attrs)
        for x in [*arrays, net.floats(2).astype(float)]
        for attrs in ({}, {"seed": 42, "positive": 0})
    ]
    ids, end = net.input(net.rng.integers(0, 6, (2, 12))), np.array(5)
    tables = net.integers(np.int64, 3), np.array([101, 103, 107, 109])
    segments = net.input(np.int32([[0] * 5 + [1] * 7, [0, 1, 0] + [2] * 9]))
    attrs = {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 9, "outputs": 2}
    results += net.microsoft("NGramHashMapping", ids, *tables, **attrs)
    more = np.array([[5, 2], [1, 3]]), np.arange(4) * 200, end, segments
    results += net.microsoft("NGramHashMapping", ids, *tables, *more, reset_on_eos=1, **attrs)
    results += [net.microsoft("NGramRepeatBlock", ids, net.floats(2, 6), ngram_size=size) for size in (1, 2, 3, 20)]
    data = net.model(results).SerializeToString()
    for got, wanted in zip(strop.load(data, device=device).run(net.feed), session(data).run(None, net.feed)):
        np.testing.assert_array_equal(got, wanted, strict=True)


@on_each_device
def test_gates_and_hyper_connections(device):
    net = Net()
    x, y, streams, other = inputs(net, (2, 3, 8), (2, 3, 8), (2, 3, 2, 4), (2, 3, 2, 4))
    row, branch, gate, mixing = inputs(net, (2, 3, 4), (2, 3, 2), (2, 3, 1), (2, 3, 2, 2))
    op = net.microsoft
    results = [op("GatedRMSNorm", x, net.floats(4), y, activation=name) for name in ("silu", "sigmoid")]
    results += op("LinearAttentionGate", x, net.floats(8), net.floats(8), y, outputs=2)
    results += [op("GatedAdd", x, y, gate), op("ScaledSiLU", x, alpha=0.5), op("ScaledSiLU", x, np.float32(2))]
    results += [op("BranchwiseRMSNorm", x, net.floats(size), num_branches=2) for size in (4, 8)]
    results += [op("BranchwiseRMSNorm", streams), op("HyperConnectionPreMix", streams, branch, reduction_scale=0.5)]
    results += [op("HyperConnectionPreMix", x, y, num_branches=2), op("HyperConnectionPostMix", streams, row, other)]
    results.append(op("HyperConnectionPostMix", x, row, branch, mixing, num_branches=2))
    results += op("EngramGate", streams, other, row, *net.floats(3, 2, 4), outputs=2)
    net.check(results, device)


def unit_rows(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("rule", "heads", "decay_depth", "device"),
    [
        ("gated_delta", (2, 2, 2), 1, "native"),
        ("gated_delta", (2, 2, 4), 8, "native"),
        ("gated", (4, 2, 2), 8, "reference"),
        ("gated", (4, 2, 2), 1, "native"),
        ("delta", (2, 4, 4), 0, "reference"),
        ("linear", (2, 2, 2), 0, "reference"),
    ],
)
def test_linear_attention(rule, heads, decay_depth, device):
    def feed(time):
        arrays = [net.floats(2, time, heads[0] * 8), unit_rows(net.floats(2, time, heads[1], 8)).reshape(2, time, -1)]
        arrays += [net.floats(2, time, heads[2] * 20), net.floats(2, heads[2], 8, 20)]
        arrays.append(-(net.floats(2, time, heads[2] * decay_depth) ** 4) if decay_depth else None)
        return [*arrays, net.scales(2, time, heads[2], about=0.6) if "delta" in rule else None]

    net = Net()
    names = [x if x is None else net.input(x, [2, "t", x.shape[2]] if x.ndim == 3 else None) for x in feed(5)]
    attrs = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    results = net.microsoft("LinearAttention", *names, outputs=2, **attrs)
    model, oracle = net.check(results, device), session(net.model(results).SerializeToString())
    for time in (1, 16, 70):
        given = {name: x for name, x in zip(names, feed(time)) if name}
        assert_alike(model.run(given), oracle.run(None, given))


@on_each_device
def test_gated_delta_net_and_its_convolution(device):
    net = Net()
    q, k, v, decay, beta, state = inputs(net, *[(2, 5, 2, 8)] * 2, (2, 5, 4, 6), *[(2, 5, 4)] * 2, (2, 4, 6, 8))
    packed, by_key, rate = inputs(net, (10, 56), (10, 4, 8), (10, 4))
    attrs = {"qk_l2_norm": 1, "beta_activation": "sigmoid", "outputs": 2}
    op, speeds = net.microsoft, net.floats(4)
    results = op(
        "GatedDeltaNet", q, k, v, None, decay, beta, state, speeds, net.floats(4), gate_activation="softplus", **attrs
    )
    rest = by_key, rate, state, speeds, net.floats(32)
    results += op("GatedDeltaNet", packed, None, None, None, *rest, gate_activation="kda", scale=0.3, **attrs)
    first, past, last, last_past = inputs(net, (2, 6, 5), (2, 6, 3), (2, 5, 2, 3), (2, 6, 2, 3))
    weights = net.floats(6, 1, 4), net.floats(6)
    results += op("CausalConvWithState", first, *weights, past, activation="silu", outputs=2)
    results += op("CausalConvWithState", last, *weights, last_past, channels_last=1, dilation=2, outputs=2)
    net.check(results, device)


@pytest.mark.parametrize("attrs", [{}, {"mrope_layout": 1, "interleaved": 1}, {"scale": 2.0}], ids=str)
def test_rotary_embedding_in_three_dimensions(attrs):
    net = Net()
    attrs = attrs | {"num_heads": 2}
    places, tables = net.input(net.rng.integers(0, 9, (3, 2, 5))), net.floats(2, 9, 8)
    images = inputs(net, (2, 5, 32), (2, 2, 5, 16))
    results = [net.microsoft("MRotaryEmbedding", x, places, *tables, mrope_section=[4, 2, 2], **attrs) for x in images]
    net.check(results, "reference")


@pytest.mark.parametrize("attrs", [{"causal": 0}, {"qk_output": 1}, {"qk_output": 2}, {"counts": [3, 1]}], ids=str)
def test_variants_of_group_query_attention(attrs):
    net, attrs = Net(), dict(attrs)
    counts = np.int32(attrs.pop("counts", [3]))
    batch, ends = len(counts), counts + 4
    qkv = inputs(net, *[(batch, 3, heads * 16) for heads in (4, 2, 2)])
    cache = inputs(net, *[(batch, 2, 4, 16)] * 2)
    operands = [*qkv, *cache, net.input(ends - 1), net.input(np.int32(7)), *net.floats(2, 7, 8)]
    operands += [*[None] * 7, net.input(counts)] if batch > 1 else []
    outputs = 4 if "qk_output" in attrs else 3
    results = net.microsoft(
        "GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, do_rotary=1, outputs=outputs, **attrs
    )
    data = net.model(results).SerializeToString()
    got, wanted = strop.load(data, device="reference").run(net.feed), session(data).run(None, net.feed)
    for row, (count, end) in enumerate(zip(counts, ends)):  # the rest is unspecified
        got[0][row, count:] = wanted[0][row, count:] = 0
        for each in (*got[1:3], *wanted[1:3]):
            each[row, :, end:] = 0
    assert_alike(got, wanted)


@on_each_device
@pytest.mark.parametrize(("bits", "kind", "scales"), [(8, "PER_TENSOR", [1]), (4, "PER_CHANNEL", [1, 2, 1, 16])])
def test_a_quantised_cache(bits, kind, scales, device):
    net = Net()
    qkv = inputs(net, *[(1, 3, heads * 16) for heads in (4, 2, 2)])
    cache = [net.input(net.integers(np.int8 if bits == 8 else np.uint8, 1, 2, 4, 2 * bits)) for _ in "kv"]
    steps = [net.scales(*scales, about=4 / 2**bits) for _ in "kv"]
    operands = [*qkv, *cache, net.input(np.int32([6])), net.input(np.int32(7)), *[None] * 5, *steps]
    attrs = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    net.check(net.microsoft("GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **attrs), device)


@pytest.mark.parametrize("number", PACKED_TYPES)
def test_packed_tables(number):
    net, form = Net(), FORMATS[PACKED_TYPES[number]]
    count, table = form.weights, net.integers(np.uint8, 5, 2 * form.size) & 0xBB  # no scale is infinite
    ids = net.input(np.array([[4, 0, -1], [7, 2, 2]]))
    net.check([net.microsoft("GatherPacked", table, ids, packed_type=number, K=2 * count, output_dtype=1)], "reference")


@on_each_device
def test_a_model_saved_at_the_highest_level_of_optimisation(device, tmp_path):
    net = Net()

    def convolve(x, inputs, outputs, size=3, **attrs):
        weights = net.floats(outputs, inputs // attrs.get("group", 1), size, size, scale=0.1)
        return net.Conv(x, weights, net.floats(outputs), pads=[size // 2] * 4, **attrs)

    x = net.Relu(convolve(net.input(net.floats(2, 3, 12, 12), ["n", 3, 12, 12]), 3, 32))
    x = net.Add(x, convolve(net.Sigmoid(convolve(x, 32, 32, group=32)), 32, 32, 1))
    x = net.Concat(
        net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), convolve(x, 32, 32, strides=[2, 2], group=2), axis=1
    )
    x = net.Mul(x, convolve(net.GlobalAveragePool(x), 64, 64, 1))
    y = net.Resize(convolve(x, 64, 20), None, np.float32([1, 1, 2, 2]), mode="linear")
    results = [convolve(net.AveragePool(y, kernel_shape=[3, 3]), 20, 5), net.Transpose(x, perm=[0, 2, 3, 1])]
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "saved.onnx")
    wanted = session(net.model(results).SerializeToString(), options).run(None, net.feed)
    assert_alike(strop.load(path, device=device).run(net.feed), wanted)
    assert "com.microsoft.nchwc" in {node.domain for node in onnx.load(path).graph.node}


def test_what_is_refused_says_why():
    net = Net()
    x = net.input(net.floats(2, 3))
    with pytest.raises(strop.ModelError, match=r"DynamicTimeWarping: .* strop.Transcriber"):
        strop.load(net.model(net.microsoft("DynamicTimeWarping", x)).SerializeToString())
    net = Net()
    x = net.input(net.floats(2, 3))
    with pytest.raises(strop.ModelError, match=r"input gate_weight is not supported: .* only on GPUs"):
        strop.load(net.model(net.microsoft("GatedAdd", x, x, x, x)).SerializeToString())
