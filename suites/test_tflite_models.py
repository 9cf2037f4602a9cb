"""The 18 published TFLite models against LiteRT and TensorFlow Lite Micro."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import interpreter as original
from litert_script import assert_equal, transcript
from support.catalog import benchmarks
from tflite_micro import runtime as micro
from tflite_models import assert_same, litert

import strop
from strop import formats
from strop.compat import litert as drop_in
from strop.tools.inputs import seeded_inputs, typical_shape
from strop.tools.verify import verify
from strop.tools.verify.layers import arithmetic

MODELS = {each.name: each for each in benchmarks() if each.file and each.file.suffix == ".tflite"}
STATEFUL = ["dtln_lstm_int8", "microwakeword_okay_nabu_int8", "mnist_lstm_f32"]
MICRO = ["microwakeword_okay_nabu_int8", *[name for name in MODELS if name.startswith("tiny") and "int8" in name]]
INTEGER = [*MICRO, "dtln_lstm_int8", "mobilenet_v2_224_int8", "mobilenet_v2_224_uint8"]


def calls_for(name, model):
    """A real input where there is one; then noise, to make 100 calls, for a model with state."""
    specs = [replace(spec, shape=tuple(typical_shape(model, spec))) for spec in model.inputs]
    return [MODELS[name].inputs(specs), *[seeded_inputs(model, seed) for seed in range(99 if name in STATEFUL else 0)]]


def test_the_lists_are_complete():
    assert (len(MODELS), len(MICRO)) == (18, 5)
    assert {
        name for name, each in MODELS.items() if arithmetic(formats.read(each.path.read_bytes())) == "integer"
    } == set(INTEGER)


@pytest.mark.parametrize("name", MODELS)
def test_it_is_native_and_agrees_with_litert(name):
    model = strop.load(MODELS[name].path, threads=1)
    verdict = verify(MODELS[name].path, calls_for(name, model), threads=1)
    assert verdict.passed, verdict.message
    assert model.native


@pytest.mark.parametrize("name", INTEGER)
def test_reference_rounding_gives_the_reference_kernels_bytes(name):
    path = MODELS[name].path
    model, oracle = strop.load(path, rounding="reference", threads=1), litert(path.read_bytes())
    for inputs in [*calls_for(name, model), seeded_inputs(model)]:
        assert_same(model.run(*inputs), oracle(*inputs))


@pytest.mark.parametrize("name", MICRO)
def test_micro_rounding_gives_tflite_micro_s_bytes(name):
    path = MODELS[name].path
    model, oracle = strop.load(path, rounding="micro", threads=1), micro.Interpreter.from_file(str(path))
    for seed in range(100):
        (x,) = seeded_inputs(model, seed)
        oracle.set_input(x, 0)
        oracle.invoke()
        assert_same(model.run(x), [oracle.get_output(0)])


@pytest.mark.parametrize("name", MODELS)
def test_it_survives_being_written(name):
    data = MODELS[name].path.read_bytes()
    graph = formats.read(data)
    written = formats.tflite.write(graph)
    inputs = [np.ones(x.table["shape"], x.dtype) for x in graph.inputs]
    assert_same(litert(written, "default")(*inputs), litert(data, "default")(*inputs), tolerance=0)
    assert formats.read(written).metadata == graph.metadata
    assert str(formats.read(formats.tflite.write(graph, circle=True))) == str(graph)


@pytest.mark.parametrize(
    ("name", "batch"), [("tiny_kws_int8", 3), ("dtln_lstm_int8", None), ("microwakeword_okay_nabu_int8", None)]
)
def test_the_drop_in_interpreter(name, batch):
    data = MODELS[name].path.read_bytes()
    assert_equal(transcript(drop_in, data, batch=batch), transcript(original, data, batch=batch))


@pytest.mark.parametrize("name", ["tiny_vww_int8", "ssd_mobilenet_v1_uint8"])
def test_a_batch_is_so_many_single_runs(name):
    model = strop.load(MODELS[name].path, threads=1)
    samples = [seeded_inputs(model, seed)[0] for seed in range(8)]
    singles = [np.concatenate(outputs) for outputs in zip(*[model.run(x) for x in samples])]
    assert_same(model.run(np.concatenate(samples)), singles, tolerance=0)
