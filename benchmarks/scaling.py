"""How load time, run time and memory grow at ten times the nodes, the weights and the input size."""

from __future__ import annotations

import os
import tempfile
import time
from functools import partial

from support.measure import arguments, in_new_process, markdown, memory
from support.operator_cases import DENSE, weights
from tflite_models import graph, op, tensor

import strop
from strop.formats import tflite
from strop.tools.bench.timing import race
from strop.tools.inputs import seeded_inputs
from strop.tools.text import amount, duration


def network(layers: int = 4, channels: int = 32, rows: int = 32, classes: int = 8) -> bytes:
    """Residual convolutions, then a dense layer."""
    x = y = tensor("float32", (1, rows, 32, channels))
    nodes = []
    for _ in range(layers):
        operands = [y, weights(channels, 3, 3, channels) / layers, weights(channels) / layers]
        inner = op("CONV_2D", operands, tensor("float32"), fused_activation_function="RELU", **DENSE)
        nodes.append(y := op("ADD", [y, inner], tensor("float32")))
    y = op("FULLY_CONNECTED", [y, weights(classes, 32 * channels), None], tensor("float32"))
    return tflite.write(graph([x], [y], first=[value.producer for value in nodes]))


def measure(data: bytes, seconds: float) -> tuple[float, float, int]:
    """The time of a cold load, the time of a run, and the memory that they add to a process with strop imported."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["STROP_CACHE_DIR"] = cache
        strop.load(network(1, 3, 2))
        before, start = memory(), time.perf_counter()
        model = strop.load(data, threads=1)
        loaded = time.perf_counter() - start
        run = race({"run": partial(model.run, *seeded_inputs(model))}, seconds, 3)["run"]
        return loaded, run, max(1, memory(peak=True) - before)


if __name__ == "__main__":
    args = arguments(__doc__)
    rows = []
    for what, parameter, usual in (
        ("Nodes", "layers", 100),
        ("Weights", "classes", 4000),
        ("Input size", "rows", 1000),
    ):
        usual = 2 if args.quick else usual
        small, large = (
            in_new_process(measure, network(**{parameter: n}), 0 if args.quick else 0.5) for n in (usual, 10 * usual)
        )
        units = (duration, duration, partial(amount, unit="B"))
        rows.append([what, *(f"{show(a)} to {show(b)} ({b / a:.1f}x)" for show, a, b in zip(units, small, large))])
    print(markdown(["Ten times the", "Load time", "Run time", "Memory"], rows))
