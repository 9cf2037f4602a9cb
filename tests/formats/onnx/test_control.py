import numpy as np
import pytest
from onnx_models import DEVICES, assert_agrees, floats, parse

import strop
from strop import ModelError, formats
from strop.passes.decompose import decompose


def steps(model):
    """The operators of the lowered graph; it must need no specialising."""
    lowered = decompose(formats.read(model.SerializeToString()))
    assert not lowered.needs
    return [node.op for node in lowered.graph.nodes]


def branches(then, otherwise):
    return f"<then_branch = t () => (float[] p) {{ {then} }}, else_branch = e () => (float[] q) {{ {otherwise} }}>"


def test_nested_if_sees_outer_values():
    inner = branches("p = Mul(x, w)", "q = Identity(x)").replace(" p", " r").replace(" q", " s")
    outer = branches(f"p = If(b) {inner}", "q = Neg(x)")
    model = parse(f"(bool a, bool b, float[n] x) => (float[] y) <float w = {{3}}> {{ y = If(a) {outer} }}")
    assert_agrees(model, *[[a, b, floats(3 + a)] for a in (False, True) for b in (False, True)])
    assert "if" in steps(model)


def test_branches_of_different_rank():
    choice = branches("p = Flatten(x)", "q = Neg(x)")
    assert_agrees(
        parse(f"(bool c, float[3] x) => (float[] y) {{ y = If(c) {choice} }}"), [0, floats(3)], [1, floats(3)]
    )


def loop(count, condition, body, before=""):
    return parse(f"""(int64 m, bool c, float[n] x) => (float[] last, float[] rows) <float top = {{40}}> {{
        {before}
        last, rows = Loop({count}, {condition}, x) <
            body = b (int64 i, bool go, float[] v) => (bool on, float[] w, float[] r) {{ {body} }}
        >
    }}""")


DOUBLE = "w = Add(v, v)  r = Mul(w, x)"
GROW = "w = Concat<axis = 0>(v, x)  r = ReduceSum(w)"
BELOW_TOP = "s = ReduceSum<keepdims = 0>(w)  on = Less(s, top)"


def test_loop_over_a_dimension_needs_no_cut():
    model = loop("size", '""', f"{DOUBLE}  on = Identity(go)", "size = Size(x)")
    assert_agrees(model, [0, 1, floats(3)], [0, 1, floats(6)])
    assert "loop" in steps(model) and "bind" not in steps(model)


@pytest.mark.parametrize("condition", ["on = Identity(go)", BELOW_TOP])
def test_loop_with_a_run_time_length(condition):
    model = loop("m", "c", f"{DOUBLE}  {condition}")
    assert_agrees(model, [2, 1, [1, 2]], [9, 1, [1, 2]], [9, 1, [0.5, 0, 1]])
    assert "loop" in steps(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("body", "width"), [(DOUBLE, 2), (GROW, 1)])
@pytest.mark.parametrize(("count", "running"), [(0, True), (-3, True), (4, False)])
def test_loop_that_never_runs(device, body, width, count, running):
    model = strop.load(loop("m", "c", f"{body}  on = Identity(go)").SerializeToString(), device=device)
    last, rows = model.run(np.array(count), np.array(running), np.float32([1, 2]))
    assert last.tolist() == [1, 2] and rows.shape == (0, width)


def test_growing_loop():
    assert_agrees(loop("m", "c", f"{GROW}  on = Identity(go)"), [3, 1, floats(2)], [1, 1, floats(4)])
    assert_agrees(loop("m", "c", f"{GROW}  {BELOW_TOP}"), [50, 1, [1, 2]], [50, 1, [9, 9]], [4, 1, [1, 2]])


def test_loop_whose_tensor_changes_rank_is_unrolled():
    body = "axes = Constant<value_ints = [0]>()  w = Unsqueeze(v, axes)  r = Neg(x)  on = Identity(go)"
    assert_agrees(loop("m", "c", body), [3, 1, floats(2)], [1, 1, floats(4)])


def test_endless_loop_is_refused():
    with pytest.raises(ModelError, match="never end"):
        strop.load(loop('""', '""', f"{DOUBLE}  on = Identity(go)").SerializeToString())


def test_scan_axes_and_directions():
    model = parse("""(float[3] s, float[3,n] x, float[n,3] z) => (float[] last, float[] rows) {
        last, rows = Scan(s, x, z) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[3] v, float[3] a, float[3] c) => (float[3] w, float[3] r) {
                w = Add(v, a)  t = Mul(w, c)  r = Sub(t, s)
            }
        >
    }""")
    assert_agrees(model, *[[floats(3), floats(3, n), floats(n, 3)] for n in (1, 5)])
    assert "loop" in steps(model)


def test_sequences():
    model = parse("""(float[5,n] x, int64 at) => (float[] joined, float[] item, int64 length) <int64 two = {2}> {
        parts = SplitToSequence(x, two)
        item = SequenceAt(parts, at)
        more = SequenceInsert(parts, x, at)
        fewer = SequenceErase(more)
        mapped = SequenceMap(fewer) <body = b (float[] v) => (float[] w) { w = Neg(v) }>
        length = SequenceLength(mapped)
        joined = ConcatFromSequence<axis = 0>(mapped)
    }""")
    assert_agrees(model, [floats(5, 2), 0], [floats(5, 3), -1])


def test_loop_that_builds_a_sequence():
    model = parse("""(int64 m, float[n] x) => (float[] y) {
        none = SequenceEmpty()
        all = Loop(m, "", none) <body = b (int64 i, bool go, seq(float[]) v) => (bool on, seq(float[]) w) {
            f = Cast<to = 1>(i)  t = Mul(x, f)  w = SequenceInsert(v, t)  on = Identity(go)
        }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(all)
    }""")
    assert_agrees(model, [2, floats(3)], [4, floats(2)])


SCANS = {
    "a state under another name": "next = Identity(row)\n out = Neg(state)",
    "a captured shape": "next = Add(state, row)\n out = Reshape(next, shape)",
    "a captured sequence": "item = SequenceAt(items, zero)\n next = Add(row, item)\n out = Neg(next)",
    "an axis from the data": """next = Add(state, row)
        least = ArgMin <keepdims = 0> (shape)
        axes = Unsqueeze(least, axis)
        total = ReduceSum(next, axes)
        out = Add(total, row)""",
}


@pytest.mark.parametrize("name", SCANS)
def test_scan_states_and_captures(name):
    model = parse(f"""(float[2, 4] first, float[time, batch, 4] rows, int64[2] given) => (last, y)
        <int64 zero = {{0}}, int64[1] axis = {{0}}> {{
        shape = Abs(given)
        items = SequenceConstruct(first, first)
        last, y = Scan(first, rows) <num_scan_inputs = 1, body =
            step (state, row) => (float[a, b] next, float[c, d] out) {{ {SCANS[name]} }}>
    }}""")
    calls = [[floats(2, 4), floats(time, 2, 4), shape] for time, shape in [(5, [4, 2]), (3, [-1, 8]), (1, [8, 1])]]
    assert_agrees(model, *calls)


def test_a_loop_that_stacks_rows_of_a_captured_shape_compiles_once():
    text = """(float[8] x, int64 trips, int64[2] given) => (last, y) {
        shape = Abs(given)
        last, y = Loop(trips, "", x) <body = step (int64 i, bool on, float[8] state) => (again, next, out) {
            again = Identity(on)
            next = Add(state, x)
            out = Reshape(next, shape) }>
    }"""
    calls = [[floats(8), trips, shape] for trips, shape in [(3, [4, 2]), (5, [2, -4]), (1, [1, 8]), (7, [4, 2])]]
    assert_agrees(parse(text), *calls)
    model = strop.load(parse(text).SerializeToString())
    assert [len(model.run(*inputs)[1]) for inputs in calls] == [3, 5, 1, 7] and len(model.plans) == 1


def test_captured_numbers_that_are_no_sizes_keep_their_values():
    text = """(int64[steps, 4] rows, int64[2] given, int64 salt) => (y) {
        shape = Abs(given)
        y = Scan(rows) <num_scan_inputs = 1, body = step (row) => (int64[a, b] out) {
            salted = Add(row, salt)
            out = Reshape(salted, shape) }>
    }"""
    model, rows = strop.load(parse(text).SerializeToString()), np.arange(12).reshape(3, 4)
    for salt in (5, 2**60 + 1, -(2**61), 2**39 + 1, 7):
        np.testing.assert_array_equal(model.run(rows, [2, 2], salt)[0], rows.reshape(3, 2, 2) + salt)
