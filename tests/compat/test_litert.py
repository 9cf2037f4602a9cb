"""The drop-in Interpreter against LiteRT's own."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import interpreter as original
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
