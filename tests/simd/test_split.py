"""Compiling in parts, on helper threads, and finding kernels again by their content."""

import pickle
import re
import sys
import threading
import time

import numpy as np
import pytest

import strop
from strop import system
from strop.codegen.emit import entry
from strop.codegen.generate import generate
from strop.devices.native import NativeDevice
from strop.devices.native.bridge import bridge
from strop.devices.protocol import State
from strop.operators import primitives as p
from strop.simd import elf, llvm, split
from strop.simd.jobs import Jobs
from strop.simd.targets import find_target


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The texts that LLVM is given, from an empty cache on. Each function is a part."""
    bridge()
    texts, compile_object = [], llvm.compile_object
    monkeypatch.setattr(llvm, "compile_object", lambda ir, *rest: texts.append(ir) or compile_object(ir, *rest))
    monkeypatch.setattr(split, "PART", 1)
    monkeypatch.setattr(split, "SMALL", 0)
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path))
    return texts


def numbers(seed, *shape):
    """Small whole numbers, whose sums are exact."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def gemms(texts):
    return sum(len(re.findall(r"define .*gemm", text)) for text in texts)


def run_layer(weights, last=lambda x: x, **options):
    x = numbers(0, 256, 128)
    (result,) = strop.load(strop.trace(lambda x: last(x @ weights), x), **{"threads": 2} | options).run(x)
    np.testing.assert_array_equal(result, last(x @ weights))


@pytest.mark.parametrize("loader", ["own", pytest.param("llvm", marks=pytest.mark.linux)])
def test_regions_share_kernels_that_are_compiled_in_parts(loader, compiled, monkeypatch):
    interval, x, weights = sys.getswitchinterval(), numbers(0, 256, 128), numbers(1, 128, 128)
    monkeypatch.setattr(elf, "can_link", lambda code: loader == "own")
    graphs = [strop.trace(lambda x, last=last: last(x @ weights @ weights), x) for last in (p.absolute, lambda x: -x)]
    programs = NativeDevice(find_target("host"), threads=2).compile_all(graphs)
    for each, last in zip(pickle.loads(pickle.dumps(programs)), (np.abs, np.negative)):
        np.testing.assert_array_equal(each.run([x], {}, State())[0], last(x @ weights @ weights))
    assert gemms(compiled) == 3
    assert sys.getswitchinterval() == interval


@pytest.mark.parametrize(("name", "architecture"), [("neon", "aarch64"), ("avx2", "x86_64")])
@pytest.mark.parametrize("long_step", [0, 1 << 60], ids=["quick", "optimised"])
def test_parts_that_call_each_other_link(name, architecture, long_step, compiled, monkeypatch):
    monkeypatch.setattr(entry, "LONG_STEP", long_step)
    monkeypatch.setattr(entry, "SECTION_ITEMS", 2)
    target, weights = find_target(name).on(f"{architecture}-unknown-linux-gnu"), numbers(1, 128, 128)
    graph = strop.trace(lambda x: x @ weights @ weights @ weights @ weights, (("batch", "rows", 128), np.float32))
    with Jobs() as jobs:
        module = split.SplitModule(target, jobs)
        generate(graph, target, threads=2, module=module)
        module.flush()
    assert {"entry", "section", "task"} <= {symbol.partition("_")[0] for symbol in elf.link(*module.objects()).offsets}


def test_new_weights_need_no_llvm(compiled):
    run_layer(numbers(1, 128, 128))
    assert gemms(compiled) == 1
    compiled.clear()
    run_layer(numbers(2, 128, 128))
    assert not compiled


def test_another_model_compiles_only_the_kernels_that_are_new(compiled):
    weights = numbers(1, 128, 128)
    run_layer(weights)
    compiled.clear()
    run_layer(weights, lambda x: -(x @ weights))
    assert gemms(compiled) == 1


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_any_file_of_the_cache_may_be_lost_or_damaged(harm, compiled, tmp_path):
    weights = numbers(1, 128, 128)
    run_layer(weights)
    for path in [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size > 9]:
        harm(path)
        run_layer(weights)


@pytest.mark.parametrize("cores", [1, 4])
def test_jobs_are_all_done_when_the_block_ends(cores, monkeypatch):
    monkeypatch.setattr(system, "usable_cores", lambda: cores)
    threads, done = threading.active_count(), []
    with Jobs() as jobs:
        for i in range(20):
            jobs.add(lambda i=i: time.sleep(0.001) or done.append(i))
        assert threading.active_count() < threads + cores
    assert sorted(done) == list(range(20))
    assert threading.active_count() == threads


def test_an_error_in_a_job_or_in_the_block_leaves_no_helper(monkeypatch):
    monkeypatch.setattr(system, "usable_cores", lambda: 2)
    threads, done = threading.active_count(), []
    with pytest.raises(ZeroDivisionError), Jobs() as jobs:
        jobs.add(lambda: 1 / 0)
    with pytest.raises(KeyboardInterrupt), Jobs() as jobs:
        for _ in range(1000):
            jobs.add(lambda: time.sleep(0.01) or done.append(1))
        raise KeyboardInterrupt
    assert len(done) < 1000
    assert threading.active_count() == threads


def test_learned_scalars_are_not_in_the_code(compiled):
    x = numbers(0, 8, 40)
    for gain, offset in np.random.default_rng(0).normal(size=(2, 2)).astype(np.float32):
        compiled.clear()
        (result,) = strop.load(strop.trace(lambda x, a=gain, b=offset: p.absolute(x * a) + b, x)).run(x)
        np.testing.assert_array_equal(result, np.abs(x * gain) + offset)
    assert not compiled
