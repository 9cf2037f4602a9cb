"""Models that run partly on custom devices."""

import os
import random
import runpy
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import pytest
from tosa_programs import real, traced

import strop
import strop.devices
from strop import InputError, ModelError, TensorType
from strop.devices import registry
from strop.formats import tosa
from strop.ir import Variable
from strop.operators import primitives as p
from strop.operators.replay import call, compute

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_device.py"


@dataclass
class Device:
    """Takes what it is told to, and by default computes it by folding constants."""

    name: str
    takes: Any
    priority: int = 1
    function: Any = None
    calls: list = field(default_factory=list)

    def compile(self, region):
        def run(*arrays):
            self.calls.append([node.op for node in region.nodes])
            return self.function(*arrays) if self.function else compute(lambda *x: call(region, x), *arrays)

        return run


def random_function(seed):
    def function(x, y):
        rng, values, state = random.Random(seed), [x, y], Variable("state", np.ones(3, np.int32))
        for _ in range(rng.randint(3, 30)):
            a, b = rng.choice(values), rng.choice(values[-3:])
            if (kind := rng.random()) < 0.1:
                p.write_state(state, p.reduce(a, "sum", [0]))
            elif kind < 0.2:
                values.append(b - p.read_state(state))
            else:
                values.append(rng.choice([p.add, p.sub, p.mul, p.maximum, p.bit_xor])(a, p.take(b, [2, 0, 1], 1) + 1))
        return [values[-1], *rng.sample(values, 2)]

    return function


@pytest.mark.parametrize("seed", range(40))
def test_no_assignment_changes_the_results(seed):
    rng = np.random.default_rng(seed)
    graph = strop.trace(random_function(seed), *[TensorType(np.int32, ["n", 3])] * 2)
    owners = {node: rng.choice(["a", "b", "c", "strop"]) for node in graph.nodes}
    devices = [Device(name, lambda node, name=name: owners[node] == name) for name in "abc"]
    whole = strop.load(graph, device="reference")
    parted = strop.load(graph, device="reference" if seed > 2 else "native", devices=devices, threads=1)
    for rows in (2, 5, 2):
        inputs = rng.integers(-9, 9, (2, rows, 3), np.int32)
        np.testing.assert_array_equal(parted.run(*inputs), whole.run(*inputs))
    regions = [region for region in registry.regions(graph, devices) if region.device != "native"]
    assert sum(len(device.calls) for device in devices) == 3 * len(regions)


def onnx_model(body, result="float[n, 3] y", inner=""):
    text = f'<ir_version: 9, opset_import: ["": 17, "acme": 1]> g (float[n, 3] x) => ({result}) {inner} {{ {body} }}'
    return onnx.parser.parse_model(text).SerializeToString()


def test_priority_and_pins():
    model, x = onnx_model("a = Relu(x) b = Neg(a) y = Abs(b)"), real(2, 3)

    def calls(**options):
        devices = [
            Device("idle", lambda node: True, priority=0),
            Device("low", lambda node: node.op != "onnx.Abs"),
            Device("high", lambda node: node.op == "onnx.Neg", priority=2),
        ]
        np.testing.assert_array_equal(strop.load(model, devices=devices, **options).run(x)[0], np.maximum(x, 0))
        return [device.calls for device in devices]

    assert calls() == [[], [["onnx.Relu"]], [["onnx.Neg"]]]
    assert calls(pin={"Neg": "low"}) == [[], [["onnx.Relu", "onnx.Neg"]], []]
    assert calls(pin={"a": "native", "onnx.Abs": "idle"}) == [[["onnx.Abs"]], [], [["onnx.Neg"]]]


def test_an_operator_that_only_the_device_knows():
    model = onnx_model("a = Relu(x) b = acme.Repeat(a) y = Neg(b)", "float[m, 3] y", "<float[m, 3] b>")
    device = Device("acme", lambda node: "acme" in node.op, priority=-1, function=lambda x: [np.tile(x, (2, 1))])
    loaded = strop.load(model, devices=[device])
    for x in (real(2, 3), real(5, 3)):
        np.testing.assert_array_equal(loaded.run(x)[0], -np.tile(np.maximum(x, 0), (2, 1)))
    with pytest.raises(ModelError, match=r"acme\.Repeat"):
        strop.load(model, devices=[Device("other", lambda node: False)])


def test_a_size_that_depends_on_data():
    model = onnx_model("a = NonZero(x) y = Neg(a)", "int64[2, m] y")
    device = Device("a", lambda node: node.op == "onnx.NonZero", function=lambda x: [np.argwhere(x).T])
    loaded = strop.load(model, devices=[device])
    for x in (np.floor(real(2, 3)), np.zeros((4, 3), np.float32)):
        np.testing.assert_array_equal(loaded.run(x)[0], -np.argwhere(x).T)


def test_state_stays_with_strop():
    graph, (x,), _ = traced("state")
    device = Device("all", lambda node: True)
    model = strop.load(tosa.write(graph, text=True), devices=[device])
    np.testing.assert_allclose([model.run(x)[0] for _ in range(2)], [2 + 2 * x, 2 + 4 * x], atol=1e-5)
    model.reset()
    np.testing.assert_allclose(model.run(x)[0], 2 + 2 * x, atol=1e-5)
    assert device.calls[:2] == [["tosa.add"], ["tosa.mul"]]


def test_a_device_that_returns_the_wrong_shape():
    device = Device("a", lambda node: True, function=lambda x: [x.T])
    with pytest.raises(strop.StropError, match="returned shapes"):
        strop.load(onnx_model("y = Relu(x)"), devices=[device]).run(real(2, 3))


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ([object()], "is not a device"),
        (["gpu"], "no device is called 'gpu'"),
        ([Device("native", bool)], "strop's own"),
        ([Device("a", bool), Device("a", bool)], "the same name"),
    ],
)
def test_bad_devices(devices, message):
    with pytest.raises(InputError, match=message):
        strop.load(onnx_model("y = Relu(x)"), devices=devices)


def test_the_example(capsys):
    try:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    finally:
        strop.devices.unregister("vector")
    assert "['tosa.tanh', 'tosa.add']" in capsys.readouterr().out
    assert len(EXAMPLE.read_text().splitlines()) < 80


def test_an_installed_package_offers_its_device(tmp_path):
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[strop.devices]\nvector = custom_device:VectorUnit\n")
    (tmp_path / "model.onnx").write_bytes(onnx_model("y = Tanh(x)"))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(EXAMPLE.parent)])}
    command = [sys.executable, "-B", "-c", "import strop; strop.load('model.onnx', device='reference')"]
    assert b"['onnx.Tanh'] for the vector unit" in subprocess.check_output(command, cwd=tmp_path, env=environment)
