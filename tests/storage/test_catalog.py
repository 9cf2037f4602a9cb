"""The cache stays small, can be listed and cleared, and says what it does."""

import gc
import logging
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from commands import HOSTILE
from commands import strop as command
from numpy.testing import assert_array_equal
from runtime.models import empty_cache, python, whole_numbers

import strop
from strop import terminal
from strop.formats import tflite
from strop.storage import catalog

X = whole_numbers(4, 256)
LOAD = """
from storage.test_catalog import X, check, export
from strop.storage import blobs
blobs.MAPPED = 1 << 16
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    return empty_cache(tmp_path, monkeypatch)


def weights(version):
    return whole_numbers(256, 192, seed=version) + np.float32(2**-10)


def export(path, version):
    strop.save(strop.trace(lambda x: x @ weights(version), X), path)
    return path


def check(model, version):
    assert_array_equal(model.run(X)[0], X @ weights(version))


def listed(*arguments):
    return [entry for entry in command("cache", "--json", *arguments).json["entries"] if entry["id"]]


def test_a_path_s_new_version_replaces_its_old_one(tmp_path, cache):
    path = tmp_path / "m.tflite"
    models = [strop.load(export(path, version)) for version in range(4)]
    (entry,) = listed()
    assert entry["paths"] == [str(path)] and 2 < entry["bytes"] / weights(0).nbytes < 2.3
    assert os.name == "nt" or len(list(cache.glob("*/*.blob"))) == 2
    for version, model in enumerate(models):
        check(model, version)
    check(strop.load(path, compile=False), 3)


def test_a_version_stays_while_another_path_holds_it(tmp_path):
    latest, best = export(tmp_path / "latest.tflite", 0), export(tmp_path / "best.tflite", 0)
    strop.load(latest), strop.load(best), strop.load(export(latest, 1))
    check(strop.load(best, compile=False), 0)
    strop.load(export(best, 1))
    assert [entry["paths"] for entry in listed()] == [[str(best), str(latest)]]


def test_the_limit_is_a_share_of_the_free_disk(tmp_path, cache, monkeypatch):
    def usage(folder):
        return SimpleNamespace(free=4_000_000 - catalog.size(folder))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    for version in range(5):
        check(strop.load(export(tmp_path / f"{version}.tflite", version)), version)
    assert 600_000 < catalog.size(next(cache.iterdir())) <= 1_000_000
    check(strop.load(tmp_path / "4.tflite", compile=False), 4)


def test_listing_and_clearing(tmp_path, cache):
    assert command("cache").out.strip().endswith("holds 0 B") and command("cache", "--clear").status == 0
    (folder := tmp_path / "models").mkdir()
    odd = "b é.tflite" if os.name == "nt" else HOSTILE.replace("/", "") + "\n.tflite"
    paths = [export(folder / "a.tflite", 0), export(tmp_path / odd, 1)]
    model, _ = map(strop.load, paths)
    strop.load(tflite.write(strop.trace(lambda x: x @ weights(2), X)), cache=True)
    with strop.warm("host", 1):
        strop.load(export(tmp_path / "c.tflite", 3))
    assert {(*each["paths"], each["warmed"]) for each in listed()} == {
        (str(paths[0]), False), (str(paths[1]), False), (False,), (str(tmp_path / "c.tflite"), True)
    }  # fmt: skip
    assert "a.tflite" in (text := command("cache").out) and "\x1b" not in text
    assert command("cache", "--clear", "absent.onnx").status == 2

    if os.name == "nt":
        del model, _
    assert command("cache", "--clear", folder, "--json").json["freed"] > 2 * weights(0).nbytes
    assert command("cache", "--clear", listed(paths[1])[0]["id"][:8]).status == 0 and len(listed()) == 2
    assert "--warmed" in command("cache", "--clear").err and len(listed()) == 1
    assert command("cache", "--clear", "--warmed").status == 0
    assert not [path for path in cache.rglob("*") if path.is_file()]
    if os.name != "nt":
        check(model, 0)


def test_clearing_forgets_the_path_of_a_model_that_was_served_warm(tmp_path, cache):
    with strop.warm("host", 1):
        strop.load(path := export(tmp_path / "a.tflite", 0))
    check(strop.load(path, compile=False), 0)
    assert command("cache", "--clear", "--warmed").status == 0
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_clearing_a_model_keeps_what_another_shares(tmp_path):
    first, second = export(tmp_path / "a.tflite", 0), export(tmp_path / "a.circle", 0)
    strop.load(first), strop.load(second)
    assert command("cache", "--clear", first).status == 0
    gc.collect()
    check(strop.load(second, compile=False), 0)


def test_writers_that_replace_and_clear_each_other_s_models(tmp_path):
    script = """
from strop.storage import cache, catalog
path, own = sys.argv[1], int(sys.argv[2])
for step in range(25):
    model = strop.load(export(path, (own + step) % 4))
    assert any(np.array_equal(model.run(X)[0], X @ weights(version)) for version in range(4))
    if step % 8 == 2 * own:
        catalog.empty(cache.writable_folder())
"""
    start = LOAD + "from storage.test_catalog import weights"
    with ThreadPoolExecutor(3) as processes:
        list(processes.map(lambda own: python(start + script, tmp_path / "m.tflite", own), range(3)))
    check(strop.load(export(tmp_path / "m.tflite", 9)), 9)


@pytest.mark.linux
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_at_each_write(tmp_path, fault):
    """Of the file's copy, summary, notes, kernels, their index, pack and plan. The next load is right, and stores."""
    script = """
import errno, itertools, logging, shutil, signal
path, fault = export(sys.argv[1], 0), sys.argv[2]
logging.disable()
check(strop.load(path, cache=False), 0)
for moment in itertools.count():
    shutil.rmtree(os.environ["STROP_CACHE_DIR"], ignore_errors=True)
    if (child := os.fork()) == 0:
        writes, replace = itertools.count(), os.replace

        def faulty(*names):
            if next(writes) >= moment:
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, "No space left on device")
            replace(*names)

        os.replace = faulty
        check(strop.load(path), 0)
        os._exit(3 if next(writes) <= moment else 0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    check(strop.load(path), 0), check(strop.load(path, compile=False), 0)
    print(status)
    if status in (1, 3):
        break
"""
    *faulted, last = map(int, python(LOAD + script, tmp_path / "m.tflite", fault).split())
    assert last == 3 and len(faulted) >= 7 and set(faulted) == {-signal.SIGKILL if fault == "kill" else 0}


def test_compiling_is_logged_and_a_dead_cache_warns_once(tmp_path, cache, caplog):
    caplog.set_level(logging.INFO, "strop")
    path = export(tmp_path / "m.tflite", 0)
    strop.load(path), strop.load(path)
    assert caplog.messages == [f"Compiling {path}"]
    gc.collect()
    shutil.rmtree(cache)
    cache.touch()
    for _ in range(2):
        check(strop.load(path), 0)
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert str(cache) in warning and "STROP_CACHE_DIR" in warning


@pytest.mark.linux
@pytest.mark.parametrize(("is_terminal", "patience", "shown"), [(True, 0, True), (True, 99, False), (False, 0, False)])
def test_slow_work_shows_progress_only_on_a_terminal(is_terminal, patience, shown, monkeypatch):
    ours, theirs = os.openpty() if is_terminal else os.pipe()
    monkeypatch.setattr(terminal, "PATIENCE", patience)
    monkeypatch.setenv("TERM", "xterm")
    with open(theirs, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        with terminal.when_slow("Compiling [red]\x1b[2J"):
            while shown and not terminal._shown:
                os.sched_yield()
            assert sys.stderr is stream
        print("end", file=stream, flush=True)
        text = b""
        while b"end" not in text:
            text += os.read(ours, 9999)
    os.close(ours)
    assert (rb"Compiling [red]\x1b[2J" in text) == shown and b"\x1b[2J" not in text


def test_a_warmed_cache_serves_where_llvmlite_is_not_installed(tmp_path):
    with strop.warm():
        strop.load(path := export(tmp_path / "m.tflite", 0))
    np.savez(tmp_path / "call.npz", x=X, y=X @ weights(0))
    script = f"""
import sys
sys.modules["llvmlite"] = None
import numpy as np, strop, strop.cli, strop.storage.blobs
strop.storage.blobs.MAPPED, call = 1 << 16, np.load({str(tmp_path / "call.npz")!r})
print(np.array_equal(strop.load({str(path)!r}, threads=3).run(call["x"])[0], call["y"]))
try:
    strop.load({str(path)!r}, precision=16)
except strop.ModelError as error:
    print(error)
strop.cli.main(["info"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("True") and "needs llvmlite" in done.stdout and "not installed" in done.stdout
