"""A wheel and a git URL each install outside the checkout, and run a model with nothing else on the PATH."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import INT8, SEVEN
from onnx_models import single

ROOT = Path(__file__).parents[1]
PYTHONS = {"oldest": sys.executable, "newest": os.environ.get("STROP_NEWEST_PYTHON", "python3.15")}


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_is_pure_python_and_typed(wheel):
    assert wheel.name.endswith("py3-none-any.whl") and "strop/py.typed" in zipfile.ZipFile(wheel).namelist()


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_and_run(wheel, tmp_path, source, python):
    venv = tmp_path / "venv"
    uv("venv", "--no-python-downloads", "--python", PYTHONS[python], venv)
    package = wheel if source == "wheel" else f"strop @ git+{ROOT.as_uri()}"
    uv("pip", "install", "--python", venv, package)
    bare = {"PATH": str(venv / "bin"), "HOME": str(tmp_path)}

    def strop(*arguments):
        return subprocess.check_output([venv / "bin/strop", *arguments], env=bare, cwd=tmp_path, text=True)

    assert strop("run", INT8, SEVEN).splitlines()[1].endswith("class 7")
    assert "agrees with the reference device" in strop("verify", INT8, "--html", "a.html", "--against", "reference")
    onnx.save(single("Relu", [x := np.float32([-1, 2])]), tmp_path / "a.onnx")
    np.save(tmp_path / "x.npy", x)
    assert "agrees" in strop("verify", "a.onnx", "--input", "x.npy", "--against", "reference")  # with no onnx package
    assert "litert is not installed" in strop("bench", INT8, "--seconds", "0")
