"""Real models called inside traced functions."""

import numpy as np
import pytest

import strop
from strop import ops


def test_pre_processing_fuses_with_a_quantised_model(shared):
    model = strop.load(shared / "models/tiny_resnet8_int8.tflite")

    def pipeline(pixels):
        image = ops.resize(ops.cast(pixels, np.float32), (32, 32), "nearest", layout="NHWC")
        return ops.dequantize(*ops.call(model, ops.quantize(image, model.inputs[0].quantization)))

    pixels = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)
    (scores,) = model.run((pixels[:, ::2, ::2] ^ 128).view(np.int8))
    (result,) = strop.load(strop.trace(pipeline, pixels)).run(pixels)
    np.testing.assert_array_equal(result, (scores + np.float32(128)) / 256)


@pytest.mark.parametrize("name", ["microwakeword_okay_nabu_int8", "dtln_lstm_int8"])
def test_two_calls_of_a_streaming_model_are_two_streams(shared, name):
    first, second = (strop.load(shared / f"models/{name}.tflite") for _ in range(2))
    (spec,) = first.inputs
    both = strop.load(strop.trace(lambda a, b: [*ops.call(first, a), *ops.call(first, b)], spec, spec))
    for a, b in np.random.default_rng(0).integers(-128, 128, (20, 2, *spec.shape), np.int8):
        np.testing.assert_array_equal(both.run(a, b), [*first.run(a), *second.run(b)])


def test_a_model_that_branches_on_its_inputs(shared):
    model = strop.load(shared / "models/silero_vad.onnx")
    sound = np.random.default_rng(0).standard_normal((1, 576), np.float32)
    state, rate = np.zeros((2, 1, 128), np.float32), np.int64(16000)
    graph = strop.trace(lambda sound, rate: ops.call(model, sound / 4, state, rate)[0][0], sound, rate)
    np.testing.assert_allclose(strop.load(graph).run(sound, rate)[0], model.run(sound / 4, state, rate)[0][0], 1e-4)
