"""The ten ONNX benchmark models, natively, against ONNX Runtime."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from support import catalog

import strop
from strop.compat.onnxruntime import InferenceSession
from strop.passes.decompose import decompose
from strop.tools.audio import read_wav
from strop.tools.verify import verify

# Other shapes for the first input of the models that take them.
SHAPES = {
    "ultraface_rfb320": [],
    "pplcnet_orientation": [(3, 3, 224, 224)],
    "ppocr_cls_mobilenetv3": [(2, 3, 48, 100), (1, 3, 33, 257)],
    "ppocr_v4_det": [(1, 3, 32, 96), (2, 3, 160, 64)],
    "ppocr_v4_rec": [(1, 3, 48, 41), (3, 3, 48, 517)],
    "silero_vad": [],
    "minilm_f32": [(1, 4), (3, 37), (1, 256)],
    "minilm_int8": [(1, 4), (3, 37)],
    "resnet50_f32": [],
    "resnet50_int8": [],
}


def inputs_at(benchmark, specs, shape):
    if benchmark.name.startswith("minilm"):
        lengths = np.linspace(shape[1], 2, shape[0])[:, None]
        ids = np.random.default_rng(shape).integers(1000, 20000, shape)
        return [ids, (np.arange(shape[1]) < lengths).astype(np.int64), np.zeros(shape, np.int64)]
    (image,) = replace(benchmark, shapes={specs[0].name: (1, *shape[1:])}).inputs(specs)
    return [np.concatenate([np.roll(image, 9 * i, 3) for i in range(shape[0])])]


@pytest.mark.parametrize("name", SHAPES)
def test_runs_natively_and_agrees(name):
    (benchmark,) = catalog.benchmarks(name)
    model = strop.load(benchmark.path)
    calls = [benchmark.inputs(model.inputs), *[inputs_at(benchmark, model.inputs, shape) for shape in SHAPES[name]]]
    for inputs in calls:
        model.run(*inputs)
    assert model.native
    verdict = verify(benchmark.path, calls)
    assert verdict.passed, verdict.message


@pytest.mark.parametrize(("name", "count"), [("resnet50_int8", 54), ("minilm_int8", 36)])
def test_every_layer_with_weights_multiplies_integers(name, count, big_model):
    nodes = decompose(strop.load(big_model(name), device="reference").graph).graph.nodes
    weights = [node.inputs[1] for node in nodes if node.op in ("contract", "convolve")]
    assert [x.dtype.kind for x in weights if x.data is not None] == ["i"] * count


@pytest.mark.parametrize(("rate", "chunk", "context"), [(16000, 512, 64), (8000, 256, 32)])
def test_silero_streams_as_its_wrapper_does(rate, chunk, context, shared):
    sound = read_wav(catalog.SAMPLES / "yes_1000ms.wav")[:: 16000 // rate]
    sounds = np.pad(np.stack([sound, sound[::-1]]), ((0, 0), (context, 0)))

    def probabilities(session):
        state, found = np.zeros((2, 2, 128), np.float32), []
        for start in range(0, sound.size - chunk, chunk):
            feed = {"input": sounds[:, start : start + context + chunk], "state": state, "sr": np.array(rate)}
            speech, state = session.run(None, feed)
            found.append(speech)
        return np.array(found)

    path = shared / "models" / "silero_vad.onnx"
    expected = probabilities(onnxruntime.InferenceSession(path))
    assert expected.min() < 0.1 < 0.9 < expected.max()
    np.testing.assert_allclose(probabilities(InferenceSession(path)), expected, atol=1e-4)
