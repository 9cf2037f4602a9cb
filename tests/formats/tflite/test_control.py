"""Subgraphs, variables and signatures, against LiteRT."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from tflite_models import assert_same, build, compare, graph, litert, op, random_like, tensor

import strop
from strop import formats
from strop.codegen.generate import generate
from strop.codegen.schedule.items import Loop
from strop.export.lowering import lower_whole
from strop.formats import tflite
from strop.ir.dims import product
from strop.kernels.step import Step
from strop.simd.targets import find_target

F, I = np.float32, np.int32  # noqa: E741
RNG = np.random.default_rng(0)


def function(body, *types):
    inputs = [tensor(*type) for type in types]
    return graph(inputs, body(*inputs))


def binary(name, a, b, dtype=None):
    return op(name, [a, b], tensor(dtype or a.dtype, a.shape))


def loop(step, inputs, limit):
    """`step` runs on the inputs while the first, a counter, is below `limit`."""
    types = [(x.dtype, x.shape) for x in inputs]
    test = function(lambda i, *_: [binary("LESS", i, limit, bool)], *types)
    body = function(lambda i, *rest: [binary("ADD", i, 1), *step(i, *rest)], *types)
    return op("WHILE", inputs, [tensor(*type) for type in types], cond_subgraph=test, body_subgraph=body)


def test_if():
    condition, x = tensor(bool, [1]), tensor(F, [5])
    first, second = (function(lambda x, name=name: [binary(name, x, 3.0)], (F, [5])) for name in ("ADD", "MUL"))
    data = build([condition, x], op("IF", [condition, x], [tensor(F)], then_subgraph=first, else_subgraph=second))
    compare(data, *[[np.array([flag]), random_like(x, RNG)] for flag in (True, False)])


def test_branches_of_different_shapes():
    condition, x = tensor(bool, [1]), tensor(F, [2])
    first, second = (function(lambda x, n=n: [op("TILE", [x, [n]], tensor(F))], (F, [2])) for n in (2, 3))
    data = build([condition, x], op("IF", [condition, x], [tensor(F)], then_subgraph=first, else_subgraph=second))
    compare(data, *[[np.array([flag]), random_like(x, RNG)] for flag in (True, False, True)])


def test_case():
    index, x = tensor(I), tensor(F, [3])
    branches = {f"branch_{i}": function(lambda x, i=i: [binary("ADD", x, float(i))], (F, [3])) for i in range(3)}
    data = build([index, x], op("STABLEHLO_CASE", [index, x], [tensor(F, [3])], **branches))
    compare(data, *[[np.array(i, I), random_like(x, RNG)] for i in range(-1, 4)])


def test_composite():
    x = tensor(F, [4])
    meaning = function(lambda x: [binary("MUL", x, x)], (F, [4]))
    options = {"name": "odml.square", "decomposition_subgraph": meaning, "composite_attributes": b"\0\0\1\0\0\x24\1"}
    compare(build([x], op("STABLEHLO_COMPOSITE", [x], [tensor(F, [4])], **options)), [random_like(x, RNG)])


def test_a_loop_that_slices_by_its_counter_is_native():
    def step(i, rows, total):
        begin = op("PACK", [i, 0], tensor(I, [2]), values_count=2)
        masks = {"shrink_axis_mask": 1, "begin_mask": 2, "end_mask": 2}
        row = op("STRIDED_SLICE", [rows, begin, binary("ADD", begin, 1), [1, 1]], tensor(F, [3]), **masks)
        return [rows, binary("ADD", total, row)]

    inputs = [tensor(I), tensor(F, [5, 3]), tensor(F, [3])]
    data = build(inputs, loop(step, inputs, 5))
    compare(data, *[[np.array(start, I), *[random_like(x, RNG) for x in inputs[1:]]] for start in (0, 3, 5)])
    assert strop.load(data).native


def test_a_loop_that_rebuilds_a_tensor_around_one_row_writes_only_that_row():
    def step(i, row, rows):
        def pair(first, second):
            return op("PACK", [first, second], tensor(I, [2]), values_count=2)

        before = op("SLICE", [rows, [0, 0], pair(i, -1)], tensor(F))
        after = op("SLICE", [rows, pair(binary("ADD", i, 1), 0), [-1, -1]], tensor(F))
        return [row := binary("ADD", row, 1.0), op("CONCATENATION", [before, row, after], tensor(F, [70, 3]))]

    inputs = [tensor(I), tensor(F, [1, 3]), tensor(F, [70, 3])]
    data = build(inputs, loop(step, inputs, 70))
    compare(data, *[[np.array(start, I), *[random_like(x, RNG) for x in inputs[1:]]] for start in (0, 69, 70)])
    items = generate(lower_whole(formats.read(data), "fast", {}).graph, find_target("host")).items
    steps = [step for item in items if isinstance(item, Loop) for step in item.body if isinstance(step, Step)]
    assert {product(step.space) for step in steps} == {1, 3}
    with pytest.raises(strop.InputError):
        strop.load(data).run(np.array(-5, I), np.ones((1, 3), F), np.ones((70, 3), F))


def grow(i, x):
    return [op("CONCATENATION", [x, op("CAST", [op("RESHAPE", [i, [1]], tensor(I))], tensor(F))], tensor(F))]


def test_a_loop_whose_tensor_grows():
    inputs = [tensor(I), tensor(F, [2])]
    compare(build(inputs, loop(grow, inputs, 4)), *[[np.array(i, I), np.ones(2, F)] for i in (0, 4, 2)])


def test_a_growing_loop_with_a_known_count_is_native():
    x = tensor(F, [2])
    data = build([x], loop(grow, [op("RANK", [x], tensor(I)), x], 4))
    compare(data, [np.ones(2, F)])
    assert strop.load(data).native


def test_a_growing_loop_draws_new_numbers_on_each_trip():
    def pair():
        return op("RANDOM_UNIFORM", [[2]], tensor(F, [2]), seed=3, seed2=4)

    x, stream = tensor(F, [2]), litert(build([], [pair()]))
    results = loop(lambda _, x: [op("CONCATENATION", [x, pair()], tensor(F))], [op("RANK", [x], tensor(I)), x], 4)
    expected = np.concatenate([np.ones(2, F), *stream(), *stream(), *stream()])
    assert_same(strop.load(build([x], results[1:])).run(np.ones(2, F)), [expected])


@pytest.mark.parametrize("name", ["STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM"])
def test_windows_and_scatters_with_a_body(name):
    body = function(lambda a, b: [binary(name, a, b)], (F, [1]), (F, [1]))
    x, indices, updates = tensor(F, [3, 4, 2]), tensor(I, [2, 3, 2]), tensor(F, [2, 3, 2, 2])
    window = {
        "window_dimensions": [2, 3, 1],
        "window_strides": [1, 2, 1],
        "base_dilations": [2, 1, 1],
        "window_dilations": [1, 1, 1],
        "padding": [1, 0, 2, 1, 0, -1],
    }
    places = {
        "update_window_dims": [2, 3],
        "inserted_window_dims": [0],
        "scatter_dims_to_operand_dims": [1, 0],
        "index_vector_dim": 2,
    }
    outputs = [
        op("STABLEHLO_REDUCE_WINDOW", [x, [0.25]], tensor(F), body_subgraph=body, **window),
        op("STABLEHLO_SCATTER", [x, indices, updates], tensor(F), update_computation_subgraph=body, **places),
    ]
    starts = I([[[0, 2], [1, 0], [2, 1]], [[0, 1], [1, 0], [0, 9]]])
    compare(build([x, indices, updates], outputs), [random_like(x, RNG), starts, random_like(updates, RNG)])


def handle():
    return op("VAR_HANDLE", [], tflite.records.new_handle(), shared_name="total")


def assign(variable, x):
    return strop.ir.Node("tflite.ASSIGN_VARIABLE", [variable, x], [])


def accumulator(step):
    """A graph that combines its input into a variable, which starts as ones."""
    start = graph([], [], [assign(handle(), op("FILL", [[3], 1.0], tensor(F, [3])))])
    x, variable = tensor(F, [3], name="x"), handle()
    total = op(step, [op("READ_VARIABLE", [variable], tensor(F, [3])), x], tensor(F, [3], name="y"))
    return graph(
        [x], [total], [strop.ir.Node("tflite.CALL_ONCE", [], [], {"init_subgraph": start}), assign(variable, total)]
    )


def test_variables_keep_their_values_until_reset():
    data, x = tflite.write(accumulator("ADD")), F([1, 2, 3])
    compare(data, [x], [x], [x])
    model = strop.load(data)
    model.run(x)
    model.reset()
    assert_same(model.run(x), litert(data)(x))


def test_signatures_share_variables():
    adding, scaling = accumulator("ADD"), accumulator("MUL")
    scaling.nodes[0] = adding.nodes[0]
    data = tflite.write(replace(adding, entries={"add": adding, "scale": scaling}))
    model, oracle = strop.load(data), Interpreter(model_content=data)
    for key in ("scale", "add", "scale", "add"):
        x = RNG.random(3, F)
        assert_same(model.entry(key).run(x), [oracle.get_signature_runner(key)(x=x)["y"]])
