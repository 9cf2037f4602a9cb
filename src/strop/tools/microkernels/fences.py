"""Run a kernel many times against memory that cannot be touched, here or under an emulator.

Each call has a slab: a run of float32 that holds its operands. A generated driver copies the slab to just after one
guard page or just before another, calls the kernel, and copies the slab back.
"""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop import system
from strop.codegen.emit.harness import PAGE, SYSTEM_CALLS, link_harness
from strop.codegen.generate import Generated
from strop.devices.emulated import EmulatedProgram, Emulator
from strop.devices.native.bridge import bridge, call_words
from strop.devices.protocol import State
from strop.errors import StropError
from strop.ir import TensorType
from strop.simd import Function, Pointer, llvm, select
from strop.simd.targets import runs_here
from strop.tools.microkernels.kernel import Microkernel

LENGTH, AT_END, START, SIZE, OPERANDS = range(5)  # the columns of the driver's table


@dataclass
class Call:
    length: int
    at_end: bool
    slab: np.ndarray
    offsets: list[int]  # in the slab, of each input and then the output


def fenced(data: np.ndarray, at_end: bool) -> np.ndarray:
    """A copy that ends, or starts, at a page which cannot be touched."""
    page = mmap.PAGESIZE
    size = -(-max(data.nbytes, 1) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        system.forbid_access(memory.ctypes.data + offset, page)
    copy: np.ndarray = np.ndarray(data.shape, data.dtype, memory, page + (size - data.nbytes) * at_end)
    copy[...] = data
    return copy


def run_fenced(kernel: Microkernel, calls: Sequence[Call], emulator: Emulator | None) -> list[np.ndarray]:
    """Make the calls between guard pages, and give each one's memory afterwards. A fault raises `StropError`."""
    starts = np.cumsum([0, *[call.slab.size for call in calls]])
    rows = [[call.length, call.at_end, start, call.slab.size, *call.offsets] for call, start in zip(calls, starts)]
    table, before = np.array(rows, np.int64), np.concatenate([call.slab for call in calls])
    driver = _driver(kernel, table, before)
    if emulator:
        program = EmulatedProgram(link_harness(driver), driver.interface, emulator)
        (after,) = program.run([table, before], {}, State())
    else:
        after = _run_in_child(driver, table, before)
    return np.split(after, starts[1:-1])


def _run_in_child(driver: Generated, table: np.ndarray, before: np.ndarray) -> np.ndarray:
    bridge()  # once for all forked children
    try:
        return system.run_in_child(_run, llvm.compile_object(str(driver.module), driver.module.target), table, before)
    except ChildProcessError as error:
        raise StropError(f"the kernel ended with status {error}") from None


def _run(code: bytes, table: np.ndarray, before: np.ndarray) -> np.ndarray:
    library, arena, after = llvm.Library(code, ["entry"]), fenced(np.zeros(PAGE, np.uint8), True), np.zeros_like(before)
    io = np.array([array.ctypes.data for array in (table, before, after)])
    call_words(library["entry"], 0, arena.ctypes.data, 0, io.ctypes.data)
    return after


def _driver(kernel: Microkernel, table: np.ndarray, slabs: np.ndarray) -> Generated:
    """An entry point from the table and the slabs to the slabs. Its arena is one page, with a guard page after it."""
    generated, fn = kernel.generate("kernel"), Function(kernel.target, "i32")
    weights, arena, state, io, _, pool = (fn.pointer_parameter() for _ in range(6))
    before, after = io.load_pointer(1, np.int32), io.load_pointer(2, np.int32)
    low, high = _after_guard(arena), arena + PAGE
    operands = fn.stack(fn.target.index, table.shape[1] - OPERANDS)
    for number in fn.loop(len(table)):
        row = io.load_pointer(0, np.int64) + number * table.shape[1]
        cells = [(row + column).load().to(fn.target.index) for column in range(table.shape[1])]
        at_end = cells[AT_END].differs(0)
        base = Pointer(fn, fn.assign(f"select {at_end}, {high}, {low}"), before.dtype)
        slab = base + select(at_end, -cells[SIZE], 0)
        for i, offset in enumerate(cells[OPERANDS:]):
            operands.store_pointer(i, slab + offset)
        for k in fn.loop(cells[SIZE]):
            (slab + k).store((before + cells[START] + k).load())
        fn.call("@kernel", weights, arena, state, operands, row + LENGTH, pool, returns=np.int32)
        for k in fn.loop(cells[SIZE]):
            (after + cells[START] + k).store((slab + k).load())
    fn.ret(fn.constant(0, np.int32))
    generated.module.add(fn, "entry", public=True)
    inputs = tuple(TensorType(array.dtype, array.shape) for array in (table, slabs))
    interface = replace(generated.interface, inputs=inputs, outputs=inputs[1:], symbols=(), arena=PAGE)
    return replace(generated, interface=interface)


def _after_guard(arena: Pointer) -> Pointer:
    """Memory that starts where a guard page ends."""
    fn, machine = arena.fn, arena.fn.target.architecture
    if runs_here(fn.target):
        return arena
    if machine == "wasm32":  # an address below 0 traps, and the stack above is all but empty
        return Pointer(fn, "null", arena.dtype)
    number, anonymous, fixed = SYSTEM_CALLS[machine][1][1], 0x22, 0x10  # of Linux's mmap
    guard = fn.call("@system", 0, 2 * PAGE, 0, anonymous, -1, 0, number, returns="ptr")
    return fn.call("@system", guard + PAGE, PAGE, 3, anonymous | fixed, -1, 0, number, returns="ptr")
