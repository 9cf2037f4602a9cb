"""Seconds from `import strop` to the first result of a large model, with an empty cache.

To compare with another version, put its `src` first in PYTHONPATH for a second run.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from decoder_files import decoder_folder
from huggingface_hub import hf_hub_download

FIRST_RESULT = """
import sys, time
start = time.perf_counter()
import numpy as np, strop
model = strop.load(sys.argv[1])
given = {"input": np.arange(50)[None] % 40, "input_lengths": [50], "scales": [0.667, 1, 0.8]}
given |= dict.fromkeys(["input_ids", "attention_mask", "position_ids"], np.ones((1, 8), int))
no_past = np.zeros((1, 3, 0, 64))
model.run({spec.name: np.asarray(given.get(spec.name, no_past), spec.dtype) for spec in model.inputs})
print(time.perf_counter() - start, time.process_time())
"""
MODELS = {
    "piper": lambda: hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "smollm2-float": lambda: decoder_folder("float") / "model.onnx",
    "smollm2-nbits": lambda: decoder_folder("nbits") / "model.onnx",
}


def first_result(path: str | Path) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", FIRST_RESULT, path]
        return list(map(float, subprocess.check_output(command, env=os.environ | {"STROP_CACHE_DIR": cache}).split()))


if __name__ == "__main__":
    # pip leaves Python's bytecode compiled; an editable or uv install may not, so a first run writes it.
    bytecode = tempfile.TemporaryDirectory()
    os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=bytecode.name)
    first_result(MODELS["piper"]())
    print("| Model | Cold first result | Processor time |\n| --- | --: | --: |")
    for name in sys.argv[1:] or MODELS:
        print("| {} | {:.1f} s | {:.1f} s |".format(name, *first_result(MODELS[name]())), flush=True)
