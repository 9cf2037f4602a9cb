"""Building graphs: tracing, Python's operators, control flow, state, and one graph inside another."""

import numpy as np
import pytest
from onnx import helper
from ops import oracles

import strop
from strop import InputError, ModelError, Quantization, TensorType, ops

rng = np.random.default_rng(3)
VECTOR = (["n"], np.float32)


def random(*shape):
    return rng.standard_normal(shape, np.float32)


def load(device, function, *specs):
    return strop.load(strop.trace(function, *specs), device=device, threads=1)


def close(result, wanted):
    np.testing.assert_allclose(result, wanted, 1e-5, 1e-5)


def test_specs_and_names():
    def head(left, right, *rest):
        return {"total": left + right, "same": left, "again": left, "one": 1}

    quantised = ([3], np.int8, Quantization(0.5))
    model = strop.load(strop.trace(head, TensorType(np.float32, ["n"]), random(1), ([2], "uint8"), quantised))
    assert [spec.name for spec in model.inputs] == ["left", "right", "input2", "input3"]
    assert [spec.name for spec in model.outputs] == ["total", "same", "again", "one"]
    assert model.inputs[3].quantization == Quantization(0.5)
    assert [x.type for x in strop.trace(head, *model.inputs).inputs] == [spec.type for spec in model.inputs]


def test_python_operators_promote_as_users_expect(device):
    def function(pixels, steps):
        return (pixels - np.array([0.5, 1, 2])) * 0.5, pixels // 2, steps[1:] + 1, steps > 0.6, steps[::2]

    pixels, steps = np.uint8([[0, 9, 255]]), np.int8([1, 2, 3])
    model = load(device, function, pixels, ops.QuantizedArray(steps, Quantization(0.5, 1)))
    wanted = [np.float32([[-0.25, 4, 126.5]]), pixels // 2, np.float32([1.5, 2]), np.bool_([0, 0, 1]), steps[::2]]
    for result, want in zip(model.run(pixels, steps), wanted, strict=True):
        np.testing.assert_array_equal(result, want, strict=True)
    assert model.outputs[-1].quantization == Quantization(0.5, 1)


def test_dimensions_as_attributes(device):
    def function(x):
        return ops.reshape(ops.tile(x, 3), (3, x.shape[0])) * ops.arange(x.shape[0]) / x.shape[0]

    model = load(device, function, VECTOR)
    for x in (random(4), random(7)):
        close(model.run(x)[0], np.tile(x * np.arange(len(x)) / len(x), (3, 1)))


def test_nodes_take_names_and_copy_their_constants():
    weights = np.ones(3, np.float32)
    graph = strop.trace(lambda x: ops.mul(x, weights, name="gain"), weights)
    weights[:] = 5
    assert graph.nodes[0].name == "gain"
    close(strop.load(graph).run(weights)[0], 5)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: ops.conv2d(x, random(1, 1, 1, 1)), r"ops.conv2d: .*rank 4"),
        (lambda x: ops.unstack(x), "depends on n.*fixed size"),
        (lambda x: x[x], "use strop.ops.gather"),
        (lambda x: ops.cond(ops.any(x), lambda: x, lambda: x[1:]), "branches of `cond` must have the same types"),
        (lambda x: ops.cond(ops.any(x), lambda: x, lambda: ops.sum(x, 4)), "axis 4"),
        (lambda x: ops.repeat(3, lambda i, x: ops.tile(x, 2), x), "loop carries must have the same types"),
        (lambda x: ops.call(strop.trace(ops.not_, np.int8([1])), x), r"expected int8\[1\], got float32\[n\]"),
    ],
)
def test_mistakes_while_tracing(function, words):
    with pytest.raises(ModelError, match=words):
        strop.trace(function, VECTOR)


def test_a_value_cannot_outlive_its_trace():
    stray = strop.trace(ops.exp, VECTOR).outputs[0]
    with pytest.raises(ModelError, match="only inside"):
        ops.exp(stray)
    with pytest.raises(ModelError, match="read before"):
        strop.trace(lambda x: x + stray, VECTOR)


def test_control_flow_means_what_it_does_on_arrays(device):
    def function(x, count):
        x = ops.cond(ops.sum(x) > 0, ops.negative, lambda y: y * 2, x)
        x, halvings = ops.while_loop(lambda x, _: ops.max(abs(x)) > 0.1, lambda x, n: (x / 2, n + 1), x, 0)
        return ops.repeat(count, lambda i, total: total + x * i, x), halvings

    model = load(device, function, VECTOR, ((), np.int32))
    for x, count in ((np.float32([3, -1]), 4), (np.float32([-7, 1, 2]), 0)):
        for result, want in zip(model.run(x, count), function(x, count), strict=True):
            close(result, want)


def test_quantisation_survives_control_flow(device):
    def function(x):
        x = ops.cond(ops.argmax(x) > 0, ops.reverse, ops.relu, x)
        return ops.dequantize(ops.repeat(2, lambda i, x: ops.add(x, x, output_quantization=x.quantization), x))

    model = load(device, function, ([2], np.int8, Quantization(0.5, -3)))
    close(model.run(np.int8([-4, 0]))[0], [6, -2])


@pytest.mark.parametrize("attrs", [{}, {"left_stride": 2, "right_stride": 3, "skip": 2, "length": 12}])
def test_fsmn_through_time(attrs, device):
    frames, left, right = random(20, 1, 5), random(3, 5), random(2, 5)
    model, state = load(device, lambda x: ops.fsmn(x, left, right, **attrs), frames[0]), ops.State()
    for _ in range(2):
        for frame, want in zip(frames, oracles.fsmn(frames, left, right, **attrs)):
            close(model.run(frame)[0], want)
            close(ops.fsmn(frame, left, right, **attrs, state=state), want)
        model.reset()
        state.reset()


def test_caches_take_chunks_of_any_length(device):
    chunks, weights, bias = [random(1, rows, 3) for rows in (2, 1, 7, 3)], random(6, 3), random(6)

    def function(x, first=None, second=None):
        keys = ops.cache_matmul(x, weights, bias, (1, 5, 2, 3), state=first)
        return keys, ops.cache_conv1d(x, -weights[..., None], -bias, 5, state=second)

    model, states = load(device, function, ((1, "t", 3), np.float32)), (ops.State(), ops.State())
    for seen, chunk in enumerate(chunks, 1):
        rows = oracles.latest_rows(chunks[:seen], weights, bias, 5)
        for keys, columns in (model.run(chunk), function(chunk, *states)):
            close(keys, rows.reshape(1, 5, 2, 3).swapaxes(1, 2))
            close(columns, -rows.T[None])
    with pytest.raises(InputError, match="belongs to a layer"):
        function(chunks[0], *states[::-1])


def test_a_called_graph_shows_its_nodes(device):
    inner = strop.trace(lambda x: ops.softmax(ops.reshape(x, (x.shape[0], 1)), 0), VECTOR)

    def outer(x):
        return [*ops.call(inner, ops.tile(x, 2)), *ops.call(strop.load(inner), x)]

    graph, x = strop.trace(outer, VECTOR), random(3)
    assert [node.op for node in graph.nodes] == ["ops.tile", *["ops.reshape", "ops.softmax"] * 2]
    for result, want in zip(strop.load(graph, device=device).run(x), outer(x), strict=True):
        close(result, want)
    close(result[:, 0], np.exp(x) / np.exp(x).sum())


def test_calls_do_not_share_state(device):
    remember = strop.trace(lambda x: ops.cache_conv1d(x, np.float32([[[1]]]), None, 2), random(1, 1, 1))
    pair = strop.trace(lambda x: ops.concat([*ops.call(remember, x), *ops.call(remember, -x)]), random(1, 1, 1))
    model = load(device, lambda x: [*ops.call(pair, x), *ops.call(pair, x * 10)], random(1, 1, 1))
    model.run([[[1.0]]])
    close(np.ravel(model.run([[[2.0]]])), [1, 2, -1, -2, 10, 20, -10, -20])


def test_calls_do_not_share_sizes_that_depend_on_data(device):
    node = helper.make_node("NonZero", ["x"], ["y"])
    x, y = helper.make_tensor_value_info("x", 1, ["n"]), helper.make_tensor_value_info("y", 7, [1, "found"])
    nonzero = strop.load(helper.make_model(helper.make_graph([node], "nonzero", [x], [y])).SerializeToString())

    def outer(x):
        (above,), (below,) = ops.call(nonzero, ops.relu(x)), ops.call(nonzero, ops.relu(-x))
        return ops.concat([above[0, ::-1], ops.reshape(below, below.shape[1]), ops.arange(above.shape[1])])

    model = load(device, outer, VECTOR)
    close(model.run(np.float32([1, -2, 3]))[0], [2, 0, 1, 0, 1])
    close(model.run(np.float32([-1, -2]))[0], [0, 1])
