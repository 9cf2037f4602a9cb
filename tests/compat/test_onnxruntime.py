"""Each script runs against ONNX Runtime and against strop's module, and must see the same."""

import importlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper
from onnx_models import floats, parse

MODULES = ["onnxruntime", "strop.compat.onnxruntime"]
GRAPH = """(float[batch, 3, ?] x, int64 k) => (float[batch, 3, ?] y, int64[A] shape) {
    scale = Cast<to=1>(k)
    y = Mul(x, scale)
    shape = Shape(x)
}"""
FEED = {"x": floats(2, 3, 4), "k": np.array(3)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = parse(GRAPH)
    model.producer_name, model.model_version, model.doc_string = "a test", 7, "Scales."
    helper.set_model_props(model, {"character": "a\n中\n"})
    path = tmp_path_factory.mktemp("models") / "scale.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def describing(ort, path):
    options = ort.SessionOptions()
    defaults = [options.intra_op_num_threads, int(options.graph_optimization_level), options.enable_cpu_mem_arena]
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("batch", 2)
    session = ort.InferenceSession(str(path), sess_options=options, providers=[("CPUExecutionProvider", {})])
    meta = session.get_modelmeta()
    return [
        defaults,
        [str(each) for one in (session, ort.InferenceSession(path)) for each in one.get_inputs() + one.get_outputs()],
        [meta.producer_name, meta.version, meta.description, meta.graph_name, meta.domain, meta.custom_metadata_map],
        [session.get_providers(), session.get_provider_options(), session.get_overridable_initializers()],
        session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning"),
        [ort.get_device(), "CPUExecutionProvider" in ort.get_available_providers()],
    ]


def running(ort, path):
    session = ort.InferenceSession(path.read_bytes())
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: session.run(None, FEED | {"x": floats(n, 3, n + 1)}), range(1, 9)))
    results += [session.run(names, FEED, ort.RunOptions()) for names in ([], ["shape"], ("shape", "y"))]
    return [*results, session.run(output_names=["y"], input_feed=FEED | {"x": FEED["x"].tolist()})]


def binding(ort, path):
    session = ort.InferenceSession(path)
    values = {name: ort.OrtValue.ortvalue_from_numpy(array.copy()) for name, array in FEED.items()}
    values["x"].update_inplace(-FEED["x"])
    kept, bound = ort.OrtValue.ortvalue_from_shape_and_type([2, 3, 4], np.float32), session.io_binding()
    bound.bind_ortvalue_input("x", values["x"])
    bound.bind_cpu_input("k", FEED["k"])
    bound.bind_output("shape")
    bound.bind_ortvalue_output("y", kept)
    session.run_with_iobinding(bound)
    (y,) = session.run_with_ort_values(["y"], values)
    return [bound.copy_outputs_to_cpu(), kept.numpy(), y.numpy(), y.shape(), y.data_type(), session.run(None, values)]


def waiting(ort, path):
    options, done, seen = ort.SessionOptions(), threading.Event(), []
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(path, options)
    session.run_async(["y"], FEED, lambda *arguments: (seen.extend(arguments), done.set()), "mine")
    assert done.wait(30)
    return seen


@pytest.mark.parametrize("script", [describing, running, binding, waiting])
def test_a_script_sees_the_same(script, path):
    theirs, ours = (script(importlib.import_module(name), path) for name in MODULES)
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("name", MODULES)
def test_the_exceptions_that_scripts_catch(name, path):
    ort = importlib.import_module(name)
    errors = importlib.import_module(f"{name}.capi.onnxruntime_pybind11_state")
    session, stop = ort.InferenceSession(path), ort.RunOptions()
    stop.terminate = True
    unknown = parse("(float[1] x) => (float[1] y) { y = local.Nothing(x) }").SerializeToString()
    for kind, attempt in [
        (ValueError, lambda: session.run(None, {"x": FEED["x"]})),
        (errors.InvalidArgument, lambda: session.run(None, FEED | {"extra": FEED["x"]})),
        (errors.InvalidArgument, lambda: session.run(None, FEED | {"x": floats(2, 5, 4)})),
        (errors.InvalidArgument, lambda: session.run(None, FEED | {"k": np.array(1.5)})),
        (errors.InvalidArgument, lambda: session.run(["nothing"], FEED)),
        (errors.Fail, lambda: session.run(None, FEED, stop)),
        (errors.NoSuchFile, lambda: ort.InferenceSession(path.with_name("absent.onnx"))),
        (errors.InvalidProtobuf, lambda: ort.InferenceSession(path.read_bytes()[:40])),
        (errors.Fail, lambda: ort.InferenceSession(unknown)),
        (TypeError, lambda: ort.InferenceSession(3)),
        (AttributeError, lambda: setattr(ort.SessionOptions(), "threads", 1)),
    ]:
        with pytest.raises(kind):
            attempt()
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(path, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_install_serves_later_imports():
    script = """
import strop.compat.onnxruntime
strop.compat.onnxruntime.install()
import onnxruntime.capi
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
print(onnxruntime.InferenceSession.__module__, Fail.__module__)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert [module.split(".")[0] for module in printed.split()] == ["strop", "strop"]
