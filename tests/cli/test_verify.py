"""`strop verify` passes what is right, and names the layer in what is wrong."""

import json
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import onnx.parser
import pytest
from commands import FLOAT, INT8, SEVEN, strop
from onnx.numpy_helper import from_array
from onnx_models import single
from tflite_models import build, const, op, tensor

from strop import load
from strop.devices import registry
from strop.operators.registry import DECOMPOSITIONS
from strop.operators.replay import call, compute
from strop.tools.peers import PEERS
from strop.tools.verify import verify
from strop.tools.verify.compare import difference

QDQ = """
<ir_version: 9, opset_import: ["": 19]>
net (float[batch, 4] x) => (float[batch, 2] y)
<float s = {0.01}, uint8 z = {128}, int8[4, 2] w = {100, -20, 3, 77, -90, 41, 12, 127}> {
    xq = QuantizeLinear(x, s, z)
    xr = DequantizeLinear(xq, s, z)
    wr = DequantizeLinear(w, s)
    product = MatMul(xr, wr)
    productq = QuantizeLinear(product, s, z)
    real = DequantizeLinear(productq, s, z)
    y = Tanh(real)
}
"""
ZEROS = np.uint8(3), np.int8(-1)


@pytest.fixture
def spoil(monkeypatch, tmp_path):
    """Gives an operator a fault, in a cache of its own."""
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path / "cache"))

    def spoil(name, fault, layer):
        right = DECOMPOSITIONS[name]
        wrong = lambda node, *inputs: fault(right(node, *inputs)) if node.name == layer else right(node, *inputs)  # noqa: E731
        monkeypatch.setitem(DECOMPOSITIONS, name, wrong)

    return spoil


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([INT8, "--calls", 3], "in each of 5 layers"),
        ([INT8, "--rounding", "reference", "-i", SEVEN], "agrees with litert exactly"),
        ([INT8, "--rounding", "micro", "--calls", 3], "agrees with micro exactly"),
        ([FLOAT], "agrees with litert"),
        ([FLOAT, "--against", "reference"], "agrees with the reference device"),
    ],
)
def test_agreement(arguments, message):
    status, out, _ = strop("verify", *arguments)
    assert status == 0 and message in out


@pytest.mark.parametrize(("model", "rounding"), [(INT8, "fast"), (INT8, "reference"), (FLOAT, "fast")])
def test_a_faulty_layer_is_named(spoil, tmp_path, model, rounding):
    spoil("tflite.CONV_2D", lambda y: y[..., ::-1], "conv2")
    outcome = strop("verify", model, "--rounding", rounding, "--json", "--junit", tmp_path / "report.xml")
    (result,) = outcome.json["results"]
    assert outcome.status == 1 and "depart from litert is tflite.CONV_2D 'conv2': off by" in result["message"]
    assert [x["alone"]["name"] for x in result["layers"] if x["alone"]["error"] > x["alone"]["allowed"]] == ["conv2"]
    assert ElementTree.parse(tmp_path / "report.xml").find(".//failure").get("message") == result["message"]


def test_quantised_onnx_groups_are_layers(spoil, tmp_path):
    onnx.save(onnx.parser.parse_model(QDQ), path := tmp_path / "a.onnx")
    calls = [[np.random.default_rng(0).uniform(-1, 1, (5, 4))]]
    assert verify(path, calls, device="reference").passed
    spoil("onnx.Tanh", lambda y: y * 1.001, "y")
    verdict = verify(path, calls)
    assert [(x.alone.name, x.alone.passed) for x in verdict.layers] == [("xq", True), ("productq", True), ("y", False)]
    assert "depart from onnxruntime is onnx.Tanh 'y'" in verdict.message


def dynamic_network(path, depth=4, width=96):
    """Layers as ONNX Runtime's dynamic quantiser writes them."""
    layer = """q{i}, s{i}, z{i} = DynamicQuantizeLinear(x{i})
        total{i} = MatMulInteger(q{i}, w{i}, z{i})
        real{i} = Cast<to = 1>(total{i})
        scale{i} = Mul(s{i}, unit)
        sum{i} = Mul(real{i}, scale{i})
        x{next} = Tanh(sum{i})
    """
    body = "".join(layer.format(i=i, next=i + 1) for i in range(depth))
    head = f'<ir_version: 9, opset_import: ["": 19]> g (float[n, {width}] x0) => (float[n, {width}] x{depth})'
    model, rng = onnx.parser.parse_model(f"{head} <float unit = {{0.003}}> {{ {body} }}"), np.random.default_rng(0)
    for i in range(depth):
        model.graph.initializer.append(from_array(rng.integers(-127, 128, (width, width), np.int8), f"w{i}"))
    onnx.save(model, path)
    return [[rng.uniform(-1, 1, (2000, width))]]


def test_dynamic_quantisation_may_drift(tmp_path):
    verdict = verify(path := tmp_path / "a.onnx", dynamic_network(path))
    assert verdict.passed and verdict.outputs[0].error > 1e-3, verdict.message


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda y: y * 1.001, "depart from onnxruntime is onnx.Tanh 'x2'"),
        (lambda y: y * 0.5 if y.producer.inputs[0].producer else y, "output 'x4' differs"),  # only in a whole run
    ],
)
def test_a_wrong_layer_is_no_drift(spoil, tmp_path, fault, message):
    spoil("onnx.Tanh", fault, "x2")
    verdict = verify(path := tmp_path / "a.onnx", dynamic_network(path), device="reference")
    assert not verdict.passed and message in verdict.message


def test_a_dynamic_range_lstm_may_drift_by_itself(tmp_path):
    rng = np.random.default_rng(0)
    x, state = tensor("float32", [16, 200, 64]), [tensor("float32", [16, 64]) for _ in range(2)]
    weights = [const(rng.integers(-127, 128, (64, 64)), np.int8, scale=0.002) for _ in range(8)]
    inputs = [x, *weights, *[None] * 3, *np.zeros((4, 64), np.float32), None, None, *state]
    y = op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, tensor("float32"), (18, 19), fused_activation_function="TANH")
    (path := tmp_path / "a.tflite").write_bytes(build([x], [y]))
    verdict = verify(path)
    assert verdict.passed and verdict.layers[0].alone.error > 1e-4, verdict.message


@pytest.mark.parametrize("external", [False, True])
def test_onnxruntime_as_an_oracle_does_not_saturate(tmp_path, external):
    model = single("MatMulInteger", [x := np.full((4, 64), 255, np.uint8)], [np.full((64, 32), 127, np.int8), *ZEROS])
    onnx.save(model, path := tmp_path / "a.onnx", save_as_external_data=external)
    assert verify(path, [[x]]).message == "agrees with onnxruntime exactly in each of 1 layers"


NOISY = """<ir_version: 9, opset_import: ["": 19, "local": 1]>
net (float[n, 8] x) => (float[n, 8] y) <bool yes = {1}, float half = {0.5}> { %s  sum = Add(x, noise)  y = Tanh(sum) }
<domain: "local", opset_import: ["": 19]> draw (x) => (y) { z = RandomNormalLike(x)  y = Neg(z) }
"""


@pytest.mark.parametrize(
    ("body", "oracle"),
    [
        ("a = RandomNormalLike(x)  b = RandomUniform<shape = [8], seed = 1.0>()  noise = Mul(a, b)", "onnxruntime"),
        ("noise = Dropout(x, half, yes)", "the reference device"),
        ("noise = local.draw(x)", "the reference device"),
    ],
)
def test_a_random_model_is_checked_on_the_same_noise(spoil, tmp_path, body, oracle):
    onnx.save(onnx.parser.parse_model(NOISY % body), path := tmp_path / "a.onnx")
    calls = [[np.ones((rows, 8), np.float32)] for rows in (2, 5, 2)]
    verdict = verify(path, calls, all_layers=True)
    assert verdict.passed and f"agrees with {oracle}" in verdict.message
    if oracle == "onnxruntime":
        spoil("onnx.Tanh", lambda y: y * 1.001, "y")
        assert "depart from onnxruntime is onnx.Tanh 'y'" in verify(path, calls, device="reference").message


def test_a_sequence_of_tensors_is_compared_item_by_item(spoil, tmp_path):
    text = "g (float[5] x) => (seq(float[]) y) <int64[2] s = {2, 3}> { t = Tanh(x)  y = SplitToSequence(t, s) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {text}'), path := tmp_path / "a.onnx")
    assert verify(path, device="reference").passed
    spoil("onnx.Tanh", lambda y: y * 1.01, "t")
    assert "onnx.Tanh 't'" in verify(path).message


SATURATING = {
    "no zero points": "y = MatMulInteger(x, w)",
    "computed weights": "t = Transpose(w) y = MatMulInteger(x, t, u)",
    "in a branch": """y = If(yes) <then_branch = a () => (int32[4, 16] p) { p = MatMulInteger(x, w, u) },
        else_branch = b () => (int32[4, 16] q) { q = MatMulInteger(x, w) }>""",
    "scales for columns": "f = com.microsoft.MatMulIntegerToFloat(x, w, one, ones) y = Cast<to = 6>(f)",
    "quantised inside": "r = Cast<to = 1>(x) f = com.microsoft.DynamicQuantizeMatMul(r, w, ones) y = Cast<to = 6>(f)",
    "a fused group": """r = DequantizeLinear(x, one, u) v = DequantizeLinear(w, one) f = MatMul(r, v)
        q = QuantizeLinear(f, large, u) y = Cast<to = 6>(q)""",
}


@pytest.mark.parametrize("body", SATURATING.values(), ids=SATURATING)
def test_no_path_of_the_oracle_saturates(tmp_path, body):
    head = '<ir_version: 9, opset_import: ["": 19, "com.microsoft": 1]> g (uint8[4, 16] x) => (int32[4, 16] y)'
    constants = "<uint8 u = {0}, bool yes = {1}, float one = {1}, float large = {4080}>"
    model, x = onnx.parser.parse_model(f"{head} {constants} {{ {body} }}"), np.full((4, 16), 255, np.uint8)
    model.graph.initializer.append(from_array(np.full((16, 16), 127, np.int8), "w"))
    model.graph.initializer.append(from_array(np.ones(16, np.float32), "ones"))
    onnx.save(model, path := tmp_path / "a.onnx")
    exact = 127 if "large" in body else 16 * 255 * 127
    for variant in PEERS["onnxruntime"].variants:
        assert (PEERS["onnxruntime"].open(path, [x], variant=variant)(x)[0] == exact).all(), variant


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_reduced_precision_is_measured_and_does_not_fail(tmp_path, command):
    rng, x = np.random.default_rng(0), tensor("float32", [64, 256])
    weights = [np.float32(rng.normal(size=(256, 256)) / 16), np.float32(rng.integers(-2, 3, (256, 256)))]
    inner = op("FULLY_CONNECTED", [x, weights[0], None], tensor("float32", name="rounded"))
    y = op("FULLY_CONNECTED", [inner, weights[1], None], tensor("float32", name="whole"))  # these stay in float32
    (path := tmp_path / "a.tflite").write_bytes(build([x], [y]))
    np.save(tmp_path / "x.npy", array := np.float32(rng.normal(size=x.shape)))
    more = ["--against", "litert", *(["--seconds", 0] if command == "bench" else [])]
    outcome = strop(command, path, "-i", tmp_path / "x.npy", "--precision", 8, "--threads", 1, "--json", *more)
    (result,) = outcome.json["results" if command == "verify" else "models"]
    exact = array.astype(float) @ weights[0].T @ weights[1].T
    error = abs(load(path, precision=8, threads=1).run(array)[0] - exact).max() / np.ptp(exact)
    assert outcome.status == 0 and error > 1e-5
    assert result["loss"]["outputs"][0]["error"] == pytest.approx(error, abs=1e-6)
    assert [layer["name"] for layer in result["loss"]["layers"]] == ["rounded"]
    assert "add most are 'rounded'" in result["message" if command == "verify" else "check"]


def test_a_custom_device_is_not_its_own_oracle(monkeypatch):
    def negated(region):
        return lambda *arrays: [-y for y in compute(lambda *x: call(region, x), *arrays)]

    device = SimpleNamespace(name="faulty", priority=-1, takes=lambda node: True, compile=negated)
    monkeypatch.setitem(registry._registered, "faulty", device)
    status, out, _ = strop("verify", FLOAT, "--against", "reference", "--pin", "conv2=faulty")
    assert status == 1 and "depart from the reference device is tflite.CONV_2D 'conv2'" in out


def test_against_stored_tensors(tmp_path):
    x = np.random.default_rng(0).integers(-128, 128, (1, 16, 16, 1), np.int8)
    out, conv1, conv2 = load(INT8, rounding="reference").run(x, tensors=["conv1", "conv2"])
    command = ["verify", INT8, "--rounding", "reference", "--against", tmp_path / "a.npz"]
    np.savez(tmp_path / "a.npz", in0=x, out0=out, conv1=conv1, conv2=conv2)
    assert strop(*command).status == 0
    np.savez(tmp_path / "a.npz", image=x, digit=out ^ 1, conv1=conv1, conv2=conv2 ^ 2)
    status, text, _ = strop(*command)
    assert status == 1 and "'conv2': off by 2 steps" in text


def test_an_unusable_model_does_not_stop_the_others(tmp_path):
    status, out, _ = strop("verify", SEVEN, FLOAT, "--junit", tmp_path / "report.xml")
    assert status == 2 and "1 of 2 passed" in out
    suite = ElementTree.parse(tmp_path / "report.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "errors", "failures")] == ["2", "1", "0"]


def test_lists_of_value_tests(tmp_path):
    values = np.float32([[-1, 2]])
    cases = {"Good": (values, 0), "Wrong": (values, 1e-3), "Loose": (values, 0.5), "Resized": (values.T[None], 0)}
    for name, (given, error) in (cases | {"Refused": (values.T, 0), "Runs": (values, 0)}).items():
        x = tensor("float32", [1, 2], name="x")
        for format in ("tflite", "circle"):
            (tmp_path / f"{name}.{format}").write_bytes(
                build([x], [op("ABS", [x], tensor("float32"))], format == "circle")
            )
        np.savez(tmp_path / f"{name}.npz", in0=given.repeat(3 if name == "Refused" else 1, -1), out0=abs(given) + error)
    notes = {
        "Loose": {"atol": 1},
        "Resized": {"resize_inputs": True},
        "Refused": {"oracle": "error"},
        "Runs": {"oracle": "error"},
    }
    (tmp_path / "manifest.json").write_text(json.dumps(notes), "utf-8-sig")
    lines = ["\ufeffaddeval(Good)", "", "# a remark", "#addeval(Wrong)", "addeval( Loose ) # why", "addeval(Resized)"]
    (tmp_path / "test.lst").write_bytes("\r\n".join([*lines, "addeval(Refused)", "# addeval(Runs)"]).encode())
    status, out, _ = strop("verify", tmp_path / "test.lst")
    assert status == 0 and "8 of 8 passed" in out
    outcome = strop("verify", tmp_path / "test.lst", "--all", "--json")
    failed = [result["name"] for result in outcome.json["results"] if not result["passed"]]
    assert outcome.status == 1 and failed == ["Wrong.tflite", "Wrong.circle", "Runs.tflite", "Runs.circle"]
    (tmp_path / "test.lst").write_text("addeval Good")
    assert "expected addeval(Name)" in strop("verify", tmp_path / "test.lst").err


@pytest.mark.parametrize(
    ("actual", "expected", "passed"),
    [
        (np.float32([0, 100.009]), np.float32([0, 100]), True),
        (np.float32([0, 100.011]), np.float32([0, 100]), False),
        (np.float32([0.00009]), np.float32([0]), True),
        (np.float32([np.nan, np.inf, 1]), np.float32([np.nan, np.inf, 1]), True),
        (np.float32([np.nan, 1]), np.float32([0, 1]), False),
        (np.float32([np.inf, 2]), np.float32([np.inf, 1]), False),
        (np.float32([1]), np.float32([[1]]), False),
        (np.int8([127]), np.int8([126]), True),
        (np.int8([127]), np.int8([-128]), False),
        (np.int64([2**60 + 1]), np.int64([2**60]), False),
        (np.complex64([1j, 0]), np.complex64([-1j, 0]), False),
        (np.float32([]), np.float32([]), True),
    ],
)
def test_what_agrees(actual, expected, passed):
    assert difference("x", actual, expected, steps=1).passed == passed
