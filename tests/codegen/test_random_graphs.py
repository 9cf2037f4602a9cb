"""Whole networks, compiled as a user's would be, against float64."""

import pytest
from random_graphs import check


@pytest.mark.parametrize("seed", range(200))
def test_a_random_graph_meets_the_float_contract(seed):
    check(seed)
