"""Mixtures of experts, against ONNX Runtime."""

import numpy as np
import pytest
from ort_oracle import Net, assert_alike, on_each_device, session

import strop

EXPERTS, WIDTH, INNER = 4, 64, 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}


def routed(net):
    return net.input(net.floats(5, WIDTH), ["n", WIDTH]), net.input(net.floats(5, EXPERTS), ["n", EXPERTS])


def check_at_several_sizes(net, result, device, tolerance=2e-5):
    model, oracle = net.check([result], device, tolerance=tolerance), session(net.model(result).SerializeToString())
    for tokens in (1, 40):
        feed = {name: net.floats(tokens, array.shape[1]) for name, array in net.feed.items()}
        if "x2" in feed:
            feed["x2"] = abs(feed["x2"])
        assert_alike(model.run(feed), oracle.run(None, feed), tolerance=tolerance)
    assert device == "reference" or model.native


@pytest.mark.parametrize(
    ("attrs", "device"),
    [
        (GPT_OSS | {"k": 2, "normalize_routing_weights": 1}, "native"),
        (SWIGLU | {"k": 3}, "reference"),
        *[({"activation_type": name, "k": 2}, "reference") for name in ("relu", "gelu", "silu", "identity")],
    ],
    ids=str,
)
def test_float_experts(attrs, device):
    net, rows = Net(), 2 * INNER if "swiglu_fusion" in attrs else INNER
    up = net.floats(EXPERTS, rows, WIDTH, scale=0.2), net.floats(EXPERTS, rows)
    down = net.floats(EXPERTS, WIDTH, INNER, scale=0.2), net.floats(EXPERTS, WIDTH)
    check_at_several_sizes(net, net.microsoft("MoE", *routed(net), *up, *down, **attrs), device)


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "attrs", "device"),
    [
        (4, 32, False, GPT_OSS | {"normalize_routing_weights": 1}, "native"),
        (4, 16, True, SWIGLU, "reference"),
        (4, 0, True, SWIGLU, "reference"),
        (8, 0, False, SWIGLU, "native"),
        (8, 32, True, SWIGLU, "reference"),
        (2, 16, False, SWIGLU, "reference"),
        (4, 32, False, {"activation_type": "silu"}, "reference"),
        (4, 32, False, SWIGLU | {"weighted": True}, "reference"),
        (4, 32, False, SWIGLU | {"weighted": True, "normalize_routing_weights": 1}, "reference"),
    ],
    ids=str,
)
def test_quantised_experts(bits, block, has_zeros, attrs, device):
    net, attrs, layers, zeros = Net(), dict(attrs), [], []
    for rows, depth in [(2 * INNER if "swiglu_fusion" in attrs else INNER, WIDTH), (WIDTH, INNER)]:
        shape = (EXPERTS, rows, depth // block) if block else (EXPERTS, rows)
        layers += [net.integers(np.uint8, EXPERTS, rows, depth * bits // 8), net.scales(*shape, about=0.4 / 2**bits)]
        layers.append(net.floats(EXPERTS, rows))
        zeros.append(net.integers(np.uint8, *shape[:-1], -(-shape[-1] * bits // 8)) if has_zeros else None)
    inputs = [*routed(net), *layers, None, None, None, *zeros, None]
    if attrs.pop("weighted", False):
        inputs.append(net.input(abs(net.floats(5, EXPERTS)), ["n", EXPERTS]))
    attrs |= {"block_size": block} if block else {}
    result = net.microsoft("QMoE", *inputs, k=2, expert_weight_bits=bits, **attrs)
    # For blocks of 8 bits, ONNX Runtime always rounds the inputs.
    check_at_several_sizes(net, result, device, 2e-2 if (bits, block) == (8, 32) else 1e-4)


@on_each_device
def test_an_expert_that_is_not_chosen_is_not_computed(device):
    net, rng = Net(), np.random.default_rng(1)
    up, down = net.floats(EXPERTS, INNER, WIDTH), net.floats(EXPERTS, WIDTH, INNER)
    up[2] = np.nan
    x, logits = net.floats(2, 3, WIDTH), rng.permuted(np.float32([[0, 1, 2]] * 6), axis=1)
    logits = np.insert(logits, 2, [9, -9, -9, -9, -9, -9], axis=1)
    model = net.model(net.microsoft("MoE", net.input(x), net.input(logits), up, None, down, k=2))
    (y,) = strop.load(model.SerializeToString(), device=device).run(x, logits)
    assert np.isnan(y).reshape(6, -1).any(1).tolist() == [True, False, False, False, False, False]


@on_each_device
def test_the_group_router(device):
    net = Net()
    logits, bias = net.input(net.floats(2, 3, 16)), net.floats(16, scale=0.1)
    grouped = net.microsoft("MoEGroupRouter", logits, bias, top_k=3, n_group=4, topk_group=2, router_sentinel=-50.0)
    net.check([grouped, net.microsoft("MoEGroupRouter", logits, bias, top_k=2, router_sentinel=-9.0)], device)
