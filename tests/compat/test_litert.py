"""The drop-in Interpreter against LiteRT's own."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import compiled_model
from ai_edge_litert import interpreter as original
from commands import FLOAT
from litert_script import assert_equal, transcript
from tflite_models import build, const, graph, op, tensor

from strop.compat import litert
from strop.formats import tflite

F = np.float32
RNG = np.random.default_rng(0)


def classifier(batch, flat=-1):
    x = tensor(np.int8, [batch, 6, 6, 3], 0.05, -3, name="image")
    scales = np.linspace(0.001, 0.003, 4)
    weights = const(RNG.integers(-127, 127, (4, 3, 3, 3)), np.int8, scale=scales)
    bias = const(RNG.integers(-999, 999, 4), np.int32, scale=scales * 0.05)
    y = op("CONV_2D", [x, weights, bias], tensor(np.int8, [batch, 3, 3, 4], 0.03, 5), stride_w=2, stride_h=2)
    y = op("RESHAPE", [y, [flat, 36]], tensor(np.int8, [batch, 36], 0.03, 5, name="features"))
    main = graph([x], [op("DEQUANTIZE", [y], tensor(F, [batch, 36], name="scores")), y])
    other = tensor(F, [batch, 2], name="x")
    negate = graph([other], [op("NEG", [other], tensor(F, [batch, 2], name="y"))])
    return tflite.write(replace(main, entries={"serving_default": main, "negate": negate}))


def recurrent():
    x, weights = tensor(F, [1, 4]), [RNG.random(shape, F) - 0.5 for shape in ((3, 4), (3, 3), 3)]
    hidden = op("RNN", [x, *weights, tensor(F, [1, 3])], tensor(F, [1, 3]), [4], fused_activation_function="TANH")
    return build([x], [op("NEG", [hidden], tensor(F, [1, 3]))])


@pytest.mark.parametrize(
    ("data", "batch"), [(classifier("n"), 3), (classifier(1), 2), (recurrent(), None)], ids=["open", "resized", "state"]
)
def test_the_same_script_gives_the_same_results(data, batch):
    assert_equal(transcript(litert, data, batch=batch), transcript(original, data, batch=batch))


def started(module, data, **arguments):
    interpreter = module.Interpreter(model_content=data, **arguments)
    interpreter.allocate_tensors()
    return interpreter


def test_a_variable_tensor_can_be_set_and_read():
    data, results = recurrent(), []
    for module in (litert, original):
        interpreter = started(module, data)
        state = interpreter._get_ops_details()[0]["inputs"][4]
        interpreter.set_tensor(0, np.ones((1, 4), F))
        interpreter.set_tensor(state, F([[1, -2, 3]]))
        interpreter.invoke()
        results.append(interpreter.get_tensor(state))
    assert_equal(*results)


def test_an_inner_tensor_is_never_stale():
    interpreter = started(litert, recurrent())
    interpreter.invoke()
    with pytest.raises(ValueError, match="preserve_all_tensors"):
        interpreter.get_tensor(interpreter._get_ops_details()[0]["outputs"][0])


def test_a_batch_through_a_baked_reshape_is_so_many_single_runs():
    data, images = classifier(1, flat=1), RNG.integers(-128, 128, (8, 6, 6, 3), np.int8)
    resolver = {"experimental_op_resolver_type": original.OpResolverType.BUILTIN_REF}
    single = started(original, data, **resolver).get_signature_runner("serving_default")
    batched = started(litert, data, **resolver).get_signature_runner("serving_default")
    expected = np.concatenate([single(image=image[None])["features"] for image in images])
    assert_equal(batched(image=images)["features"], expected)


@pytest.mark.parametrize("module", [litert, original])
def test_a_missing_operator_fails_at_allocation(module):
    x = tensor(F, [2])
    interpreter = module.Interpreter(model_content=build([x], [op("custom.Mystery", [x], tensor(F, [2]))]))
    with pytest.raises(RuntimeError, match="Mystery"):
        interpreter.allocate_tensors()


@pytest.mark.parametrize("module", [litert, original])
def test_a_view_never_goes_stale(module):
    interpreter = started(module, classifier("n"))
    source, result = (each[0]["index"] for each in (interpreter.get_input_details(), interpreter.get_output_details()))
    row = interpreter.tensor(source)()[0]
    interpreter.set_tensor(source, np.full((1, 6, 6, 3), 7, np.int8))
    assert (row == 7).all()
    for action in (interpreter.invoke, interpreter.allocate_tensors, lambda: interpreter.resize_tensor_input(0, [2])):
        with pytest.raises(RuntimeError):
            action()
    del row
    interpreter.invoke()
    scores = interpreter.tensor(result)()
    with pytest.raises(RuntimeError):
        interpreter.invoke()
    assert_equal(scores.copy(), interpreter.get_tensor(result))


def compiled_script(module, data, batch):
    notes, rng = [], np.random.default_rng(0)

    def failure(action):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            action()
        return caught.type

    def run(index):
        inputs, outputs = model.create_input_buffers(index), model.create_output_buffers(index)
        for buffer in inputs:
            details = buffer.get_tensor_details()
            buffer.write(rng.integers(-99, 99, details["shape"]).astype(details["dtype"]))
        signature = model.get_signature_by_index(index)
        model.run_by_index(index, inputs, outputs)
        model.run_by_name(
            signature["key"], dict(zip(signature["inputs"], inputs)), dict(zip(signature["outputs"], outputs))
        )
        for buffer in outputs:
            details = buffer.get_tensor_details()
            notes.extend([details, buffer.read(int(np.prod(details["shape"])), details["dtype"])])
        notes.append(failure(lambda: outputs[0].read(10**4, F)))
        notes.append(failure(lambda: model.run_by_index(index, [], outputs)))

    options = module.Options(cpu_options=module.CpuOptions(num_threads=1, kernel_mode=module.CpuKernelMode.REFERENCE))
    with module.CompiledModel.from_buffer(data, options=options) as model:
        notes += [model.get_signature_list(), model.get_num_signatures(), model.get_signature_index("no such key")]
        for index, key in enumerate(model.get_signature_list()):
            notes += [model.get_input_tensor_details(key), model.get_output_tensor_details(key)]
            notes += [model.get_input_buffer_requirements(0, index), model.get_output_buffer_requirements(0, index)]
            notes.append(failure(lambda key=key: model.create_input_buffer_by_name(key, "no such name")))
            run(index)
        if batch:
            index = model.get_signature_index("serving_default")
            notes.append(failure(lambda: model.resize_input_tensor(0, [1, 6, 7, 3], index)))
            model.resize_input_tensor_by_name("serving_default", "image", [batch, 6, 6, 3])
            run(index)
    return [notes, failure(lambda: module.CompiledModel.from_buffer(b"not a model at all"))]


def unsigned():
    x, y = tensor(F, [2, 3], name="x"), tensor(F, [3], name="y")
    return build([x, y], [op("SUB", [x, y], tensor(F, [2, 3], name="difference"))])


@pytest.mark.parametrize(("data", "batch"), [(classifier("n"), 3), (unsigned(), None)], ids=["signatures", "none"])
def test_a_compiled_model_gives_the_same_results(data, batch):
    assert_equal(compiled_script(litert, data, batch), compiled_script(compiled_model, data, batch))


def test_install_serves_later_imports_and_leaves_the_schema():
    script = """
import importlib.metadata, sys, strop.compat.litert
strop.compat.litert.install(precision=16)
import tflite_runtime.interpreter
from ai_edge_litert import interpreter, schema_py_generated
from ai_edge_litert.compiled_model import CompiledModel
assert importlib.metadata.version("tflite-runtime") == tflite_runtime.__version__
assert interpreter.Interpreter(sys.argv[1])._model.options.settings.precision == 16
for each in (tflite_runtime.interpreter.Interpreter, interpreter.Interpreter, CompiledModel, schema_py_generated.Model):
    print(each.__module__.split(".")[0])
"""
    assert subprocess.check_output([sys.executable, "-c", script, FLOAT], text=True).split() == ["strop"] * 3 + [
        "ai_edge_litert"
    ]
