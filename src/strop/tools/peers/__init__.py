"""Other runtimes behind one signature, as oracles and as peers in benchmarks.

Each opener gives a function from input arrays to new output arrays, followed by the inner `tensors`. `variant`
picks one of the runtime's code paths; the default is the one that its users get.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from strop import formats
from strop.errors import InputError
from strop.ir import Value

Arrays = Sequence[np.ndarray]
Runner = Callable[..., list[np.ndarray]]


class PeerError(InputError):
    """Another runtime is missing, or cannot run a model."""


def _litert(path: Path, inputs: Arrays, threads: int, variant: str | None, tensors: Sequence[Value]) -> Runner:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        str(path),
        num_threads=threads,
        experimental_op_resolver_type=OpResolverType[variant or "AUTO"],
        experimental_preserve_all_tensors=bool(tensors),
    )
    details = interpreter.get_input_details()
    for detail, array in zip(details, inputs):
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    sources = [detail["index"] for detail in details]
    results = [detail["index"] for detail in interpreter.get_output_details()] + [value.index for value in tensors]

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        for index, array in zip(sources, arrays):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in results]

    return run


def _micro(path: Path, inputs: Arrays, threads: int, variant: str | None, tensors: Sequence[Value]) -> Runner:
    from tflite_micro.python.tflite_micro import runtime

    arena = 16 * path.stat().st_size + (64 << 20)
    interpreter = runtime.Interpreter.from_file(str(path), [], arena, runtime.InterpreterConfig.kPreserveAllTensors)
    results = [*formats.read(path.read_bytes()).outputs, *tensors]

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        for position, array in enumerate(arrays):
            interpreter.set_input(array, position)
        interpreter.invoke()
        return [np.array(interpreter.GetTensor(value.index, 0)["tensor_data"]) for value in results]

    return run


def _onnxruntime(
    path: Path, inputs: Arrays, threads: int, variant: str | None, tensors: Sequence[Value], fed: Sequence[Value] = ()
) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 4
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, variant or "ORT_ENABLE_ALL")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.resolve().parent))
    source: str | bytes = str(path)
    if variant:  # an oracle must be exact, also where the optimiser fuses quantised groups
        options.add_session_config_entry("session.x64quantprecision", "1")
        source = _onnx_for_oracle(path, tensors, dict(zip(reversed(fed), reversed(inputs))))
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names, wanted = ([each.name for each in side] for side in (session.get_inputs(), session.get_outputs()))
    given = [value.name for value in fed]
    names = [name for name in names if name not in given] + given
    return lambda *arrays: session.run(wanted, dict(zip(names, arrays)))


def _onnx_for_oracle(path: Path, tensors: Sequence[Value], fed: Mapping[Value, np.ndarray]) -> bytes:
    """The model with `tensors` as further outputs, and with inputs like the arrays in `fed` for some nodes' results."""
    import onnx

    from strop.tools.peers.unsaturated import make_weights_unsigned

    proto = onnx.load(path, format="protobuf", load_external_data=False)
    make_weights_unsigned(proto)
    for value, array in fed.items():
        proto.graph.node.remove(next(node for node in proto.graph.node if value.name in node.output))
        type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(value.name, type, [None] * array.ndim))
    proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in tensors)
    return proto.SerializeToString()


def _openvino(path: Path, inputs: Arrays, threads: int, variant: str | None, tensors: Sequence[Value]) -> Runner:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if model.is_dynamic():
        model.reshape({i: openvino.PartialShape(list(array.shape)) for i, array in enumerate(inputs)})
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    config |= {} if variant == "default" else {"INFERENCE_PRECISION_HINT": "f32"}  # else bfloat16, where the CPU has it
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda *arrays: list(request.infer(arrays, share_inputs=True).to_tuple())


@dataclass(frozen=True)
class Peer:
    """Another runtime. `variants` lists an oracle's code paths, the plainest first."""

    name: str
    package: str
    formats: tuple[str, ...]
    opener: Callable[..., Runner]
    variants: tuple[str, ...] = ()

    def open(
        self,
        path: Path,
        inputs: Arrays,
        threads: int = 1,
        variant: str | None = None,
        tensors: Sequence[Value] = (),
        fed: Sequence[Value] = (),
    ) -> Runner:
        """A function that runs a model.

        The last inputs take the place of the inner tensors `fed`, which only ONNX Runtime as an oracle can do.
        """
        opener = partial(self.opener, fed=fed) if fed else self.opener
        if (format := format_of(path)) not in self.formats:
            raise PeerError(f"{self.name} does not read {format} files")
        os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
        with warnings.catch_warnings(action="ignore"):
            return self.call(opener, path, inputs, threads, variant, tensors)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call into the runtime, with whatever it raises as a `PeerError`."""
        try:
            return function(*arguments)
        except ImportError as error:
            raise PeerError(f"{self.name} is not installed: pip install {self.package}") from error
        except Exception as error:
            raise PeerError(f"{self.name} cannot run this model: {' '.join(str(error).split())[-200:]}") from error


PEERS = {
    peer.name: peer
    for peer in [
        Peer(
            "litert",
            "ai-edge-litert",
            ("tflite",),
            _litert,
            ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "AUTO"),
        ),
        Peer(
            "onnxruntime",
            "onnxruntime onnx",
            ("onnx",),
            _onnxruntime,
            ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_ALL"),
        ),
        Peer("openvino", "openvino", ("tflite", "onnx"), _openvino),
        Peer("micro", "tflite-micro", ("tflite",), _micro, ("reference",)),
    ]
}


def format_of(path: Path) -> str:
    data = path.read_bytes()
    return "circle" if data[4:8] == b"CIR0" else formats.detect(data)
