"""ONNX models built node by node, and their comparison with ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import strop
from strop.passes.decompose import decompose

on_each_device = pytest.mark.parametrize("device", ["reference", "native"])


class Net:
    """A graph under construction: `net.Conv(x, weights, pads=...)` adds a node, and arrays become initializers."""

    def __init__(self, opset=21, seed=0):
        self.opset, self.ml_opset, self.rng = opset, 3, np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.feed = [], [], [], {}

    def floats(self, *shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def integers(self, dtype, *shape):
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def scales(self, *shape, about=0.02):
        return np.asarray(self.rng.uniform(0.5, 1.5, shape) * about, np.float32)

    def input(self, array, dims=None):
        name = f"x{len(self.inputs)}"
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, dims or array.shape))
        self.feed[name] = np.asarray(array)
        return name

    def node(self, op, *inputs, outputs=1, **attrs):
        names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, [self._name(x) for x in inputs], names, f"n{len(self.nodes)}", **attrs))
        return names if outputs > 1 else names[0]

    def microsoft(self, op, *inputs, **attrs):
        return self.node(op, *inputs, domain="com.microsoft", **attrs)

    def ml(self, op, *inputs, **attrs):
        """Imports the version of the domain that has `op`."""
        self.ml_opset = attrs.pop("opset", {"TreeEnsemble": 5, "LabelEncoder": 4}.get(op, 3))
        return self.node(op, *inputs, domain="ai.onnx.ml", **attrs)

    def __getattr__(self, op):
        return lambda *inputs, **attrs: self.node(op, *inputs, **attrs)

    def _name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        self.constants.append(numpy_helper.from_array(np.asarray(operand), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, outputs):
        results = map(helper.make_empty_tensor_value_info, [outputs] if isinstance(outputs, str) else outputs)
        graph = helper.make_graph(self.nodes, "net", self.inputs, list(results), self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        opsets.append(helper.make_opsetid("ai.onnx.ml", self.ml_opset))
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def check(self, outputs, device, **options):
        return assert_agrees(self.model(outputs).SerializeToString(), self.feed, device, **options)


def session(model, options=None):
    """ONNX Runtime on one thread, by default running each node as it is written.

    Without VNNI its uint8 by int8 kernels saturate, so tests give those 7-bit weights.
    """
    import onnxruntime  # here, so that models can be built where it does not load

    if options is None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options)


def assert_agrees(model, feed, device, **options):
    loaded = strop.load(model, device=device, threads=1)
    assert_alike(loaded.run(feed), session(model).run(None, feed), **options)
    return loaded


def assert_alike(results, expected, steps=0, tolerance=2e-5):
    """Floats within `tolerance` of their range. Integers within `steps`, and nearly all of them equal."""
    for got, wanted in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            span = np.ptp(wanted) if wanted.size > 1 else max(1, np.abs(wanted).max(initial=0))
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * span)
        elif wanted.dtype == object:
            assert got.tolist() == wanted.tolist()
        else:
            np.testing.assert_allclose(got.astype(np.int64), wanted, rtol=0, atol=steps)
            assert np.count_nonzero(got != wanted) <= 1 + wanted.size // 20


def primitives(model):
    return list(decompose(model.graph).graph.walk())


def product_types(model):
    """The element types that the model's convolutions and matrix products multiply."""
    return {node.inputs[0].dtype.name for node in primitives(model) if node.op in ("contract", "convolve")}
