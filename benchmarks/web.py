"""`wasmrelaxed` exports beside LiteRT.js and onnxruntime-web under Node, on one thread, and the size of each export.

STROP_NODE_DIR is a folder where npm has installed @litertjs/core and onnxruntime-web, and whose `bin` has Node 24.
"""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import geometric_mean

from support.catalog import SHARED, benchmarks
from support.measure import arguments, markdown

import strop

MODELS = ("mobilenet_v2_224_int8", "blazeface", "hand_landmark", "ultraface", "minilm_f32", "minilm_int8")
CODE_SECTION = 10


def code_bytes(module: bytes) -> int:
    """The bytes of code in a WebAssembly module.

    Each section of a module is a number, a length in groups of 7 bits, and that many bytes.
    """
    position = 8
    while True:
        section, length, shift, more = module[position], 0, 0, True
        while more:
            position += 1
            length, shift, more = length | (module[position] & 127) << shift, shift + 7, module[position] > 127
        if section == CODE_SECTION:
            return length
        position += 1 + length


if __name__ == "__main__":
    tools, rows, ratios = Path(os.environ["STROP_NODE_DIR"]), [], []
    for benchmark in benchmarks(*arguments(__doc__).names or MODELS):
        with tempfile.TemporaryDirectory() as folder:
            export = strop.compile(
                benchmark.path, Path(folder, "m.wasm"), target="wasmrelaxed", shapes=benchmark.shapes
            )
            command = [tools / "bin/node", SHARED / "tools/wasm_race.mjs", export.header, benchmark.path]
            result = json.loads(
                subprocess.run(command, cwd=tools, capture_output=True, check=True).stdout.splitlines()[-1]
            )
            module = export.code.read_bytes()
        ratios.append(result["peer"] / result["strop"])
        code = code_bytes(module)
        times = [f"{result['strop']:.2f}", f"{result['peer']:.2f}", f"{ratios[-1]:.2f}x", f"{result['error']:.0e}"]
        rows.append(
            [benchmark.name, *times, f"{(len(module) - code) / benchmark.path.stat().st_size:.2f}x", code >> 10]
        )
    heads = ["Model", "strop, ms", "Peer, ms", "Speed-up", "Difference", "Data over model file", "Code, KiB"]
    print(markdown(heads, [*rows, ["Geometric mean", "", "", f"{geometric_mean(ratios):.2f}x", "", "", ""]]))
