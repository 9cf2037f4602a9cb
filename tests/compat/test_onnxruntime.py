"""Each script runs against ONNX Runtime and against strop's module, and must see the same."""

import importlib
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import floats, parse

import strop
import strop.compat.onnxruntime as drop_in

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


def pointing(ort, path):
    """By address: first apart, then with an output over its input."""
    session, seen = ort.InferenceSession(path), []
    bound = session.io_binding()
    for rows, start in [(2, 48), (2, 48), (1, 48), (2, 0), (2, 0)]:
        memory, k = np.arange(96, dtype=np.float32), np.array(3)
        bound.bind_input("x", "cpu", 0, np.float32, (rows, 3, 4), memory.ctypes.data)
        bound.bind_input("k", "cpu", 0, 7, [], k.ctypes.data)
        bound.bind_output("y", "cpu", 0, 1, (rows, 3, 4), memory[start:].ctypes.data)
        session.run_with_iobinding(bound)
        seen += [memory, bound.get_outputs()[0].data_ptr() - memory.ctypes.data]
    return seen


def sharing(ort, path):
    array = floats(2, 3)
    value, halves = ort.OrtValue.ortvalue_from_numpy(array), array.view(np.uint16)
    other = ort.OrtValue.from_dlpack(array)
    other.update_inplace(ort.OrtValue.ortvalue_from_numpy(array * 2))
    narrow = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(halves, 16)
    narrow = ort.OrtValue.from_dlpack(narrow) if ort.__name__.startswith("strop") else narrow
    return [
        [array, value.data_ptr() == other.data_ptr() == narrow.data_ptr() == array.ctypes.data],
        [
            [each.data_type(), each.element_type(), each.shape(), each.tensor_size_in_bytes()]
            for each in (value, narrow)
        ],
        [value.has_value(), value.is_tensor(), value.is_sparse_tensor(), value.is_tensor_sequence()],
        np.from_dlpack(value).tolist(),
        [ort.OrtValue.ortvalue_from_shape_and_type([2], kind).data_type() for kind in (7, 10, np.uint8, np.bool_)],
    ]


def overriding(ort, path):
    model = parse("""(float[2] x, float[n] w, float[1] idle, bool c) => (float[2] y, float[2] z)
        <float[1] w = {2}, float[1] idle = {0}, float[2] b = {5, 6}> {
        y = Mul(x, w)
        z = If(c) <then_branch = t () => (float[2] a) { a = Add(b, w) },
                   else_branch = e () => (float[2] s) { s = Sub(x, w) }>
    }""").SerializeToString()
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([7, 8]))
    session, feed = ort.InferenceSession(model), {"x": floats(2), "c": np.array(True)}
    feeds = [feed, feed | {"w": floats(2)}, feed | {"w": floats(1), "idle": floats(1), "c": np.array(False)}, feed]
    results = [session.run(names, each) for each in feeds for names in (None, ["z"])]
    plain = parse("(float[2] x) => (float[2] y) <float[2] b = {5, 6}> { y = Add(x, b) }").SerializeToString()
    options.add_initializer("b", value)
    results += [ort.InferenceSession(plain, each).run(None, {"x": floats(2)}) for each in (None, options)]
    return [results, [[each.name, each.type] for each in session.get_overridable_initializers()]]


def prying(ort, path):
    state = importlib.import_module(f"{ort.__name__}.capi._pybind_state")
    collection = importlib.import_module(f"{ort.__name__}.capi.onnxruntime_inference_collection")
    sessions = [ort.InferenceSession(path), ort.InferenceSession(path.read_bytes())]
    return [
        [[each._model_path, each._model_bytes, each._providers, each.end_profiling()] for each in sessions],
        [isinstance(sessions[0], collection.Session), state.SessionOptions is ort.SessionOptions, state.get_device()],
        {"CUDAExecutionProvider", "CoreMLExecutionProvider", "CPUExecutionProvider"} < set(ort.get_all_providers()),
        issubclass(state.Fail, Exception),
    ]


def waiting(ort, path):
    options, done, seen = ort.SessionOptions(), threading.Event(), []
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(path, options)
    session.run_async(["y"], FEED, lambda *arguments: (seen.extend(arguments), done.set()), "mine")
    assert done.wait(30)
    return seen


@pytest.mark.parametrize("script", [describing, running, binding, pointing, sharing, overriding, prying, waiting])
def test_a_script_sees_the_same(script, path):
    theirs, ours = (script(importlib.import_module(name), path) for name in MODULES)
    np.testing.assert_equal(ours, theirs)


def test_run_async_calls_back_whatever_the_error(path):
    problems = queue.Queue()
    session = importlib.import_module("strop.compat.onnxruntime").InferenceSession(path)
    session.run_async(None, None, lambda results, data, problem: problems.put(problem), None)
    assert "NoneType" in problems.get(timeout=30)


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


def test_outputs_that_are_not_asked_for_are_not_computed():
    model = parse("(float[2] x, int64[1] i) => (float[2] y, float[1] z) { y = Neg(x) z = Gather(x, i) }")
    session, feed = drop_in.InferenceSession(model.SerializeToString()), {"x": floats(2), "i": np.array([5])}
    np.testing.assert_equal(session.run(["y", "y"], feed), [-feed["x"]] * 2)
    with pytest.raises(strop.InputError, match="range"):
        session.run(["z"], feed)


def test_a_bound_output_must_fit(path):
    session = drop_in.InferenceSession(path)
    bound, small = session.io_binding(), np.zeros((1, 3, 4), np.float32)
    for name, array in FEED.items():
        bound.bind_cpu_input(name, array)
    bound.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(strop.InputError, match="'y' is"):
        session.run_with_iobinding(bound)
    assert not small.any()


def printed(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_install_serves_later_imports_with_no_onnx_runtime():
    script = """
import importlib.metadata, importlib.util, sys
import strop.compat.onnxruntime, strop.compat.standin
sys.path[:] = [entry for entry in sys.path if "site-packages" not in entry]
assert not importlib.util.find_spec("onnxruntime")
strop.compat.onnxruntime.install()
import onnxruntime.capi
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime") == onnxruntime.__version__
print(onnxruntime.InferenceSession.__module__, Fail.__module__, onnxruntime.capi._pybind_state.OrtValue.__module__)
"""
    assert [module.split(".")[0] for module in printed(script)] == ["strop"] * 3


def test_precision_comes_from_the_options_or_else_from_install(path):
    script = """
import sys, strop.compat.onnxruntime as ort
before, options = ort.InferenceSession(sys.argv[1]), ort.SessionOptions()
options.add_session_config_entry("strop.precision", "8")
ort.install(precision=16)
for session in (before, ort.InferenceSession(sys.argv[1]), ort.InferenceSession(sys.argv[1], options)):
    print(session.model.options.settings.precision)
"""
    assert printed(script, path) == ["32", "16", "8"]
    options = drop_in.SessionOptions()
    options.add_session_config_entry("strop.precision", "half")
    with pytest.raises(strop.InputError, match="half"):
        drop_in.InferenceSession(path, options)


TOOLS = """
import sys
import numpy as np, onnx
source, folder, order = sys.argv[1:]
if order == "after":
    import onnxruntime
if order != "never":
    import strop.compat.onnxruntime
    strop.compat.onnxruntime.install()
import onnxruntime, onnxruntime.tools.onnx_model_utils
from onnxruntime.quantization import quant_pre_process, quantize_static
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

class Reader:
    feeds = iter([{"x": x} for x in np.random.default_rng(0).standard_normal((5, 1, 16), np.float32)])
    def get_next(self):
        return next(self.feeds, None)

quant_pre_process(source, f"{folder}/ready.onnx", skip_symbolic_shape=True)
quantize_static(f"{folder}/ready.onnx", f"{folder}/static.onnx", Reader())
packer = MatMulBnb4Quantizer(onnx.load(source), 0, 16)
packer.process()
packer.model.save_model_to_file(f"{folder}/packed.onnx")
print(onnxruntime.InferenceSession.__module__.split(".")[0])
"""


def test_install_leaves_the_tools_working(tmp_path):
    model = parse("(float[1, 16] x) => (float[1, 16] y) { h = MatMul(x, w) i = Identity(h) y = Tanh(i) }")
    model.graph.initializer.append(numpy_helper.from_array(floats(16, 16), "w"))
    del model.opset_import[1]
    onnx.save(model, tmp_path / "model.onnx")
    written = {}
    for order, runtime in [("never", "onnxruntime"), ("before", "strop"), ("after", "strop")]:
        assert printed(TOOLS, tmp_path / "model.onnx", tmp_path, order)[-1] == runtime
        graphs = [onnx.load(tmp_path / f"{name}.onnx").graph for name in ("ready", "static", "packed")]
        written[order] = [node.op_type for graph in graphs for node in graph.node]
        values = np.concatenate([numpy_helper.to_array(t).ravel() for graph in graphs for t in graph.initializer])
        assert written[order] == written["never"]
        np.testing.assert_allclose(values, written.setdefault("values", values), rtol=1e-5)
