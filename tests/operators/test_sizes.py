"""Arithmetic on sizes, against ONNX Runtime, with a count of what it compiles."""

import random

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import parse
from runtime.models import count_compilations, load, whole_numbers

import strop
from strop.codegen.generate import generate
from strop.ir.dims import symbols_of
from strop.passes.decompose import decompose
from strop.simd.targets import find_target

LENGTHS = [1, 2, 3, 6, 7, 8, 9, 16, 31, 64, 100, 513]


def both(text, **options):
    model = parse(text).SerializeToString()
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level, settings.log_severity_level = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
        4,
    )
    return strop.load(model, **options), onnxruntime.InferenceSession(model, settings)


def agree(model, peer, *inputs):
    wanted = peer.run(None, {spec.name: x for spec, x in zip(model.inputs, inputs)})
    for ours, theirs in zip(model.run(*inputs), wanted, strict=True):
        assert_allclose(ours, theirs, 1e-5, 1e-5, strict=True, err_msg=str([x.shape for x in inputs]))


class Arithmetic:
    """A random function of the sizes `t` and `u`, as nodes of ONNX."""

    def __init__(self, seed):
        self.rng, self.lines = random.Random(seed), ["t = Shape(x)", "u = Shape(z)"]

    def node(self, op, *operands):
        self.lines.append(f"v{len(self.lines)} = {op} ({', '.join(operands)})")
        return f"v{len(self.lines) - 1}"

    def whole(self, *choices):
        return self.node(f"Constant <value_ints = [{self.rng.choice(choices)}]>")

    def real(self, *choices):
        return self.node(f"Constant <value_floats = [{self.rng.choice(choices)}]>")

    def integer(self, depth):
        pick = self.rng.choice
        if depth == 0:
            return pick(["t", "t", "u", self.whole(-7, -1, 0, 2, 8)])
        a, kind = self.integer(depth - 1), self.rng.randrange(7)
        if kind < 2:
            return self.node(pick(["Add", "Sub", "Sub", "Mul", "Min", "Max"]), a, self.integer(depth // 2))
        if kind < 4:
            return self.node(pick(["Div", "Mod", "Mod <fmod = 1>"]), a, pick(["u", *[self.whole(2, 3, 8, -4)] * 3]))
        if kind == 4:
            return self.node("Where", self.truth(depth - 1), a, self.integer(0))
        if kind == 5:
            return pick([self.node(pick(["Neg", "Abs"]), a), self.node("Cast <to = 7>", self.truth(depth - 1))])
        x = self.node("Cast <to = 1>", a)
        for _ in range(self.rng.randrange(1, 4)):
            x = self.node(pick(["Div", "Div", "Mul", "Add", "Sub"]), x, self.real(3.0, 8.0, 0.5, 1.0, 5.0, 0.7))
        return self.node("Cast <to = 7>", self.node(pick(["Ceil", "Floor", "Identity", "Round"]), x))

    def truth(self, depth):
        pick = self.rng.choice
        test = self.node(pick(["Less", "Greater", "Equal", "LessOrEqual"]), self.integer(depth), self.integer(0))
        if depth and self.rng.random() < 0.4:
            return self.node(pick(["And", "Or", "Xor"]), self.node("Not", test), self.truth(0))
        return test


@pytest.mark.parametrize("seed", range(30))
def test_any_arithmetic_needs_one_more_plan_at_most(seed):
    graph = Arithmetic(seed)
    sizes, test = [graph.integer(3) for _ in range(3)], graph.truth(2)
    ends = [
        graph.node("Slice", "x", sizes[0], sizes[1]),
        graph.node("Slice", "x", sizes[1], sizes[0], graph.whole(0), graph.whole(-2)),
    ]
    amount = graph.node("Min", graph.node("Abs", sizes[2]), graph.whole(1000))
    padded = graph.node("Pad", "x", graph.node("Concat <axis = 0>", graph.whole(1), amount))
    graph.lines += [
        f"y = Concat <axis = 0> ({', '.join([*ends, padded])})",
        f"sizes = Concat <axis = 0> ({', '.join(sizes)})",
        f"test = Identity({test})",
    ]
    body = "\n".join(graph.lines)
    text = f"(float[t] x, float[u] z) => (float[n] y, int64[3] sizes, bool[1] test) {{ {body} }}"
    model, peer = both(text, device="native" if seed < 10 else "reference")
    for t in LENGTHS:
        for u in (1, 3, 8, 40):
            agree(model, peer, np.arange(t, dtype=np.float32), whole_numbers(u))
    assert len(model.plans) <= 2


@pytest.mark.parametrize(
    "rounding",
    [
        "r = Mod(t, eight)\n g = Sub(eight, r)\n e = Mod(g, eight)\n n = Add(t, e)",
        "m = Neg(t)\n r = Mod(m, eight)\n n = Add(t, r)",
        "f = Cast <to = 1> (t)\n d = Cast <to = 1> (eight)\n q = Div(f, d)\n"
        "c = Ceil(q)\n k = Cast <to = 7> (c)\n n = Mul(k, eight)",
    ],
)
def test_every_way_to_round_up_is_one_expression(rounding):
    body = f"t = Shape(x)\n eight = Constant <value_ints = [8]> ()\n {rounding}\n y = ConstantOfShape(n)"
    model, _ = both(f"(float[t] x) => (float[k] y) {{ {body} }}", device="reference")
    assert str(model.outputs[0].type) == "float32[8*((t + 7) // 8)]"


def test_floats_round_large_sizes_as_floats():
    body = "t = Shape(x)\n f = Cast <to = 1> (t)\n d = Constant <value_floats = [3.0]> ()\n"
    body += "q = Div(f, d)\n c = Ceil(q)\n y = Cast <to = 7> (c)"
    model, peer = both(f"(bool[t] x) => (int64[1] y) {{ {body} }}")
    for t in (10, 2**22 - 1, 2**24 + 3, 2**25 + 2, 2**25 + 5):
        agree(model, peer, np.zeros(t, bool))
    assert len(model.plans) == 2


FROM_DATA = {
    "y = Reshape(x, s)": [[2, 12], [6, 4], [24, 1], [3, 8]],
    "y = Tile(x, s)": [[1, 2], [3, 1], [2, 5], [0, 2]],
    "p = Concat <axis = 0> (s, s)\n y = Pad(x, p)": [[1, 2], [0, 7], [-1, 3], [4, -2]],
    'y = Resize <mode = "linear"> (x, , , s)': [[8, 3], [5, 11], [1, 1], [4, 6]],
    "z = ConstantOfShape(s)\n y = Exp(z)": [[1, 2], [0, 7], [5, 3]],
    "y, z = Split <axis = 1> (x, s)": [[1, 5], [3, 3], [6, 0]],
}


@pytest.mark.parametrize("body", FROM_DATA)
def test_sizes_from_data_are_arguments(body, monkeypatch):
    model, peer = both(f"(float[4, 6] x, int64[2] s) => (float[a, b] y) {{ {body} }}")
    compilations = count_compilations(monkeypatch)
    for sizes in FROM_DATA[body]:
        agree(model, peer, whole_numbers(4, 6), np.array(sizes))
    assert not compilations


@pytest.mark.parametrize("options", ['mode = "linear"', 'mode = "nearest"', 'mode = "cubic", antialias = 1'])
@pytest.mark.parametrize(
    "scales",
    [
        "s = Concat <axis = 0> (ones, k)",
        "t = Shape <start = 2> (x)\n f = Cast <to = 1> (t)\n q = Div(f, k)\n s = Concat <axis = 0> (ones, q)",
        "c = Concat <axis = 0> (ones, k)\n s = Abs(c)",
    ],
)
def test_scales_from_data_are_arguments(options, scales, monkeypatch):
    body = f"ones = Constant <value_floats = [1.0, 1.0]> ()\n {scales}\n y = Resize <{options}> (x, , s)"
    model, peer = both(f"(float[1, 2, h, w] x, float[2] k) => (float[] y) {{ {body} }}")
    agree(model, peer, whole_numbers(1, 2, 5, 6), np.float32([1.7, 2.3]))
    compilations = count_compilations(monkeypatch)
    for shape, factors in [((7, 9), [0.61, 3.1]), ((8, 5), [0.43, 0.77]), ((3, 2), [4.1, 2.7])]:
        agree(model, peer, whole_numbers(1, 2, *shape), np.float32(factors))
    with pytest.raises(strop.InputError, match="positive scales"):
        model.run(whole_numbers(1, 2, 5, 6), np.float32([0, np.nan]))
    assert not compilations


def test_an_empty_cache_runs_the_general_code(monkeypatch):
    body = "present = Concat <axis = -2> (past, x)\n k = Transpose <perm = [0, 2, 1]> (present)\n y = MatMul(x, k)"
    model, peer = both(f"(float[1, n, 8] x, float[1, p, 8] past) => (float[] y, float[] present) {{ {body} }}")
    compilations = count_compilations(monkeypatch)
    for new, past in [(5, 0), (1, 5), (1, 0), (20, 0), (3, 40)]:
        agree(model, peer, whole_numbers(1, new, 8), whole_numbers(1, past, 8))
    assert not compilations


def test_many_positions_are_not_so_many_expressions():
    body = 'pads = Constant <value_ints = [200, 200]> ()\n y = Pad <mode = "reflect"> (x, pads)'
    model, peer = both(f"(float[t] x) => (float[] y) {{ {body} }}")
    agree(model, peer, whole_numbers(333))
    assert all(node.output.size == 1 for node in decompose(model.graph).graph.nodes if node.op == "dims")


def test_squeezing_all_ones_depends_only_on_where_they_are():
    model, peer = both("(float[a, b] x) => (float[] y) { y = Squeeze(x) }")
    for size in range(2, 9):
        agree(model, peer, whole_numbers(1, size))
        agree(model, peer, whole_numbers(size, size + 1))
    assert sum(not plan.needs for plan in model.plans) == 2


def test_a_shape_from_data_keeps_its_special_numbers():
    model, peer = both("(float[4, 6] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    for sizes in ([-1, 2], [-1, 8], [0, 6], [0, -1], [3, -1], [2, 12]):
        agree(model, peer, whole_numbers(4, 6), np.array(sizes))
    for sizes in ([5, 5], [-2, -12], [2**62, 4], [-1, -1]):
        with pytest.raises(strop.InputError):
            model.run(whole_numbers(4, 6), np.array(sizes))


def test_a_size_from_data_is_held_to_the_limit():
    body = "z = ConstantOfShape <value = float[1] {1}> (s)\n y = ReduceSum(z)"
    model, _ = both(f"(int64[2] s) => (float[1, 1] y) {{ {body} }}")
    with pytest.raises(strop.InputError, match="max_tensor_bytes"):
        model.run([2**31, 2**31])
    assert model.run([30, 7])[0] == 210


def test_a_shape_that_is_partly_data_keeps_what_is_known():
    body = """c = Constant <value_ints = [3]> ()\n one = Constant <value_ints = [1]> ()\n m = Add(n, one)
        t = Shape(x)\n s = Concat <axis = 0> (c, t, n, m)\n y = ConstantOfShape(s)"""
    model, peer = both(f"(float[t] x, int64[1] n) => (float[a, b, c, d] y) {{ {body} }}")
    three, t, n, m = model.outputs[0].shape
    assert (three, str(t), m - n) == (3, "t", 1)
    agree(model, peer, whole_numbers(5), np.array([4]))


def test_a_branch_on_a_size_compiles_once_for_each_way():
    body = """t = Shape(x)\n two = Constant <value_ints = [2]> ()\n long = Greater(t, two)
        y = If (long) <then_branch = a () => (float[k] p) { p = Concat <axis = 0> (x, x) },
                      else_branch = b () => (float[k] q) { q = Neg(x) }>"""
    model, peer = both(f"(float[t] x) => (float[n] y) {{ {body} }}")
    for t in LENGTHS * 2:
        agree(model, peer, whole_numbers(t))
    assert sum(not plan.needs for plan in model.plans) == 2


@pytest.mark.parametrize(("first", "second"), [("[n, p]", "[n, q]"), ("[n, p]", "[n, p]"), ("[]", "[]")])
def test_an_empty_axis_or_a_one_is_pinned_alone(first, second, monkeypatch):
    model, _ = both(f"(float{first} a, float{second} b) => (float[] y) {{ y = Add(a, b) }}")
    compilations = count_compilations(monkeypatch)
    for shapes in [lambda n: [(n, 0), (n, 0)], lambda n: [(n, n + 1), (n, 1)]]:
        for n in range(2, 8):
            a, b = (whole_numbers(*shape) for shape in shapes(n))
            assert_array_equal(model.run(a, b)[0], a + b, strict=True)
            if n == 2:
                compilations.clear()
        assert not compilations


@pytest.mark.parametrize(
    "sizes",
    [
        "i = Constant <value_ints = [0, 0]> ()\n one = Constant <value_ints = [1]> ()\n"
        'k = ScatterElements <reduction = "mul"> (one, i, s)',
        "zero = Constant <value_int = 0> ()\n k = CumSum(s, zero)",
        "k = ReduceMax(s)",
        "table = Constant <value_ints = [1, 4, 2, 3, 5, 2, 7, 1]> ()\n k = Gather(table, s)",
    ],
)
def test_shapes_pass_through_other_operators(sizes, monkeypatch):
    model, peer = both(f"(float[a, b] x) => (float[] y) {{ s = Shape(x)\n {sizes}\n y = ConstantOfShape(k) }}")
    compilations = count_compilations(monkeypatch)
    for shape in [(1, 1), (2, 7), (5, 3)]:
        agree(model, peer, whole_numbers(*shape))
    assert not compilations and (len(model.plans[0].stages) == 1 or "table" in sizes)


NUMBERS = (
    "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}, int64[1] rest = {-1}, "
    "int64[1] end = {9999}, int64[1] eight = {8}>"
)
ONE_PLAN = {
    "a divisor that is a quotient": """half = Div(t, eight)
        kept = Mul(half, eight)
        even = Slice(x, zero, kept)
        shape = Concat <axis = 0> (half, two, rest)
        y = Reshape(even, shape)""",
    "the last row broadcasts": "last = Slice(cut, rest, end)\n y = Sub(x, last)",
    "the last row expands": "last = Slice(cut, rest, end)\n all = Shape(x)\n y = Expand(last, all)",
    "a -1 that is 1 broadcasts": """rows = Slice(x, zero, end)
        shape = Concat <axis = 0> (rest, t, three)
        alone = Reshape(rows, shape)
        both = Concat <axis = 0> (alone, alone)
        turned = Transpose <perm = [0, 2, 1]> (alone)
        y = MatMul(both, turned)""",
    "branches on remainders": """a = Mod(t, two)
        b = Mod(t, three)
        odd = Greater(a, zero)
        whole = Equal(b, zero)
        u = If(odd) <then_branch = g () => (p) { p = Concat <axis = 0> (x, cut) },
            else_branch = h () => (q) { q = Neg(x) }>
        y = If(whole) <then_branch = i () => (r) { r = Abs(u) },
            else_branch = j () => (s) { s = Slice(u, one, end) }>""",
}


@pytest.mark.parametrize("name", ONE_PLAN)
def test_one_plan_serves_every_length(name):
    start = "t = Shape <end = 1> (x)\n cut = Slice(x, three, end)"
    model, peer = both(f"(float[t, 3] x) => (y) {NUMBERS} {{ {start}\n {ONE_PLAN[name]} }}")
    for t in range(8, 30):
        agree(model, peer, whole_numbers(t, 3))
    assert len(model.plans) == 1


def test_a_size_that_is_seldom_1_is_pinned_as_an_expression():
    body = "t = Shape(x)\n n = Mod(t, eight)\n few = Slice(x, zero, n)\n y = Add(few, z)"
    model, peer = both(f"(float[t] x, float[u] z) => (float[k] y) {NUMBERS} {{ {body} }}")
    for t, u in [(11, 3), (9, 5), (17, 6), (25, 2), (12, 4), (33, 9)]:
        agree(model, peer, whole_numbers(t), whole_numbers(u))
    assert len(model.plans) == 2


def test_many_open_lengths_join():
    """Each part's code must take a few sizes, not those of all the parts."""
    names = [f"x{i}" for i in range(30)]
    inputs = ", ".join(f"float[rows, n{name}] {name}" for name in names)
    body = f"all = Concat <axis = 1> ({', '.join(names)})\n y = Relu(all)\n z = Concat <axis = 0> (y, all)"
    model, peer = both(f"({inputs}) => (float[a, b] z) {{ {body} }}")
    for seed in range(3):
        agree(model, peer, *[whole_numbers(2, 1 + (i * 7 + seed) % 5, seed=i) for i in range(30)])
    items = generate(decompose(model.graph).graph, find_target("host")).items
    assert max(len(symbols_of([*step.space, *step.views[0].strides, step.views[0].offset])) for step in items) <= 12


@pytest.mark.parametrize("bounds", ["one, end", "two, rest", "zero, less", "one, end, zero, two"])
def test_a_long_chain_of_slices_keeps_its_sizes_short(bounds):
    """Each slice clamps its bounds, which could double the expression of its length."""
    lines = [
        f"t{i} = Shape(x{i})\n less{i} = Sub(t{i}, three)\n "
        f"cut{i} = Slice(x{i}, {bounds.replace('less', f'less{i}')})\n"
        f"x{i + 1} = Concat <axis = 0> (cut{i}, z)"
        for i in range(24)
    ]
    model, peer = both(f"(float[t] x0, float[u] z) => (x24) {NUMBERS} {{ {' '.join(lines)} }}", device="reference")
    for t, u in [(100, 1), (7, 4), (1, 1), (300, 9)]:
        agree(model, peer, np.arange(t, dtype=np.float32), whole_numbers(u))
    assert len(model.plans) == 1 and len(str(model.outputs[0].shape)) < 2000


def test_slices_with_fixed_bounds_on_an_open_axis():
    bounds = [None, -9, -3, -1, 0, 1, 2, 9]
    slices = [slice(start, stop, step) for start in bounds for stop in bounds for step in (1, 2)]
    model = load(lambda x: [x[each] for each in slices], (("n",), np.int32), device="reference")
    for n in range(1, 12):
        x = np.arange(n, dtype=np.int32)
        assert [y.tolist() for y in model.run(x)] == [x[each].tolist() for each in slices]
    assert len(model.plans) == 1
