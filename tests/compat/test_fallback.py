"""After `install()`, the original runtime runs what strop cannot. Faults are planted in operators to cause that."""

import importlib
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
from onnx_models import floats, parse
from tflite_models import build, graph, op, tensor

import strop
import strop.compat.litert
import strop.compat.onnxruntime
from strop.formats import tflite
from strop.operators.registry import DECOMPOSITIONS

F = np.float32
NEGATE = parse("(float[n] x, int64[1] i) => (float[n] y, float[1] z) { y = Neg(x) z = Gather(x, i) }")
FEED = {"x": F([1, -2, 3]), "i": np.array([2])}


@pytest.fixture(autouse=True)
def installed(monkeypatch, tmp_path):
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path / "cache"))
    drop_ins = strop.compat.onnxruntime, strop.compat.litert
    for drop_in in drop_ins:
        drop_in.install()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        yield
    for drop_in in drop_ins:
        drop_in.uninstall()


@pytest.fixture
def spoil(monkeypatch):
    """Makes an operator raise `error`, for the inputs that `when` picks."""

    def spoil(name, error, when=lambda x: True):
        right = DECOMPOSITIONS[name]

        def wrong(node, x, *others):
            if when(x):
                raise error
            return right(node, x, *others)

        monkeypatch.setitem(DECOMPOSITIONS, name, wrong)

    return spoil


def one_warning(action, cause):
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        result = action()
    assert len(caught) == 1 and caught[0].filename == __file__
    return result


@pytest.mark.parametrize("error", [strop.ModelError("planted"), KeyError("planted")], ids=["a refusal", "a bug"])
def test_a_session_that_cannot_load_is_onnx_runtimes(spoil, error):
    spoil("onnx.Neg", error)
    ort = importlib.import_module("onnxruntime")
    session = one_warning(lambda: ort.InferenceSession(NEGATE.SerializeToString()), "planted")
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("x", ["n"]), ("i", [1])]
    assert [y.tolist() for y in session.run(None, FEED)] == [[-1, 2, -3], [3]]
    binding, y = session.io_binding(), np.zeros(3, F)
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_ortvalue_input("i", ort.OrtValue.ortvalue_from_numpy(FEED["i"]))
    binding.bind_output("y", "cpu", 0, F, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert y.tolist() == [-1, 2, -3]
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, FEED | {"i": np.array([7])})


def test_a_later_run_falls_back_although_the_file_has_gone(spoil, tmp_path):
    model = parse("(float[] x) => (float[] y) { y = Neg(x) }")  # of any rank, so it compiles at each run
    onnx.save(model, path := tmp_path / "a.onnx")
    spoil("onnx.Neg", strop.ModelError("planted"), lambda x: x.rank == 2)
    session = importlib.import_module("onnxruntime").InferenceSession(path)
    path.unlink()
    assert session.run(None, {"x": F([1])})[0].tolist() == [-1] and session.model.native
    assert one_warning(lambda: session.run(None, {"x": F([[2]])}), "planted")[0].tolist() == [[-2]]
    assert session.run(None, {"x": F([[3, 4]])})[0].tolist() == [[-3, -4]]


def test_a_bad_input_or_file_is_still_an_error_and_no_fallback():
    ort = importlib.import_module("onnxruntime")
    session = ort.InferenceSession(NEGATE.SerializeToString())
    with pytest.raises(strop.InputError):
        session.run(None, FEED | {"i": np.array([7])})
    with pytest.raises(ValueError, match="missing"):
        session.run(None, {})
    assert session.model.native
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidProtobuf):
        ort.InferenceSession(b"not a model")
    with pytest.raises(ValueError, match="not a TFLite"):
        strop.compat.litert.Interpreter(model_content=b"not a model")


def test_options_reach_onnx_runtime(spoil):
    model = parse("(float[n] x) => (float[n] y) { t = Neg(x) y = Add(t, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(F([1]), "w"))
    spoil("onnx.Neg", strop.ModelError("planted"))
    ort = importlib.import_module("onnxruntime")
    options = ort.SessionOptions()
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(F([10])))
    options.add_free_dimension_override_by_name("n", 2)
    session = one_warning(lambda: ort.InferenceSession(model.SerializeToString(), options), "planted")
    assert session.get_inputs()[0].shape == [2] and session.run(None, {"x": F([1, 2])})[0].tolist() == [9, 8]


def test_without_fallback_strop_refuses(spoil):
    spoil("onnx.Neg", strop.ModelError("planted"))
    spoil("tflite.NEG", strop.ModelError("planted"))
    strop.compat.onnxruntime.install(fallback=False)
    strop.compat.litert.install(fallback=False)
    with pytest.raises(strop.ModelError, match="planted"):
        strop.compat.onnxruntime.InferenceSession(NEGATE.SerializeToString())
    with pytest.raises(RuntimeError, match="planted"):
        strop.compat.litert.Interpreter(model_content=negation()).allocate_tensors()
    assert not hasattr(importlib.import_module("onnxruntime"), "LoraAdapter")


@pytest.mark.parametrize(("cache", "entry", "expected"), [(None, None, None), (False, None, False), (False, "1", True)])
def test_the_cache_option_comes_from_the_session_or_else_from_install(tmp_path, cache, entry, expected):
    strop.compat.onnxruntime.install(cache=cache)
    strop.compat.litert.install(cache=expected)
    options = strop.compat.onnxruntime.SessionOptions()
    if entry:
        options.add_session_config_entry("strop.cache", entry)
    session = strop.compat.onnxruntime.InferenceSession(NEGATE.SerializeToString(), options)
    interpreter = strop.compat.litert.Interpreter(model_content=negation())
    assert session.model.options.cache is interpreter._model.options.cache is expected
    assert any(path.is_file() for path in tmp_path.rglob("*")) == (expected is not False)


def test_a_name_that_strop_lacks_is_the_originals():
    assert importlib.import_module("onnxruntime").LoraAdapter.__module__.startswith("onnxruntime")
    assert importlib.import_module("ai_edge_litert.interpreter").InterpreterWithCustomOps
    assert importlib.import_module("onnxruntime").InferenceSession is strop.compat.onnxruntime.InferenceSession


def negation():
    x, other = tensor(F, [1, 2], name="x"), tensor(F, [1, 2], name="x")
    main = graph([x], [op("ABS", [op("NEG", [x], tensor(F, [1, 2], name="inner"))], tensor(F, [1, 2], name="y"))])
    second = graph([other], [op("NEG", [other], tensor(F, [1, 2], name="y"))])
    main.entries = {"main": graph(main.inputs, main.outputs), "negate": second}
    return tflite.write(main)


def invoked(interpreter, x):
    source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
    interpreter.resize_tensor_input(source, x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(source, x)
    interpreter.invoke()
    assert tuple(interpreter.get_output_details()[0]["shape"]) == x.shape
    return interpreter.get_tensor(result).tolist()


def compiled_run(data, x):
    model = strop.compat.litert.CompiledModel.from_buffer(data)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    inputs[0].write(x)
    model.run_by_index(0, inputs, outputs)
    return outputs[0].read(x.size, F).tolist()


@pytest.mark.parametrize("fault", ["unknown", "refused"])
def test_a_file_that_cannot_load_is_litert_s(monkeypatch, spoil, fault):
    data, x = negation(), F([[1, -2]])
    if fault == "unknown":
        monkeypatch.delitem(DECOMPOSITIONS, "tflite.NEG")
    else:
        spoil("tflite.NEG", strop.ModelError("NEG is planted"))
    assert one_warning(lambda: invoked(strop.compat.litert.Interpreter(model_content=data), x), "NEG") == [[1, 2]]
    assert one_warning(lambda: compiled_run(data, x), "NEG") == [1, 2]


def test_a_later_resize_falls_back_for_runners_that_were_already_made(spoil):
    spoil("tflite.NEG", strop.ModelError("planted"), lambda x: x.shape[1] == 3)
    interpreter = strop.compat.litert.Interpreter(model_content=negation())
    runner = interpreter.get_signature_runner("negate")
    assert invoked(interpreter, F([[1, -2]])) == [[1, 2]]
    assert one_warning(lambda: runner(x=F([[1, -2, 3]])), "planted")["y"].tolist() == [[-1, 2, -3]]
    assert invoked(interpreter, F([[1, -2, -3]])) == [[1, 2, 3]]


@pytest.mark.parametrize("runs_before", [0, 1])
def test_a_failed_invoke_falls_back_unless_state_would_be_lost(monkeypatch, runs_before):
    x, weights = tensor(F, [1, 3]), [floats(3, 3), floats(3, 3, seed=1), floats(3)]
    data = build([x], [op("RNN", [x, *weights, tensor(F, [1, 3])], tensor(F, [1, 3]), [4])])
    ours, given = strop.compat.litert.Interpreter(model_content=data), floats(1, 3)
    for _ in range(runs_before):
        invoked(ours, given)
    monkeypatch.setattr(strop.Model, "run", lambda *inputs, **options: strop.load(b"planted"))
    if runs_before:
        with pytest.raises(RuntimeError, match="state of earlier runs"):
            invoked(ours, given)
    else:
        first = given @ weights[0].T + weights[2]
        results = one_warning(lambda: [invoked(ours, given) for _ in range(2)], "not a TFLite")
        np.testing.assert_allclose(results, [first, first + first @ weights[1].T], rtol=1e-5)


@pytest.mark.parametrize("first", ["", "import onnxruntime, ai_edge_litert.interpreter"], ids=["fresh", "imported"])
def test_uninstall_gives_the_originals_back(first):
    script = f"""{first}
import importlib.util, strop.compat.onnxruntime as a, strop.compat.litert as b
def show():
    import onnxruntime.tools, ai_edge_litert.interpreter
    print(onnxruntime.InferenceSession.__module__, ai_edge_litert.interpreter.Interpreter.__module__)
    print(onnxruntime.tools.__name__, bool(importlib.util.find_spec("tflite_runtime")))
for step in ("install", "install", "uninstall", "uninstall", "install", "uninstall"):
    getattr(a, step)(), getattr(b, step)(), show()
"""
    words = [word.split(".")[0] for word in subprocess.check_output([sys.executable, "-c", script], text=True).split()]
    ours, theirs = ["strop", "strop", "onnxruntime", "True"], ["onnxruntime", "ai_edge_litert", "onnxruntime", "False"]
    assert words == 2 * ours + 2 * theirs + ours + theirs
