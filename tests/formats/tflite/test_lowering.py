"""Graphs of other operators written as TFLite, and run by LiteRT."""

import numpy as np
import pytest
from tflite_models import litert
from tosa_programs import PROGRAMS, assert_same, signed, traced

import strop
from strop.formats import tflite
from strop.operators import primitives as p
from strop.operators.numbers.quantized import centered

LACKING = ["float64 scale", "float64 scales with ties"]


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in LACKING])
def test_results_survive(name):
    graph, _, expected = traced(name)
    data, inputs = tflite.write(graph), PROGRAMS[name][1]
    assert_same(list(map(signed, litert(data)(*inputs))), expected)
    assert_same(list(map(signed, strop.load(data, device="reference").run(*inputs))), expected)


@pytest.mark.parametrize("name", LACKING)
def test_what_tflite_lacks_is_refused(name):
    with pytest.raises(strop.ModelError, match="TFLite cannot express"):
        tflite.write(traced(name)[0])


def test_long_integer_sums_are_exact():
    x, weights = np.full((2, 3001), 127, np.int8), np.full((3001, 2), -127, np.int8)
    graph = strop.trace(lambda x: p.contract(centered(x, -128), centered(p.constant(weights), 0)), x)
    assert litert(tflite.write(graph))(x)[0].tolist() == [[-255 * 127 * 3001] * 2] * 2
