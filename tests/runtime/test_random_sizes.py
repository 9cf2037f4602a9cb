"""Graphs of open sizes with branches and loops, each called at several sizes."""

import pytest
from random_sizes import check


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_is_right_at_every_size(seed):
    check(seed)
