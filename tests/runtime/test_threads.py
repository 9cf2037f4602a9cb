import copy
import ctypes
import multiprocessing
import os
import pickle
import platform
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime.models import WEIGHTS, both_devices, counter, dense, load, python, whole_numbers

import strop
from strop import ops
from strop.devices.native.bridge import bridge
from strop.operators import primitives as p
from strop.runtime import compiler

ONES = np.ones(4, np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def in_threads(function, items):
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(function, items))


def in_fork(function):
    """Whether `function` is true in a forked child, which must not hang."""
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not function()), daemon=True)
    child.start()
    child.join(100)
    return child.exitcode == 0


def test_threads_on_one_model_give_the_serial_results():
    model = load(lambda x: x @ WEIGHTS @ WEIGHTS, (("n", 128), np.float32), threads=3)
    inputs = [whole_numbers((1, 300, 17, 300)[seed % 4], 128, seed=seed) for seed in range(200)]
    for x, (y,) in zip(inputs, in_threads(model.run, inputs)):
        assert_array_equal(y, x @ WEIGHTS @ WEIGHTS)


def test_threads_load_and_drop_models_at_once():
    def result(rows):
        return strop.load(dense(rows), threads=2).run(np.ones((rows, 128)))[0][-1]

    assert_array_equal(in_threads(result, [1, 2, 3] * 5), [WEIGHTS.sum(0)] * 15)


@both_devices
def test_calls_on_one_stream_take_turns(device):
    model, x = strop.load(counter(20_000), device=device), np.ones(20_000, np.float32)
    totals = in_threads(lambda _: np.unique(model.run(x)[0]).tolist(), range(200))
    assert sorted(totals) == [[count] for count in range(1, 201)]


@both_devices
@pytest.mark.parametrize("clone", [strop.Model.copy, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_a_stream_of_its_own(device, clone):
    model = strop.load(counter(), device=device)
    model.run(ONES)
    other = clone(model)
    assert [each.run(ONES)[0][0] for each in (other, other, model)] == [2, 3, 2]
    other.reset()
    assert [each.run(ONES)[0][0] for each in (other, model)] == [1, 3]


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.linux), "spawn"])
def test_pools_of_processes_after_a_threaded_run(method):
    model, inputs = strop.load(dense(), threads=2), [whole_numbers(256, 128, seed=seed) for seed in range(4)]
    serial = [model.run(x) for x in inputs]
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert_array_equal(pool.map_async(model.run, inputs).get(100), serial)
    assert method == "spawn" or in_fork(lambda: np.array_equal(model.run(inputs[0]), serial[0]))


def test_a_traced_model_travels_to_a_new_process(tmp_path):
    (path := tmp_path / "model").write_bytes(pickle.dumps(load(lambda x: ops.relu(x), ONES)))
    script = "import pickle; print(*pickle.load(open(sys.argv[1], 'rb')).run([1, -1, 2, -2])[0])"
    assert python(script, path) == "1.0 0.0 2.0 0.0"


@pytest.mark.linux
def test_a_fork_while_other_threads_run_and_compile():
    model, held, forked = strop.load(counter()), threading.Event(), threading.Event()
    model.run(ONES)

    def busy():
        with model.state.lock:
            with compiler.COMPILING:
                held.set()
                forked.wait(0.1)
            forked.wait()

    threading.Thread(target=busy).start()
    held.wait()
    try:
        assert in_fork(lambda: model.run(ONES)[0][0] == 2 and load(lambda x: -x, ONES).run(ONES)[0][0] == -1)
    finally:
        forked.set()


@pytest.mark.linux
def test_a_fork_waits_for_a_compilation_before_it_takes_the_locks_that_one_needs():
    script = """
    import faulthandler, threading, time
    from strop.runtime import compiler
    import concurrent.futures.thread, logging

    def compile():
        with compiler.COMPILING:
            held.set()
            time.sleep(0.2)
            logging.getLogger("a new one")
            concurrent.futures.ThreadPoolExecutor(1).submit(int).result()

    faulthandler.dump_traceback_later(60, exit=True)
    held = threading.Event()
    threading.Thread(target=compile).start()
    held.wait()
    print(os.fork() > 0 or os._exit(0))
    """
    assert python(script) == "True"


def test_models_share_one_pool():
    strop.load(dense(), threads=3)
    workers = bridge().pool.workers
    strop.load(dense(200), threads=3)
    assert 2 <= workers == bridge().pool.workers


@pytest.mark.linux
def test_idle_workers_sleep():
    script = """
        import pathlib, time
        from runtime.models import dense
        tasks, x = pathlib.Path("/proc/self/task"), np.ones((256, 128), "f4")
        others = set(tasks.iterdir())
        model = strop.load(dense(), threads=3)
        model.run(x)
        workers = set(tasks.iterdir()) - others
        while any("sleeping" not in (task / "status").read_text() for task in workers):
            time.sleep(0.01)
        before = [(task / "status").read_text().partition("voluntary")[2] for task in workers]
        time.sleep(0.2)
        print(len(workers), before == [(task / "status").read_text().partition("voluntary")[2] for task in workers])
    """
    assert python(script) == "2 True"


def test_python_exits_with_calls_in_flight():
    script = """
        import threading, time
        from runtime.models import dense
        model, x = strop.load(dense(), threads=3), np.ones((256, 128), "f4")
        threading.Thread(target=lambda: any(not model.run(x) for _ in range(10**9)), daemon=True).start()
        time.sleep(0.05)
        print(model.run(x)[0].shape)
    """
    assert python(script) == "(256, 128)"


@pytest.mark.linux
def test_the_default_follows_the_affinity_mask():
    def narrowed():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return strop.load(dense()).options.threads == 1

    assert in_fork(narrowed)


@pytest.mark.linux
def test_the_callers_floating_point_mode_is_kept():
    def checked(x):
        y = x @ WEIGHTS
        p.check(y < 1e6, "too large")
        return y

    libm, tiny = ctypes.CDLL("libm.so.6"), np.float32(1e-40)
    toward_zero = 0xC00 if platform.machine() == "x86_64" else 0xC00000
    model = load(checked, ((256, 128), np.float32), threads=2)
    assert libm.fesetround(toward_zero) == 0
    try:
        assert model.run(np.full((256, 128), tiny))[0].any()
        with pytest.raises(strop.InputError):
            model.run(np.full((256, 128), 1e9))
        assert (tiny * 2).view(np.int32) == 2 * tiny.view(np.int32) > 0
        assert (np.float32(1) / np.float32(3)).view(np.int32) == 0x3EAAAAAA
    finally:
        libm.fesetround(0)
