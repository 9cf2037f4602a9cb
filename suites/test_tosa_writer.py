"""What strop writes as TOSA passes `tosa-opt`, and gives strop's results in TOSA's reference model."""

import numpy as np
import pytest
from tosa_oracle import run_reference, tool, validate
from tosa_programs import PROGRAMS, assert_same, real, signed, traced

import strop
from strop import formats
from strop.formats import tosa

MODELS = ["mobilenet_v2_224_int8", "tiny_ad_int8", "tiny_kws_int8", "tiny_resnet8_int8", "tiny_vww_int8"]


def arrays(outputs, like):
    assert outputs, "the reference model refused the program"
    return [np.frombuffer(data, signed(x).dtype).reshape(x.shape) for data, x in zip(outputs, like, strict=True)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, tmp_path):
    graph, inputs, expected = traced(name)
    validate(tosa.write(graph, text=True))
    (outputs,) = run_reference([(tosa.write(graph, text=False), inputs)], tmp_path)
    assert_same(arrays(outputs, expected), expected)


@pytest.mark.parametrize("rounding", ["reference", "micro"])
@pytest.mark.parametrize("name", MODELS)
def test_integer_model(shared, name, rounding, tmp_path):
    graph = formats.read((shared / "models" / f"{name}.tflite").read_bytes())
    model = strop.load(graph, rounding=rounding)
    shape = [graph.usual.get(str(dim), dim) for dim in model.inputs[0].shape]
    x = np.random.default_rng(1).integers(-128, 128, shape).astype(model.inputs[0].dtype)
    expected = model.run(x)
    text, binary = (tosa.write(graph, text, rounding) for text in (True, False))
    translated = tool("tosa-translate", "--serialize", input=validate(text))
    for outputs in run_reference([(binary, [x]), (translated, [x])][: 1 if "mobilenet" in name else 2], tmp_path):
        assert_same(arrays(outputs, expected), expected)
    assert text.count(b'"tosa.rescale"') >= text.count(b'conv2d"') > 0
    assert b"xf32>" not in text and text.count(b"right_shift") < 10  # a softmax has a few


@pytest.mark.parametrize("form", ["fft2d", "fft2d inverse", "rfft2d"])
def test_fourier_transforms(form, tmp_path):
    plane, half = "tensor<2x8x16xf32>", "tensor<2x8x9xf32>"
    call, result = f'"tosa.fft2d"(%a, %b) {{inverse = {str("inverse" in form).lower()}}} : ({plane}, {plane})', plane
    if form == "rfft2d":
        call, result = f'"tosa.rfft2d"(%a) : ({plane})', half
    text = f"""func.func @main(%a: {plane}, %b: {plane}) -> ({result}, {result}) {{
      %0:2 = {call} -> ({result}, {result})
      return %0#0, %0#1 : {result}, {result}
    }}""".encode()
    inputs = [real(2, 8, 16), real(2, 8, 16)]
    results = strop.load(text).run(*inputs)
    (outputs,) = run_reference([(tosa.write(tosa.read(text), text=False), inputs)], tmp_path)
    np.testing.assert_allclose(results, arrays(outputs, results), atol=1e-3)
