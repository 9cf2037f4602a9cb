"""`precision=16` and `precision=8` on large float models: times, and errors against ONNX Runtime in float32."""

from __future__ import annotations

import os
import sys
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from statistics import geometric_mean

import numpy as np
from support.catalog import Benchmark, benchmarks, models_folder
from support.measure import arguments, in_new_process, markdown, selected
from support.transformer_files import exported, quantize

import strop
from strop.tools.bench import RIVALS
from strop.tools.bench.timing import race
from strop.tools.peers import PEERS, PeerError
from strop.tools.text import duration

LARGE = ("deeplabv3_257_f32", "hand_landmark_full_f16", "ppocr_v4_det", "ppocr_v4_rec", "minilm_f32", "resnet50_f32")
EXPORTED = ("vit_f32", "detr_f32", "whisper_f32", "distilbert_f32")
TRANSFORMERS = ("minilm_f32", *EXPORTED)


Result = tuple[dict[str, float], dict[str, float]]


def measure(model: Benchmark, seconds: float, target: str, without: str = "") -> Result:
    """Each contestant's time and relative error."""
    widths = (32, 16, 8) if model.name in TRANSFORMERS else (32, 16)
    own = {f"strop {bits}": strop.load(model.path, threads=1, precision=bits, target=target) for bits in widths}
    inputs, runs = model.inputs(own["strop 32"].inputs), {name: each.run for name, each in own.items()}
    peers = {name: (name, model.path, None) for name in RIVALS if name != without}
    if target == "host":
        peers["openvino default"] = ("openvino", model.path, "default")
    if 8 in widths:
        if not (path := models_folder() / model.path.name.replace("_f32", "_dynamic")).exists():
            quantize(model.path, path)
        peers["onnxruntime int8"] = ("onnxruntime", path, None)
    for label, (name, path, variant) in peers.items():
        try:
            runs[label] = PEERS[name].open(path, inputs, 1, variant)
        except PeerError:
            continue
    expected = runs["onnxruntime" if "onnxruntime" in runs else "litert"](*inputs)
    errors = {
        name: max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(run(*inputs), expected))
        for name, run in runs.items()
    }
    timed = [name for name in runs if target == "host" or name.startswith(("strop", "openvino"))]
    return race({name: partial(runs[name], *inputs) for name in timed}, seconds, 3), errors


def measure_on_avx2(model: Benchmark, seconds: float) -> Result:
    try:
        return in_new_process(measure, model, seconds, "avx2")
    except BrokenProcessPool:  # OpenVINO, held to AVX2, crashes on some models; a crash of strop's recurs here
        result = in_new_process(measure, model, seconds, "avx2", "openvino")
        print(f"\nOpenVINO crashed on {model.name}, which is left out on avx2")
        return result


def table(
    results: dict[str, Result], own: str, others: dict[str, tuple[str, ...]], errors_of: tuple[str, ...] = ()
) -> str:
    """`own` over the fastest of each group of `others`, with the errors of those that round too."""
    rounding = [own, *errors_of, *[names[0] for names in others.values() if names[0].endswith(("default", "int8"))]]
    rows, ratios = [], []
    for model, (times, errors) in results.items():
        if own in times and all(times.keys() & names for names in others.values()):
            ratios.append([min(times[n] for n in names if n in times) / times[own] for names in others.values()])
            cells = [*(f"{ratio:.2f}x" for ratio in ratios[-1]), *(f"{errors[name]:.1e}" for name in rounding)]
            rows.append([model, duration(times[own]), *cells])
    rows.append(
        ["Geometric mean", "", *(f"{geometric_mean(each):.2f}x" for each in zip(*ratios)), *[""] * len(rounding)]
    )
    return markdown(
        ["Model", own, *(f"Over {name}" for name in others), *(f"Error of {name}" for name in rounding)], rows
    )


if __name__ == "__main__":
    args = arguments(__doc__)
    makers = {name: partial(exported, name) for name in EXPORTED if not args.quick}
    makers = {name: lambda name=name: benchmarks(name)[0] for name in LARGE[4 * args.quick : 6 - args.quick]} | makers
    models, seconds = [make() for make in selected(args, makers).values()], 0 if args.quick else 0.5
    host = {model.name: in_new_process(measure, model, seconds, "host") for model in models}
    floats, default = {"float32 peers": RIVALS}, {"OpenVINO's default": ("openvino default",)}
    print(table(host, "strop 32", floats | default), table(host, "strop 16", floats | default), sep="\n\n")
    if any(name in TRANSFORMERS for name in host):
        print("", table(host, "strop 8", {"ONNX Runtime's int8": ("onnxruntime int8",)}), sep="\n")
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # the only peer that can be held to it is OpenVINO
    avx2 = {model.name: measure_on_avx2(model, seconds) for model in models}
    print("\nOn avx2:", table(avx2, "strop 32", {"OpenVINO": ("openvino",)}), sep="\n\n")
    print("", table(avx2, "strop 16", {"strop 32": ("strop 32",), "OpenVINO": ("openvino",)}), sep="\n")
    if any(name in TRANSFORMERS for name in avx2):
        print("", table(avx2, "strop 8", {"strop 16": ("strop 16",)}, errors_of=("onnxruntime int8",)), sep="\n")
    wrong = [name for results in (host, avx2) for name, (_, errors) in results.items() if not errors["strop 32"] < 1e-4]
    sys.exit(f"float32 results disagree: {wrong}" if wrong else 0)
