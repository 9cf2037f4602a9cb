"""Object code into this process, and the choice of a target for its CPU."""

import errno
from dataclasses import replace

import numpy as np
import pytest
from commands import strop as command
from runtime.models import load

import strop
from strop import system
from strop.devices.native import bridge
from strop.simd import Function, Module, cpuid, elf, host, llvm
from strop.simd.targets import TARGETS, find_target

X = np.linspace(-3, 3, 50, dtype="f4")


def compiled(ir):
    return llvm.compile_object(ir, find_target("host"))


@pytest.mark.parametrize(
    ("ir", "reason"),
    [
        ("declare void @missing()\ndefine void @f() { call void @missing()\nret void }", "calls missing"),
        ("@g = internal global i8 1\ndefine void @f() { store i8 2, ptr @g\nret void }", "global variables"),
    ],
)
def test_what_cannot_be_linked_is_an_error(ir, reason):
    with pytest.raises(strop.StropError, match=reason):
        llvm.Library(compiled(ir), ["f"])


def test_a_system_that_refuses_executable_memory(monkeypatch):
    def refuse(code):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(system, "CodePages", refuse)
    with pytest.raises(strop.StropError, match=r"Permission denied.*executable memory.*reference"):
        load(lambda x: -x, X)
    monkeypatch.setattr(bridge, "_made", [])
    assert "Permission denied" in command("info", "--json").json["calls"]


@pytest.mark.linux
def test_llvms_loader_gives_the_same(monkeypatch):
    (ours,) = load(strop.ops.tanh, X).run(X)
    monkeypatch.setattr(elf, "can_link", lambda code: False)
    assert load(strop.ops.tanh, X).run(X)[0].tobytes() == ours.tobytes()


def test_a_frame_of_many_pages():
    """Windows faults unless the stack grows page by page."""
    fn = Function(find_target("host"), "i32")
    first, frame = fn.parameter(), fn.stack(np.int32, 1 << 15)
    for i in fn.loop(1 << 15):
        (frame + i).store(fn.index(i).to(np.int32))
    fn.ret((frame + first).load())
    (module := Module(fn.target)).add(fn, "f", public=True)
    library = llvm.Library(llvm.compile_object(str(module), fn.target), ["f"])
    assert bridge.call_words(library["f"], 30_000) == 30_000


@pytest.fixture
def machine(monkeypatch):
    """A function that makes this another machine."""

    def forget():
        for remembered in (find_target, host.features, host.is_amd, host.caches, host.host_key):
            remembered.cache_clear()

    def become(triple, features=(), caches=()):
        monkeypatch.setattr(host, "process_triple", lambda: triple)
        monkeypatch.setattr(cpuid, "features", set)
        monkeypatch.setattr(cpuid, "vendor", str)
        monkeypatch.setattr(system, "arm_features", lambda: set(features))
        monkeypatch.setattr(system, "cache_sizes", lambda: dict(caches))
        forget()

    yield become
    forget()


@pytest.mark.parametrize("triple", ["arm64-apple-darwin24.1.0", "aarch64-pc-windows-msvc", "aarch64-unknown-linux-gnu"])
@pytest.mark.parametrize(("features", "name"), [([], "neon"), (["dotprod"], "neondot")])
def test_arm_hosts_run_the_code_that_linux_does(machine, triple, features, name):
    machine(triple, features, {1: 128 << 10, 2: 3 << 20})
    assert find_target("host") == replace(TARGETS[name], l1_bytes=128 << 10, l2_bytes=2 << 20)
    assert all("+reserve-x18" in find_target(each).features for each in ("host", "scalar"))


@pytest.mark.parametrize(
    ("triple", "convention"),
    [("arm64-apple-darwin24.1.0", "ccc"), ("x86_64-apple-darwin23.6.0", "ccc"), ("x86_64-pc-windows-msvc", "win64cc")],
)
def test_the_bridge_of_another_system_links(machine, triple, convention):
    machine(triple)
    _, symbols = elf.link(bridge._compile())
    assert set(symbols) == {*bridge.FOR_C, *bridge.FOR_ENTRIES} and host.c_convention() == convention


def test_the_cpu_is_described_as_llvm_describes_it():
    assert llvm.host_triple().replace("arm64", "aarch64").startswith(host.architecture())
    asked = {name for target in TARGETS.values() if target.architecture == "x86_64" for name in target.cpu_features}
    assert asked <= cpuid.FEATURES.keys()
    if host.architecture() == "x86_64":
        assert host.features() == llvm.host_features() & cpuid.FEATURES.keys()
        assert host.is_amd() or not llvm.host_cpu().startswith("znver")


def test_info():
    facts = command("info", "--json").json
    assert facts["target"] == find_target("host").name and facts["versions"]["numpy"] == np.__version__
    assert find_target("host").cpu_features <= set(facts["features"])
    assert (facts["calls"], facts["cache_writes"]) == ("builtin", "yes")
    assert facts["cache_folder"] in command("info").out
