"""The one bridge of this process: it makes builtins that call programs, and owns the threads that all models share."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from strop import system
from strop.cache import cached
from strop.devices.layouts import API, ARENAS, CALL, POOL, POOL_WORDS, SLOT, SLOT_WORDS
from strop.errors import InputError
from strop.memory import aligned_bytes
from strop.simd import llvm

Call = Callable[..., list[np.ndarray] | None]
MOST_WORKERS = 255
FASTCALL = 0x80
NEW_FROM_DESCR = 94  # its place in NumPy's table of C functions


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _python(name: str, returns: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(returns, *arguments)((name, ctypes.pythonapi))


class _Record(np.ndarray):
    """Words for generated code, which keep alive what they point to."""

    keeps: Any


def spare_arenas() -> np.ndarray:
    """A count, and the address of so many references to arenas; NumPy drops them with the array."""
    arenas = np.empty(ARENAS, object)
    ctypes.memset(address(arenas), 0, arenas.nbytes)
    record = np.array([0, address(arenas)], np.int64).view(_Record)
    record.keeps = arenas
    return record


class Bridge:
    def __init__(self) -> None:
        code = cached(("bridge", host_key()), _compile_bridge)
        self.library = llvm.Library(code, ["call", "run", "work", "cancelled"])
        pools = aligned_bytes(8 * 2 * POOL_WORDS, zeroed=True).view(np.int64).reshape(2, -1)
        self.pool = pools[0]
        self.slots = aligned_bytes(8 * SLOT_WORDS * MOST_WORKERS, zeroed=True).view(np.int64).reshape(-1, SLOT_WORDS)
        pools[:, [POOL.run, POOL.cancelled, POOL.slots]] = (
            self.library["run"],
            self.library["cancelled"],
            address(self.slots),
        )
        pools[:, list(API.values())] = [_function_address(name) for name in API]
        self.name = np.frombuffer(b"run\0", np.uint8)
        self.method = np.array([address(self.name), self.library["call"], FASTCALL, 0], np.int64)
        self.new_builtin = _python(
            "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        self.lock = threading.Lock()
        _python("Py_IncRef", None, ctypes.py_object)(self)  # workers may still spin while Python shuts down
        system.at_fork(after_in_child=self._restart)

    def hire(self, workers: int) -> None:
        """Have at least so many workers. They sleep when there is nothing to do."""
        with self.lock:
            for worker in range(self.pool[POOL.workers], min(workers, MOST_WORKERS)):
                slot = self.slots[worker]
                lock = _python("PyThread_allocate_lock", ctypes.c_void_p)()
                _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
                slot[[SLOT.state, SLOT.part, SLOT.lock, SLOT.pool]] = 0, worker + 1, lock, address(self.pool)
                start = _python("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
                if start(self.library["work"], address(slot)) == -1:
                    break  # callers do the parts that no worker takes
                self.pool[POOL.workers] = worker + 1

    def _restart(self) -> None:
        """A forked child has none of its parent's threads."""
        workers, self.lock = int(self.pool[POOL.workers]), threading.Lock()
        self.pool[[POOL.workers, POOL.busy]] = 0
        self.hire(workers)

    def builtin(
        self,
        entry: int,
        blocks: Mapping[CALL, np.ndarray],
        tensors: Sequence[tuple[np.dtype, Sequence[int]]],
        inputs: int,
        pinned: Mapping[int, np.ndarray],
        problems: tuple[str, ...],
        owner: Any,
    ) -> Call:
        """A function that calls `entry`. `tensors` are the inputs, the outputs and the arena."""
        shapes = np.array([size for _, shape in tensors for size in shape], np.int64)
        header = {field: address(block) for field, block in blocks.items()}
        header |= {
            CALL.entry: entry,
            CALL.pool: address(self.pool),
            CALL.inputs: inputs,
            CALL.tensors: len(tensors) - 1,
        }
        header |= {
            CALL.ndarray: id(np.ndarray),
            CALL.none: id(None),
            CALL.error: id(InputError),
            CALL.problems: id(problems),
        }
        words, next_shape = [header[field] for field in CALL], address(shapes)
        for i, (dtype, shape) in enumerate(tensors):
            words += [
                id(dtype),
                len(shape),
                next_shape,
                *((address(pinned[i]), pinned[i].nbytes) if i in pinned else (0, 0)),
            ]
            next_shape += 8 * len(shape)
        record = np.array(words, np.int64).view(_Record)
        record.keeps = (blocks, tensors, shapes, pinned, problems, owner)
        return self.new_builtin(address(self.method), record, None)


@functools.cache
def bridge() -> Bridge:
    return Bridge()


def _function_address(name: str) -> Any:
    if name != "PyArray_NewFromDescr":
        return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    table = _python("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(capsule, None)
    return ctypes.c_void_p.from_address(table + 8 * NEW_FROM_DESCR).value


def _compile_bridge() -> bytes:
    from strop.devices.bridge_code import bridge_module
    from strop.simd.targets import find_target

    target = find_target("host")
    return llvm.compile_object(str(bridge_module(target)), target)


@functools.cache
def host_key() -> tuple[str, ...]:
    """What tells this CPU's code from another's."""
    return llvm.host_triple(), llvm.host_cpu(), *sorted(llvm.host_features())
