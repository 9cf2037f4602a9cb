"""The special functions against SciPy, on both sides of each change of method."""

from functools import partial

import numpy as np
import pytest
from scipy import special

import strop
from strop.operators import primitives as p
from strop.operators.numbers import special_functions as f

DRAWN = np.random.default_rng(0).uniform(-1, 1, 200)
REALS = np.concatenate([DRAWN * scale for scale in (1e-3, 1, 4, 25)])
CHANCES = np.concatenate([abs(DRAWN), abs(DRAWN) ** 40])


@pytest.mark.parametrize(
    ("ours", "theirs", "x"),
    [
        (f.erfc, special.erfc, REALS),
        (f.erfcx, special.erfcx, REALS),
        (f.log_ndtr, special.log_ndtr, REALS),
        (f.erfinv, special.erfinv, np.concatenate([DRAWN, DRAWN / 50])),
        (f.ndtri, special.ndtri, CHANCES),
        (f.lgamma, special.gammaln, REALS),
        (f.digamma, special.digamma, REALS),
        (f.trigamma, partial(special.zeta, 2), REALS),
        (lambda q: f.hurwitz_zeta(p.constant(3.5), q), partial(special.zeta, 3.5), abs(REALS)),
        (partial(f.scaled_bessel_i, 0), special.i0e, REALS),
        (partial(f.scaled_bessel_i, 1), special.i1e, REALS),
    ],
)
def test_a_function_agrees_with_scipy(ours, theirs, x):
    (result,) = strop.load(strop.trace(lambda value: ours(value), x)).run(x)
    np.testing.assert_allclose(result, theirs(x), rtol=1e-10)
