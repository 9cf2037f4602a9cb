"""Find the layer at which a quantised model leaves its float original, and export it for Arm if there is none.

    cd examples/digits
    python ../find_bad_layer.py digits_float32.tflite digits_int8.tflite seven.png --mean 0 --std 255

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
from strop.tools.layers import activations
from strop.tools.outputs import real_values

parser = argparse.ArgumentParser(description="Compare a quantised model with its original, then export it.")
parser.add_argument("original", type=Path)
parser.add_argument("quantized", type=Path)
parser.add_argument("image", type=Path)
parser.add_argument("--mean", type=float, default=127.5)
parser.add_argument("--std", type=float, default=127.5)
parser.add_argument("--tolerance", type=float, default=0.1, help="the RMS error allowed, as a share of the signal")
parser.add_argument("--output", default="model.o")
args = parser.parse_args()


def layer_values(path):
    """The real numbers in each layer's result, by name."""
    model = strop.load(path, rounding="reference")
    inputs = InputReader(Scaling([args.mean], [args.std])).read(model, [args.image])
    values = activations(model.graph)
    arrays = model.run(*inputs, tensors=[value.name for value in values])[len(model.outputs) :]
    return {value.name: real_values(array, value.quantization) for value, array in zip(values, arrays)}


original = layer_values(args.original)
shared = {name: array for name, array in layer_values(args.quantized).items() if name in original}
if not shared:
    sys.exit("The models have no tensor names in common")
for name, array in shared.items():
    error = np.linalg.norm(array - original[name]) / (np.linalg.norm(original[name]) or 1)
    print(f"{error:7.2%}  {name}", flush=True)
    if error > args.tolerance:
        sys.exit(f"The quantised model goes wrong at {name!r}")

export = ["compile", args.quantized, "--target", "neondot", "--rounding", "reference", "--output", args.output]
sys.exit(subprocess.call([sys.executable, "-m", "strop", *export]))
