"""Count the instructions that one run of a model executes under qemu. They are counts, not cycles.

python benchmarks/instructions.py          # the tables in docs/targets.md
python benchmarks/instructions.py m55 kws  # those whose names contain one of these
"""

from __future__ import annotations

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from support.catalog import benchmarks
from support.measure import arguments, markdown

import strop
from strop.devices.emulated import EmulatedDevice
from strop.devices.protocol import State
from strop.ir.facts import Facts
from strop.passes.decompose import decompose
from strop.simd.targets import find_target

CORES = {"m4": "thumbv7em-none-eabi:cortex-m4", "m55": "thumbv8.1m.main-none-eabi:cortex-m55"}
# CMSIS-NN's instructions on each core (99f736a6, gcc 12 -Ofast), and TensorFlow Lite Micro's bytes of RAM.
TINY = {
    "tiny_kws_int8": {"m4": 7.84e6, "m55": 1.78e6, "ram": 24.3e3},
    "tiny_vww_int8": {"m4": 24.7e6, "m55": 6.42e6, "ram": 103.7e3},
    "tiny_resnet8_int8": {"m4": 29.9e6, "m55": 4.81e6, "ram": 56.0e3},
    "tiny_ad_int8": {"m4": 0.580e6, "m55": 0.147e6, "ram": 4.0e3},
}
LARGER = ("neon32", "neon", "neondot", "neoni8mm")


def executed(name: str, target: str, rounding: str = "fast") -> tuple[Counter[str], int]:
    """The instructions in each function, and the bytes of the arena, inputs and outputs. It checks the results."""
    (benchmark,) = benchmarks(name)
    host = strop.load(benchmark.path, rounding=rounding, threads=1)
    graph = decompose(host.graph, rounding, Facts(host.graph.usual)).graph
    shapes = {spec.name: value.shape for spec, value in zip(host.inputs, graph.inputs)}
    inputs = replace(benchmark, shapes=shapes).inputs(host.inputs)
    program = EmulatedDevice(find_target(target)).compile(graph)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        program.emulator = replace(program.emulator, options=("-d", "op,exec,nochain", "-D", str(log)))
        outputs = program.run(inputs, {}, State())
        counts = _count(log)
    for got, want in zip(outputs, host.run(*inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.ptp(want) if want.dtype.kind == "f" else 0)
    return counts, program.interface.arena_bytes({}) + sum(x.nbytes for x in inputs + outputs)


def _count(log: Path) -> Counter[str]:
    """qemu lists a block's instructions when it translates it, and then has a line for each time that it runs."""
    lengths, runs, translated = {}, Counter[bytes](), 0
    with log.open("rb") as lines:
        for line in lines:
            if line.startswith(b"Trace"):
                runs[line] += 1
                if translated:
                    lengths[line], translated = translated, 0
            else:
                translated += line.startswith(b" ---- ")
    counts = Counter[str]()
    for line, count in runs.items():
        counts[line.rpartition(b"]")[2].strip().decode()] += count * lengths[line]
    return counts


def microcontroller_table(core: str, models: list[str]) -> str:
    rows, ratios = [], []
    for name in models:
        (counts, ram), peer = executed(name, CORES[core], "micro"), TINY[name]
        ratios.append(peer[core] / counts.total())
        millions = [f"{each / 1e6:.3g}" for each in (counts.total(), peer[core])]
        rows.append([name, *millions, f"{ratios[-1]:.2f}x", f"{ram / 1e3:.1f}", f"{peer['ram'] / 1e3:.1f}"])
    heads = [f"Cortex-{core.upper()}", "Millions", "CMSIS-NN", "Ratio", "RAM, kB", "TFLite Micro"]
    return markdown(heads, [*rows, ["Geometric mean", "", "", f"{geometric_mean(ratios):.2f}x", "", ""]])


def mobilenet_table(targets: list[str]) -> str:
    millions = [f"{executed('mobilenet_v2_224_int8', target)[0].total() / 1e6:.1f}" for target in targets]
    return markdown(["Int8 MobileNetV2", *[f"`{target}`" for target in targets]], [["Millions", *millions]])


if __name__ == "__main__":
    names = arguments(__doc__).names
    models = [model for model in TINY if any(name in model for name in names)] or list(TINY)
    for core in (core for core in CORES if core in names or not names):
        print(microcontroller_table(core, models), end="\n\n")
    if targets := [target for target in LARGER if target in names or not names]:
        print(mobilenet_table(targets))
