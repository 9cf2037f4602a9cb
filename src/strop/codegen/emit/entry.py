"""The entry point: `int32 entry(weights, arena, state, io, dims, pool)`.

`io` holds the addresses of the inputs and then the outputs, and `dims` the int64 value of each symbol. `pool` is null,
or starts with two function pointers. `run(pool, task, context, parts, threads)` calls `task(context, part, thread,
follows)` for every part, on threads numbered below `threads`; `follows` is 1 if that thread just did the part before.
`int32 cancelled(pool)` tells a loop to stop. The status is 0, `CANCELLED`, or the number of a failed check.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from strop.codegen.bands.chain import Chain, parts_of
from strop.codegen.emit.calls import Caller
from strop.codegen.emit.sharing import PART_CYCLES, Sharing, share_chain, share_step, threads_for
from strop.codegen.interface import CANCELLED
from strop.codegen.schedule.arena import Arena
from strop.codegen.schedule.items import Assign, Branch, Check, Item, Loop, Unshared, items_within
from strop.ir.dims import product
from strop.kernels.step import Buffer, Step, View
from strop.simd import Function, Index, Module, Pointer, Vec
from strop.simd.function import index_min

REGIONS = ("weights", "arena", "state", "io")
POLL_CYCLES = 50_000_000  # of work in loops, between asking whether to stop


class Entry:
    """With `timed`, one more output gains the clock's reading before each item, and after the last."""

    def __init__(self, module: Module, arena: Arena, symbols: Sequence[str], threads: int, timed: int | None) -> None:
        self.module, self.arena, self.threads, self.timed = module, arena, threads, timed
        self.symbols = list(symbols)
        self.problems: list[str] = []
        self.kernels: list[list[str]] = []  # for each item, the symbols that it calls
        self.fn = Function(module.target, "i32")
        *pointers, self.dims, self.pool = (self.fn.pointer_parameter() for _ in range(6))
        self.regions = dict(zip(REGIONS, pointers))
        self.caller = Caller(module, self.fn, partial(self.start, self.fn, self.regions, 0), {})
        self.status = self.fn.var(self.fn.constant(0, np.int32))
        self.unpolled = self.fn.var(self.fn.constant(0, np.int64))
        self.exit, self.most_threads = "", 1

    def generate(self, items: Sequence[Item | Chain], name: str) -> None:
        fn = self.fn
        nested = [inner for item in items for part in parts_of(item) for inner in items_within(part)]
        counters = [item.counter for item in nested if isinstance(item, Loop)]
        inner = dict.fromkeys(name for item in nested if isinstance(item, Assign) for name in item.sizes)
        names = [*self.symbols, *self.arena.derived, *counters, *inner]
        self.slots = {each: i for i, each in enumerate(names, len(REGIONS))}
        self.context = fn.stack(fn.target.index, len(REGIONS) + len(names))
        for i, region in enumerate(REGIONS):
            self.context.store_pointer(i, self.regions[region])
        for i, each in enumerate(self.symbols):
            self.define(each, (self.dims.to(np.int64) + i).load().to(fn.target.index))
        for each, dim in self.arena.derived.items():
            self.define(each, fn.size(dim))
        with fn.target.standard_floats(fn), fn.forever() as self.exit:
            for position, item in enumerate(items):
                self.clock(position)
                self.item(item)
                self.kernels.append(list(dict.fromkeys(self.caller.kernels)))
                self.caller.kernels.clear()
            self.clock(len(items))
            fn.leave(self.exit, fn.constant(True, bool))
        fn.ret(self.status.get())
        self.module.add(fn, name, public=True)

    def define(self, name: str, value: Index) -> None:
        self.fn.sizes[name] = value
        (self.context + self.slots[name]).store(value)

    def reload(self, names: Sequence[str]) -> None:
        """Where paths that assign these sizes meet."""
        self.fn.sizes.update({name: (self.context + self.slots[name]).load() for name in names})

    def number(self, view: View) -> Vec:
        place = self.caller.place(view)
        if view.buffer is None:
            return self.fn.index(place)
        most = 1 << 8 * self.fn.target.index.itemsize - 2
        return place.load().min(most).max(-most).to(self.fn.target.index)

    def clock(self, position: int) -> None:
        if self.timed is not None:
            readings = self.regions["io"].load_pointer(self.timed, np.int64)
            (readings + position).store(self.fn.target.clock(self.fn))

    def stop(self, condition: Vec, status: int) -> None:
        with self.fn.when(condition):
            self.status.set(status)
        self.fn.leave(self.exit, condition)

    def item(self, item: Item | Chain) -> None:
        fn = self.fn
        if isinstance(item, Step | Chain):
            self.work(item)
        elif isinstance(item, Check):
            self.problems.append(item.problem)
            fails = ~self.caller.place(item.flag).load() if item.flag.buffer else self.number(item.flag) < 0
            self.stop(fails, len(self.problems))
        elif isinstance(item, Assign):
            for name, size in [(name, self.number(view)) for name, view in item.sizes.items()]:
                self.define(name, size)
        elif isinstance(item, Unshared):
            output, source = map(self.caller.place, item.copy.views)
            with fn.when(fn.pure(f"icmp ne {output}, {source.name}", np.dtype(bool), 1)):
                self.work(item.copy)
        elif isinstance(item, Branch):
            flag = self.caller.place(item.flag).load()
            for condition, body in ((flag, item.if_true), (~flag, item.if_false)):
                with fn.when(condition):
                    for inner in body:
                        self.item(inner)
            self.reload(item.sizes)
        else:
            self.loop(item)

    def loop(self, loop: Loop) -> None:
        fn = self.fn
        count, turn = self.caller.place(loop.count).load(), fn.var(fn.constant(0, np.int64))
        with fn.forever() as done:
            i = turn.get()
            fn.leave(done, (i >= count) | ~self.caller.place(loop.flag).load())
            cancelled = fn.var(fn.constant(0, np.int32))
            self.unpolled.set(self.unpolled.get() + int(min(20 + self.cycles(loop.body), POLL_CYCLES)))
            with fn.when((self.unpolled.get() >= POLL_CYCLES) & ~self.pool.is_null()):
                self.unpolled.set(0)
                cancelled.set(fn.call(self.pool.load_pointer(1).name, self.pool, returns=np.int32))
            self.stop(cancelled.get().differs(0), CANCELLED)
            self.define(loop.counter, i.to(fn.target.index))
            self.reload(loop.sizes)
            for inner in loop.body:
                self.item(inner)
            turn.set(i + 1)
        del fn.sizes[loop.counter]
        self.reload(loop.sizes)

    def cycles(self, items: Sequence[Item]) -> float:
        steps = [inner.merged() for item in items for inner in items_within(item) if isinstance(inner, Step)]
        return sum(step.kernel.cycles(step, self.module.target) for step in steps)

    def work(self, item: Step | Chain) -> None:
        steps = [step.merged() for step in parts_of(item) if isinstance(step, Step)]
        cycles = self.cycles(steps) if self.threads > 1 else 0
        work, threads = item if isinstance(item, Chain) else steps[0], threads_for(cycles, self.threads)
        sharing = share_chain(work, cycles, threads) if isinstance(work, Chain) else share_step(work, cycles, threads)
        if sharing.threads > 1:
            self.spread(work, sharing, steps[-1], cycles)
        elif isinstance(item, Chain):
            self.caller.chain(item)
        else:
            self.caller.step(item)

    def spread(self, item: Step | Chain, sharing: Sharing, last: Step, cycles: float) -> None:
        """Run each part: on the pool, unless there is none or the shapes of this call are small."""
        fn, threads = self.fn, sharing.threads
        address = Pointer(fn, f"@{self.task(item, sharing)}", self.pool.dtype)
        size = product(last.extents)
        small = fn.index(fn.size(size)) < int(last.estimate(size) * threads * threads * PART_CYCLES / 2 / cycles)
        alone = self.pool.is_null() if isinstance(size, int) else self.pool.is_null() | small
        fn.call(f"@{self.dispatcher()}", self.pool, address, self.context, fn.size(sharing.parts), threads, alone)
        self.most_threads = max(self.most_threads, threads)

    def task(self, item: Step | Chain, sharing: Sharing) -> str:
        """It only finds the buffers and sizes for the function that does a part, which repeated layers so share."""
        task, body = Function(self.module.target), Function(self.module.target)
        context, part, thread, follows = (
            task.pointer_parameter(task.target.index),
            *(task.parameter() for _ in range(3)),
        )
        regions = _OnDemand(REGIONS, lambda name: context.load_pointer(REGIONS.index(name)))
        task.sizes = _OnDemand(self.fn.sizes, lambda name: (context + self.slots[name]).load())
        own_part, own_follows = body.parameter(), body.parameter()
        arguments: list[Any] = [part, follows]

        def passed(argument: Any) -> Any:
            arguments.append(argument)
            return body.pointer_parameter() if isinstance(argument, Pointer) else body.parameter()

        body.sizes = _OnDemand(self.fn.sizes, lambda name: passed(task.sizes[name]))
        start = cache(lambda buffer: passed(self.start(task, regions, thread, buffer)))
        caller = replace(self.caller, fn=body, start=start)
        with body.target.standard_floats(body):
            if isinstance(item, Chain):
                caller.chain(item, sharing, own_part, own_follows)
            else:
                caller.part(item, sharing, own_part)
        task.call(f"@{self.module.add(body, 'part')}", *arguments)
        return self.module.add(task, "task")

    def start(self, fn: Function, regions: Mapping[str, Pointer], thread: Index, buffer: Buffer) -> Pointer:
        if buffer.region == "io":
            return regions["io"].load_pointer(int(buffer.position))
        if buffer.region == "scratch":
            own = fn.size(self.arena.scratch) + thread * fn.size(self.arena.scratch_bytes)
            return regions["arena"] + own + fn.size(buffer.position)
        place = regions[buffer.region] + fn.size(buffer.position)
        return place if buffer.data is None else place.load_pointer()  # a constant that lies apart

    def dispatcher(self) -> str:
        fn = Function(self.module.target)
        pool, task, context = (fn.pointer_parameter() for _ in range(3))
        parts, threads, alone = fn.parameter(), fn.parameter(), fn.parameter(bool)
        with fn.when(alone):
            for part in fn.loop(parts, runs=True):
                fn.call(task.name, context, part, 0, index_min(part, 1))
        with fn.when(~alone):
            fn.call(pool.load_pointer(0).name, pool, task, context, parts, threads)
        return self.module.add(fn, "spread")


class _OnDemand(dict[str, Any]):
    """Each name's value is made when it is first read."""

    def __init__(self, names: Container[str], make: Callable[[str], Any]) -> None:
        self.names, self.make = names, make

    def __contains__(self, name: Any) -> bool:
        return name in self.names

    def __missing__(self, name: str) -> Any:
        if name not in self.names:
            raise KeyError(name)
        return self.setdefault(name, self.make(name))
