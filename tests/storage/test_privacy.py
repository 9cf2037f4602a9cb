"""What reaches the disk: whose weights the cache may hold, and where."""

import gc
import os
import pickle
import tempfile

import numpy as np
import onnx
import pytest
from commands import strop as command
from numpy.testing import assert_allclose
from onnx_models import single

import strop
from strop.compat.rewrites import Replaced
from strop.formats import tflite
from strop.runtime.source import Source
from strop.storage import blobs, memory

SIZE = 128
X = np.linspace(-1, 1, SIZE, dtype=np.float32)[None]


@pytest.fixture(autouse=True, params=["small", "large"])
def cache(request, tmp_path, monkeypatch):
    """Large models take other ways to the disk: mapped files, and constants that spill."""
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path / "cache"))
    if request.param == "large":
        monkeypatch.setattr(blobs, "MAPPED", 1 << 15)
        monkeypatch.setattr(memory, "LARGE", 1 << 12)
        monkeypatch.setattr(memory, "RESIDENT", 0)
    gc.collect()
    return tmp_path / "cache"


@pytest.fixture
def no_temporary_files(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda *_, **__: pytest.fail("a temporary file was made"))


def layer(seed):
    return np.random.default_rng(seed).standard_normal((SIZE, SIZE), np.float32) / 11


def network(*seeds):
    def forward(x):
        for seed in seeds:
            x = strop.ops.tanh(x @ layer(seed))
        return x

    return strop.trace(forward, X)


def saved(path, *seeds):
    path.write_bytes(tflite.write(network(*seeds)))
    return path


def check(model, *seeds):
    expected = X
    for seed in seeds:
        expected = np.tanh(expected @ layer(seed))
    assert_allclose(model.run(X)[0], expected, atol=1e-5)


def leaked(folder, seed):
    """Whether the folder has the layer's numbers, in any order and at any alignment."""
    secret = layer(seed).view(np.uint32)[:4]
    for data in (path.read_bytes() for path in folder.rglob("*") if path.is_file()):
        for shift in range(min(4, len(data))):
            if np.isin(secret, np.frombuffer(data, np.uint32, (len(data) - shift) // 4, shift)).mean() > 0.5:
                return True
    return False


@pytest.mark.usefixtures("no_temporary_files")
@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, None])
def test_bytes_and_graphs_leave_only_code(cache, kind, monkeypatch):
    def given():
        return kind(tflite.write(network(1, 2))) if kind else network(1, 2)

    check(model := strop.load(given()), 1, 2)
    check(pickle.loads(pickle.dumps(model)), 1, 2)
    assert not leaked(cache, 1) and not leaked(cache, 2)
    monkeypatch.setattr("strop.simd.llvm.compile_object", lambda *_: pytest.fail("the code was not kept"))
    check(strop.load(given()), 1, 2)


def test_bytes_that_change_after_the_load():
    data = bytearray(tflite.write(network(1)))
    model = strop.load(data)
    data[:] = bytes(len(data))
    check(pickle.loads(pickle.dumps(model)), 1)


@pytest.mark.usefixtures("no_temporary_files")
def test_initializers_given_as_arrays_stay_off_the_disk(cache, tmp_path):
    onnx.save(proto := single("MatMul", [X], [layer(1)]), path := tmp_path / "m.onnx")
    model = strop.load(Source.open(path).rewritten(Replaced({proto.graph.initializer[0].name: layer(2)})))
    assert_allclose(model.run(X)[0], X @ layer(2), atol=1e-5)
    assert not leaked(cache, 2)


def test_a_path_or_cache_true_keeps_weights_which_bytes_may_use(cache, tmp_path):
    data = [saved(tmp_path / "m", 1).read_bytes(), tflite.write(network(2))]
    strop.load(tmp_path / "m"), strop.load(data[1], cache=True)
    for seed in (1, 2):
        assert leaked(cache, seed)
        check(strop.load(data[seed - 1], compile=False), seed)


@pytest.mark.usefixtures("no_temporary_files")
@pytest.mark.parametrize("way", ["option", "variable", "command"])
def test_no_cache_writes_nothing(cache, tmp_path, way, monkeypatch):
    monkeypatch.setattr("strop.devices.native.bridge._made", [])
    path = saved(tmp_path / "m.tflite", 1)
    if way == "command":
        np.save(tmp_path / "x.npy", X)
        for name, *arguments in (["run", tmp_path / "x.npy"], ["inspect"], ["profile"]):
            assert command(name, path, *arguments, "--no-cache").status == 0
    else:
        monkeypatch.setenv("STROP_NO_CACHE", "1" if way == "variable" else "0")
        model = strop.load(path, cache=way == "variable")
        check(model, 1), check(pickle.loads(pickle.dumps(model)), 1), model.profile(X)
        with pytest.raises(strop.ModelError, match="switched off"):
            strop.load(path, cache=way == "variable", compile=False)
    assert not cache.exists()


@pytest.mark.parametrize("private", [(1, 9), (1, 2, 3, 4, 9)], ids=["a little", "nearly all"])
@pytest.mark.parametrize("way", ["warm", "cache=True", "path"])
def test_no_model_stores_another_s_weights(cache, tmp_path, way, private, monkeypatch):
    """The private model has some layers of the public one, and layer 9."""
    public, secret = saved(tmp_path / "public", 1, 2, 3, 4), saved(tmp_path / "private", *private)
    with monkeypatch.context() as patch:
        patch.setenv("STROP_CACHE_DIR", str(tmp_path / "elsewhere"))
        loaded = strop.load(secret.read_bytes() if way == "path" else secret)
        earlier = strop.load(public, threads=3)  # which may take the private model's pack
    if way == "warm":
        with strop.warm("host", 1):
            model = strop.load(public)
    else:
        model = strop.load(public, cache=True if way == "cache=True" else None)
    check(model, 1, 2, 3, 4), check(loaded, *private), check(earlier, 1, 2, 3, 4)
    assert leaked(cache, 1) and not leaked(cache, 9)


def test_warming_passes_over_a_model_that_asked_for_no_cache(cache, tmp_path):
    with strop.warm("host", 1):
        check(strop.load(saved(tmp_path / "m", 1), cache=False), 1)
        check(strop.load(tflite.write(network(2))), 2)
    assert not leaked(cache, 1) and leaked(cache / "warm", 2)
    assert os.listdir(cache) == ["warm"]


def test_models_share_a_pack_only_if_they_need_most_of_it(tmp_path):
    def packs(model):
        return model.plans[0].stages[0].program.weights.packs

    layers = [(1, 2, 3, 4, 5), (1, 2, 3, 4, 6), (1, 7, 8, 9, 10)]
    base, tuned, other = (strop.load(saved(tmp_path / str(i), *seeds)) for i, seeds in enumerate(layers))
    assert packs(base) < packs(tuned) and packs(base).isdisjoint(packs(other))
    check(tuned, *layers[1]), check(other, *layers[2])
