import itertools
import math
import operator
import pickle
import random

import numpy as np
import pytest

from strop.ir import Expr, NeedsFacts, symbol
from strop.ir.dims import bounds, ceil_div, dim_max, dim_min, divide, evaluate, exact_quotient
from strop.ir.formulas import Formulas
from strop.ir.reshapes import axis_groups

n, m, z = symbol("n"), symbol("m"), symbol("z", least=0)
POINTS = [dict(zip("nmz", sizes)) for sizes in itertools.product((1, 2, 7, 64), (1, 3, 10), (0, 1, 5))]
OPERATIONS = [
    *[(each, each) for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)],
    (operator.floordiv, operator.floordiv),
    (dim_min, min),
    (dim_max, max),
    (ceil_div, lambda a, b: (a + b - 1) // b),
]


def draw(rng, depth):
    """A dimension, and its value at each point by plain arithmetic."""
    if depth == 0 or rng.random() < 0.2:
        leaf = rng.choice([n, m, z, rng.randrange(-4, 9), rng.randrange(1, 5)])
        return leaf, [point.get(str(leaf), leaf) for point in POINTS]
    (a, left), (b, right) = draw(rng, depth - 1), draw(rng, rng.randrange(depth))
    symbolic, plain = rng.choice(OPERATIONS)
    try:
        values = list(map(plain, left, right))
    except ZeroDivisionError:
        return a, left
    return symbolic(a, b), values


@pytest.mark.parametrize("seed", range(10))
def test_expressions_behave_as_integers(seed):
    rng = random.Random(seed)
    for _ in range(60):
        dim, values = draw(rng, 4)
        assert [evaluate(dim, point) for point in POINTS] == values, dim
        assert list(map(Formulas([[dim]]), POINTS)) == [((value,),) for value in values], dim
        assert evaluate(evaluate(dim, {"m": POINTS[-1]["m"]}), POINTS[-1]) == values[-1], dim
        assert bounds(dim)[0] <= min(values) <= max(values) <= bounds(dim)[1], dim
        assert pickle.loads(pickle.dumps(dim)) == dim == dim + n - n


@pytest.mark.parametrize("seed", range(4))
def test_a_comparison_is_right_everywhere_or_asks_for_facts(seed):
    rng, decided = random.Random(seed), 0
    for _ in range(100):
        (a, left), (b, right) = draw(rng, 2), draw(rng, 2)
        for symbolic, plain in [(operator.lt,) * 2, (operator.ge,) * 2, (lambda a, b: not a - b, operator.eq)]:
            try:
                assert {symbolic(a, b)} == set(map(plain, left, right)), (a, b)
                decided += isinstance(a - b, Expr)
            except NeedsFacts as need:
                assert need.names == (a - b).symbols
    assert decided > 20


def test_long_division():
    rng = random.Random(0)
    for _ in range(200):
        a, b = draw(rng, 2)[0], draw(rng, 2)[0]
        if b != 0:
            quotient, rest = divide(a, b)
            assert quotient * b + rest == a
            assert exact_quotient(a * b, b) == a


def test_equal_sizes_have_one_form():
    assert (n * m * 6) // (2 * m) == 3 * n
    assert ceil_div(ceil_div(n, 2), 2) == ceil_div(n, 4)
    assert (2 * n + 1) // 4 == n // 2
    assert np.int64(3) * n - n == n + n
    assert dim_min(n, 1) == 1 and dim_max(z, 0) == z


def test_terms_that_cancel_bound_each_other():
    assert bounds(n % 8) == bounds((8 - n % 8) % 8) == (0, 7)
    assert n + (8 - n % 8) % 8 == 8 * ceil_div(n, 8) == -8 * (-n // 8)
    assert bounds(n - dim_min(n, 512)) == bounds(dim_max(n, m) - m) == (0, math.inf)


def test_formulas_take_any_name_and_pickle():
    odd = symbol("'); raise")
    formulas = Formulas([odd * m, [3, m]], {"m": odd + 1})
    assert formulas({odd.name: 4}) == pickle.loads(pickle.dumps(formulas))({odd.name: 4}) == (20, (3, 5))


def test_bounds_are_exact_for_large_sizes():
    assert bounds(dim_min(n, 2**63 - 1) - (2**63 - 2)) == (3 - 2**63, 1)


def test_a_symbol_is_no_python_integer():
    with pytest.raises(NeedsFacts, match="m, n"):
        range(n + m)


@pytest.mark.parametrize(
    ("old", "new"), [((n, 1, 6), (n, 2, 3)), ((n, m, 4), (n * m, 2, 2)), ((2, 3), (3, 2)), ((4 * n, 3), (2, 2 * n, 3))]
)
def test_groups_of_axes_hold_the_same_elements(old, new):
    groups = axis_groups(old, new)
    assert [axis for olds, _ in groups for axis in olds] == [axis for axis, dim in enumerate(old) if dim != 1]
    for olds, news in groups:
        assert math.prod(old[axis] for axis in olds) == math.prod(new[axis] for axis in news)
