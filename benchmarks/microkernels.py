"""Leaky ReLU and reduce-max as one-operator models, against NumPy and LiteRT, and as a share of the bandwidth."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from support.measure import arguments, markdown, selected, timed
from support.operator_cases import build, op, tensor

import strop
from strop.runtime.peaks import memory_rate
from strop.tools.peers import PEERS
from strop.tools.text import amount, duration

SIZES = {"4 KB": 4 << 10, "256 KB": 256 << 10, "16 MB": 16 << 20}
SLOPE = np.float32(0.1)


# The TFLite operator, the quickest way in NumPy, and whether it stores as much as it loads.
# LiteRT hands a node to XNNPACK only if the file declares its result's shape.
OPERATORS = {
    "leaky ReLU": (
        lambda x: op("LEAKY_RELU", [x], tensor("float32", x.shape), alpha=float(SLOPE)),
        lambda x: np.maximum(scaled := x * SLOPE, x, out=scaled),
        True,
    ),
    "reduce-max": (lambda x: op("REDUCE_MAX", [x, [1]], tensor("float32", [1])), np.maximum.reduce, False),
}
CASES = {f"{name}, {label}": (size, *rest) for name, rest in OPERATORS.items() for label, size in SIZES.items()}

if __name__ == "__main__":
    args, rows = arguments(__doc__), []
    for name, (size, operator, in_numpy, stores) in selected(args, CASES).items():
        x = np.random.default_rng(0).standard_normal((1, size // 4), np.float32)
        source = tensor("float32", x.shape)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.tflite")
            path.write_bytes(build([source], [operator(source)]))
            model, litert = strop.load(path, threads=1), PEERS["litert"].open(path, [x])
        for results in (model.run(x), litert(x)):
            np.testing.assert_array_equal(results[0][0], in_numpy(x[0]))
        contestants = {"strop": partial(model.run, x), "NumPy": partial(in_numpy, x[0]), "LiteRT": partial(litert, x)}
        times, bandwidth = timed(args, contestants), memory_rate(size, stores)
        share = (1 + stores) * size / times[0] / bandwidth
        rows.append(
            [name, *map(duration, times), f"{min(times[1:]) / times[0]:.2f}x", amount(bandwidth, "B/s"), f"{share:.0%}"]
        )
    print(markdown(["Case", "strop", "NumPy", "LiteRT", "Speed-up", "Bandwidth", "Share"], rows))
