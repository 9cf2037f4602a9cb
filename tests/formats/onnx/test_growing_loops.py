"""Loops whose tensors and sequences change size. Each must compile once, and agree with the oracle."""

import numpy as np
import pytest
from onnx_models import assert_agrees, floats, parse, single

import strop
from strop import InputError, formats, limits
from strop.passes.decompose import decompose
from strop.runtime import planner

NUMBERS = "int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] next = {1}, int64[1] last = {-1}"
LIST, TENSOR = "seq(float[])", "float[]"


def loop(kind, start, body, after="y = Identity(end)", count="m", condition="on = Identity(go)"):
    """`w` follows `v`, from `start` to `end`. The body may use row `i` of `x`, and `cut[i]`."""
    return parse(f"""(int64 m, float[n,4] x, int64[n] cut) => (float[] y) <{NUMBERS}, bool yes = {{1}}> {{
        {start}
        end = Loop({count}, yes, start) <body = b (int64 i, bool go, {kind} v) => (bool on, {kind} w) {{
            at = Unsqueeze(i, first)  row = Gather(x, at)  k = Gather(cut, at)
            {body}  {condition}
        }}>
        {after}
    }}""")


def choose(kind, then, otherwise):
    branches = f"then_branch = t () => ({kind} p) {{ {then} }}, else_branch = e () => ({kind} q) {{ {otherwise} }}"
    return f"c = Greater(k, next)  w = If(c) <{branches}>"


ROW, NO_ROWS, EMPTY = "start = Slice(x, first, next)", "start = Slice(x, first, first)", "start = SequenceEmpty()"
JOINED, STACKED = "y = ConcatFromSequence<axis = 0>(end)", "y = ConcatFromSequence<axis = 1, new_axis = 1>(end)"
HEAD = "head = Slice(x, first, k)"
CASES = {
    "rows": loop(TENSOR, NO_ROWS, "w = Concat<axis = 0>(v, row)"),
    "columns": loop(TENSOR, "start = Transpose(x)", "t = Transpose(row)  w = Concat<axis = 1>(v, t)"),
    "prepends": loop(TENSOR, ROW, "w = Concat<axis = 0>(row, v)"),
    "doubles its end": loop(
        TENSOR, ROW, "e = Gather(v, last)  u = Concat<axis = 0>(v, e)  w = Concat<axis = 0>(u, row)"
    ),
    "reads what it has extended": loop(
        TENSOR, ROW, "u = Concat<axis = 0>(v, row)  s = ReduceMean(v, first)  w = Concat<axis = 0>(u, s)"
    ),
    "extends twice": loop(
        TENSOR,
        ROW,
        "t = Neg(row)  u = Concat<axis = 0>(v, t)  z = Concat<axis = 0>(v, row)  s = ReduceMax(u, first)"
        "  w = Concat<axis = 0>(z, s)",
    ),
    "overwrites its end": loop(
        TENSOR, ROW, "u = Slice(v, first, last)  e = Gather(v, last)  w = Concat<axis = 0>(u, row, e)"
    ),
    "by amounts from data": loop(TENSOR, ROW, f"{HEAD}  w = Concat<axis = 0>(v, head)"),
    "shrinks": loop(TENSOR, "start = Identity(x)", "far = Shape<end = 1>(x)  w = Slice(v, k, far)"),
    "on two axes": loop(TENSOR, ROW, "pads = Concat<axis = 0>(k, next, first, k)  u = Pad(v, pads)  w = Cos(u)"),
    "in a branch": loop(TENSOR, ROW, choose(TENSOR, "p = Concat<axis = 0>(v, row)", "q = Identity(v)")),
    "in either branch": loop(TENSOR, ROW, choose(TENSOR, "p = Concat<axis = 0>(v, row)", "q = Neg(row)")),
    "until it is long": loop(
        TENSOR, ROW, "w = Concat<axis = 0>(v, row)", count='""', condition="s = Size(w)  on = Less(s, m)"
    ),
    "in an inner loop": loop(
        TENSOR,
        ROW,
        """times = Squeeze(k)  w = Loop(times, yes, v) <body = c (int64 j, bool g, float[] a) => (bool h, float[] z) {
            z = Concat<axis = 0>(a, row)  h = Identity(g) }>""",
    ),
    "a range from data": loop(
        TENSOR, ROW, "s = Squeeze(k)  r = Range(zero, s, one)  g = Gather(x, r)  t = ReduceSum(g, first)  w = Add(v, t)"
    ),
    "the positive elements": loop(
        TENSOR,
        "start = Gather(x, zero)",
        "f = Squeeze(row)  o = Sub(f, f)  c = Greater(f, o)  t = Compress(f, c)  w = Concat<axis = 0>(v, t)",
    ),
    "a list": loop(LIST, EMPTY, "w = SequenceInsert(v, row)", STACKED),
    "a list that reads its last": loop(
        LIST,
        "r = Slice(x, first, next)  start = SequenceConstruct(r)",
        "e = SequenceAt(v, i)  t = Add(e, row)  w = SequenceInsert(v, t)",
        JOINED,
    ),
    "a ragged list": loop(LIST, EMPTY, f"{HEAD}  w = SequenceInsert(v, head)", JOINED),
    "an item of a ragged list": loop(
        LIST, "start = SequenceConstruct(x)", f"{HEAD}  w = SequenceInsert(v, head)", "y = SequenceAt(end, one)"
    ),
    "a list in a branch": loop(LIST, EMPTY, choose(LIST, "p = SequenceInsert(v, row)", "q = Identity(v)"), JOINED),
    "a stack": loop(
        LIST, "start = SplitToSequence(x)", choose(LIST, "p = SequenceInsert(v, row)", "q = SequenceErase(v)"), JOINED
    ),
    "a list from outside": loop(
        TENSOR,
        "t = Transpose(x)  parts = SplitToSequence(t)  start = SequenceAt(parts, zero)",
        "e = SequenceAt(parts, k)  w = Add(v, e)",
    ),
}


@pytest.fixture
def plans(monkeypatch):
    """The facts of each plan that is made."""
    made, make_plan = [], planner.make_plan
    monkeypatch.setattr(planner, "make_plan", lambda *args: made.append(args[3]) or make_plan(*args))
    return made


def inputs(trips):
    return [trips, floats(trips + 3, 4), np.r_[3, np.random.default_rng(trips).integers(0, 4, trips + 2)]]


@pytest.mark.parametrize("name", CASES)
def test_compiles_once(name, plans):
    assert_agrees(CASES[name], *map(inputs, (1, 2, 7, 90)))
    assert len(plans) == 2 and not any(plans)  # for each device


def test_only_the_axis_that_grows_varies():
    """As in mask pasting, each row is made from sizes that come from data."""
    body = "left = Slice(row, first, k, next)  far = Shape<start = 1>(x)  right = Slice(row, k, far, next)"
    model = loop(TENSOR, NO_ROWS, f"{body}  r = Concat<axis = 1>(right, left)  w = Concat<axis = 0>(v, r)")
    assert_agrees(model, inputs(5))
    graph = decompose(formats.read(model.SerializeToString()), measures=True).graph
    assert [node.attrs["varying"] for node in graph.nodes if node.op == "loop"] == [((0, 0),)]


def test_a_growing_loop_can_be_profiled():
    model = strop.load(CASES["a ragged list"].SerializeToString())
    layers = model.profile(*map(np.asarray, inputs(5))).layers
    assert all(type(layer.bytes) is type(layer.macs) is int for layer in layers)


def test_a_tensor_may_outgrow_its_first_memory(plans):
    model = loop(TENSOR, ROW, "w = Concat<axis = 0>(v, x)", condition="s = Size(w)  on = Greater(s, m)")
    assert_agrees(model, inputs(5), inputs(600), inputs(9), devices=["native"])
    assert len(plans) == 1 and not any(plans)


def test_threads_share_steps_whose_sizes_change():
    body = "u = Concat<axis = 0>(v, x)  t = Transpose(u)  g = MatMul(u, t)  h = Tanh(g)  s = MatMul(h, u)  w = Sin(s)"
    data, arrays = loop(TENSOR, ROW, body).SerializeToString(), [np.array(3), floats(150, 4) / 50, np.zeros(150, int)]
    got, wanted = (strop.load(data, **options).run(*arrays) for options in ({"threads": 3}, {"device": "reference"}))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_endless_growth_ends_at_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "max_tensor_bytes", 1 << 24)
    model = parse("""(float[4] x) => (float[] y) <bool yes = {1}> {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[] v) => (bool on, float[] w) {
            w = Concat<axis = 0>(v, v)  on = Identity(go) }>
    }""")
    with pytest.raises(InputError, match="max_tensor_bytes"):
        strop.load(model.SerializeToString()).run(floats(4))


def test_a_size_that_broadcasts_only_at_first_is_unrolled():
    model = loop(TENSOR, ROW, "w = Add(v, x)")
    assert_agrees(model, inputs(3), inputs(1))


def test_sizes_whose_product_overflows_are_refused():
    cube = "s = Concat<axis = 0>(k, k, k)  t = Expand(f, s)  u = Exp(t)  r = Reshape(u, last)"
    model = loop(TENSOR, ROW, f"f = ReduceSum<keepdims = 0>(row)  {cube}  e = Gather(r, at)  w = Add(v, e)")
    assert_agrees(model, inputs(1))
    with pytest.raises(InputError):
        strop.load(model.SerializeToString()).run(np.array(1), floats(2, 4), np.array([1 << 32, 0]))


@pytest.mark.parametrize(
    "reads", ["e = Gather(x, i)", "e = Gather(x, zero)", "t = Gather(x, at)  e = Squeeze(t, first)"]
)
def test_a_loop_of_no_trips_may_read_an_empty_tensor(reads):
    model = loop(TENSOR, "start = ReduceSum<keepdims = 0>(x, first)", f"{reads}  w = Add(v, e)")
    assert_agrees(model, [0, floats(0, 4), []], inputs(2))
    with pytest.raises(InputError):
        strop.load(model.SerializeToString()).run(np.array(1), floats(0, 4), np.zeros(0, np.int64))


@pytest.mark.parametrize("passing", [0, 1, 40, 3000])
@pytest.mark.parametrize("symbolic", [(), (1,)])
def test_suppression_filters_by_score(passing, symbolic):
    rng = np.random.default_rng(passing)
    corners = rng.uniform(0, 200, (2, 333, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(10, 80, corners.shape)], 2).astype(np.float32)
    scores = rng.uniform(0, 0.2, (2, 5, 333)).astype(np.float32)
    scores.flat[rng.choice(scores.size, passing, replace=False)] = rng.permutation(passing) / 4000 + 0.3
    settings = [[20], np.float32([0.4]), np.float32([0.25])]
    assert_agrees(single("NonMaxSuppression", [boxes, scores], settings, symbolic=symbolic), [boxes, scores])
