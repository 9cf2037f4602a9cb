"""Running a step or a chain: by a plain call, or as a task whose parts the pool's threads share.

A task reads its addresses and sizes from a frame, which its caller fills. So the layers of a network that differ only
in their buffers have one task, as they have one kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from strop.codegen.bands.chain import Chain
from strop.codegen.emit.calls import Caller, Kernels
from strop.codegen.emit.sharing import Sharing, least_shared_size, share_chain, share_step, threads_for
from strop.codegen.schedule.arena import Arena
from strop.ir import Dim
from strop.ir.dims import product
from strop.kernels.step import Buffer, Step, View
from strop.simd import Function, Index, Pointer
from strop.simd.function import U8, index_min


class SizeLoader(dict[str, Any]):
    """The sizes of a function that reads each from memory where it needs it."""

    def __init__(self, names: Container[str], load: Callable[[str], Index]) -> None:
        self.names, self.load = names, load

    def __contains__(self, name: Any) -> bool:
        return name in self.names

    def __missing__(self, name: str) -> Index:
        if name not in self.names:
            raise KeyError(name)
        return self.load(name)


@dataclass
class Task:
    """The function that does one part of a step or a chain.

    `frame` has a slot for each buffer and each size that it reads, and `kernels` are the symbols that it calls.
    It is not worth the threads if the last step's `size` turns out to be under `least_size`.
    """

    sharing: Sharing
    size: Dim
    least_size: int
    symbol: str = ""
    frame: dict[Buffer | str, int] = field(default_factory=dict)
    kernels: list[str] = field(default_factory=list)


class Launcher:
    """Writes the calls of one entry point's steps and chains, and the tasks that those need."""

    def __init__(self, kernels: Kernels, arena: Arena, threads: int) -> None:
        self.kernels, self.arena, self.threads = kernels, arena, threads
        self.module = kernels.module
        self.most_threads = 1
        # By all that its code depends on: a task, if threads are worth it, and the buffers that it was written for.
        self._tasks: dict[Hashable, tuple[Task | None, list[Buffer | None]]] = {}

    def run(self, caller: Caller, pool: Pointer, item: Step | Chain) -> None:
        if self.threads > 1 and (shared := self._shared(caller, item)):
            self._launch(caller, pool, *shared)
        elif isinstance(item, Chain):
            caller.chain(item)
        else:
            caller.step(item)

    def cycles(self, steps: Sequence[Step]) -> float:
        return sum(step.kernel.cycles(step, self.module.target) for step in steps)

    def _shared(self, caller: Caller, item: Step | Chain) -> tuple[Task, dict[Buffer | None, View]] | None:
        """The item's task, if it has one, and the place that each of the task's buffers stands for here."""
        if isinstance(item, Chain):
            key, places = self._chain_key(item)
        else:
            item = item.merged()
            sizes = [view.buffer.nbytes if view.buffer else view.offset for view in item.views]
            key, places = (self.kernels.structure(item), *sizes), list(item.views)
        if (known := self._tasks.get(key)) is None:
            if isinstance(item, Step):
                item = _on_own_buffers(item)
            views = item.views if isinstance(item, Step) else places
            known = self._tasks[key] = self._task_if_worthwhile(caller, item), [view.buffer for view in views]
        task, buffers = known
        return (task, dict(zip(buffers, places))) if task else None

    def _chain_key(self, chain: Chain) -> tuple[Hashable, list[View]]:
        """What a chain's task depends on, with its buffers as numbers, and the start of each of those."""
        numbers: dict[Buffer | None, int] = {None: -1}
        key: list[Hashable] = [chain.band]
        for link in chain.links:
            places = [(numbers.setdefault(view.buffer, len(numbers)), view.offset) for view in link.step.views]
            key.append((self.kernels.structure(link.step), link.axis, link.reach, *places))
        key += [(numbers[buffer], rows) for buffer, rows in chain.row_buffers.items()]
        return tuple(key), [View(buffer, U8, 0, ()) for buffer in numbers if buffer]

    def _task_if_worthwhile(self, caller: Caller, item: Step | Chain) -> Task | None:
        steps = [link.step.merged() for link in item.links] if isinstance(item, Chain) else [item]
        cycles = self.cycles(steps)
        threads = threads_for(cycles, self.threads)
        sharing = share_chain(item, cycles, threads) if isinstance(item, Chain) else share_step(item, cycles, threads)
        return self._task(caller, item, sharing, steps[-1], cycles) if sharing.threads > 1 else None

    def _launch(self, caller: Caller, pool: Pointer, task: Task, places: dict[Buffer | None, View]) -> None:
        """Run each part: on the pool, unless there is none or the shapes of this call are small."""
        fn, threads = caller.fn, task.sharing.threads
        frame = fn.stack(fn.target.index, len(task.frame))
        for argument, slot in task.frame.items():
            if isinstance(argument, str):
                (frame + slot).store(fn.sizes[argument])
            else:
                frame.store_pointer(slot, caller.place(places[argument]))
        alone = pool.is_null()
        if not isinstance(task.size, int):
            alone |= fn.index(fn.size(task.size)) < task.least_size
        fn.call(f"@{self._spread}", pool, f"ptr @{task.symbol}", frame, fn.size(task.sharing.parts), threads, alone)
        self.kernels.called += task.kernels
        self.most_threads = max(self.most_threads, threads)

    def _task(self, caller: Caller, item: Step | Chain, sharing: Sharing, last: Step, cycles: float) -> Task:
        task = Task(sharing, product(last.extents), least_shared_size(last, cycles, sharing.threads))
        fn = Function(self.module.target, quick=caller.fn.quick)
        frame, part, thread, follows = fn.pointer_parameter(fn.target.index), *[fn.parameter() for _ in range(3)]

        def slot(argument: Buffer | str) -> Pointer:
            return frame + task.frame.setdefault(argument, len(task.frame))

        def start(buffer: Buffer) -> Pointer:
            first = Pointer(fn, fn.shared(f"load ptr, {slot(buffer)}"), U8)
            return first + thread * fn.size(self.arena.scratch_bytes) if buffer.region == "scratch" else first

        fn.sizes = SizeLoader(caller.fn.sizes, lambda name: slot(name).load_unchanging())
        inside, before = Caller(self.kernels, fn, start), len(self.kernels.called)
        with fn.target.standard_floats(fn):
            if isinstance(item, Chain):
                inside.chain(item, sharing, part, follows)
            else:
                inside.part(item, sharing, part)
        task.symbol, task.kernels = self.module.add(fn, "task"), self.kernels.called[before:]
        return task

    @cached_property
    def _spread(self) -> str:
        """The function that runs every part of a task."""
        fn = Function(self.module.target)
        pool, task, frame = (fn.pointer_parameter() for _ in range(3))
        parts, threads, alone = fn.parameter(), fn.parameter(), fn.parameter(bool)
        with fn.when(alone):
            for part in fn.loop(parts, runs=True):
                fn.call(task.name, frame, part, 0, index_min(part, 1))
        with fn.when(~alone):
            fn.call(pool.load_pointer(0).name, pool, task, frame, parts, threads)
        return self.module.add(fn, "spread")


def _on_own_buffers(step: Step) -> Step:
    """The step with each view at the start of a new buffer, which stands for any address."""
    views = [replace(view, buffer=replace(view.buffer), offset=0) if view.buffer else view for view in step.views]
    return replace(step, views=tuple(views))
