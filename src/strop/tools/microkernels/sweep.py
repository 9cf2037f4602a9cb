"""Test a microkernel against NumPy around the edges of its tile, and time it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from strop.devices.emulated import VECTOR_BITS, Emulator, Qemu, Wasmtime, emulator_for
from strop.errors import InputError, StropError
from strop.simd.targets import runs_here
from strop.storage.memory import aligned_bytes
from strop.tools.bench.timing import race
from strop.tools.microkernels.fences import Call, run_fenced
from strop.tools.microkernels.kernel import Microkernel

CANARY = 12345.678  # between operands
GAP = 3
SPECIAL = (np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -2.5)


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["passed", "failed", "not run"]
    calls: int
    detail: str


def check_kernel(kernel: Microkernel) -> Outcome:
    target = kernel.target
    if not runs_here(target) and target.architecture == "x86_64" and not target.qemu_cpu:
        return _check_assembly(kernel)
    count, runners = 0, _runners(kernel)
    for place, (emulator, scale) in runners.items():
        calls = list(_calls(kernel, kernel.loops.lanes * scale))
        count += len(calls)
        try:
            slabs = run_fenced(kernel, calls, emulator)
        except InputError:  # a missing tool is no fault of the kernel
            raise
        except StropError as error:
            return Outcome(kernel.name, "failed", count, f"{place}: {error}")
        for call, slab in zip(calls, slabs):
            if problem := _problem(kernel, call, slab):
                return Outcome(kernel.name, "failed", count, f"{place}, length {call.length}: {problem}")
    return Outcome(kernel.name, "passed", count, ", ".join(runners))


def time_kernels(kernels: Sequence[Microkernel], length: int, seconds: float) -> dict[str, float]:
    """Seconds a call on `length` elements, for those kernels that this CPU runs itself."""
    x, y = (aligned_bytes(4 * length).view(np.float32) for _ in range(2))
    for seed, array in enumerate((x, y)):
        np.random.default_rng(seed).standard_normal(dtype=np.float32, out=array)
    native = [kernel for kernel in kernels if runs_here(kernel.target)]
    return race({k.name: k.bind(*(x, y)[: k.family.arrays], *k.family.numbers[:1]) for k in native}, seconds, 5)


def _runners(kernel: Microkernel) -> dict[str, tuple[Emulator | None, int]]:
    """Each place where the kernel runs, with its emulator and its vector scale."""
    if runs_here(kernel.target):
        return {"this CPU": (None, 1)}
    emulator = emulator_for(kernel.target)
    if isinstance(emulator, Wasmtime):
        return {"wasmtime": (emulator, 1)}
    if not (kernel.target.scalable and isinstance(emulator, Qemu)):
        return {emulator.program: (emulator, 1)}
    cpus = {bits: replace(emulator, cpu=emulator.cpu.format(bits=bits)) for bits in VECTOR_BITS[:3]}
    return {f"qemu at {bits} bits": (each, int(bits) // 64) for bits, each in cpus.items()}


def _check_assembly(kernel: Microkernel) -> Outcome:
    """Check a kernel that cannot run here: its main loop must move as many whole vectors as its name says."""
    register = {32: "%ymm", 64: "%zmm"}[kernel.target.vector_bytes]
    loop = re.split(r"\n\tj", kernel.assembly.partition("Inner Loop Header")[2])[0]
    lines = [line for line in loop.splitlines() if register in line and not re.search("%rip|%rsp", line)]
    found = len({address for line in lines for address in re.findall(r"-?\d*\(%.*\)", line)})
    arrays = kernel.family.arrays if kernel.family.reduction else kernel.family.arrays + 1  # with the output
    wanted = kernel.loops.vectors * arrays
    if found != wanted:
        return Outcome(kernel.name, "failed", 0, f"its main loop moves {found} vectors, not {wanted}")
    return Outcome(kernel.name, "not run", 0, f"neither this CPU nor qemu has {kernel.target.name}; assembly checked")


def _calls(kernel: Microkernel, lanes: int) -> Iterator[Call]:
    family, rng, tile = kernel.family, np.random.default_rng(0), lanes * kernel.loops.vectors
    edges = [tiles * tile + extra for tiles in (2, 3, 5) for extra in (-1, 0, 1, lanes + 1)]
    output = family.arrays + 1 if family.numbers else family.arrays
    # The operand that is nearest the guard page, at which end, how many elements away, and whether in place.
    layouts = [(first, at_end, 0, False) for first in (*range(family.arrays), output) for at_end in (False, True)]
    layouts += [(0, False, 1, False), *[(0, at_end, 0, True) for at_end in (False, True) if not family.reduction]]
    numbers = itertools.cycle(family.numbers)
    for length in sorted({*range(1, tile + lanes + 2), *edges}):
        for turn, layout in enumerate(layouts, length):
            arrays = rng.standard_normal((family.arrays, length)) * 4
            if turn % 4 == 0:
                arrays[:, rng.integers(length, size=2)] = rng.choice(SPECIAL, (family.arrays, 2))
            elif family.reduction:  # of one sign, so that a stray zero or canary would win
                arrays = np.abs(arrays) * (-1) ** turn
            inputs = [*arrays, *[np.array([number]) for number in itertools.islice(numbers, 1)]]
            yield _lay_out([*inputs, np.full(1 if family.reduction else length, CANARY)], *layout)
    if family.reduction:  # every lane of every accumulator, and of the tail, decides a result
        for peak in np.eye(2 * tile + 2 * lanes - 1):
            yield _lay_out([(peak - 2) * (-1 if family.reduction == "min" else 1), np.array([CANARY])], *layouts[1])


def _lay_out(operands: list[np.ndarray], first: int, at_end: bool, away: int, in_place: bool) -> Call:
    order = sorted(range(len(operands)), key=lambda i: i != first)
    slab = np.full(sum(x.size + GAP for x in operands) + away, CANARY, np.float32)
    offsets, used = [0] * len(operands), away
    for i in order:
        offsets[i] = slab.size - used - operands[i].size if at_end else used
        slab[offsets[i] :][: operands[i].size] = operands[i]
        used += operands[i].size + GAP
    return Call(operands[0].size, at_end, slab, [*offsets[:-1], offsets[0 if in_place else -1]])


def _problem(kernel: Microkernel, call: Call, after: np.ndarray) -> str:
    family, (*starts, output) = kernel.family, call.offsets
    x = [call.slab[at:][: call.length if i < family.arrays else 1].astype(float) for i, at in enumerate(starts)]
    if kernel.loops.strategy == "pminmax":
        x[0][np.isnan(x[0])] = np.inf if family.reduction == "min" else -np.inf
    with np.errstate(all="ignore"):
        want = np.atleast_1d(family.oracle(*x)).astype(np.float32)
        got = after[output:][: want.size]
        scale = np.abs(x[0]).sum() if family.reduction else np.maximum(np.abs(want), 1)
        near = np.isfinite(want) & (np.abs(got - want) <= family.error * scale)
    right = near | (got == want) | (np.isnan(got) & np.isnan(want))
    if not right.all():
        return f"element {right.argmin()} is {got[right.argmin()]}, not {want[right.argmin()]}"
    changed = after.view(np.int32) != call.slab.view(np.int32)
    changed[output:][: want.size] = False
    return "it wrote outside its output" if changed.any() else ""
