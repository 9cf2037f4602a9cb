import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx_models import parse
from runtime.models import WEIGHTS, both_devices, count_compilations, counter, dense, load, whole_numbers
from tflite_models import build, op, tensor

import strop
from strop import InputError, limits
from strop.formats import tflite
from strop.ir import Graph, Node, TensorType, Value, Variable
from strop.operators import primitives as p
from strop.operators.registry import DECOMPOSITIONS

VECTOR = (("n",), np.float32)


def onnx(text, **options):
    return strop.load(parse(text).SerializeToString(), **options)


def summing(**options):
    text = "(float[2, 3, 4] x, int64[1] axes) => (float[a, b] y) { y = ReduceSum <keepdims = 0> (x, axes) }"
    return onnx(text, **options)


def test_a_new_shape_needs_no_compiling(monkeypatch):
    compilations = count_compilations(monkeypatch)
    model = load(lambda x: p.reduce(x @ WEIGHTS, "max", [1]), (("batch", "length", 128), np.float32))
    for shape in [(1, 1), (2, 7), (3, 70), (2, 7), (1, 1)]:
        x = whole_numbers(*shape, 128)
        assert_array_equal(model.run(x)[0], (x @ WEIGHTS).max(1, keepdims=True))
    assert len(compilations) == 1
    assert str(model.outputs[0].type) == "float32[batch, 1, 128]"


@both_devices
def test_an_input_that_decides_a_shape_is_pinned(device):
    model, x = summing(device=device), whole_numbers(2, 3, 4)
    for axis in (0, 0, 2, 0, -2, 2):
        assert_array_equal(model.run(x, np.array([axis]))[0], x.sum(axis), strict=True)
    with pytest.raises(InputError, match="axis 5 is out of range"):
        model.run(x, [5])


def test_a_pinned_array_may_be_changed_in_place():
    model, x, axes = summing(), whole_numbers(2, 3, 4), np.array([0])
    for axes[0] in (0, 1, 0):
        assert_array_equal(model.run(x, axes)[0], x.sum(axes[0]), strict=True)


@pytest.mark.parametrize("limit", [1, 2])
def test_specialisations_are_bounded(monkeypatch, limit):
    monkeypatch.setattr(limits, "max_specializations", limit)
    model, x = summing(), whole_numbers(2, 3, 4)
    for axis in (0, 1, 2, 0):
        assert_array_equal(model.run(x, [axis])[0], x.sum(axis))
        assert len(model.plans) <= limit


def test_bound_calls_are_bounded():
    model = load(lambda x: x + 1, VECTOR)
    for size in range(1, 600):
        assert model.run(np.zeros(size, np.float32))[0].sum() == size
    assert len(model._dispatcher.calls) <= 256


@both_devices
@pytest.mark.parametrize("second", ["m", "n"])
def test_sizes_that_break_an_assumption_are_compiled_apart(device, second):
    model = onnx(f"(float[n] a, float[{second}] b) => (float[k] y) {{ y = Add(a, b) }}", device=device)
    for sizes in [(3, 3), (3, 1), (1, 4), (5, 5), (0, 1), (0, 0), (3, 3)]:
        a, b = map(whole_numbers, sizes)
        assert_array_equal(model.run(a, b)[0], a + b, strict=True)
    with pytest.raises(InputError, match=r"with inputs float32\[2\], float32\[3\].*do not broadcast"):
        model.run(whole_numbers(2), whole_numbers(3))


@both_devices
def test_empty_inputs(device):
    model = load(lambda x: [x @ WEIGHTS, p.reduce(x + 1, "sum", [0])], (("n", 128), np.float32), device=device)
    product, total = model.run(np.zeros((0, 128), np.float32))
    assert product.shape == (0, 128)
    assert_array_equal(total, np.zeros((1, 128)))


@both_devices
def test_a_size_from_data_is_a_symbol(device, monkeypatch):
    model = onnx("(float[n] x) => (int64[1, k] y) { i = NonZero(x)\n y = Add(i, i) }", device=device)
    model.run([1, 0])
    compilations = count_compilations(monkeypatch)
    for x in ([0, 1, 0, 1, 1], [1] * 40, [0, 0, 3]):
        assert_array_equal(model.run(x)[0], 2 * np.array(np.nonzero(x)))
    assert not compilations
    assert model.run([0, 0])[0].shape == (1, 0)


@both_devices
def test_state_advances_once_in_a_call_that_starts_again(device, monkeypatch):
    def ticks(node, x):
        count = Variable("count", np.zeros((), np.int32))
        p.write_state(count, p.read_state(count) + 1)
        return p.full([int(p.static(p.read_state(count)))], 0, np.int8)

    monkeypatch.setitem(DECOMPOSITIONS, "ticks", ticks)
    x, y = Value(TensorType(np.int8, []), "x"), Value(TensorType(np.int8, ["k"]), "y")
    model = strop.load(Graph([x], [y], [Node("ticks", [x], [y])]), device=device)
    assert [model.run(0)[0].size for _ in range(3)] == [1, 2, 3]


@both_devices
def test_state_whose_shape_follows_the_input(device, monkeypatch):
    def accumulate(node, x):
        total = Variable("total", np.zeros(int(x.size), np.float32))
        p.write_state(total, p.read_state(total) + x)
        return p.read_state(total)

    monkeypatch.setitem(DECOMPOSITIONS, "accumulate", accumulate)
    x, y = (Value(TensorType(np.float32, ["n"]), name) for name in "xy")
    model = strop.load(Graph([x], [y], [Node("accumulate", [x], [y])]), device=device)
    for size in (2, 3, 2):
        assert [model.run([1] * size)[0].tolist() for _ in range(2)] == [[1] * size, [2] * size]
        assert model.copy().run([1] * size)[0].tolist() == [3] * size


@pytest.mark.parametrize("shape", [[5, 3], ["rows", 3], [2, 5, 3]])
def test_shapes_take_the_place_of_the_declared_ones(shape):
    model = onnx("(float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }", shapes={"x": shape})
    assert model.inputs[0].type == model.outputs[0].type == TensorType(np.float32, shape)
    x = whole_numbers(*[5 if dim == "rows" else dim for dim in shape])
    assert_array_equal(model.run(x)[0], -x)


def reshaping(shape):
    x = tensor(np.float32, [1, 2, 3], name="x")
    return build([x], [op("RESHAPE", [x, shape], tensor(np.float32, shape, name="y"))])


@both_devices
@pytest.mark.parametrize("shapes", [None, {"x": [8, 2, 3]}])
def test_a_batch_runs_as_single_runs(device, shapes):
    model, x = strop.load(reshaping([1, 6]), device=device, shapes=shapes), whole_numbers(8, 2, 3)
    assert model.outputs[0].shape == (8 if shapes else 1, 6)
    assert_array_equal(model.run(x)[0], x.reshape(8, 6), strict=True)


def test_a_batch_that_cannot_be_split_is_refused():
    with pytest.raises(InputError, match="'y' leaves it no batch axis"):
        strop.load(reshaping([6])).run(whole_numbers(8, 2, 3))
    with pytest.raises(InputError, match="keeps state"):
        strop.load(counter(1)).run([1, 2])


@both_devices
def test_inner_tensors(device):
    x = tensor(np.float32, [3], name="x")
    inner = op("NEG", [x], tensor(np.float32, [3], name="inner"))
    model = strop.load(build([x], [op("ABS", [inner], tensor(np.float32, [3]))]), device=device)
    index = model.graph.nodes[0].output.index
    for tensors in (["inner", "x"], [index, model.graph.inputs[0].index]):
        assert np.array(model.run([1, -2, 3], tensors=tensors)).tolist() == [[1, 2, 3], [-1, 2, -3], [1, -2, 3]]
    for tensors in (["absent"], [99], [None], "inner", 0):
        with pytest.raises(InputError):
            model.run([1, -2, 3], tensors=tensors)


@both_devices
def test_asking_for_a_tensor_leaves_the_stream_alone(device):
    model = strop.load(counter(1), device=device)
    assert [np.ravel(model.run([1], tensors=["output0"])).tolist() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]


@both_devices
def test_signatures_share_state(device):
    graph, total = counter(1), Variable("total", np.zeros(1, np.float32))
    graph.entries["peek"] = strop.trace(lambda: p.read_state(total) * 10)
    model = strop.load(graph, device=device)
    for count in (1, 2, 3):
        assert model.run([1])[0] == count
        assert model.entry("peek").run()[0] == 10 * count
    model.reset()
    assert model.entry("peek").run()[0] == 0
    with pytest.raises(InputError, match=r"the model has \['peek'\]"):
        model.entry("poke")


def test_costs_are_reported():
    model = strop.load(dense(4))
    assert model.native and model.macs == 4 * 128 * 128 and model.arena_bytes >= 0
    assert strop.load(tflite.write(counter()), device="reference").arena_bytes is None


@pytest.fixture
def reports(caplog):
    """The log of compilations for calls, without the notes of progress."""
    caplog.set_level("INFO", "strop")
    caplog.handler.addFilter(only_reports := lambda record: "for a call" in record.msg or "keeps" in record.msg)
    yield caplog
    caplog.handler.removeFilter(only_reports)


def test_the_log_names_what_makes_a_call_compile(reports):
    text = """(float[n] x, int64[1] step, float[m] z) => (float[k] y) {
        zero = Constant <value_ints = [0]> ()
        end = Shape(z)
        [every] y = Slice(x, zero, end, zero, step) }"""
    model, x = onnx(text, device="reference"), whole_numbers(30)
    assert not reports.records
    for step in [*range(1, 9), 1, 2]:
        assert_array_equal(model.run(x, [step], x[: step + 9])[0], x[: step + 9 : step])
    assert [record.levelname for record in reports.records] == ["INFO"] * 5 + ["WARNING"] + ["INFO"] * 3
    assert "input 'step' at node 'every': the code depends on the value [5]" in reports.messages[5]


@pytest.mark.parametrize(
    ("body", "sizes", "cause"),
    [
        ("[sum] y = Add(a, b)", (4, 1), "inputs 'a', 'b' at node 'sum': the code depends on m = 1"),
        ("y = Neg(a)", (0, 3), "input 'a': an axis is empty"),
        (
            "i = ArgMin(b)\n k = Sub(i, i)\n [wide] y = Unsqueeze(a, k)",
            (2, 3),
            "input 'b' at node 'wide': the code depends on the value [0]",
        ),
    ],
)
def test_the_log_follows_a_fact_to_its_input(reports, body, sizes, cause):
    onnx(f"(float[n] a, float[m] b) => (float[] y) {{ {body} }}", device="reference").run(*map(whole_numbers, sizes))
    assert reports.messages == [f"The model was compiled for a call, because of {cause}"]


def test_a_declared_image_of_one_pixel_is_only_a_placeholder(monkeypatch):
    graph = strop.trace(
        lambda x: strop.ops.maxpool2d(x, 3, layout="NHWC"), (("batch", "rows", "columns", 2), np.float32)
    )
    model, compilations = strop.load(tflite.write(graph)), count_compilations(monkeypatch)
    for shape in [(1, 3, 3, 2), (2, 6, 9, 2)]:
        x = whole_numbers(*shape)
        assert_array_equal(model.run(x)[0], x.reshape(len(x), shape[1] // 3, 3, -1, 3, 2).max((2, 4)))
    assert not compilations


def test_the_log_says_why_a_call_is_not_bound(caplog):
    caplog.set_level("DEBUG", "strop")
    model = onnx("(float[n] a, float[m] b) => (float[] y) { i = ArgMin(b)\n y = Unsqueeze(a, i) }")
    for _ in range(3):
        assert model.run(whole_numbers(2), [1, 0])[0].shape == (2, 1)
    refusals = [record.getMessage() for record in caplog.records if record.levelname == "DEBUG"]
    assert refusals == ["Each call with the shapes [(2,), (2,)] takes a search: the data decide which plan runs"]


def test_axes_named_alike_may_take_turns_to_differ():
    model = onnx("(float[n] a, float[n] b) => (float[k] y) { y = Concat <axis = 0> (a, b) }")
    for sizes in [(3, 3), (3, 4), (3, 3), (3, 5), (3, 0), (3, 4), (3, 3)] * 2:
        a, b = map(whole_numbers, sizes)
        assert_array_equal(model.run(a, b)[0], np.concatenate([a, b]), strict=True)
