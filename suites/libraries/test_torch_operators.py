"""A seeded share of PyTorch's operator tests. `benchmarks/torch_operators.py` runs them all."""

import random

import pytest
from torch_operators import all_jobs, judge

SHARE = random.Random(0).sample(all_jobs(), 150)


@pytest.mark.parametrize("job", SHARE, ids=lambda job: "-".join(filter(None, job)))
def test_an_operator_agrees_with_eager_mode(job):
    outcome = judge(job, most=2)
    assert outcome.status != "wrong", outcome.detail
