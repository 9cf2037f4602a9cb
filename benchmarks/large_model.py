"""The memory and the load time of a 1 GB model, as shares of its size: cold, warm, and beside another process."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper
from support.measure import arguments, markdown

from strop.tools.text import duration

WIDTH = 2048
PROCESS = """
import json, re, sys, time
import numpy as np

def read(file, *keys):
    text = open(f"/proc/self/{file}").read()
    return sum(1024 * int(re.search(rf"{key}:\\s*(\\d+)", text)[1]) for key in keys)

start, x = time.perf_counter(), np.ones((1, 4, int(sys.argv[3])), np.float32)
if sys.argv[1] == "strop":
    import strop
    model, inputs = strop.load(sys.argv[2]), [x]
else:
    import onnxruntime
    model, inputs = onnxruntime.InferenceSession(sys.argv[2]), [None, {"t0": x}]
loaded, peak = time.perf_counter() - start, read("status", "VmHWM")
model.run(*inputs)
own = read("smaps_rollup", "Private_Clean", "Private_Dirty")
print(json.dumps([loaded, time.perf_counter() - start, peak, read("status", "VmHWM"), own]), flush=True)
sys.stdin.read()
"""


def write_model(folder: Path, layers: int) -> int:
    """Dense layers with external data, and the size of that."""
    matrix = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / 45
    nodes, weights = [], []
    with open(folder / "model.data", "wb") as data:
        for i in range(layers):
            weights.append(TensorProto(name=f"w{i}", data_type=1, dims=matrix.shape, data_location=1))
            for key, value in {"location": "model.data", "offset": data.tell(), "length": matrix.nbytes}.items():
                weights[-1].external_data.add(key=key, value=str(value))
            data.write(np.roll(matrix, i))
            nodes.append(helper.make_node("MatMul", [f"t{i}", f"w{i}"], [f"m{i}"]))
            nodes.append(helper.make_node("Tanh", [f"m{i}"], [f"t{i + 1}"]))
    x, y = (helper.make_tensor_value_info(f"t{i}", 1, ["batch", "length", WIDTH]) for i in (0, layers))
    graph = helper.make_graph(nodes, "large", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return layers * matrix.nbytes


def start(runtime: str, folder: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", PROCESS, runtime, str(folder / "model.onnx"), str(WIDTH)]
    environment = os.environ | {"STROP_CACHE_DIR": str(folder / "cache")}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def row(name: str, process: subprocess.Popen[bytes], size: int) -> list[str]:
    loaded, answered, *memory = json.loads(process.stdout.readline())
    return [name, duration(loaded), duration(answered), *(f"{each / size:.2f}" for each in memory)]


if __name__ == "__main__":
    args = arguments(__doc__)
    with tempfile.TemporaryDirectory() as name:
        size, rows = write_model(folder := Path(name), 1 if args.quick else 60), []
        for case, runtime in (("ONNX Runtime", "onnxruntime"), ("Cold", "strop")):
            with start(runtime, folder) as process:
                rows.append(row(case, process, size))
        with start("strop", folder) as first:
            rows.append(row("Warm", first, size))
            with start("strop", folder) as second:
                rows.append(row("A second process", second, size))
    print(markdown(["Case", "Load", "First result", "Peak at load", "Peak after a call", "Unshared"], rows))
