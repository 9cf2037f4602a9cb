"""Generated code that joins programs to Python: the call as a CPython builtin, and the thread pool.

It is the same for all models. It reaches CPython and NumPy only through the table in the pool's header.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from strop.codegen.interface import CANCELLED
from strop.devices.layouts import API, ARENAS, CALL, PACE, POOL, POOL_WORDS, SLOT, SLOT_WORDS, TENSOR, TENSOR_WORDS
from strop.devices.pacing import note_call
from strop.memory import ALIGNMENT
from strop.simd import Function, Index, Module, Pointer, Vec
from strop.simd.function import index_min
from strop.simd.target import Target

WORD, I32 = np.dtype(np.int64), np.dtype(np.int32)
IDLE, POSTED, RUNNING, SLEEPING = range(4)
SPINS = 6000  # about 0.1 ms: long enough to bridge small layers, and then a worker sleeps

# Byte offsets in PyObject and PyArrayObject, which NumPy keeps stable.
TYPE = object.__basicsize__ - 8
DATA, RANK, SHAPE, DTYPE, FLAGS = (object.__basicsize__ + offset for offset in (0, 8, 16, 40, 48))
DENSE_AND_ALIGNED = 0x101


def bridge_module(target: Target) -> Module:
    module = Module(target)
    for name, returns, write in [("call", "ptr", _call), ("run", "void", _run), ("work", "void", _work)]:
        write(fn := Function(target, returns))
        module.add(fn, name, public=True)
    _cancelled(fn := Function(target, "i32"))
    module.add(fn, "cancelled", public=True)
    return module


def _api(pool: Pointer, name: str, *arguments: Any, returns: Any = None) -> Any:
    return pool.fn.call(pool.load_pointer(API[name]).name, *arguments, returns=returns)


def _address(pointer: Pointer) -> Vec:
    return pointer.fn.pure(f"ptrtoint {pointer} to i64", WORD, 1)


def _field(python_object: Pointer, offset: int, dtype: np.dtype = WORD) -> Pointer:
    return (python_object.to(np.uint8) + offset).to(dtype)


def _call(fn: Function) -> None:
    """`call(*arrays)`: a list of new outputs, or `None` if the arrays are not exactly those described."""
    call = _field(fn.pointer_parameter(), DATA).load_pointer(0, WORD)
    arguments, given = fn.pointer_parameter(WORD), fn.parameter()
    pool, inputs, total = call.load_pointer(CALL.pool, WORD), (call + CALL.inputs).load(), (call + CALL.tensors).load()
    io = Pointer(fn, fn.assign(f"alloca i64, {total}"), WORD)

    def decline(condition: Vec) -> None:
        with fn.when(condition):
            _api(pool, "Py_IncRef", call.load_pointer(CALL.none))
            fn.ret(call.load_pointer(CALL.none))

    def fail(condition: Vec) -> None:
        with fn.when(condition):
            _api(pool, "Py_DecRef", results)
            fn.ret("ptr null")

    decline(given.differs(inputs))
    for i in fn.loop(inputs):
        array, tensor = (arguments + i).load_pointer(), call + len(CALL) + i * TENSOR_WORDS
        decline(_field(array, TYPE).load().differs((call + CALL.ndarray).load()))
        decline(_field(array, DTYPE).load().differs((tensor + TENSOR.dtype).load()))
        decline((_field(array, FLAGS, I32).load() & DENSE_AND_ALIGNED).differs(DENSE_AND_ALIGNED))
        decline(_field(array, RANK, I32).load().to(WORD).differs((tensor + TENSOR.rank).load()))
        data, shape = _field(array, DATA).load_pointer(), _field(array, SHAPE).load_pointer(0, WORD)
        for axis in fn.loop((tensor + TENSOR.rank).load()):
            decline((shape + axis).load().differs((tensor.load_pointer(TENSOR.shape, WORD) + axis).load()))
        for byte in fn.loop((tensor + TENSOR.pinned_bytes).load()):
            decline((data + byte).load().differs((tensor.load_pointer(TENSOR.pinned) + byte).load()))
        (io + i).store_pointer(0, data)
    results = _api(pool, "PyList_New", total - inputs, returns="ptr")
    fail(results.is_null())
    for i in fn.loop(total, inputs):
        array = _new_array(call, call + len(CALL) + i * TENSOR_WORDS)
        fail(array.is_null())
        _api(pool, "PyList_SetItem", results, i - inputs, array, returns=I32)
        (io + i).store_pointer(0, _field(array, DATA).load_pointer())
    arena = _take_arena(call, call + len(CALL) + total * TENSOR_WORDS)
    fail(arena.is_null())
    start = _field(arena, DATA).load_pointer()
    start += -_address(start) & ALIGNMENT - 1
    status = _enter(call, start, io)
    _give_arena(call, arena)
    with fn.when(status.differs(0) & status.differs(CANCELLED)):
        problem = _api(pool, "PyTuple_GetItem", call.load_pointer(CALL.problems), status.to(WORD) - 1, returns="ptr")
        _api(pool, "PyErr_SetObject", call.load_pointer(CALL.error), problem)
    fail(status.differs(0))
    fn.ret(results)


def _enter(call: Pointer, arena: Pointer, io: Pointer) -> Vec:
    """Run the entry without the GIL, on the pool or alone."""
    fn, pool, pace = call.fn, call.load_pointer(CALL.pool, WORD), call.load_pointer(CALL.pace, WORD)
    paced, ticks, chosen = (pace + PACE.left).load() > 0, fn.var(0), pool + (pace + PACE.alone).load() * POOL_WORDS
    thread = _api(pool, "PyEval_SaveThread", returns="ptr")
    weights, state, dims = (call.load_pointer(field) for field in (CALL.weights, CALL.state, CALL.dims))
    with fn.when(paced):
        ticks.set(fn.target.clock(fn))
    status = fn.call(call.load_pointer(CALL.entry).name, weights, arena, state, io, dims, chosen, returns=I32)
    with fn.when(paced):
        ticks.set(fn.target.clock(fn) - ticks.get())
    _api(pool, "PyEval_RestoreThread", thread)
    with fn.when(paced):
        note_call(pace, ticks.get())
    return status


def _new_array(call: Pointer, tensor: Pointer) -> Pointer:
    pool, dtype, null = call.load_pointer(CALL.pool), tensor.load_pointer(TENSOR.dtype), "ptr null"
    _api(pool, "Py_IncRef", dtype)
    layout = ((tensor + TENSOR.rank).load().to(I32), tensor.load_pointer(TENSOR.shape), null, null, "i32 0", null)
    return _api(pool, "PyArray_NewFromDescr", call.load_pointer(CALL.ndarray), dtype, *layout, returns="ptr")


def _take_arena(call: Pointer, tensor: Pointer) -> Pointer:
    """A spare arena of the program's if it is large enough, else a new one. The GIL guards the spares."""
    fn, spares, found = call.fn, call.load_pointer(CALL.arenas, WORD), call.fn.stack(WORD, 1)
    found.store(0)
    with fn.when((spares.load()) > 0):
        spares.store(spares.load() - 1)
        last = spares.load_pointer(1, WORD) + spares.load()
        spare = last.load_pointer()
        last.store(0)
        fits = _field(spare, SHAPE).load_pointer(0, WORD).load() >= tensor.load_pointer(TENSOR.shape, WORD).load()
        with fn.when(fits):
            found.store_pointer(0, spare)
        with fn.when(~fits):
            _api(call.load_pointer(CALL.pool), "Py_DecRef", spare)
    with fn.when(found.load().equals(0)):
        found.store_pointer(0, _new_array(call, tensor))
    return found.load_pointer()


def _give_arena(call: Pointer, arena: Pointer) -> None:
    fn, spares = call.fn, call.load_pointer(CALL.arenas, WORD)
    count = spares.load()
    with fn.when(count < ARENAS):
        (spares.load_pointer(1, WORD) + count).store_pointer(0, arena)
        spares.store(count + 1)
    with fn.when(count >= ARENAS):
        _api(call.load_pointer(CALL.pool), "Py_DecRef", arena)


def _cancelled(fn: Function) -> None:
    """Run Python's signal handlers; nonzero if one raised."""
    pool = fn.pointer_parameter(WORD)
    held = _api(pool, "PyGILState_Ensure", returns=I32)
    raised = _api(pool, "PyErr_CheckSignals", returns=I32)
    _api(pool, "PyGILState_Release", held)
    fn.ret(raised)


def _swap_if(word: Pointer, old: int, new: int) -> Vec:
    pair = word.fn.assign(f"cmpxchg {word}, i64 {old}, i64 {new} acq_rel acquire")
    return word.fn.pure(f"extractvalue {{ i64, i1 }} {pair}, 1", np.dtype(bool), 1)


def _watch(word: Pointer) -> Vec:
    return Vec(word.fn, word.fn.assign(f"load atomic i64, {word} acquire, align 8"), WORD, 1)


def _publish(word: Pointer, value: int) -> None:
    word.fn.emit(f"store atomic i64 {value}, {word} release, align 8")


def _slot(pool: Pointer, worker: Index) -> Pointer:
    return pool.load_pointer(POOL.slots, WORD) + worker * SLOT_WORDS


def _run(fn: Function) -> None:
    """Post a part to each worker, do the others, and then take back any that its worker has not begun."""
    pool, task, context, parts = (
        fn.pointer_parameter(WORD),
        fn.pointer_parameter(),
        fn.pointer_parameter(),
        fn.parameter(),
    )
    owner = _swap_if(pool + POOL.busy, 0, 1)
    helpers = index_min(parts - 1, _watch(pool + POOL.workers)) * owner.to(WORD)
    for worker in fn.loop(helpers):
        slot = _slot(pool, worker)
        slot.store_pointer(SLOT.task, task)
        slot.store_pointer(SLOT.context, context)
        before = Vec(fn, fn.assign(f"atomicrmw xchg {slot}, i64 {POSTED} acq_rel"), WORD, 1)
        with fn.when(before.equals(SLEEPING)):
            _api(pool, "PyThread_release_lock", slot.load_pointer(SLOT.lock))
    fn.call(task.name, context, 0)
    for part in fn.loop(parts, helpers + 1):
        fn.call(task.name, context, part)
    for worker in fn.loop(helpers):
        slot = _slot(pool, worker)
        with fn.when(_watch(slot).equals(POSTED)), fn.when(_swap_if(slot, POSTED, IDLE)):
            fn.call(task.name, context, worker + 1)
    for worker in fn.loop(helpers):
        with fn.forever() as finished:
            fn.leave(finished, _watch(_slot(pool, worker)).differs(RUNNING))
            fn.target.pause(fn)
    with fn.when(owner):
        _publish(pool + POOL.busy, 0)


def _work(fn: Function) -> None:
    slot, spins = fn.pointer_parameter(WORD), fn.var(0)
    with fn.forever():
        with fn.when(_watch(slot).equals(POSTED)), fn.when(_swap_if(slot, POSTED, RUNNING)):
            fn.call(slot.load_pointer(SLOT.task).name, slot.load_pointer(SLOT.context), (slot + SLOT.part).load())
            _publish(slot, IDLE)
            spins.set(0)
        fn.target.pause(fn)
        spins.set(spins.get() + 1)
        with fn.when(spins.get() > SPINS), fn.when(_swap_if(slot, IDLE, SLEEPING)):
            _api(
                slot.load_pointer(SLOT.pool),
                "PyThread_acquire_lock",
                slot.load_pointer(SLOT.lock),
                "i32 1",
                returns=I32,
            )
            spins.set(0)
