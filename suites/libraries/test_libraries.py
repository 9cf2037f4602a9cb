"""With only `install()` added, libraries give the results that they give on ONNX Runtime and LiteRT."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data

SCRIPTS = Path(__file__).with_name("library_scripts.py")


def assert_agree(got, expected):
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_agree(*pair)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4 * np.ptp(expected), strict=True)
    else:
        np.testing.assert_equal(got, expected)


# Scripts share a process, since most of their time goes on importing.
@pytest.mark.parametrize(
    ("scripts", "models"),
    [
        ("classification causal_lm seq2seq speech sentences onnx_program", "classifier llama t5 whisper encoder"),
        ("nudenet birdnet", ""),
    ],
    ids=["torch", "packaged"],
)
def test_the_usual_results(scripts, models, tmp_path):
    for name in models.split():
        import tiny_models

        tiny_models.export(name, tmp_path / name)
    shutil.copy(get_sample_data("grace_hopper.jpg", asfileobj=False), tmp_path / "portrait.jpg")
    for runtime in ("theirs", "strop"):
        command = [sys.executable, SCRIPTS, runtime, tmp_path, *scripts.split()]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    for name in scripts.split():
        assert_agree(*[pickle.loads((tmp_path / f"{name}.{runtime}").read_bytes()) for runtime in ("strop", "theirs")])
