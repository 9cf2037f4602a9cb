"""200 requests of random shapes against ONNX Runtime, on one thread: total time, and memory."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from support.catalog import benchmarks
from support.measure import arguments, in_new_process, markdown, memory, selected, stopwatch

import strop
from strop.tools.peers import PEERS
from strop.tools.text import amount, duration


def sentences(rng: np.random.Generator) -> list[np.ndarray]:
    tokens = rng.integers(1000, 20000, (rng.integers(1, 9), rng.integers(4, 257)))
    return [tokens, np.ones_like(tokens), np.zeros_like(tokens)]


def text_line(rng: np.random.Generator) -> list[np.ndarray]:
    return [rng.uniform(-1, 1, (1, 3, 48, rng.integers(32, 1024))).astype(np.float32)]


REQUESTS = {"minilm_f32": sentences, "minilm_int8": sentences, "ppocr_v4_rec": text_line}


def serve(runtime: str, name: str, path: Path, count: int) -> list[str]:
    rng = np.random.default_rng(0)
    run = strop.load(path, threads=1).run if runtime == "strop" else PEERS[runtime].open(path, [])
    seconds, resident = 0.0, []
    for _ in range(count):
        seconds += stopwatch(run, *REQUESTS[name](rng))
        resident.append(memory())
    return [duration(seconds), *(amount(size, "B") for size in (resident[count // 2], resident[-1], memory(peak=True)))]


if __name__ == "__main__":
    args = arguments(__doc__)
    rows = [
        [model.name, runtime, *in_new_process(serve, runtime, model.name, model.path, 2 if args.quick else 200)]
        for name in selected(args, REQUESTS)
        for model in benchmarks(name)
        for runtime in ("strop", "onnxruntime")
    ]
    print(markdown(["Model", "Runtime", "All requests", "Memory halfway", "At the end", "Peak"], rows))
