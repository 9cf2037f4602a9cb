"""Graphs written as TOSA and read back. suites/test_tosa_writer.py gives the same ones to TOSA's own tools."""

import numpy as np
import pytest
from tosa_programs import PROGRAMS, assert_same, real, traced

import strop
from strop import ModelError, TensorType, ops
from strop.formats import tosa
from strop.operators import primitives as p
from strop.operators.tensors.indexing import nonzero


@pytest.mark.parametrize("text", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
def test_results_survive(name, text):
    graph, inputs, expected = traced(name)
    assert_same(strop.load(tosa.write(graph, text), device="reference").run(*inputs), expected)


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("int8 layer rounding twice", "conv2d rescale clamp"),
        ("int8 layer with a ReLU", "conv2d rescale"),
        ("int8 depthwise rounding once", "depthwise_conv2d rescale"),
        ("uint8 layers", "bitwise_xor conv2d rescale conv2d rescale bitwise_xor"),
        ("float64 scale", "rescale clamp"),
        ("table", "table"),
    ],
)
def test_layers_are_idiomatic(name, operators):
    written = tosa.read(tosa.write(traced(name)[0], text=True))
    assert [node.op for node in written.nodes] == [f"tosa.{op}" for op in operators.split()]


def test_transposes_between_layers_cancel():
    def layer(x):
        return ops.relu(ops.conv2d(x, real(4, 4, 1, 1), layout="NCHW"))

    written = tosa.read(tosa.write(strop.trace(lambda x: layer(layer(x)), real(1, 4, 5, 6)), text=True))
    assert [node.op for node in written.nodes].count("tosa.transpose") == 2


@pytest.mark.parametrize("text", [True, False])
def test_names_survive(text):
    graph = strop.trace(lambda x: x + 1, real(2))
    graph.inputs[0].name, graph.outputs[0].name = 'in "1"\n', "résultat"
    written = tosa.read(tosa.write(graph, text))
    assert [written.inputs[0].name, written.outputs[0].name] == ['in "1"\n', "résultat"]


@pytest.mark.parametrize(
    ("function", "spec", "message"),
    [
        (p.atan, real(2), "cannot express atan"),
        (lambda x: x + 1, np.zeros(2), "cannot express the type float64"),
        (lambda x: x * x, np.zeros(2, np.int64), "cannot express mul of int64"),
        (lambda x: x + 2**40, np.zeros(2, np.int64), "too large for int32"),
        (nonzero, real(2), "depends on the contents"),
        (abs, TensorType(np.float32, ["n"]), "fix its shape"),
    ],
)
def test_what_tosa_lacks_is_refused(function, spec, message):
    with pytest.raises(ModelError, match=message):
        tosa.write(strop.trace(function, spec), text=True)


def test_a_refusal_names_the_first_layer_once_even_in_a_branch():
    def branch(x):
        return ops.asin(ops.atan(x, name="first"), name="second")

    graph = strop.trace(lambda x: ops.cond(x[0] > 0, branch, abs, x), real(2))
    with pytest.raises(ModelError, match=r"^TOSA cannot express atan of float32\[2\], in layer 'first'$"):
        tosa.write(graph, text=True)


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_bytes_that_a_graph_centers_itself_are_multiplied_as_bytes(dtype):
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-128, 128, shape, np.int8) for shape in [(1, 8, 6, 6), (4, 8, 3, 3)])

    def layer(x):
        return ops.conv2d(ops.cast(x, dtype) - 3, weights.astype(dtype), padding="same")

    model = strop.load(tosa.write(strop.trace(layer, x), text=True), device="reference")
    assert [node.op for node in model.graph.nodes] == ["tosa.transpose", "tosa.conv2d", "tosa.transpose"]
    assert_same(model.run(x), [layer(x)])
