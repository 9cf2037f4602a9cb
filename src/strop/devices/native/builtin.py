"""A call as a CPython builtin, in generated code: it checks the arrays, makes the outputs and finds an arena.

It reads the fields of NumPy's arrays where they lie, so it is used only if `layouts_hold`.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from strop.codegen.interface import CANCELLED, Interface
from strop.devices.native.entering import DIMS, Binding, enter
from strop.devices.native.records import (
    WORD,
    Record,
    address,
    as_word,
    atomic_load,
    atomic_store,
    call_c,
    compare_exchange,
    exchange,
    function_address,
    python_function,
    record,
)
from strop.devices.protocol import Call
from strop.errors import InputError
from strop.simd import Function, Index, Pointer, Vec
from strop.simd.llvm import Library
from strop.simd.vector import I32, select
from strop.storage.memory import ALIGNMENT, FORGETTING, HUGE

# Byte offsets in PyObject and PyArrayObject.
TYPE = object.__basicsize__ - 8
DATA, RANK, SHAPE, STRIDES, DTYPE, FLAGS = (object.__basicsize__ + offset for offset in (0, 8, 16, 24, 40, 48))
DENSE_AND_ALIGNED, WRITEABLE = 0x101, 0x400
ABI_VERSION, ARRAY_TYPE, NEW_FROM_DESCR = 0, 2, 94  # places in NumPy's table of C functions
NUMPY_2, FASTCALL = 0x02000000, 0x80

# A program's record is followed by the dtype of each input and output, and of the arena; then, for each input
# and output, the bytes of an element, and the input whose place it may take or else -1.
PROGRAM = IntEnum(
    "PROGRAM",
    "Py_IncRef Py_DecRef PyList_New PyList_SetItem PyTuple_GetItem PyErr_SetObject "
    "new_array ndarray none error problems arenas peak inputs tensors",
    start=0,
)
FUNCTIONS = [field.name for field in PROGRAM if field < PROGRAM.new_array]
# A builtin's is followed by the call's. `axes` and `pins` are positions of later words in it: where each tensor's
# shape starts, and for each pinned input its number, its value's address and its bytes.
BUILTIN = IntEnum("BUILTIN", "program arguments axes pins end", start=0)
ARENAS = 64  # spare ones that a program keeps, one for each thread that has called it at once


@functools.cache
def layouts_hold() -> bool:
    """Whether this CPython and this NumPy are as the builtin assumes. No address is followed before it is checked."""
    if sys.implementation.name != "cpython" or np.ndarray.__basicsize__ < FLAGS + 4:
        return False
    probe = np.zeros((3, 5, 7), np.int16)[1:]

    def word(offset: int, kind: Any = ctypes.c_int64) -> int:
        return kind.from_address(id(probe) + offset).value

    found = word(TYPE), word(DATA), word(RANK, ctypes.c_int32), word(DTYPE), word(FLAGS, ctypes.c_int32)
    if found != (id(np.ndarray), address(probe), 3, id(probe.dtype), probe.flags.num):
        return False
    if word(STRIDES) != word(SHAPE) + 24 or (*(ctypes.c_int64 * 3).from_address(word(SHAPE)),) != probe.shape:
        return False
    try:
        table, _ = _numpy_table(), [python_function(name) for name in (*FUNCTIONS, "PyCFunction_NewEx")]
    except (AttributeError, ValueError):
        return False
    return table[ARRAY_TYPE] == id(np.ndarray) and ctypes.PYFUNCTYPE(ctypes.c_uint)(table[ABI_VERSION])() == NUMPY_2


def _numpy_table() -> Any:
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    read = python_function("PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_void_p)
    return read(capsule, None)


@functools.cache
def _shared_words() -> list[int]:
    functions = [function_address(python_function(name)) for name in FUNCTIONS]
    return [*functions, _numpy_table()[NEW_FROM_DESCR], id(np.ndarray), id(None), id(InputError)]


@functools.cache
def _builtin_maker(code: int) -> Callable[[Record], Call]:
    name = np.frombuffer(b"run\0", np.uint8)
    method = record([address(name), code, FASTCALL, 0], name)
    python_function("Py_IncRef", None, ctypes.py_object)(method)  # a builtin reads it even as it is freed
    make = python_function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    where = address(method)
    return lambda words: make(where, words, None)


class Builtins:
    """Makes the calls of one program."""

    def __init__(self, library: Library, dtypes: Sequence[np.dtype], interface: Interface) -> None:
        inputs, problems = len(interface.inputs), interface.problems
        partners = {inputs + output: source for source, output in interface.in_place}
        sharing = [word for i, dtype in enumerate(dtypes) for word in (dtype.itemsize, partners.get(i, -1))]
        self.inputs, self.new_builtin = inputs, _builtin_maker(library["call"])
        arenas = np.empty(ARENAS, object)  # NumPy drops the references in it, and passes over nulls
        ctypes.memset(address(arenas), 0, arenas.nbytes)
        dtypes = [*dtypes, np.dtype(np.uint8)]
        words = [*_shared_words(), id(problems), address(arenas), 0, inputs, len(dtypes) - 1, *map(id, dtypes)]
        self.program = record(words + sharing, problems, arenas, dtypes)
        self.address, self.axes = address(self.program), len(BUILTIN) + DIMS + len(interface.symbols)
        ranks = [*[len(type.shape) for type in interface.inputs + interface.outputs], 1]
        self.starts = list(itertools.accumulate(ranks, initial=self.axes + len(ranks) + 1))

    def make(self, binding: Binding) -> Call:
        pins: list[int] = []
        for i, value in binding.pinned.items():
            pins += i, address(value), value.nbytes
        arguments, end = len(binding.shapes) if binding.into else self.inputs, self.starts[-1]
        words = [self.address, arguments, self.axes, end, end + len(pins), *binding.words, *self.starts]
        for shape in binding.shapes:
            words += shape
        words += binding.arena_bytes + ALIGNMENT, *pins
        return self.new_builtin(record(words, self.program, binding))


def write_call(fn: Function) -> None:
    """`call(*arrays)`: a list of the outputs, or `None` if the arrays are not exactly those described."""
    _Call(fn).write()


def _field(python_object: Pointer, offset: int, dtype: np.dtype = WORD) -> Pointer:
    return (python_object.to(np.uint8) + offset).to(dtype)


class _Call:
    def __init__(self, fn: Function) -> None:
        self.fn, self.words = fn, _field(fn.pointer_parameter(), DATA).load_pointer(0, WORD)
        self.arguments, self.given = fn.pointer_parameter(WORD), fn.parameter()
        self.program = self.words.load_pointer(BUILTIN.program, WORD)
        self.inputs, self.tensors = (self.program + PROGRAM.inputs).load(), (self.program + PROGRAM.tensors).load()
        self.none = self.program.load_pointer(PROGRAM.none)

    def write(self) -> None:
        fn = self.fn
        io = Pointer(fn, fn.assign(f"alloca i64, {self.tensors}"), WORD)
        self.check_arguments(io)
        with fn.when(self.given > self.inputs):
            self.check_overlaps(io)
        self.results = self.python("PyList_New", self.tensors - self.inputs, returns="ptr")
        self.fail(self.results.is_null())
        for i in fn.loop(self.tensors, self.inputs):
            self.fail((array := self.output(i)).is_null())
            self.python("PyList_SetItem", self.results, i - self.inputs, array, returns=I32)
            (io + i).store_pointer(0, _field(array, DATA).load_pointer())
        self.fail((arena := self.take_arena(io)).is_null())
        start = _field(arena, DATA).load_pointer()
        status = enter(self.words + len(BUILTIN), start + (-as_word(start) & ALIGNMENT - 1), io)
        self.give_arena(arena, io)
        with fn.when(status.differs(0) & status.differs(CANCELLED)):
            problems = self.program.load_pointer(PROGRAM.problems)
            problem = self.python("PyTuple_GetItem", problems, status.to(WORD) - 1, returns="ptr")
            self.python("PyErr_SetObject", self.program.load_pointer(PROGRAM.error), problem)
        self.fail(status.differs(0))
        fn.ret(self.results)

    def python(self, name: str, *arguments: Any, returns: Any = None) -> Any:
        return call_c(self.program, PROGRAM[name], *arguments, returns=returns)

    def decline(self, condition: Vec) -> None:
        with self.fn.when(condition):
            self.python("Py_IncRef", self.none)
            self.fn.ret(self.none)

    def fail(self, condition: Vec) -> None:
        with self.fn.when(condition):
            self.python("Py_DecRef", self.results)
            self.fn.ret("ptr null")

    def tensor(self, i: Index) -> tuple[Pointer, Vec, Pointer]:
        """The dtype, rank and shape of the input or output at `i`. The arena comes after the outputs."""
        starts = self.words + (self.words + BUILTIN.axes).load() + i
        start = starts.load()
        return (self.program + i).load_pointer(len(PROGRAM)), (starts + 1).load() - start, self.words + start

    def check_arguments(self, io: Pointer) -> None:
        fn, words = self.fn, self.words
        self.decline(self.given.differs((words + BUILTIN.arguments).load()))
        for i in fn.loop(self.given):
            array, is_output = (self.arguments + i).load_pointer(), self.inputs <= i
            with fn.when(~is_output | as_word(array).differs(as_word(self.none))):
                self.check(array, i, select(is_output, fn.constant(WRITEABLE, I32), 0) | DENSE_AND_ALIGNED)
                (io + i).store_pointer(0, _field(array, DATA).load_pointer())
        for at in fn.loop((words + BUILTIN.end).load(), (words + BUILTIN.pins).load(), 3):
            data, value = (io + (words + at).load()).load_pointer(), (words + at).load_pointer(1)
            for byte in fn.loop((words + at + 2).load()):
                self.decline((data + byte).load().differs((value + byte).load()))

    def check_overlaps(self, io: Pointer) -> None:
        """Compare the span of each given output with those of the arguments before it. A new output spans nothing."""
        fn, sharing = self.fn, self.program + len(PROGRAM) + self.tensors + 1
        ends = Pointer(fn, fn.assign(f"alloca i64, {self.tensors}"), WORD)
        for i in fn.loop(self.tensors):
            (_, rank, shape), size = self.tensor(i), fn.var((sharing + 2 * i).load())
            for axis in fn.loop(rank):
                size.set(size.get() * (shape + axis).load())
            (ends + i).store(0)
            with fn.when((self.arguments + i).load().differs(as_word(self.none)) & size.get().differs(0)):
                (ends + i).store((io + i).load() + size.get())
        for i in fn.loop(self.tensors, self.inputs):
            start, end, partner = (io + i).load(), (ends + i).load(), (sharing + 2 * i + 1).load()
            for j in fn.loop(i * end.differs(0).to(WORD)):
                with fn.when(start < (ends + j).load()):
                    other = (io + j).load()
                    is_same = other.equals(start) & end.equals((ends + j).load())
                    self.decline((other < end) & (partner.differs(j) | ~is_same))

    def check(self, array: Pointer, i: Index, flags: Vec) -> None:
        dtype, rank, shape = self.tensor(i)
        self.decline(_field(array, TYPE).load().differs((self.program + PROGRAM.ndarray).load()))
        self.decline(_field(array, DTYPE).load().differs(as_word(dtype)))
        self.decline((_field(array, FLAGS, I32).load() & flags).differs(flags))
        self.decline(_field(array, RANK, I32).load().to(WORD).differs(rank))
        for axis in self.fn.loop(rank):
            self.decline((_field(array, SHAPE).load_pointer(0, WORD) + axis).load().differs((shape + axis).load()))

    def new_array(self, i: Index) -> Pointer:
        (dtype, rank, shape), null = self.tensor(i), "ptr null"
        self.python("Py_IncRef", dtype)
        ndarray = self.program.load_pointer(PROGRAM.ndarray)
        return self.python("new_array", ndarray, dtype, rank.to(I32), shape, null, null, "i32 0", null, returns="ptr")

    def output(self, i: Index) -> Pointer:
        """A reference to the array that was given for the output at `i`, or to a new one."""
        fn, found = self.fn, self.fn.stack(WORD, 1)
        found.store_pointer(0, self.none)
        with fn.when(self.given > i):
            found.store_pointer(0, (self.arguments + i).load_pointer())
        is_given = found.load().differs(as_word(self.none))
        with fn.when(is_given):
            self.python("Py_IncRef", found.load_pointer())
        with fn.when(~is_given):
            found.store_pointer(0, self.new_array(i))
        return found.load_pointer()

    def spares(self, stack: Pointer) -> Iterator[Pointer]:
        """A loop over the places for spare arenas, which are taken and given atomically, as there may be no GIL.

        Each thread starts at a place of its own, chosen by where its stack is, and so gets the arena that it used last.
        """
        home = (as_word(stack) >> 19) * 0x9E3779B1 >> 26
        for step in self.fn.loop(ARENAS):
            yield self.program.load_pointer(PROGRAM.arenas, WORD) + (home + step & ARENAS - 1)

    def take_arena(self, stack: Pointer) -> Pointer:
        """A spare arena if it is large enough, else a new one."""
        fn, found = self.fn, self.fn.stack(WORD, 1)
        found.store(0)
        with fn.forever() as done:
            for place in self.spares(stack):
                with fn.when(atomic_load(place).differs(0)):
                    found.store(exchange(place, 0))
                    fn.leave(done, found.load().differs(0))
            fn.leave(done, fn.constant(True, bool))
        with fn.when(found.load().differs(0)):
            size = _field(found.load_pointer(), SHAPE).load_pointer(0, WORD).load()
            with fn.when(size < self.tensor(self.tensors)[2].load()):
                self.python("Py_DecRef", found.load_pointer())
                found.store(0)
        with fn.when(found.load().equals(0)):
            found.store_pointer(0, self.new_array(self.tensors))
        return found.load_pointer()

    def give_arena(self, arena: Pointer, stack: Pointer) -> None:
        """Keep the arena as a spare one, by the rule of `memory.RecentSizes`, or free it."""
        fn, peak = self.fn, self.program + PROGRAM.peak
        held, needed = _field(arena, SHAPE).load_pointer(0, WORD).load(), self.tensor(self.tensors)[2].load()
        keeps = fn.var(fn.constant(1, WORD))
        with fn.when(held >= HUGE):
            earlier = atomic_load(peak)
            atomic_store(peak, needed.max(earlier - (earlier >> FORGETTING)))
            keeps.set((held <= 2 * earlier).to(WORD))
        with fn.forever() as done:
            with fn.when(keeps.get().differs(0)):
                for place in self.spares(stack):
                    fn.leave(done, compare_exchange(place, 0, as_word(arena)))
            self.python("Py_DecRef", arena)
            fn.leave(done, fn.constant(True, bool))
