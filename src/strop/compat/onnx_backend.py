"""strop as an `onnx.backend.base.Backend`, for ONNX's own test suite. The module itself serves as the backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

import strop
from strop.errors import InputError, ModelError
from strop.formats.onnx.reader import NEWEST_OPSET, read_model
from strop.ir import UNKNOWN, Graph, Node, TensorType, Value
from strop.operators import primitives as p
from strop.operators.replay import unknown_operators


class Prepared(BackendRep):
    """A model ready to run. A sequence is a list of arrays, and an empty optional is `None`."""

    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        self.data, self.options = model.SerializeToString(), options
        graph = read_model(self.data)
        if missing := unknown_operators(graph):
            raise ModelError(f"unsupported operators: {', '.join(missing)}")
        self.inputs, self.outputs = graph.metadata["inputs"], graph.metadata["outputs"]
        plain = all(each["type"].startswith(("tensor", "map", "seq(map")) for each in self.inputs + self.outputs)
        self.model = strop.load(self.data, **options) if plain else None
        self.flattened_native = True

    @property
    def native(self) -> bool:
        """Whether no run so far has fallen back to NumPy."""
        return self.model.native if self.model else self.flattened_native

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dict by name, or the only input."""
        names = [each["name"] for each in self.inputs]
        if isinstance(inputs, Mapping):
            if set(inputs) != set(names):
                raise InputError(f"expected the inputs {names}, got {list(inputs)}")
            inputs = [inputs[name] for name in names]
        inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        if len(inputs) != len(names):
            raise InputError(f"expected {len(names)} input(s) {names}, got {len(inputs)}")
        if self.model:
            results = self.model.run(*[_as_array(item) for item in inputs])
            results = [y.tolist() if "map" in each["type"] else y for y, each in zip(results, self.outputs)]
        else:
            flattened = _Flattened(read_model(self.data), inputs, self.options)
            results = flattened.results()
            self.flattened_native &= flattened.native
        return namedtupledict("Outputs", [each["name"] for each in self.outputs])(*results)


class _Flattened:
    """One call of a model with sequences or optionals, as models of the tensors inside them."""

    def __init__(self, graph: Graph, given: Sequence[Any], options: dict[str, Any]) -> None:
        self.graph, self.options = graph, options
        self.native = True
        self.arrays: dict[Value, np.ndarray] = {}
        for value, declared, item in zip(graph.inputs, graph.metadata["inputs"], given):
            if item is None and not declared["type"].startswith("optional"):
                raise InputError(f"input {value.name!r}: expected {declared['type']}, got None")
            op = "SequenceConstruct" if "seq" in declared["type"] and item is not None else "Optional"
            arrays = [_as_array(x) for x in (item if op != "Optional" else [] if item is None else [item])]
            parts = {Value(TensorType(x.dtype, x.shape), f"{value.name}[{i}]"): x for i, x in enumerate(arrays)}
            graph.nodes.insert(0, Node(f"onnx.{op}", list(parts), [value]))
            self.arrays |= parts

    def results(self) -> list[Any]:
        return [
            self.fetch(x, declared["type"]) for x, declared in zip(self.graph.outputs, self.graph.metadata["outputs"])
        ]

    def fetch(self, value: Value, type: str) -> Any:
        if type.startswith("optional") and not self.ask("OptionalHasElement", [value])[0]:
            return None
        if "seq" not in type:
            return self.ask("Identity", [value])[0]
        length = int(self.ask("SequenceLength", [value])[0])
        return self.ask("SequenceAt", *[[value, p.constant(i)] for i in range(length)]) if length else []

    def ask(self, op: str, *operands: list[Value]) -> list[np.ndarray]:
        """The result of `op` on each list of operands."""
        nodes = [Node(f"onnx.{op}", inputs, [Value(UNKNOWN)]) for inputs in operands]
        graph = Graph(list(self.arrays), [node.output for node in nodes], self.graph.nodes + nodes)
        model = strop.load(graph, **self.options)
        results = model.run(*self.arrays.values())
        self.native &= model.native
        return results


class StropBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        """`device` is "CPU", or "reference" for strop's NumPy device. Other options of `strop.load` pass through."""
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
