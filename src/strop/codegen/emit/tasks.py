"""Running a step or a chain: by a plain call, or as a task whose parts the pool's threads share.

A task reads its addresses and sizes from a frame, which its caller fills. So the layers of a network that differ only
in their buffers have one task, as they have one kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from strop.codegen.bands.chain import Chain
from strop.codegen.emit.calls import Caller, Kernels
from strop.codegen.emit.sharing import Sharing, least_shared_size, share_chain, share_step, threads_for
from strop.codegen.schedule.arena import Arena
from strop.ir import Dim
from strop.ir.dims import product
from strop.kernels.step import Buffer, Step
from strop.simd import Function, Index, Pointer
from strop.simd.function import index_min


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
    """`frame` lists the buffers and the names of the sizes that it reads. `kernels` are those that it calls.

    It is not worth the threads if the last step's `size` turns out to be under `least_size`.
    """

    sharing: Sharing
    size: Dim
    least_size: int
    symbol: str = ""
    frame: dict[Buffer | str, int] = field(default_factory=dict)
    kernels: list[str] = field(default_factory=list)


class Launcher:
    def __init__(self, kernels: Kernels, arena: Arena, threads: int) -> None:
        self.kernels, self.arena, self.threads = kernels, arena, threads
        self.module = kernels.module
        self.most_threads = 1
        self._tasks: dict[Hashable, tuple[Task | None, Step]] = {}  # with the step that each was written for

    def run(self, caller: Caller, pool: Pointer, item: Step | Chain) -> None:
        if isinstance(item, Chain):
            self._run_chain(caller, pool, item)
        elif self.threads == 1:
            caller.step(item)
        else:
            self._run_step(caller, pool, item.merged())

    def cycles(self, steps: Sequence[Step]) -> float:
        return sum(step.kernel.cycles(step, self.module.target) for step in steps)

    def _run_chain(self, caller: Caller, pool: Pointer, chain: Chain) -> None:
        steps = [link.step.merged() for link in chain.links]
        cycles = self.cycles(steps) if self.threads > 1 else 0
        sharing = share_chain(chain, cycles, threads_for(cycles, self.threads))
        if sharing.threads > 1:
            self._launch(caller, pool, self._task(caller, chain, sharing, steps[-1], cycles), caller.start)
        else:
            caller.chain(chain)

    def _run_step(self, caller: Caller, pool: Pointer, step: Step) -> None:
        places = [view.buffer.nbytes if view.buffer else view.offset for view in step.views]
        key = self.kernels.structure(step), *places
        if (known := self._tasks.get(key)) is None:
            pattern, cycles = _on_own_buffers(step), self.cycles([step])
            sharing = share_step(step, cycles, threads_for(cycles, self.threads))
            task = self._task(caller, pattern, sharing, step, cycles) if sharing.threads > 1 else None
            known = self._tasks[key] = task, pattern
        task, pattern = known
        if task:
            views = {own.buffer: view for own, view in zip(pattern.views, step.views)}
            self._launch(caller, pool, task, lambda buffer: caller.place(views[buffer]))
        else:
            caller.step(step)

    def _launch(self, caller: Caller, pool: Pointer, task: Task, address: Callable[[Buffer], Pointer]) -> None:
        """Run each part: on the pool, unless there is none or the shapes of this call are small."""
        fn, threads = caller.fn, task.sharing.threads
        frame = fn.stack(fn.target.index, len(task.frame))
        for argument, slot in task.frame.items():
            if isinstance(argument, str):
                (frame + slot).store(fn.sizes[argument])
            else:
                frame.store_pointer(slot, address(argument))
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
            first = Pointer(fn, fn.shared(f"load ptr, {slot(buffer)}"), np.dtype(np.uint8))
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
