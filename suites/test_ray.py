"""`strop run --ray` on a real local cluster."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from commands import INT8, strop

CLUSTER = """
import ray, sys
cluster = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cluster(tmp_path_factory):
    """The environment that reaches it. It listens on loopback only and reports nothing."""
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the clouds' metadata services where it runs, even with usage reporting off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    env = os.environ | {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True
    ) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield env | {"RAY_ADDRESS": address}


def test_ray_gives_the_serial_results(cluster, tmp_path):
    (folder := tmp_path / "inputs").mkdir()
    for i, x in enumerate(np.random.default_rng(0).integers(-128, 128, (12, 1, 16, 16, 1), np.int8)):
        np.save(folder / f"{i} é.npy", x)
    (folder / "bad.png").write_text("not an image")
    serial = strop("run", INT8, folder, "--json", "-o", tmp_path / "serial")
    command = [sys.executable, "-m", "strop", "run", INT8, folder, "--json", "-o", "spread", "--ray"]
    spread = subprocess.run(command, env=cluster, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert spread.returncode == 2 and "1 of 13 files" in spread.stderr, spread.stderr
    assert sorted(spread.stdout.splitlines()) == sorted(serial.out.splitlines())
    for name in (row["file"] for row in map(json.loads, serial.out.splitlines()) if "outputs" in row):
        ours, theirs = (np.load(tmp_path / side / f"{name}.npz")["digit"] for side in ("spread", "serial"))
        np.testing.assert_array_equal(ours, theirs)
