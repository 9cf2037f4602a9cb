"""The shared TOSA programs in every spelling, and the rank-equalisation cases."""

import json

import numpy as np
import pytest
from commands import strop as command
from tflite_models import litert

import strop
from strop.formats import tosa
from strop.formats.broadcast import make_broadcastable
from strop.formats.tosa import text_edit

PROGRAMS = ["add_f32", "broadcast_i32", "conv_rescale_i8", "convnet_f32", "convnet_i8", "resnet8_i8"]
NUMPY = {
    "tosa.add": lambda a, b: a + b,
    "tosa.mul": lambda a, b, shift=0: (a.astype(np.int64) * b + (1 << shift >> 1)) >> shift,
    "tosa.arithmetic_right_shift": lambda a, b, round: (a + round * (1 << b >> 1)) >> b,
}


def stored(shared, name):
    arrays = np.load(shared / "tosa" / f"{name}.npz")
    return [arrays[key] for key in sorted(arrays) if key.startswith("in")], arrays["out0"]


@pytest.mark.parametrize("device", ["reference", "native"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_spelling_gives_the_stored_outputs(shared, name, device):
    inputs, expected = stored(shared, name)
    for path in [shared / "tosa" / f"{name}.tosa", *(shared / "tosa").glob(f"{name}.*mlir")]:
        (result,) = strop.load(path, device=device).run(*inputs)
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6, strict=True, err_msg=path.name)


@pytest.mark.parametrize("name", PROGRAMS)
def test_litert_gives_the_stored_outputs_for_programs_written_as_tflite(shared, name, tmp_path):
    inputs, expected = stored(shared, name)
    assert command("opt", shared / "tosa" / f"{name}.tosa", "-o", tmp_path / "model.tflite").status == 0
    (result,) = litert((tmp_path / "model.tflite").read_bytes(), "default")(*inputs)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6, strict=True)


def spelled(tensor):
    return f"tensor<{'x'.join(map(str, [*tensor['shape'], tensor['dtype']]))}>"


@pytest.mark.parametrize("index", range(20))
def test_broadcast_case(shared, index):
    case = json.loads((shared / "tosa" / "broadcast-cases.json").read_text())[index]
    a, b, result = map(spelled, [*case["operands"], case["result"]])
    attrs = ", ".join(f"{name} = {json.dumps(attr)}" for name, attr in case["attributes"].items())
    text = f"""func.func @main(%a: {a}, %b: {b}) -> {result} {{
      %r = "{case["op"]}"(%a, %b) {{{attrs}}} : ({a}, {b}) -> {result}
      return %r : {result}
    }}"""
    rng, dtypes = np.random.default_rng(index), {"f32": np.float32, "i32": np.int32}
    inputs = [
        rng.uniform(low, 20, x["shape"]).astype(dtypes[x["dtype"]]) for low, x in zip((-999, 0), case["operands"])
    ]
    for graph in (make_broadcastable(tosa.read(text.encode())), tosa.read(text_edit.make_broadcastable(text).encode())):
        *reshapes, node = graph.nodes
        assert [list(x.shape) for x in node.inputs[:2]] == case["expected_operand_shapes"]
        assert [node.inputs.index(each.output) for each in reshapes] == [case["reshaped_operand"]][: len(reshapes)]
        assert bool(reshapes) == (case["reshaped_operand"] is not None)
        np.testing.assert_array_equal(
            strop.load(graph).run(*inputs)[0], NUMPY[case["op"]](*inputs, **case["attributes"])
        )
