"""`strop quantize` against ONNX Runtime's quantiser, NNCF and ai-edge-quantizer, on the float image models.

Each is calibrated on 32 crops of photographs, and judged on 32 crops of other photographs in the format's own runtime.
The peers' files are kept in STROP_MODELS_DIR. STROP_QUANTIZERS_PYTHON names an interpreter that has the peers.
With the name `duration`, it only times ResNet-50 with 100 samples. `--quick` leaves out the full-integer files.
"""

from __future__ import annotations

import os
import runpy
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
from support import catalog, quantizer_peers
from support.measure import arguments, markdown, markdown_row, selected, stopwatch, timed

import strop
from strop import formats
from strop.ir import Graph, Value
from strop.tools.outputs import real_values, stored_values
from strop.tools.peers import PEERS
from strop.tools.verify import verify

MODELS = ("_f16", "deeplabv3", "mobilenet_v1_025", "pplcnet", "ppocr", "ultraface", "resnet50_f32")  # parts of names
RUNTIMES = {".onnx": PEERS["onnxruntime"], ".tflite": PEERS["litert"]}
SAMPLES = 32
MOST_SECONDS = 120
GAIN, ALLOWANCE = 3, 1.15  # in dB over the best peer, and of its size and time


def crops(benchmark: catalog.Benchmark, which: str, count: int = SAMPLES) -> list[np.ndarray]:
    (spec,) = formats.read(benchmark.path.read_bytes()).inputs
    shape = benchmark.shapes.get(spec.name, spec.shape)
    make = runpy.run_path(str(catalog.SHARED / "tools" / "photo_crops.py"))["crops"]
    if shape[1] == 3:
        return list(make(which, *shape[2:], count))
    return [np.ascontiguousarray(crop.transpose(0, 2, 3, 1)) for crop in make(which, *shape[1:3], count)]


def for_peers(path: Path, folder: Path) -> Path:
    """ai-edge-quantizer needs float32 weights and a signature."""
    if path.suffix != ".tflite":
        return path
    graph = formats.read(path.read_bytes())
    halves = {node.output: node.inputs[0].data for node in graph.nodes if node.op == "tflite.DEQUANTIZE"}
    wide = {x: Value(x.type, x.name, data.astype(np.float32)) for x, data in halves.items()}
    kept = [node for node in graph.nodes if node.output not in wide]
    nodes = [replace(node, inputs=[wide.get(x, x) for x in node.inputs]) for node in kept]
    plain = Graph(graph.inputs, graph.outputs, nodes)
    strop.save(replace(plain, entries={"serving_default": plain}), folder / path.name)
    return folder / path.name


def files_folder() -> Path:
    folder = catalog.models_folder() / "quantizers"
    folder.mkdir(exist_ok=True)
    return folder


def peer_files(benchmark: catalog.Benchmark) -> dict[str, Path]:
    """Those that the peers can make. A peer that fails leaves its message instead, and is not tried again."""
    folder, suffix = files_folder(), benchmark.path.suffix
    paths = {peer: folder / f"{benchmark.name}.{peer}{suffix}" for peer in quantizer_peers.PEERS[suffix]}
    for peer, path in paths.items():
        if path.exists() or path.with_suffix(".failed").exists():
            continue
        with tempfile.TemporaryDirectory() as scratch:
            np.save(samples := Path(scratch, "samples.npy"), crops(benchmark, "calibration"))
            python = os.environ.get("STROP_QUANTIZERS_PYTHON", sys.executable)
            command = [python, quantizer_peers.__file__, peer, for_peers(benchmark.path, Path(scratch)), samples, path]
            done = subprocess.run(command, capture_output=True, text=True)
        if "ModuleNotFoundError" in done.stderr:
            sys.exit(f"{python} lacks {peer}: set STROP_QUANTIZERS_PYTHON")
        if done.returncode:
            path.with_suffix(".failed").write_text(done.stderr)
    return {peer: path for peer, path in paths.items() if path.exists()}


@dataclass
class Result:
    """`decibels` is the mean over the outputs, and `call` runs the file once."""

    decibels: float
    size: int
    call: partial


def results_of(path: Path, samples: list[np.ndarray], exact: bool = False) -> tuple[list[np.ndarray], partial]:
    """Each output's real values on all the samples, and a call to time.

    With `exact`, ONNX Runtime's values are those of a CPU with VNNI, where its sums do not saturate.
    """
    graph = formats.read(path.read_bytes())
    stored = [stored_values(sample, graph.inputs[0]) for sample in samples]
    run = RUNTIMES[path.suffix].open(path, stored[:1])
    is_guarded = exact and path.suffix == ".onnx"
    judged = RUNTIMES[".onnx"].open(path, stored[:1], variant="ORT_ENABLE_ALL") if is_guarded else run
    outputs = zip(graph.outputs, zip(*map(judged, stored)))
    return [real_values(np.stack(arrays), spec.quantization) for spec, arrays in outputs], partial(run, stored[0])


def judge(path: Path, samples: list[np.ndarray], wanted: list[np.ndarray], exact: bool = False) -> Result:
    found, call = results_of(path, samples, exact)
    ratios = [np.square(b, dtype=float).sum() / np.square(a - b, dtype=float).sum() for a, b in zip(found, wanted)]
    return Result(float(np.mean(10 * np.log10(ratios))), path.stat().st_size, call)


def full_integer(benchmark: catalog.Benchmark, samples: list[np.ndarray], wanted: list[np.ndarray]) -> str:
    """The dB of a --full-integer TFLite file, if TFLite Micro runs it and gives strop's bytes, or else the reason."""
    path = own_file(benchmark, ".micro.tflite")
    try:
        strop.quantize(
            benchmark.path, path, crops(benchmark, "calibration"), full_integer=True, shapes=benchmark.shapes
        )
        verdict = verify(path, [samples[:1]], rounding="micro")
    except strop.StropError as error:
        return str(error).removeprefix(f"{benchmark.path}: ")
    return f"{judge(path, samples, wanted).decibels:.1f}" if verdict.passed else verdict.message


def own_file(benchmark: catalog.Benchmark, suffix: str) -> Path:
    return files_folder() / f"{benchmark.name}.strop{suffix}"


def time_resnet() -> None:
    (resnet,) = catalog.benchmarks("resnet50_f32")
    seconds = stopwatch(strop.quantize, resnet.path, own_file(resnet, ".100.onnx"), crops(resnet, "calibration", 100))
    print(f"ResNet-50 with 100 samples takes {seconds:.0f} s: {'passed' if seconds < MOST_SECONDS else 'failed'}.")
    sys.exit(seconds >= MOST_SECONDS)


def main() -> None:
    args = arguments(__doc__)
    if args.names == ["duration"]:
        time_resnet()
    heads = ["Model", "Best peer", "Its dB", "strop's dB", "Gain", "Size over the peer's", "Time over the peer's"]
    print(markdown([*heads, "Seconds to quantise", "Verifies", "Full integer, in dB"], []))
    rows = []
    for name, benchmark in selected(args, {each.name: each for each in catalog.benchmarks(*MODELS)}).items():
        samples, path = crops(benchmark, "test"), own_file(benchmark, benchmark.path.suffix)
        wanted, _ = results_of(benchmark.path, samples)
        peers = {peer: judge(file, samples, wanted, exact=True) for peer, file in peer_files(benchmark).items()}
        peer = max(peers, key=lambda each: peers[each].decibels)
        seconds = stopwatch(strop.quantize, benchmark.path, path, crops(benchmark, "calibration"))
        calls = [[sample] for sample in samples[:4]]  # on one, the spread of the runtime's own paths is a poor estimate
        ours, best, verifies = judge(path, samples, wanted), peers[peer], verify(path, calls).passed
        our_time, its_time = timed(args, {"strop": ours.call, "peer": best.call})
        rows.append((ours.decibels - best.decibels, ours.size / best.size, our_time / its_time, verifies))
        cells = [f"{figure:.1f}" for figure in (best.decibels, ours.decibels, rows[-1][0])]
        cells += [f"{rows[-1][1]:.2f}", f"{rows[-1][2]:.2f}", f"{seconds:.0f}", "yes" if verifies else "no"]
        cells.append("" if args.quick else full_integer(benchmark, samples, wanted))
        print(markdown_row([name, peer, *cells]), flush=True)
    gains, sizes, times, verified = zip(*rows)
    passed = mean(gains) >= GAIN and min(gains) >= 0 and max(*sizes, *times) <= ALLOWANCE and all(verified)
    print(f"\nThe gain is {mean(gains):.1f} dB in the mean and {min(gains):.1f} at least.", end=" ")
    print(f"At most, size is {max(sizes):.2f} and time {max(times):.2f}: {'passed' if passed else 'failed'}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
