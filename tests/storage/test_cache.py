import errno
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx_models import single
from runtime.models import WEIGHTS, count_compilations, dense, python, whole_numbers

import strop
from strop import limits, system
from strop.simd import host
from strop.storage.cache import cached

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
DATA = np.arange(50_000)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / f"code-{system.user_tag()}"


def is_hit(key):
    made = []
    assert_array_equal(cached(key, lambda: made.append(key) or DATA), DATA)
    return not made


def forked(function, count=1):
    """The exit codes of so many processes."""
    children = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for child in children:
        child.start()
    return [child.join() or child.exitcode for child in children]


def test_a_hit_imports_no_compiler(tmp_path):
    (path := tmp_path / "model").write_bytes(dense(1))
    script = "print(strop.load(sys.argv[1]).run(np.ones((1, 128)))[0].sum(), *sys.modules)"
    python(script, path)
    total, *modules = python(script, path).split()
    assert float(total) == WEIGHTS.sum()
    heavy = ("strop.formats", "strop.passes", "strop.kernels", "strop.operators", "onnx", "ml_dtypes", "flatbuffers")
    heavy += ("llvmlite",)
    assert [name for name in modules if name.startswith(heavy)] == []


def test_the_key_holds_the_model_the_options_the_cpu_and_the_code(monkeypatch):
    compilations, x = count_compilations(monkeypatch), whole_numbers(2, 128)

    def compiles(data, **options):
        compilations.clear()
        assert_array_equal(strop.load(data, **{"threads": 1, "cache": True} | options).run(x)[0], x @ WEIGHTS)
        return bool(compilations)

    assert compiles(dense(2)) and not compiles(dense(2))
    assert compiles(dense(2) + bytes(4))
    for options in ({"threads": 2}, {"rounding": "micro"}, {"target": "scalar"}):
        assert compiles(dense(2), **options) and not compiles(dense(2), **options)
    monkeypatch.setattr(host, "host_key", lambda: ("another", "cpu"))
    assert compiles(dense(2))
    monkeypatch.setattr("strop.storage.cache._code_version", lambda: "another version")
    assert compiles(dense(2))


def test_weights_in_another_file_are_part_of_the_key(tmp_path, monkeypatch):
    compilations, x, path = count_compilations(monkeypatch), whole_numbers(2, 128), tmp_path / "model.onnx"
    for weights, count in [(WEIGHTS, 1), (WEIGHTS, 1), (-WEIGHTS, 2)]:
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(single("MatMul", [x], [weights]), path, save_as_external_data=True, location="weights")
        assert_array_equal(strop.load(path).run(x)[0], x @ weights)
        assert len(compilations) == count


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: bytes(len(data)),
        *[lambda data, at=at: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (0, 4, 8, 70, 9999)],
    ],
)
def test_a_damaged_entry_is_made_again(folder, damage):
    is_hit("key")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert not is_hit("key") and is_hit("key")


def test_an_entry_under_another_name_is_not_used(folder):
    is_hit("key")
    (entry,) = folder.iterdir()
    cached("other", lambda: -DATA)
    (other,) = set(folder.iterdir()) - {entry}
    other.replace(entry)
    assert not is_hit("key")


@pytest.mark.linux
def test_entries_are_private_whatever_the_umask(folder):
    assert forked(lambda: (os.umask(0), is_hit("key"))) == [0]
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("mode", [0o720, 0o702])
@pytest.mark.linux
def test_what_others_could_write_is_not_loaded(folder, mode):
    is_hit("key")
    next(folder.iterdir()).chmod(mode)
    assert not is_hit("key") and is_hit("key")
    folder.chmod(mode)
    assert not is_hit("key") and not is_hit("key")


@pytest.mark.linux
def test_a_folder_of_another_user_or_a_link_is_not_used(folder, monkeypatch):
    is_hit("key")
    other = os.geteuid() + 1
    theirs = folder.rename(folder.with_name(f"code-{other}"))
    folder.symlink_to(theirs)
    assert not is_hit("key")
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert not is_hit("key")


def test_concurrent_writers_and_evictions(folder, monkeypatch):
    monkeypatch.setattr(limits, "max_cache_entries", 3)
    script = """
        from strop.storage.cache import cached
        strop.limits.max_cache_entries, data = 3, np.arange(50_000)
        print(all(np.array_equal(cached(i % 5, lambda: data + i % 5), data + i % 5) for i in range(200)))
    """
    with ThreadPoolExecutor(3) as processes:
        assert list(processes.map(python, [script] * 3)) == ["True"] * 3
    is_hit("last")
    assert len(list(folder.iterdir())) <= 3


@pytest.mark.linux
def test_a_kill_during_a_write(folder):
    import resource

    def killed():
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))
        is_hit("key")

    assert forked(killed) == [-signal.SIGKILL]
    (remnant,) = folder.iterdir()
    os.utime(remnant, (0, 0))
    assert not is_hit("key") and is_hit("key")
    assert not remnant.exists()


@pytest.mark.linux
def test_a_full_disk(folder):
    import resource

    assert forked(lambda: (resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)), is_hit("key"))) == [0]
    assert not list(folder.iterdir())


def test_an_entry_that_is_open_elsewhere_stops_no_eviction(folder, monkeypatch):
    """Windows can neither delete nor replace it."""
    is_hit("held")
    (held,) = folder.iterdir()
    monkeypatch.setattr(limits, "max_cache_entries", 1)
    with open(held, "r+b", buffering=0) as file:
        file.write(b"damage")
        assert [is_hit(key) for key in ("held", "a", "b", "b")] == [False, False, False, True]
        assert len(set(folder.iterdir()) - {held}) == 1


def test_a_read_only_disk_still_gives_its_entries(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    is_hit("old")
    for name in ("open", "mkdir", "utime", "unlink"):
        monkeypatch.setattr(os, name, refuse)
    assert is_hit("old") and not is_hit("new")


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "cache").touch()
    assert not is_hit("key")


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setattr(limits, "max_cache_bytes", 2.5 * DATA.nbytes)
    is_hit("a"), is_hit("b")
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    assert is_hit("a") and not is_hit("c")
    cached("too large", lambda: np.tile(DATA, 3))
    assert len(list(folder.iterdir())) == 2
    assert is_hit("a") and is_hit("c")
