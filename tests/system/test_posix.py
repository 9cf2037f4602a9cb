"""What Linux and macOS say of the machine, from made-up files and answers."""

import ctypes
import os
from importlib import import_module
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.linux


@pytest.fixture
def linux():
    return import_module("strop.system.linux")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text and f"{text}\n")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ("2:cpuset:/\n1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("", {}, 16),
    ],
)
def test_cpu_quotas(linux, tmp_path, monkeypatch, membership, files, cores):
    write(tmp_path, {"membership": membership, **files})
    monkeypatch.setattr(linux, "CGROUPS", tmp_path)
    monkeypatch.setattr(linux, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert linux.usable_cores() == cores


@pytest.mark.parametrize(
    ("siblings", "caches", "sizes"),
    [
        (
            "1,00000001",
            ["1 Data 48K 1,00000001", "1 Instruction 32K 1", "2 Unified 2048K 1,00000001"],
            [48, 2048],
        ),
        ("01", ["1 Data 32K 01", "2 Unified 1024K 0f"], [32, 256]),
        ("", ["1 Data", "2 Unified"], []),
    ],
    ids=["two threads in a core", "four cores on a cache", "no sizes"],
)
def test_cache_sizes(linux, tmp_path, monkeypatch, siblings, caches, sizes):
    write(tmp_path, {"cpu0/topology/thread_siblings": siblings})
    for i, cache in enumerate(caches):
        write(tmp_path / f"cpu0/cache/index{i}", dict(zip(["level", "type", "size", "shared_cpu_map"], cache.split())))
    monkeypatch.setattr(linux, "CPUS", tmp_path)
    assert linux.cache_sizes() == {level: size << 10 for level, size in enumerate(sizes, 1)}


M1 = {
    "hw.optional.arm.FEAT_DotProd": ctypes.c_int32(1),
    "hw.optional.arm.FEAT_FP16": ctypes.c_int32(1),
    "hw.optional.arm.FEAT_I8MM": ctypes.c_int32(0),
    "hw.perflevel0.l1dcachesize": ctypes.c_int32(128 << 10),
    "hw.perflevel0.l2cachesize": ctypes.c_int32(12 << 20),
    "hw.perflevel0.cpusperl2": ctypes.c_int32(4),
    "hw.l1dcachesize": ctypes.c_int64(64 << 10),
    "hw.l2cachesize": ctypes.c_int64(4 << 20),
}
INTEL = {"hw.l1dcachesize": ctypes.c_int64(32 << 10), "hw.l2cachesize": ctypes.c_int64(256 << 10)}


@pytest.mark.parametrize(
    ("answers", "features", "sizes"),
    [(M1, {"dotprod", "fullfp16"}, {1: 128 << 10, 2: 3 << 20}), (INTEL, set(), {1: 32 << 10, 2: 256 << 10})],
)
def test_macos(monkeypatch, answers, features, sizes):
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t)
    def sysctlbyname(name, value, size, new, new_size):
        if (answer := answers.get(name.decode())) is None:
            return -1
        ctypes.memmove(value, ctypes.byref(answer), ctypes.sizeof(answer))
        return 0

    macos = import_module("strop.system.macos")
    monkeypatch.setattr(macos, "libc", SimpleNamespace(sysctlbyname=sysctlbyname))
    assert (macos.arm_features(), macos.cache_sizes()) == (features, sizes)
