import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from decoder_folders import write_decoder
from numpy.testing import assert_array_equal
from onnx_models import parse
from runtime.models import WEIGHTS, count_compilations, dense, python, whole_numbers

import strop
from strop.cli import main
from strop.operators import primitives as p
from strop.runtime.warmed import COMMON, Build, suitable
from strop.simd import host, targets
from strop.storage import blobs

X, PLAIN = whole_numbers(256, 128), COMMON[host.architecture()]


@pytest.fixture
def path(monkeypatch):
    """A model's file, in a folder that other users can enter."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chmod(folder, 0o755)
        monkeypatch.setenv("STROP_CACHE_DIR", f"{folder}/cache")
        monkeypatch.setattr(blobs, "MAPPED", 1 << 15)
        (path := Path(folder, "model.tflite")).write_bytes(dense())
        yield path


def warm(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["warm", *map(str, arguments)])
    return stop.value.code


def test_compile_false_raises_until_the_cache_has_the_code(path, monkeypatch):
    with pytest.raises(strop.ModelError, match=r"model.tflite: compile=False.*strop warm"):
        strop.load(path, compile=False)
    assert warm(path, "--threads", 2, "--target", PLAIN) == 0
    compilations = count_compilations(monkeypatch)
    for options in ({"threads": 1}, {"threads": 5, "compile": False}, {"target": PLAIN}):
        assert_array_equal(strop.load(path.read_bytes(), **options).run(X)[0], X @ WEIGHTS)
    assert not compilations
    for options in ({"rounding": "micro"}, {"target": "scalar"}):
        with pytest.raises(strop.ModelError, match="compile=False"):
            strop.load(path, compile=False, **options)


def test_the_best_build_that_the_cpu_can_run_is_chosen(path, monkeypatch):
    with strop.warm(["scalar", PLAIN, "host"], [1, 4]):
        model = strop.load(path)
    store = model._compiled.store

    def best(threads):
        _, build, *_ = suitable(store.key, store.scope.model, type(model.options)(threads))
        return build.options.target, build.options.threads

    assert [best(threads) for threads in (1, 2, 64)] == [("host", 1), ("host", 4), ("host", 4)]
    monkeypatch.setattr(Build, "here", lambda options: Build(options, "another CPU"))
    monkeypatch.setattr(targets, "runs_here", lambda target: target.name in (PLAIN, "scalar"))
    assert best(3) == (PLAIN, 4)
    assert_array_equal(strop.load(path, compile=False).run(X)[0], X @ WEIGHTS)


@pytest.mark.linux
def test_a_cache_warmed_by_one_user_serves_another_if_that_is_root(path):
    """Only root can become another user; anyone else checks that the cache serves while it is read-only."""
    assert warm(path, "--threads", 4) == 0
    moved = path.with_name("image")
    shutil.copytree(path.with_name("cache"), moved, copy_function=shutil.copy)
    (moved / "warm").chmod(0o555)
    script = """
    from runtime.models import whole_numbers, WEIGHTS
    from strop.storage import blobs
    from strop.devices.native.bridge import bridge
    from strop.simd import llvm

    blobs.MAPPED, llvm.compile_object, x = 1 << 15, None, whole_numbers(256, 128)
    os.environ["STROP_CACHE_DIR"] = sys.argv[2]
    strop.load(sys.argv[1], threads=1, compile=False)  # imports what it needs while it may read anything
    if os.geteuid() == 0:
        os.setuid(65534)
    print(np.array_equal(strop.load(sys.argv[1], threads=2, compile=False).run(x)[0], x @ WEIGHTS))
    print(bridge().pool.workers)
    """
    assert python(script, path, moved).split() == ["True", "1"]
    (moved / "warm").chmod(0o777)
    python(script, path, moved, status=1)


def test_one_target_and_one_count_need_no_list(path):
    with strop.warm(PLAIN, 2):
        strop.load(path)
    assert_array_equal(strop.load(path, threads=1, compile=False).run(X)[0], X @ WEIGHTS)


def test_a_graph_is_known_by_its_contents(path, monkeypatch):
    def graph(weights=WEIGHTS, shift=1):
        return strop.trace(lambda x: x @ weights + shift, (("n", 128), np.float32))

    with strop.warm(PLAIN, 1):
        strop.load(graph())
    compilations = count_compilations(monkeypatch)
    assert_array_equal(strop.load(graph(WEIGHTS.copy("F"))).run(X)[0], X @ WEIGHTS + 1)
    assert not compilations
    for other in (graph(-WEIGHTS), graph(shift=2)):
        with pytest.raises(strop.ModelError, match="compile=False"):
            strop.load(other, compile=False)


def test_a_graph_that_is_written_to_is_not_stored_under_its_old_name(path):
    graph = strop.trace(lambda x: x @ WEIGHTS.copy(), (("n", 128), np.float32))
    (weights,) = [value.data for value in graph.values() if value.data is not None]
    model = strop.load(graph, cache=True)
    weights *= -1
    model.run(X[:0])  # which compiles again
    weights *= -1
    assert_array_equal(strop.load(graph, compile=False).run(X)[0], X @ WEIGHTS)
    with pytest.raises(strop.InputError, match="compile=False"):
        strop.load(graph, compile=False).run(X[:0])


def test_skip_padding_is_warmed_as_it_will_be_loaded(path):
    assert warm(path, "--threads", 1, "--target", "host", "--skip-padding") == 0
    assert_array_equal(strop.load(path, compile=False, skip_padding=True).run(X)[0], X @ WEIGHTS)


def test_every_size_is_warmed(path):
    strop.save(strop.trace(lambda x: x @ WEIGHTS, (("n", 128), np.float32)), path)
    assert warm(path, "--threads", 1, "--target", "host") == 0
    model = strop.load(path, compile=False)
    for rows in (1, 9):
        assert_array_equal(model.run(X[:rows])[0], X[:rows] @ WEIGHTS)


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--target", "rvv"], "architecture"), (["missing.onnx"], "missing.onnx")]
)
def test_mistakes(path, arguments, message, capsys):
    assert warm(*arguments, path) == 2
    assert message in capsys.readouterr().err


def test_a_decoder_s_folder(path):
    folder = write_decoder(path.parent)
    assert warm(folder, "--threads", 1, "--target", "host") == 0
    assert list(strop.generate(folder, [5, 6, 7], compile=False, max_tokens=3)) == list(
        strop.generate(folder, [5, 6, 7], device="reference", max_tokens=3)
    )


def test_inputs_that_decide_the_code(path, capsys):
    text = "(float[1,1,4] x, int64[1] axis) => (float[?,?] y) { y = Squeeze(x, axis) }"
    path.write_bytes(parse(text).SerializeToString())
    np.savez(sample := path.with_name("call.npz"), x=(x := np.ones((1, 1, 4), "f4")), axis=[1])
    assert warm(path, "--threads", 1) == 0 and "--input" in capsys.readouterr().err
    assert warm(path, "--threads", 1, "--input", sample) == 0
    model = strop.load(path, compile=False)
    assert_array_equal(model.run(x, [1])[0], x[0])
    with pytest.raises(strop.InputError, match="compile=False"):
        model.run(x, [0])


def test_what_cannot_be_stored_is_an_error(path):
    with strop.warm(), pytest.raises(strop.ModelError, match="cannot be cached"):
        strop.load(strop.trace(lambda x: p.host(lambda y: [y], [x], [x.type])[0], X))
    shutil.rmtree(path.with_name("cache"))
    path.with_name("cache").touch()
    assert warm(path) == 2
