"""strop as an `onnx.backend.base.Backend`, for ONNX's own test suite. The module itself serves as the backend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

import strop
from strop.compat.onnxruntime.description import BOXED
from strop.errors import InputError
from strop.formats.onnx.reader import NEWEST_OPSET


class Prepared(BackendRep):
    """A model ready to run. A sequence is a list of arrays, and an empty optional is `None`."""

    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        self.model = strop.load(model.SerializeToString(), **options)
        self.inputs, self.outputs = self.model.metadata["inputs"], self.model.metadata["outputs"]

    @property
    def native(self) -> bool:
        """Whether no step so far has run in Python."""
        return self.model.native

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The model's outputs. `inputs` is a list in the model's order, a dict by name, or the only input."""
        names = [each["name"] for each in self.inputs]
        if isinstance(inputs, Mapping):
            if set(inputs) != set(names):
                raise InputError(f"expected the inputs {names}, got {list(inputs)}")
            inputs = [inputs[name] for name in names]
        inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        if len(inputs) != len(names):
            raise InputError(f"expected {len(names)} input(s) {names}, got {len(inputs)}")
        arrays = [_as_array(item) if isinstance(item, onnx.TensorProto) else item for item in inputs]
        results = self.model.run(*arrays)
        results = [y.tolist() if each["type"].startswith(BOXED) else y for y, each in zip(results, self.outputs)]
        return namedtupledict("Outputs", [each["name"] for each in self.outputs])(*results)


class StropBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Compile a model.

        `device` is "CPU", or "reference" for strop's NumPy device. Other options of `strop.load` pass through.
        """
        if not cls.supports_device(device):
            raise InputError(f"strop runs on the CPU, not on {device!r}")
        options = {name: kwargs[name] for name in ("threads", "rounding", "target", "shapes") if name in kwargs}
        return Prepared(model, device="reference" if device == "reference" else "native", **options)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """One node on a list of arrays; `opset_version` is by default the newest."""
        arrays = dict(zip(filter(None, node.input), map(_as_array, inputs)))
        describe, number = onnx.helper.make_tensor_value_info, onnx.helper.np_dtype_to_tensor_dtype
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [describe(name, number(array.dtype), array.shape) for name, array in arrays.items()],
            [describe(name, onnx.TensorProto.UNDEFINED, None) for name in node.output if name],
        )
        opset = onnx.helper.make_opsetid(node.domain, kwargs.get("opset_version", 1 if node.domain else NEWEST_OPSET))
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.split(":")[0] in ("CPU", "reference")


def _as_array(item: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)


is_compatible = StropBackend.is_compatible
prepare = StropBackend.prepare
run_model = StropBackend.run_model
run_node = StropBackend.run_node
supports_device = StropBackend.supports_device
