"""Quantise a model with another project's quantiser: `quantizer_peers.py PEER MODEL SAMPLES.npy OUTPUT`.

It imports nothing of strop, so it can run in an environment that has only the peers. Install NNCF without
`openvino-telemetry`. Weights have a scale for each channel.
"""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np


def _prepared(path: Path):
    """The model at an opset that has scales for each channel, with constants and batch norms folded."""
    import onnx
    import onnxruntime

    model = onnx.load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [info for info in model.graph.input if info.name not in weights]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    if next(entry.version for entry in model.opset_import if not entry.domain) < 13:
        model = onnx.version_converter.convert_version(model, 13)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/model.onnx"
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


def onnxruntime(method: str, path: Path, samples: np.ndarray, output: Path) -> None:
    from onnxruntime import quantization as q

    model = _prepared(path)
    name = model.graph.input[0].name

    class Reader(q.CalibrationDataReader):
        def __len__(self) -> int:
            return len(samples)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.left = iter(samples[start_index:end_index])

        def get_next(self):
            return next(({name: sample} for sample in self.left), None)

    q.quantize_static(
        model,
        output,
        Reader(),
        per_channel=True,
        activation_type=q.QuantType.QUInt8,
        calibrate_method=q.CalibrationMethod[method],
        extra_options={"CalibStridedMinMax": 8},  # samples at a time, or the histograms take gigabytes
    )


def nncf(preset: str, path: Path, samples: np.ndarray, output: Path) -> None:
    import nncf
    import onnx

    model = _prepared(path)
    data = nncf.Dataset([{model.graph.input[0].name: sample} for sample in samples])
    onnx.save(nncf.quantize(model, data, preset=nncf.QuantizationPreset(preset), subset_size=len(samples)), output)


def ai_edge_quantizer(path: Path, samples: np.ndarray, output: Path) -> None:
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_quantizer import quantizer, recipe

    ((key, signature),) = Interpreter(str(path)).get_signature_list().items()
    peer = quantizer.Quantizer(str(path), recipe.static_wi8_ai8())
    ranges = peer.calibrate({key: [{signature["inputs"][0]: sample} for sample in samples]})
    output.write_bytes(peer.quantize(ranges).quantized_model)


PEERS = {
    ".onnx": {
        "onnxruntime-minmax": partial(onnxruntime, "MinMax"),
        "onnxruntime-percentile": partial(onnxruntime, "Percentile"),
        "nncf": partial(nncf, "mixed"),
    },
    ".tflite": {"ai-edge-quantizer": ai_edge_quantizer},
}

if __name__ == "__main__":
    peer, model, samples, output = sys.argv[1], *map(Path, sys.argv[2:])
    PEERS[model.suffix][peer](model, np.load(samples), output)
