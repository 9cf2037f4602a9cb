"""Weights that travel as narrow as their values allow, and are widened in place by the first run.

Kernels want float32 or 16-bit words where a model's file has float16 or bytes. The module's data holds the narrow
forms, and free memory follows it. Widening goes backwards from the end, and so overwrites only what it has read.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strop.codegen.bands.chain import parts_of
from strop.codegen.emit import link
from strop.codegen.generate import Generated
from strop.codegen.schedule.items import items_within, views_of
from strop.simd import Function, Module, Pointer
from strop.storage.memory import ALIGNMENT

U8, U16, I32, F32 = map(np.dtype, (np.uint8, np.uint16, np.int32, np.float32))
HEADER = ALIGNMENT  # before the weights; its first byte says whether they are wide yet


@dataclass(frozen=True)
class Run:
    """A run of weights of type `wide`, stored narrower: as bytes to which `offset` is added, or as float16."""

    stored: np.ndarray
    wide: np.dtype
    offset: int = 0


def embed_compactly(generated: Generated, name: str) -> tuple[str, str | None]:
    """Embed the weights in narrow forms. Gives their address, and any function to call before they are read."""
    module, weights, runs = generated.module, generated.weights, list(_runs(generated))
    if all(run.wide == U8 for run in runs):
        return link.embed(module, name, weights), None
    stored = np.concatenate([np.zeros(HEADER, U8), *[run.stored.view(U8) for run in runs]])
    # The linker puts zeroed data last, after the only writable data that there is.
    symbol, room = link.embed(module, name, stored, writable=True), HEADER + weights.nbytes - stored.nbytes
    module.declare(f"@{name}_room = internal global [{room} x i8] zeroinitializer")
    module.declare(f'@llvm.used = appending global [1 x ptr] [ptr @{name}_room], section "llvm.metadata"')
    fn = Function(module.target)
    start, read, written = Pointer(fn, symbol, U8), stored.nbytes, HEADER + weights.nbytes
    with fn.when(start.load().equals(0)):
        start.store(1)
        for run in reversed(runs):
            read, written = read - run.stored.nbytes, written - run.stored.size * run.wide.itemsize
            if read != written or run.wide != U8:
                widener = _widener(module, run.stored.dtype, run.wide)
                fn.call(f"@{widener}", start + read, start + written, run.stored.size, run.offset)
    return f"getelementptr (i8, ptr {symbol}, i32 {HEADER})", f"@{module.add(fn, 'widen')}"


def _runs(generated: Generated) -> Iterator[Run]:
    items = [inner for item in generated.items for part in parts_of(item) for inner in items_within(part)]
    views = [view for item in items for view in views_of(item) if view.buffer and view.buffer.region == "weights"]
    types = {0: U8} | {int(view.buffer.position): view.dtype for view in views if view.buffer}
    starts = sorted(types)
    for start, stop in zip(starts, [*starts[1:], generated.weights.nbytes]):
        if stop > start:
            yield _narrowest(generated.weights[start:stop].view(types[start]))


def _narrowest(data: np.ndarray) -> Run:
    """The narrowest form that gives back the same bits."""
    with np.errstate(all="ignore"):
        if (
            data.dtype in (np.int16, I32, F32)
            and (least := float(data.min())) > -(2**24)
            and float(data.max()) - least <= 255
        ):
            offset = int(data.min().astype(I32))
            run = Run((data.astype(I32) - offset).astype(U8), data.dtype, offset)
            if (run.stored.astype(I32) + run.offset).astype(data.dtype).tobytes() == data.tobytes():
                return run
        if data.dtype == F32 and (halves := data.astype(np.float16)).astype(F32).tobytes() == data.tobytes():
            return Run(halves.view(U16), F32)
    return Run(data.view(U8), U8)


def _widener(module: Module, stored: np.dtype, wide: np.dtype) -> str:
    """Write `void widen(source, destination, count, offset)`, which works from the last vector to the first."""
    fn = Function(module.target)
    source, destination = fn.pointer_parameter(stored), fn.pointer_parameter(wide)
    count, offset, lanes = fn.parameter(), fn.parameter(I32), 16 if wide == U8 else 8
    for done in fn.loop(count, step=lanes):
        first = count - lanes - done
        x = (source + first).load(lanes)
        if wide != U8:
            x = fn.target.from_half(x) if stored == U16 else (x.to(I32) + offset).to(wide)
        (destination + first).store(x)
    return module.add(fn, "widen")
