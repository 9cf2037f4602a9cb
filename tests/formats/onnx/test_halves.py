"""16-bit graphs keep float32 between operators."""

import ml_dtypes
import numpy as np
import pytest
from onnx_models import parse
from ort_oracle import Net, on_each_device, session

import strop

X = np.float16([[800, 3.3], [-2, 0.1]])


def run(body, device, x=X, kind="float16"):
    model = parse(f"({kind}[2,2] x) => ({kind}[] y) {{ {body} }}", 20)
    return strop.load(model.SerializeToString(), device=device).run(x)[0]


@on_each_device
@pytest.mark.parametrize(
    "between",
    [
        "b = Identity(a)",
        "t = Transpose(a)  b = Transpose(t)",
        "j = Concat<axis = 0>(a, x)  b, rest = Split<num_outputs = 2>(j)",
        "i = Constant<value_ints = [0, 1]>()  b = Gather(a, i)",
        "c = Equal(x, x)  b = Where(c, a, x)",
    ],
)
def test_a_square_beyond_float16_survives_until_its_root(between, device):
    np.testing.assert_array_equal(run(f"a = Mul(x, x)  {between}  y = Sqrt(b)", device), abs(X), strict=True)


@on_each_device
def test_casts_and_outputs_round(device):
    assert run("y = Mul(x, x)", device)[0, 0] == np.inf
    assert run("a = Mul(x, x)  b = Cast<to = 10>(a)  y = Sqrt(b)", device)[0, 0] == np.inf
    both = "a = Mul(x, x)  w = Cast<to = 1>(a)  b = Cast<to = 10>(w)  s = Sqrt(a)  r = Sqrt(b)  y = Div(s, r)"
    assert run(both, device)[0, 0] == 0


@on_each_device
def test_bfloat16_keeps_small_terms(device):
    x = np.array([[256, 1], [1, 256]], ml_dtypes.bfloat16)
    got = run("t = Transpose(x)  q = Div(x, x)  a = Add(x, q)  y = Sub(a, t)", device, x, "bfloat16")
    assert got.tolist() == [[1, 1], [1, 1]]


def decoder(dtype, width=64, heads=4, length=48, words=500):
    """GPT-2's layers as exporters spell them, with its one feature that is far larger than the others."""
    net = Net(opset=17)

    def weights(*shape, scale=0.15):
        return net.floats(*shape, scale=scale).astype(np.float16).astype(dtype)

    def norm(x):
        centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
        variance = net.ReduceMean(net.Pow(centred, dtype(2)), axes=[-1])
        return net.Mul(net.Div(centred, net.Sqrt(net.Add(variance, dtype(2**-14)))), gain)

    def split(x, order):
        return net.Transpose(net.Reshape(x, np.int64([length, heads, -1])), perm=order)

    table, places, gain = weights(words, width, scale=4), weights(length, width), np.full(width, 4, dtype)
    places[::3, 7], gain[7] = 600, 0
    x = net.Add(net.Gather(table, net.input(net.rng.integers(words, size=length))), places)
    for _ in range(2):
        query, key, value = net.node("Split", net.MatMul(norm(x), weights(width, 3 * width)), axis=1, outputs=3)
        scores = net.Div(net.MatMul(split(query, [1, 0, 2]), split(key, [1, 2, 0])), dtype(64))
        seen = net.Softmax(net.Where(np.tri(length, dtype=bool), scores, dtype(-65504)))
        mixed = net.Transpose(net.MatMul(seen, split(value, [1, 0, 2])), perm=[1, 0, 2])
        x = net.Add(x, net.MatMul(net.Reshape(mixed, np.int64([length, width])), weights(width, width)))
        h = net.MatMul(norm(x), weights(width, 4 * width))
        curve = net.Tanh(net.Mul(net.Add(h, net.Mul(net.Pow(h, dtype(3)), dtype(3 / 64))), dtype(51 / 64)))
        x = net.Add(x, net.MatMul(net.Mul(h, net.Add(curve, dtype(1))), weights(4 * width, width, scale=0.02)))
    return net.model(net.MatMul(norm(x), weights(width, words))).SerializeToString(), net.feed


def test_a_float16_decoder_picks_the_tokens_of_its_float32_form():
    (half, feed), (single, _) = decoder(np.float16), decoder(np.float32)
    (got,) = strop.load(half).run(feed)
    peer, exact = (session(model).run(None, feed)[0] for model in (half, single))
    assert got.dtype == np.float16
    assert got.argmax(1).tolist() == exact.astype(np.float16).argmax(1).tolist() == peer.argmax(1).tolist()
    np.testing.assert_allclose(got, exact, rtol=2**-11, atol=1e-4)
