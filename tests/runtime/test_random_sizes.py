"""Graphs of open sizes with branches and loops, each called at several sizes."""

import pytest
from onnx_models import assert_agrees, floats, parse
from random_sizes import check


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_is_right_at_every_size(seed):
    check(seed)


def test_bands_pass_over_rows_whose_width_is_a_remainder():
    """Such a row is empty at some sizes, which the search for bands must not divide by."""
    text = """(float[rows, n, 4] x) => (y) <int64[1] one = {1}, int64[1] three = {3}> {
        n = Shape <start = 1, end = 2> (x)
        rest = Mod(n, three)
        times = Concat <axis = 0> (one, rest, one)
        tiled = Tile(x, times)
        turned = Transpose <perm = [0, 2, 1]> (tiled)
        scores = MatMul(tiled, turned)
        y = MatMul(scores, tiled) }"""
    assert_agrees(parse(text), *[[floats(3, n, 4)] for n in (7, 9, 11)])
