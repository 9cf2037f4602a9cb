"""Large models: their files are copied to the cache, and their packed weights are mapped from it and shared."""

import gc
import os
import pickle
import shutil
import tempfile
import time
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import single
from runtime.models import count_compilations, empty_cache, python, whole_numbers

import strop
from strop import limits, system
from strop.formats import tflite
from strop.runtime.source import Source
from strop.storage import blobs, memory, originals
from strop.storage import cache as cache_module

W, X = whole_numbers(256, 192), whole_numbers(4, 256)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    return empty_cache(tmp_path, monkeypatch)


@pytest.fixture(params=["inside", "external"])
def path(request, tmp_path):
    (folder := tmp_path / "model").mkdir()
    save(folder / "m.onnx", W, request.param == "external")
    return folder / "m.onnx"


def save(path, weights, external):
    (path.parent / "weights").unlink(missing_ok=True)
    onnx.save(single("MatMul", [X], [weights]), path, save_as_external_data=external, location="weights")


def overwrite(blob, data):
    blob.chmod(0o600)
    blob.write_bytes(data)


def packs(*models):
    plans = [plan for model in models for plan in model.plans if not plan.needs]
    return {pack for plan in plans for stage in plan.stages for pack in stage.program.weights.packs}


def test_variants_and_models_share_equal_weights(path):
    models = [strop.load(path, threads=1), strop.load(path, threads=2), strop.load(path.parent / "m.onnx", threads=3)]
    assert len(packs(*models)) == 1
    for model in models:
        assert_array_equal(model.run(X)[0], X @ W)


def test_tied_weights_are_stored_once():
    model = strop.load(strop.trace(lambda x: x @ W + (x + 1) @ W.copy(), X))
    assert_array_equal(model.run(X)[0], (2 * X + 1) @ W)
    assert sum(pack.blob.data.size for pack in packs(model)) <= W.nbytes


@pytest.mark.parametrize("change", [lambda file: file.write_bytes(b""), lambda file: file.unlink()])
@pytest.mark.parametrize("warm", [False, True])
def test_a_model_outlives_its_files_and_the_cache(path, cache, change, warm):
    if warm:
        strop.load(path)
    model = strop.load(path)
    for file in path.parent.iterdir():
        change(file)
    shutil.rmtree(cache, ignore_errors=os.name == "nt")  # which keeps what is mapped
    results = [*model.run(X, tensors=["y0"]), *pickle.loads(pickle.dumps(model)).run(X)]
    assert_array_equal(results, [X @ W] * 3)


def test_a_file_that_is_rewritten_with_its_old_size_and_time_is_read_again(path):
    file = max(path.parent.iterdir(), key=lambda each: each.stat().st_size)
    status, data = file.stat(), file.read_bytes()
    time.sleep(0.06)  # from here on its digest is remembered
    strop.load(path)
    file.write_bytes(data.replace(W.tobytes(), (-W).tobytes()))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_array_equal(strop.load(path).run(X)[0], X @ -W)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:9999] + b"\x7f" * 9 + data[10008:], None]
)
def test_damaged_or_missing_weights_are_made_again(path, cache, damage, monkeypatch):
    strop.load(path)
    gc.collect()  # Windows lets nothing change a mapped file
    found = list(cache.glob("*/*.blob"))
    assert len(found) == 2
    for blob in found:
        overwrite(blob, damage(blob.read_bytes())) if damage else blob.unlink()
    compilations = count_compilations(monkeypatch)
    for _ in range(2):
        assert_array_equal(strop.load(path).run(X)[0], X @ W)
    assert len(compilations) == 1


def test_weights_that_were_cut_short_but_kept_their_time_are_made_again(path, cache):
    strop.load(path)
    gc.collect()
    for blob in cache.glob("*/*.blob"):
        status = blob.stat()
        overwrite(blob, blob.read_bytes()[: status.st_size // 2])
        os.utime(blob, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_array_equal(strop.load(path).run(X)[0], X @ W)


def test_files_that_the_system_describes_alike_are_told_apart(tmp_path, monkeypatch):
    """As in two images of a read-only file system."""
    for sign in (1, -1):
        save(tmp_path / f"{sign}.onnx", sign * W, external=False)
    time.sleep(0.06)
    status = (tmp_path / "1.onnx").stat()
    monkeypatch.setattr(
        os, "fstat", lambda fd, real=os.fstat: status if real(fd).st_size == status.st_size else real(fd)
    )
    for sign in (1, -1):
        assert_array_equal(strop.load(tmp_path / f"{sign}.onnx").run(X)[0], sign * X @ W)


def test_a_copy_of_the_cache_serves(path, cache, monkeypatch):
    strop.load(path)
    shutil.copytree(cache, cache.with_name("copy"), copy_function=shutil.copy)
    monkeypatch.setenv("STROP_CACHE_DIR", str(cache.with_name("copy")))
    assert_array_equal(strop.load(path, compile=False).run(X)[0], X @ W)


@pytest.mark.parametrize("obstacle", ["no folder", "too small"])
def test_weights_that_the_cache_cannot_take(path, cache, obstacle, monkeypatch):
    cache.touch() if obstacle == "no folder" else monkeypatch.setattr(limits, "max_cache_bytes", 50_000)
    assert_array_equal(strop.load(path).run(X)[0], X @ W)
    assert not list(cache.glob("*/*.blob"))


def test_constants_that_move_to_files_keep_their_values(monkeypatch):
    monkeypatch.setattr(memory, "RESIDENT", 1 << 19)
    monkeypatch.setattr(memory, "SPILL_FILE", 1 << 20)
    owners = [np.asarray(whole_numbers(301, 333, seed=seed), order="CF"[seed % 2]) for seed in range(6)]
    views = [view for owner in owners for view in (owner, owner.T, owner[::-1, 7:], owner[1:])]
    with memory.spilling(None):
        settled = [memory.settled(view) for view in views]
    assert [np.shares_memory(*pair) for pair in zip(views, settled)] == [True] * 4 + [False] * 20
    for view, copy in zip(views, settled):
        assert_array_equal(copy, view)


def test_variants_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(limits, "max_specialization_bytes", 2.5 * W.nbytes)
    node = onnx.helper.make_node
    nodes = [node("Squeeze", ["x", "axis"], ["row"]), node("Cast", ["axis"], ["a"], to=1)]
    nodes += [node("Add", ["w", "a"], ["v"]), node("Mul", ["v", "row"], ["y"])]
    inputs = [onnx.helper.make_tensor_value_info(*each) for each in [("x", 1, [1] * 7), ("axis", 7, [1])]]
    outputs, weights = [onnx.helper.make_empty_tensor_value_info("y")], [onnx.numpy_helper.from_array(W, "w")]
    model = strop.load(
        onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", inputs, outputs, weights)).SerializeToString()
    )
    made = weakref.WeakSet()
    for axis in range(7):
        assert_array_equal(model.run(np.ones([1] * 7, "f4"), [axis])[0].reshape(W.shape), W + axis)
        made |= packs(model)
    gc.collect()
    assert len(made) == 3


@pytest.mark.linux
def test_a_process_keeps_no_private_copy_of_the_weights(tmp_path):
    weights = whole_numbers(2048, 4096) + np.float32(0.001)
    (path := tmp_path / "model").write_bytes(tflite.write(strop.trace(lambda x: x @ weights, weights.T[:1])))
    script = """
    def private():
        return int(next(line for line in open("/proc/self/status") if line.startswith("RssAnon")).split()[1]) * 1024

    strop.load
    before = private()
    model = strop.load(sys.argv[1])
    model.run(np.ones((1, 2048)))
    print(private() - before)
    """
    python(script, path)
    assert int(python(script, path)) < weights.nbytes / 4


@pytest.mark.parametrize("place", [None, pytest.param("/dev/shm", marks=pytest.mark.linux)])
def test_edits_through_a_mapping_are_seen(place, tmp_path):
    """A write to a page that is already dirty moves none of the file's times."""
    weights = whole_numbers(256, 2048)  # large enough that the samples of its stamp leave gaps
    with tempfile.TemporaryDirectory(dir=place or tmp_path, ignore_cleanup_errors=True) as folder:
        save(path := Path(folder, "m.onnx"), weights, external=True)
        mapping = np.memmap(path.with_name("weights"), "f4", "r+", shape=weights.shape)
        for value in (5, 6, 7):
            mapping[1] = value
            time.sleep(0.06)
            assert_array_equal(strop.load(path).run(X)[0], X @ mapping)
        del mapping  # Windows cannot delete a mapped file


@pytest.mark.linux
def test_mapped_weights_are_read_only(path, cache):
    """`cp` over a mapped file would kill the process."""
    for _ in range(2):
        strop.load(path)
        for blob in cache.glob("*/*.blob"):
            assert blob.stat().st_mode & 0o777 == 0o400
            blob.chmod(0o600)  # as an archive that keeps no modes gives them back


def test_weights_that_were_not_on_the_disk_at_a_restart_are_checked(path, cache, monkeypatch):
    monkeypatch.setattr(system, "boot_id", lambda: "before")
    strop.load(path)
    gc.collect()
    for blob in cache.glob("*/*.blob"):
        status = blob.stat()
        overwrite(blob, bytes(status.st_size))
        os.utime(blob, ns=(status.st_atime_ns, status.st_mtime_ns))
    monkeypatch.setattr(system, "boot_id", lambda: "after")
    assert_array_equal(strop.load(path).run(X)[0], X @ W)


@pytest.mark.linux
def test_files_that_are_held_open_are_not_copied(path, cache):
    deleted, overwritten = (
        strop.load(Source.open(shutil.copytree(path.parent, cache.with_name(name)) / path.name, copied=False))
        for name in ("deleted", "overwritten")
    )
    assert len(list(cache.glob("*/*.blob"))) == 1
    shutil.rmtree(cache.with_name("deleted"))
    assert_array_equal([*deleted.run(X, tensors=["y0"]), *pickle.loads(pickle.dumps(deleted)).run(X)], [X @ W] * 3)
    for file in cache.with_name("overwritten").iterdir():
        file.write_bytes(b"")
    assert_array_equal(overwritten.run(X)[0], X @ W)
    with pytest.raises(strop.ModelError, match="overwritten since it was loaded"):
        pickle.dumps(overwritten)
    shutil.rmtree(cache)
    with pytest.raises(strop.ModelError, match="overwritten since it was loaded"):
        overwritten.run(X, tensors=["y0"])


def test_a_first_load_after_the_main_thread_has_ended(path):
    script = """
    import threading

    def load():
        threading.main_thread().join()
        from strop.storage import blobs
        blobs.MAPPED = blobs.CHUNK = 1 << 15
        print(strop.load(sys.argv[1]).run(np.ones((4, 256)))[0].sum())

    threading.Thread(target=load).start()
    """
    assert float(python(script, path)) == 4 * W.sum()


def test_a_digest_is_the_same_however_the_bytes_come(tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "CHUNK", 1 << 14)
    monkeypatch.setattr(system, "usable_cores", lambda: 3)
    (path := tmp_path / "file").write_bytes(data := W.tobytes()[:-5])
    found = [blobs.from_bytes(data), originals.read(path), originals.read(path, copied=False)]
    with cache_module.within(cache_module.Scope(weights=True)):
        found.append(originals.read(path))
    assert len({blob.digest for blob in found}) == 1 and all(blob.data.tobytes() == data for blob in found)
    assert blobs.from_bytes(data[:-1] + b"?").digest != found[0].digest


def test_packed_weights_come_before_the_copy_of_a_file(path, monkeypatch):
    """In a cache that has room for only one of them."""
    monkeypatch.setattr(limits, "max_cache_bytes", 1.5 * W.nbytes)
    weights = W + np.float32(2**-20)  # which no narrower type holds
    save(path, weights, external=False)
    strop.load(path)
    for _ in range(2):
        gc.collect()
        assert_allclose(strop.load(path, compile=False).run(X)[0], X @ weights, atol=1e-3)
