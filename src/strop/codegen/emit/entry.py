"""The entry point: `int32 entry(weights, arena, state, io, dims, pool)`.

`io` holds the addresses of the inputs and then the outputs, and `dims` the int64 value of each symbol. `pool` is null,
or starts with two function pointers. `run(pool, task, context, parts, threads)` calls `task(context, part, thread,
follows)` for every part, on threads numbered below `threads`; `follows` is 1 if that thread just did the part before.
`int32 cancelled(pool)` tells a loop to stop. The status is 0, `CANCELLED`, or the number of a failed check.

LLVM's time grows faster than a function's length. So a long entry point keeps only its checks, branches and loops, and
calls a section, a function with the same parameters, for each run of steps between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from strop.codegen.bands.chain import Chain, parts_of
from strop.codegen.emit.calls import Caller, Kernels
from strop.codegen.emit.tasks import Launcher, SizeLoader
from strop.codegen.interface import CANCELLED
from strop.codegen.schedule.arena import Arena
from strop.codegen.schedule.items import Assign, Branch, Check, Item, Loop, Unshared, items_within
from strop.ir.dims import product
from strop.kernels.step import Buffer, Step, View
from strop.simd import Function, Index, Module, Pointer, Vec

REGIONS = ("weights", "arena", "state", "io")
POLL_CYCLES = 50_000_000  # of work in loops, between asking whether to stop
SECTION_ITEMS = 32  # the most in a section, and in an entry point that has no sections
FEWEST_ITEMS = 4  # that are worth a section
# Steps of so many indices, on average, take so long that the code between them need not be optimised.
LONG_STEP = 50_000


class _Routine:
    """The entry point or a section: a function with the entry's parameters."""

    def __init__(self, fn: Function, kernels: Kernels, arena: Arena) -> None:
        self.fn, self.arena = fn, arena
        *pointers, self.dims, self.pool = (fn.pointer_parameter() for _ in range(6))
        self.regions = dict(zip(REGIONS, pointers))
        self.caller = Caller(kernels, fn, self.start)

    def start(self, buffer: Buffer) -> Pointer:
        """A buffer's address. That of scratch memory is the first thread's."""
        fn = self.fn
        if buffer.region == "io":
            return self.regions["io"].load_pointer(int(buffer.position))
        if buffer.region == "scratch":
            return self.regions["arena"] + fn.size(self.arena.scratch) + fn.size(buffer.position)
        place = self.regions[buffer.region] + fn.size(buffer.position)
        return place if buffer.data is None else place.load_pointer()  # a constant that lies outside the block


class Entry:
    """Writes an entry point.

    With `timed`, the output of that number gets the clock's reading before each item, and after the last.
    """

    def __init__(self, module: Module, arena: Arena, symbols: Sequence[str], threads: int, timed: int | None) -> None:
        self.module, self.arena, self.symbols, self.timed = module, arena, symbols, timed
        self.problems: list[str] = []
        self.kernels: list[list[str]] = []  # for each item, the symbols that it calls
        self.launcher = Launcher(Kernels(module), arena, threads)
        self.fn = Function(module.target, "i32")
        self.own = _Routine(self.fn, self.launcher.kernels, arena)
        self.caller = self.own.caller
        self.status = self.fn.var(self.fn.constant(0, np.int32))
        self.unpolled = self.fn.var(self.fn.constant(0, np.int64))
        self.depth = self.loops = 0  # how many bodies, and how many loops, enclose the item being written

    def generate(self, items: Sequence[Item | Chain], name: str) -> None:
        fn, nested = self.fn, all_items(items)
        counters = [item.counter for item in nested if isinstance(item, Loop)]
        inner = dict.fromkeys(name for item in nested if isinstance(item, Assign) for name in item.sizes)
        self.slots = {each: i for i, each in enumerate([*self.symbols, *self.arena.derived, *counters, *inner])}
        self.sizes = fn.stack(fn.target.index, len(self.slots))
        self.is_long = len(nested) > SECTION_ITEMS
        self.is_quick = self.is_long and _mean_indices(items) >= LONG_STEP
        fn.quick = self.is_quick and not counters
        for i, each in enumerate(self.symbols):
            self.define(each, (self.own.dims.to(np.int64) + i).load().to(fn.target.index))
        for each, dim in self.arena.derived.items():
            self.define(each, fn.size(dim))
        with fn.target.standard_floats(fn), fn.forever() as self.exit:
            self.clock(self.own)
            self.items(items)
            fn.leave(self.exit, fn.constant(True, bool))
        fn.ret(self.status.get())
        self.module.add(fn, name, public=True)

    def items(self, items: Sequence[Item | Chain]) -> None:
        for is_work, group in groupby(items, lambda item: isinstance(item, Step | Chain | Unshared)):
            run = list(group)
            if is_work and self.is_long and len(run) >= FEWEST_ITEMS:
                for start in range(0, len(run), SECTION_ITEMS):
                    self.section(run[start : start + SECTION_ITEMS])
            else:
                for item in run:
                    self.item(self.own, item)

    def body(self, items: Sequence[Item]) -> None:
        self.depth += 1
        self.items(items)
        self.depth -= 1

    def section(self, items: Sequence[Item | Chain]) -> None:
        """Write and call a section. Its `dims` are all the sizes that the entry point has defined."""
        fn = Function(self.module.target, quick=self.is_quick and not self.loops)
        section = _Routine(fn, self.launcher.kernels, self.arena)
        sizes = section.dims.to(fn.target.index)
        fn.sizes = SizeLoader(self.fn.sizes, lambda name: (sizes + self.slots[name]).load_unchanging())
        for item in items:
            self.item(section, item)
        self.fn.call(f"@{self.module.add(fn, 'section')}", *self.own.regions.values(), self.sizes, self.own.pool)

    def item(self, routine: _Routine, item: Item | Chain) -> None:
        """Write one item. Only steps, chains and copies may lie in a section."""
        match item:
            case Step() | Chain():
                self.launcher.run(routine.caller, routine.pool, item)
            case Unshared():
                output, source = map(routine.caller.place, item.copy.views)
                with routine.fn.when(routine.fn.pure(f"icmp ne {output}, {source.name}", np.dtype(bool), 1)):
                    self.launcher.run(routine.caller, routine.pool, item.copy)
            case Check():
                self.check(item)
            case Assign():
                for name, size in [(name, self.number(view)) for name, view in item.sizes.items()]:
                    self.define(name, size)
            case Branch():
                self.branch(item)
            case Loop():
                self.loop(item)
        if not self.depth:
            self.kernels.append(list(dict.fromkeys(self.launcher.kernels.called)))
            self.launcher.kernels.called.clear()
            self.clock(routine)

    def define(self, name: str, value: Index) -> None:
        self.fn.sizes[name] = value
        (self.sizes + self.slots[name]).store(value)

    def reload(self, names: Sequence[str]) -> None:
        """Read these sizes again, where paths that assign them meet."""
        self.fn.sizes.update({name: (self.sizes + self.slots[name]).load() for name in names})

    def number(self, view: View) -> Vec:
        """A view's one element as a size, held far enough from the type's ends that sums of sizes cannot wrap."""
        place = self.caller.place(view)
        if view.buffer is None:
            return self.fn.index(place)
        most = 1 << 8 * self.fn.target.index.itemsize - 2
        return place.load().min(most).max(-most).to(self.fn.target.index)

    def clock(self, routine: _Routine) -> None:
        if self.timed is not None:
            readings = routine.regions["io"].load_pointer(self.timed, np.int64)
            (readings + len(self.kernels)).store(routine.fn.target.clock(routine.fn))

    def stop(self, condition: Vec, status: int) -> None:
        with self.fn.when(condition):
            self.status.set(status)
        self.fn.leave(self.exit, condition)

    def check(self, check: Check) -> None:
        self.problems.append(check.problem)
        fails = ~self.caller.place(check.flag).load() if check.flag.buffer else self.number(check.flag) < 0
        self.stop(fails, len(self.problems))

    def branch(self, branch: Branch) -> None:
        flag = self.caller.place(branch.flag).load()
        for condition, body in ((flag, branch.if_true), (~flag, branch.if_false)):
            with self.fn.when(condition):
                self.body(body)
        self.reload(branch.sizes)

    def loop(self, loop: Loop) -> None:
        fn = self.fn
        count, turn = self.caller.place(loop.count).load(), fn.var(fn.constant(0, np.int64))
        steps = [step.merged() for step in all_items(loop.body) if isinstance(step, Step)]
        self.loops += 1
        with fn.forever() as done:
            i = turn.get()
            fn.leave(done, (i >= count) | ~self.caller.place(loop.flag).load())
            cancelled = fn.var(fn.constant(0, np.int32))
            self.unpolled.set(self.unpolled.get() + int(min(20 + self.launcher.cycles(steps), POLL_CYCLES)))
            with fn.when((self.unpolled.get() >= POLL_CYCLES) & ~self.own.pool.is_null()):
                self.unpolled.set(0)
                cancelled.set(fn.call(self.own.pool.load_pointer(1).name, self.own.pool, returns=np.int32))
            self.stop(cancelled.get().differs(0), CANCELLED)
            self.define(loop.counter, i.to(fn.target.index))
            self.reload(loop.sizes)
            self.body(loop.body)
            turn.set(i + 1)
        self.loops -= 1
        del fn.sizes[loop.counter]
        self.reload(loop.sizes)


def all_items(items: Sequence[Item | Chain]) -> list[Item]:
    """The items, with those in chains and in bodies."""
    return [inner for item in items for part in parts_of(item) for inner in items_within(part)]


def _mean_indices(items: Sequence[Item | Chain]) -> float:
    """The typical size of an item's index space. A branch or a loop counts as empty, since it may do nothing."""
    steps = [step for item in items for step in parts_of(item) if isinstance(step, Step)]
    return sum(step.estimate(product(step.extents)) for step in steps) / len(items)
