"""Find the layer at which a quantised model leaves its float original, and export it for Arm if there is none.

    cd examples/digits
    python ../find_bad_layer.py digits_float32.tflite digits_int8.tflite seven.png --mean 0 --std 255

The inputs are files as for `strop run`: an image, a WAV file, or a .npz with real values for each input.
Layers are matched by their tensors' names. To compare one model across two runtimes, use `strop verify`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

import strop
from strop.tools.images import Scaling
from strop.tools.inputs import InputReader
from strop.tools.outputs import real_values, stored_values

parser = argparse.ArgumentParser(description="Compare a quantised model with its original, then export it.")
parser.add_argument("original", type=Path)
parser.add_argument("quantized", type=Path)
parser.add_argument("inputs", type=Path, nargs="+")
parser.add_argument("--mean", type=float, nargs="+", default=[127.5])
parser.add_argument("--std", type=float, nargs="+", default=[127.5])
parser.add_argument("--tolerance", type=float, default=0.2, help="the RMS error that a layer may add, from 0 to 1")
parser.add_argument("--output", default="model.o")
args = parser.parse_args()


def layers(graph):
    """Each layer's result, by name. In ONNX, a tensor that is quantised and dequantised counts as it comes out."""
    found, quantized = {}, {}
    for node in graph.nodes:
        found |= {value.name: value for value in node.outputs}
        if node.op == "onnx.QuantizeLinear":
            quantized[node.output] = node.inputs[0].name
        elif node.op == "onnx.DequantizeLinear" and node.inputs[0] in quantized:
            found[quantized[node.inputs[0]]] = node.output
    return found


def real_results(model, inputs, values):
    inputs = [stored_values(x, spec) if spec.quantization else x for x, spec in zip(inputs, model.inputs)]
    arrays = model.run(*inputs, tensors=[value.name for value in values])[len(model.outputs) :]
    return [real_values(array, value.quantization) for value, array in zip(values, arrays)]


original, quantized = strop.load(args.original), strop.load(args.quantized, rounding="reference")
inputs = InputReader(Scaling(args.mean, args.std)).read(original, args.inputs)
before, after = layers(original.graph), layers(quantized.graph)
names = [name for name in after if name in before]
if not names:
    sys.exit("The models have no tensor names in common")
expected = real_results(original, inputs, [before[name] for name in names])
actual = real_results(quantized, inputs, [after[name] for name in names])
worst = 0.0  # errors creep up through any quantised network, so look for a jump
for name, wanted, got in zip(names, expected, actual):
    if wanted.dtype.kind != "f" or wanted.shape != got.shape:  # sizes and indices, or a name used anew
        continue
    error = np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1)
    print(f"{error:7.2%}  {name}", flush=True)
    if error > worst + args.tolerance:
        sys.exit(f"The quantised model goes wrong at {name!r}")
    worst = max(worst, error)

export = ["compile", args.quantized, "--target", "neondot", "--rounding", "reference", "--output", args.output]
export += [f"--shape={spec.name}={list(x.shape)}" for spec, x in zip(quantized.inputs, inputs)]
sys.exit(subprocess.call([sys.executable, "-m", "strop", *export]))
