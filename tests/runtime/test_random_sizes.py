"""Graphs of open sizes with branches and loops, each called at several sizes."""

import pytest
from random_sizes import check

EMPTY_ROWS = [1303, 1534]  # their rows' width is a remainder, which the search for bands must not divide by
IDLE_LOOPS = [6014, 7564]  # a loop of no trips carries an empty tensor, for which its body makes no sense


@pytest.mark.parametrize("seed", [*range(60), *EMPTY_ROWS, *IDLE_LOOPS])
def test_a_random_graph_is_right_at_every_size(seed):
    check(seed)
