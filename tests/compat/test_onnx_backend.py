import numpy as np
import onnx
import pytest
from onnx_models import floats, parse

from strop import InputError, ModelError
from strop.compat import onnx_backend

SUBTRACT = parse("(float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")


def test_inputs_by_position_or_name():
    a, b = np.float32([5, 7]), np.float32([1, 2])
    assert onnx_backend.run_model(SUBTRACT, [a, b])[0].tolist() == [4, 5]
    assert onnx_backend.prepare(SUBTRACT).run({"b": b, "a": a})["y"].tolist() == [4, 5]
    for wrong in ([a], {"a": a}):
        with pytest.raises(InputError, match="expected"):
            onnx_backend.run_model(SUBTRACT, wrong)


def test_run_node():
    x = floats(2, 3)
    (got,) = onnx_backend.run_node(onnx.helper.make_node("Clip", ["x", "", "top"], ["y"]), [x, np.float32(0)])
    np.testing.assert_array_equal(got, np.minimum(x, 0))


def test_sequences_and_optionals():
    model = parse("""(seq(float[]) s, float[1] x, optional(float[1]) o) => (seq(float[]) t, optional(float[1]) p) {
        t = SequenceInsert(s, x)  p = Identity(o)
    }""")
    prepared, x = onnx_backend.prepare(model), np.float32([9])
    items, nothing = prepared.run([[np.float32([1, 2])], x, None])
    assert [item.tolist() for item in items] == [[1, 2], [9]] and nothing is None
    items, something = prepared.run([[], x, x])
    assert [item.tolist() for item in items] == [[9]] and something.tolist() == [9]


def test_what_is_refused():
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")
    with pytest.raises(InputError, match="CUDA"):
        onnx_backend.prepare(SUBTRACT, "CUDA")
    with pytest.raises(ModelError, match="Frobnicate"):
        onnx_backend.prepare(parse("(seq(float[]) s) => (float[] y) { y = Frobnicate(s) }"))
