"""Whole networks, compiled as a user's would be, against float64."""

import pytest
import random_attention
from random_graphs import check


@pytest.mark.parametrize("seed", [*range(170), 2740, 3305, 7230, 8731, 9740])
def test_a_random_graph_meets_the_float_contract(seed):
    check(seed)


@pytest.mark.parametrize("seed", range(30))
def test_random_attention_meets_the_float_contract(seed):
    random_attention.check(seed)
