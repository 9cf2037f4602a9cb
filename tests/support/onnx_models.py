"""ONNX models of one node or from text, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from ort_oracle import session

import strop

DEVICES = ["native", "reference"]


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def parse(text, opset=18, functions=""):
    """A model from a graph in ONNX's text syntax, without the graph's name."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} main {text} {functions}")


def single(op, inputs, constants=(), opset=18, outputs=1, symbolic=(), **attrs):
    """One node on `inputs`, then `constants` (`None` leaves one out). The first input's `symbolic` axes may vary."""
    declared = []
    for i, x in enumerate(inputs):
        shape = [f"d{axis}" if i == 0 and axis in symbolic else dim for axis, dim in enumerate(x.shape)]
        declared.append(helper.make_tensor_value_info(f"x{i}", helper.np_dtype_to_tensor_dtype(x.dtype), shape))
    stored = [numpy_helper.from_array(np.asarray(x), f"c{i}") for i, x in enumerate(constants) if x is not None]
    names = [info.name for info in declared] + ["" if x is None else f"c{i}" for i, x in enumerate(constants)]
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op, names, results, **attrs)
    graph = helper.make_graph([node], op, declared, [onnx.ValueInfoProto(name=name) for name in results], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def assert_agrees(model, *runs, devices=DEVICES, native=True):
    """Compare each device with ONNX Runtime. Each run is a list of inputs."""
    oracle = session(model.SerializeToString())
    for device in devices:
        loaded = strop.load(model.SerializeToString(), device=device)
        for inputs in runs:
            feeds = {spec.name: np.asarray(x, spec.dtype) for spec, x in zip(loaded.inputs, inputs, strict=True)}
            for got, expected in zip(loaded.run(feeds), oracle.run(None, feeds), strict=True):
                np.testing.assert_allclose(got, expected, rtol=1e-4, atol=2e-5, strict=True)
        assert device == "reference" or loaded.native == native
