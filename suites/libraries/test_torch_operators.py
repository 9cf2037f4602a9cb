"""A seeded share of PyTorch's operator tests. `benchmarks/torch_operators.py` runs them all."""

import math
import random

import pytest
import torch
from torch_operators import OPERATORS, TOLERANCES, Reports, all_jobs, judge

SHARE = random.Random(0).sample(all_jobs(), 150)


@pytest.mark.parametrize("job", SHARE, ids=lambda job: "-".join(filter(None, job)))
def test_an_operator_agrees_with_eager_mode(job):
    outcome = judge(job, most=2)
    assert outcome.status != "wrong", outcome.detail


FINITE = [0.0, -0.0, 1e-20, 1e-5, 0.3, -0.5, 1, -1, 2, -2, 2.5, -3.7, 17, -30, 100, 1e9, -1e17]
EXTREMES = [*FINITE, math.inf, -math.inf, math.nan]
UNARY = """
    abs acos acosh angle asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2 expm1 floor frac frexp i0
    lgamma log log10 log1p log2 logit reciprocal round rsqrt sigmoid sign signbit sin sinc sinh sqrt tan tanh trunc
    special.erfcx special.i0e special.i1e special.log_ndtr special.ndtri nn.functional.elu nn.functional.hardswish
    nn.functional.logsigmoid nn.functional.mish nn.functional.relu nn.functional.silu nn.functional.softplus
"""
BINARY = """
    atan2 copysign floor_divide fmax fmin fmod heaviside hypot logaddexp maximum minimum nextafter pow remainder xlogy
"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementwise_operators_at_extremes(dtype):
    unary, binary = ({name: OPERATORS[name].op for name in names.split()} for names in (UNARY, BINARY))

    def function(x):
        return {name: op(x) for name, op in unary.items()} | {name: op(x[:, None], x) for name, op in binary.items()}

    x, wrong = torch.tensor(EXTREMES, dtype=dtype), {}
    torch.compiler.reset()
    with Reports() as reports:
        results = torch.compile(function, backend="strop", fullgraph=True)(x)
    for name, expected in function(x).items():
        try:
            torch.testing.assert_close(results[name], expected, rtol=TOLERANCES[dtype][0], atol=1e-37, equal_nan=True)
        except AssertionError as error:
            wrong[name] = str(error)
    assert not wrong and not reports.left
