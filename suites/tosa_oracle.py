"""tosa-tools as an oracle. It pins an old NumPy, so it runs in the Python that STROP_TOSA_PYTHON names."""

import json
import os
import pickle
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

PYTHON = Path(os.environ["STROP_TOSA_PYTHON"])
RUNNER = """
import pickle, sys, numpy as np
from tosa_tools import tosa_reference_model as reference

results = []
for program, inputs in pickle.load(sys.stdin.buffer):
    arrays = [np.frombuffer(data, dtype).reshape(shape) for dtype, shape, data in inputs]
    outputs, status = reference.run(program, arrays)
    results.append([x.tobytes() for x in outputs] if status.name == "TOSA_VALID" else None)
pickle.dump(results, open(sys.argv[1], "wb"))
"""


def tool(name, *arguments, **options):
    done = subprocess.run([PYTHON.with_name(name), *arguments], capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    return done.stdout


def validate(text):
    """Verify MLIR text, and check it against the specification's profiles and extensions."""
    extensions = "int16,int4,bf16,fp8e4m3,fp8e5m2,fft,variable,controlflow,doubleround,inexactround,dynamic"
    target = f"--tosa-attach-target=level=none profiles=pro_int,pro_fp extensions={extensions}"
    return tool("tosa-opt", target, "--tosa-validate", "--split-input-file", input=text)


def run_reference(jobs, folder):
    """For each (flatbuffer, inputs), the reference model's outputs as bytes, or `None` if it finds the run invalid."""
    sent = [(program, [(f"u{x.itemsize}", x.shape, x.tobytes()) for x in inputs]) for program, inputs in jobs]
    tool(PYTHON.name, "-c", RUNNER, folder / "results", input=pickle.dumps(sent))
    return pickle.loads((folder / "results").read_bytes())


@cache
def package_folder():
    return Path(tool(PYTHON.name, "-c", "import tosa_tools; print(*tosa_tools.__path__, end='')").decode())


def run_generated(folder, file="test.tosa"):
    """The outputs as bytes for a test that the generator wrote, or `None` if the run is invalid."""
    # The reference model itself starts faster than its launcher and, unlike its bindings, has int48.
    program = package_folder() / "bin" / "tosa_reference_model"
    command = [program, "--test_desc", folder / "desc.json", "--tosa_file", file, "--tosa_level", "NONE"]
    if subprocess.run(command, capture_output=True).returncode:
        return None
    return [np.load(folder / name).tobytes() for name in json.loads((folder / "desc.json").read_text())["ofm_file"]]
