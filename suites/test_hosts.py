"""Other Pythons, which `.ci/hosts` makes in STROP_HOSTS_DIR: Windows' under Wine, Arm's under qemu, and 3.14t."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import catalog

ROOT = Path(__file__).parents[1]
NATIVE = ["tests/devices/native", "tests/simd/test_loading.py"]


def run(host, *arguments, **variables):
    python = sys.executable if host == "linux" else Path(os.environ["STROP_HOSTS_DIR"], host)
    variables = os.environ | {"STROP_MODELS_DIR": str(catalog.models_folder())} | variables
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "encoding": "utf-8", "errors": "replace"}
    done = subprocess.run([python, *map(str, arguments)], cwd=ROOT, env=variables, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_tests(host, *arguments):
    assert "skipped" not in run(host, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments).splitlines()[-1]


def info(host, **variables):
    return json.loads(run(host, "-m", "strop", "info", "--json", **variables))


@pytest.mark.parametrize(
    ("host", "stride", "models"),
    [("windows", 1, ["mobilenet_v2_224_int8", "minilm_f32"]), ("arm", 25, ["tiny_kws_int8"])],
)
def test_results_are_those_of_linux(tmp_path, host, stride, models):
    for benchmark in catalog.benchmarks(*models):
        assert benchmark.path.exists()  # which fetches it, as the other Python cannot
    for each in (host, "linux"):
        run(each, "suites/host_results.py", tmp_path / each, stride, *models)
    theirs, ours = (np.load(tmp_path / f"{each}.npz") for each in (host, "linux"))
    assert set(theirs) == set(ours) and len(ours) > 170 // stride
    # Windows runs the very same code. Floats on Arm have been compared with the stored outputs.
    exact = [name for name in ours if host == "windows" or ours[name].dtype.kind != "f"]
    assert [name for name in exact if theirs[name].tobytes() != ours[name].tobytes()] == []


def test_threads_and_calls_on_windows():
    assert info("windows")["target"] == info("linux")["target"]
    run_tests("windows", *NATIVE, "tests/system", *(f"tests/runtime/test_{name}.py" for name in ("threads", "limits")))


def test_the_cache_on_windows():
    """Tokenizers does not load under this Wine."""
    files = ["tests/storage/test_cache.py", "tests/storage/test_weights.py", "tests/runtime/test_warmed.py"]
    run_tests("windows", *files, "-k", "not decoder")


def test_the_command_line_on_windows():
    """The Typer that runs under Wine imports Rich, and there is no qemu for Arm's kernels."""
    stray_load = "tests/cli/test_kernels.py::test_a_load_just_outside_the_input_fails[1-scalar-u2]"
    run_tests("windows", "tests/cli/test_run.py", "tests/cli/test_outputs.py", stray_load, "-k", "not nothing_heavy")


@pytest.mark.parametrize(("cpu", "target"), [("cortex-a72", "neon"), ("neoverse-n1", "neondot")])
def test_arm_takes_its_features_from_the_system(cpu, target):
    facts = info("arm", QEMU_CPU=cpu)
    assert (facts["target"], facts["calls"]) == (target, "builtin")


def test_threads_on_arm():
    run_tests("arm", "tests/devices/native/test_pool.py", "tests/runtime/test_threads.py", "-k", "part or serial")


def test_threads_without_the_gil():
    facts = info("free")
    assert (facts["gil"], facts["calls"]) == (False, "builtin")
    run_tests("free", *NATIVE, "tests/runtime/test_threads.py")
