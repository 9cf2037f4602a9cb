import numpy as np
import onnxruntime
import pytest
from ort_oracle import Net, on_each_device

import strop
import strop.compat.onnxruntime as drop_in

MASKS = {
    "none": None,
    "ends": [8, 3],
    "ends and starts": [8, 6, 2, 0],
    "keys": [[1] * 8, [0, 1, 1, 0, 1, 0, 0, 0]],
    "pairs": np.tril(np.ones((2, 5, 8)), 2),
}


def mask_of(net, name):
    return None if MASKS[name] is None else net.input(np.int32(MASKS[name]))


@on_each_device
def test_activations_and_norms(device):
    net = Net()
    x, skip, vectors = net.input(net.floats(2, 3, 10)), net.input(net.floats(1, 3, 10)), net.floats(3, 10)
    results = [net.microsoft("Gelu", x), net.microsoft("QuickGelu", x, alpha=1.2)]
    results += [net.microsoft(op, x, vectors[0]) for op in ("BiasGelu", "FastGelu")]
    results += net.microsoft("SkipLayerNormalization", x, skip, *vectors, epsilon=1e-3, outputs=4)[::3]
    results += net.microsoft("SkipSimplifiedLayerNormalization", x, skip, *vectors[:2], outputs=4)[::3]
    net.check([*results, net.SimplifiedLayerNormalization(x, vectors[0])], device)


@on_each_device
def test_fused_products(device):
    net = Net()
    image, w, a = net.input(net.floats(1, 3, 6, 6)), net.floats(4, 3, 3, 3), net.input(net.floats(5, 4))
    stack, residual = net.input(net.floats(4, 2, 3)), net.input(net.floats(1, 4, 4, 4))
    results = [
        net.microsoft("FusedConv", image, w, net.floats(4), residual, activation="Relu"),
        net.microsoft("FusedConv", image, w, activation="Clip", activation_params=[-1.0, 2.0]),
        net.microsoft("FusedConv", image, w, activation="HardSigmoid", activation_params=[0.1, 0.4]),
        net.microsoft(
            "FusedGemm", a, net.floats(3, 4), net.floats(3), transB=1, activation="LeakyRelu", activation_alpha=0.2
        ),
        net.microsoft("FusedMatMul", a, net.floats(3, 5), transA=1, transB=1, alpha=0.3),
        net.microsoft("FusedMatMul", stack, net.floats(2, 4, 6), transBatchA=1, transA=1),
    ]
    net.check(results, device)


@on_each_device
def test_embeddings(device):
    net = Net()
    ids, segments, mask = (
        net.input(np.int32(x)) for x in ([[3, 1, 8], [0, 2, 2]], [[0, 1, 1]] * 2, [[1, 1, 1], [1, 0, 0]])
    )
    shapes = [(9, 8), (4, 8), (2, 8), (8,), (8,)]
    tables = [net.floats(*shape) for shape in shapes]
    results = net.microsoft("EmbedLayerNormalization", ids, segments, *tables, mask, outputs=3)
    places = net.input(np.int32([[3, 0, 1]]))
    results += net.microsoft(
        "EmbedLayerNormalization", ids, None, *tables[:2], None, *tables[3:], None, places, outputs=2
    )
    stored = [net.integers(np.uint8, *shape) for shape in shapes]
    parameters = [*net.scales(5), *net.integers(np.uint8, 5)]
    net.check(
        results + net.microsoft("QEmbedLayerNormalization", ids, segments, *stored, mask, *parameters, outputs=2),
        device,
    )


@on_each_device
@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_a_past(mask, device):
    net = Net()
    x, mask, past = net.input(net.floats(2, 5, 12)), mask_of(net, mask), net.input(net.floats(2, 2, 3, 3, 4))
    inputs = [x, net.floats(12, 36, scale=0.3), net.floats(36), mask, past]
    results = net.microsoft("Attention", *inputs, num_heads=3, unidirectional=1, outputs=2)
    stored = [net.input(net.integers(np.uint8, 2, 5, 12)), net.integers(np.uint8, 12, 36), net.floats(36)]
    parameters = [net.scales(), net.scales(36, about=0.003), mask, np.uint8(120), net.integers(np.uint8, 36), past]
    net.check(results + net.microsoft("QAttention", *stored, *parameters, num_heads=3, outputs=2), device)


@on_each_device
def test_attention_with_unequal_widths_and_a_bias(device):
    net = Net()
    inputs = [net.input(net.floats(2, 5, 7)), net.floats(7, 22), net.floats(22), None, None, net.floats(1, 2, 5, 5)]
    net.check(net.microsoft("Attention", *inputs, num_heads=2, qkv_hidden_sizes=[6, 6, 10], scale=0.1), device)


@on_each_device
@pytest.mark.parametrize("mask", ["none", "ends", "keys"])
def test_multi_head_attention(mask, device):
    net = Net()
    q, k, v = (net.input(net.floats(2, 5, 12)) for _ in "qkv")
    past, mask = [net.input(net.floats(2, 3, 3, 4)) for _ in "kv"], mask_of(net, mask)
    inputs = [q, k, v, net.floats(36), mask, net.floats(2, 3, 5, 8), *past]
    results = net.microsoft("MultiHeadAttention", *inputs, num_heads=3, unidirectional=1, outputs=3)
    cached = [net.input(net.floats(2, 3, 8, 4)) for _ in "kv"]
    net.check([*results, net.microsoft("MultiHeadAttention", q, *cached, net.floats(36), mask, num_heads=3)], device)


@on_each_device
@pytest.mark.parametrize(
    ("count", "past", "ends", "attrs"),
    [
        (5, 0, [5, 5], {"do_rotary": 1}),
        (1, 6, [7, 4], {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0}),
        (1, 9, [5, 3], {"smooth_softmax": 1}),
        (3, 4, [7], {"local_window_size": 3, "scale": 0.2}),
    ],
)
def test_group_query_attention(count, past, ends, attrs, device):
    net, batch = Net(), len(ends)
    qkv = [net.input(net.floats(batch, count, heads * 16)) for heads in (4, 2, 2)]
    # Past a row's end, ONNX Runtime keeps what a shared cache held, and clears one that is not shared.
    used = (np.arange(past) < np.array(ends)[:, None])[:, None, :, None]
    cache = [net.input(net.floats(batch, 2, past, 16) * used) if past else None for _ in "kv"]
    lengths = [net.input(np.int32(ends) - 1), net.input(np.int32(max(ends)))]
    angles = net.floats(2, 12, 8) if "do_rotary" in attrs else []
    attrs = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **attrs}
    net.check(net.microsoft("GroupQueryAttention", *qkv, *cache, *lengths, *angles, **attrs), device)


def test_a_bound_cache_grows_in_place_in_one_call():
    net = Net()
    qkv = [net.input(net.floats(1, 1, heads * 16), [1, "new", heads * 16]) for heads in (4, 2, 2)]
    cache = [net.input(net.floats(1, 2, 1, 16), [1, 2, "past", 16]) for _ in "kv"]
    total = net.Cast(net.Size(net.input(np.ones(1, np.int64), ["total"])), to=6)
    last = net.Sub(total, np.int32([1]))
    names = net.microsoft("GroupQueryAttention", *qkv, *cache, last, total, num_heads=4, kv_num_heads=2, outputs=3)
    sessions = [runtime.InferenceSession(net.model(names).SerializeToString()) for runtime in (onnxruntime, drop_in)]
    caches, seen = np.full((2, 2, 1, 2, 80, 16), np.nan, np.float32), 0
    for count in (40, 1, 1, 20, 1):
        feed, results, seen = {name: net.floats(1, count, n * 16) for name, n in zip(qkv, (4, 2, 2))}, [], seen + count
        for session, arrays in zip(sessions, caches):
            binding = session.io_binding()
            for name, array in (feed | {"x5": np.ones(seen, np.int64)}).items():
                binding.bind_cpu_input(name, array)
            binding.bind_output(names[0])
            for past, present, array in zip(cache, names[1:], arrays):
                binding.bind_input(past, "cpu", 0, np.float32, array.shape, array.ctypes.data)
                binding.bind_output(present, "cpu", 0, np.float32, array.shape, array.ctypes.data)
            session.run_with_iobinding(binding)
            results.append(binding.copy_outputs_to_cpu()[0])
        np.testing.assert_allclose(*results, atol=1e-5, equal_nan=False)
        np.testing.assert_array_equal(*caches)
    (plan,) = sessions[1].model.plans
    assert [interface.in_place for interface in plan.interfaces] == [((3, 1), (4, 2))]


@on_each_device
def test_rotary_embedding(device):
    net = Net()
    x, heads, tables = net.input(net.floats(2, 3, 16)), net.input(net.floats(2, 2, 3, 12)), net.floats(2, 9, 4)
    places = net.input(np.array([[0, 4, 8], [2, 1, 1]]))
    results = [
        net.microsoft("RotaryEmbedding", x, net.input(np.array([5])), *tables),
        net.microsoft("RotaryEmbedding", heads, places, *tables, interleaved=1, num_heads=2, rotary_embedding_dim=8),
    ]
    net.check(results, device)


@on_each_device
def test_standard_attention_with_symbolic_lengths(device):
    net = Net(23)
    q = net.input(net.floats(2, 4, 3, 8), ["n", 4, "new", 8])
    k, v = (net.input(net.floats(2, 2, 3, 8), ["n", 2, "new", 8]) for _ in "kv")
    past = [net.input(net.floats(2, 2, 4, 8), ["n", 2, "old", 8]) for _ in "kv"]
    mask = net.input(np.array([[True, False, *[True] * 5]] * 3), ["new", "all"])
    net.check(net.Attention(q, k, v, mask, *past, is_causal=1, outputs=3), device)


def test_an_unsupported_attribute_is_named():
    net = Net()
    result = net.microsoft("Attention", net.input(net.floats(1, 2, 4)), net.floats(4, 12), num_heads=1, do_rotary=1)
    with pytest.raises(strop.ModelError, match="do_rotary"):
        strop.load(net.model(result).SerializeToString())


@on_each_device
@pytest.mark.parametrize(("queries", "keys", "past"), [(5, 3, 0), (2, 6, 0), (1, 4, 0), (2, 4, 3), (1, 3, 2)])
def test_causal_attention_with_other_keys_than_queries(queries, keys, past, device):
    net = Net()
    operands = [net.input(net.floats(2, length, 8)) for length in (queries, keys, keys)]
    cache = [None] * 3 + [net.input(net.floats(2, 2, past, 4)) for _ in "kv"] if past else []
    net.check(net.microsoft("MultiHeadAttention", *operands, *cache, num_heads=2, unidirectional=1, outputs=3), device)


@on_each_device
@pytest.mark.parametrize("attrs", [{"do_rotary": 1}, {"do_rotary": 1, "local_window_size": 0}])
def test_a_first_prompt_counts_on_from_one_position(attrs, device):
    net = Net()
    operands = [net.input(net.floats(*shape)) for shape in [(2, 3, 16)] * 3 + [(2, 1, 0, 16)] * 2]
    angles, places = net.floats(16, 8), net.input(np.int64([[5, 9, 2], [1, 2, 3]]))
    rest = [net.input(np.int32([2, 2])), np.int32(3), np.cos(angles), np.sin(angles), places]
    heads = {"num_heads": 1, "kv_num_heads": 1}
    net.check(net.microsoft("GroupQueryAttention", *operands, *rest, outputs=3, **heads, **attrs), device)


@on_each_device
@pytest.mark.parametrize("include", [0, 1])
def test_quantised_pool_past_its_padding(include, device):
    net = Net()
    geometry = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    operands = net.input(net.integers(np.uint8, 1, 2, 6, 6)), np.float32(1), np.uint8(7), np.float32(1.037), np.uint8(9)
    net.check(net.microsoft("QLinearAveragePool", *operands, count_include_pad=include, **geometry), device, steps=1)


@on_each_device
def test_float16_norms_give_float32_scales_and_statistics(device):
    net = Net()
    x, gamma = net.input(net.floats(1, 2, 8).astype(np.float16)), net.floats(8)
    results = [net.SimplifiedLayerNormalization(x, gamma)]
    for op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        results += net.microsoft(op, x, x, gamma.astype(np.float16), outputs=4)
    net.check(results, device, tolerance=1e-3)
