"""The public functions of exported code, around its entry point. `export.header` describes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from strop.codegen.emit import link
from strop.codegen.generate import Generated
from strop.devices.protocol import State
from strop.export.compact import embed_compactly
from strop.export.contract import Contract
from strop.ir import Expr
from strop.ir.dims import round_up
from strop.simd import Function, Pointer, Vec, select
from strop.storage.memory import ALIGNMENT

I64 = np.dtype(np.int64)
TASK, CONTEXT, PARTS, THREADS = range(4)  # the words of a job
MOST_POSITIONS = 1 << 26  # the product of all open sizes; beyond it, formulas of them might overflow


def size_problems(guards: Sequence[Expr]) -> list[str]:
    """The messages for bad sizes, which end a contract's problems, in the order in which they are checked."""
    limits = [f"open sizes must be at least 1, and their product at most {MOST_POSITIONS}"]
    needs = [f"the sizes do not suit the model, which needs {guard} >= 0" for guard in guards]
    return [*limits, *needs, "at these sizes the tensors do not fit this machine's addresses"]


class Functions:
    def __init__(self, generated: Generated, contract: Contract, guards: Sequence[Expr]) -> None:
        self.generated, self.contract, self.guards = generated, contract, guards
        self.module, self.prefix = generated.module, contract.prefix
        self.tensors = [*contract.inputs, *contract.outputs]

    def add(self, compact: bool) -> None:
        """Add the weights and every public function to the module.

        With `compact`, the first run widens weights that are stored narrow.
        """
        name = f"{self.prefix}_weights"
        if compact:
            weights, widen = embed_compactly(self.generated, name)
        else:
            weights, widen = link.embed(self.module, name, self.generated.weights), None
        if self.contract.sizes:
            self._arena_bytes()
            self._tensor_bytes()
        self._run(weights, widen, parallel=False)
        if self.contract.threads > 1:
            self._run(weights, widen, parallel=True)
        if self.contract.state_bytes:
            self._reset()

    def _run(self, weights: str, widen: str | None, parallel: bool) -> None:
        """`int32 run([parallel_for, user,] [sizes,] arena, [state,] inputs..., outputs...)`."""
        fn = Function(self.module.target, "i32")
        pool = self._pool(fn) if parallel else "ptr null"
        dims = self._checked_dims(fn) if self.contract.sizes else "ptr null"
        arena, state = fn.pointer_parameter(), fn.pointer_parameter() if self.contract.state_bytes else "ptr null"
        io = fn.stack(fn.target.index, len(self.tensors))
        for i in range(len(self.tensors)):
            io.store_pointer(i, fn.pointer_parameter())
        if widen:
            fn.call(widen)
        fn.ret(fn.call(f"@{self.prefix}_entry", f"ptr {weights}", arena, state, io, dims, pool, returns=np.int32))
        self.module.add(fn, f"{self.prefix}_run_parallel" if parallel else f"{self.prefix}_run", public=True)

    def _pool(self, fn: Function) -> Pointer:
        """A pool as the entry point takes it, followed by the caller's function and its argument."""
        run = self._pool_run()
        cancelled = Function(fn.target, "i32")
        cancelled.pointer_parameter()
        cancelled.ret(cancelled.constant(0, np.int32))
        pool = fn.stack(fn.target.index, 4)
        entries = [Pointer(fn, "@" + self.module.add(each, "pool"), pool.dtype) for each in (run, cancelled)]
        for i, entry in enumerate([*entries, fn.pointer_parameter(), fn.pointer_parameter()]):
            pool.store_pointer(i, entry)
        return pool

    def _pool_run(self) -> Function:
        """The pool's `run` function, which gives the caller's parallel-for one task for each thread."""
        fn = Function(self.module.target)
        pool, task, context = (fn.pointer_parameter() for _ in range(3))
        parts, threads, job = fn.parameter(), fn.parameter(), fn.stack(fn.target.index, 4)
        job.store_pointer(TASK, task)
        job.store_pointer(CONTEXT, context)
        (job + PARTS).store(parts)
        (job + THREADS).store(threads)
        fn.call(pool.load_pointer(2).name, pool.load_pointer(3), f"ptr @{self._take_parts()}", job, threads)
        return fn

    def _take_parts(self) -> str:
        """`void take_parts(job, thread)`: that thread's equal run of the parts."""
        fn = Function(self.module.target)
        job, thread = fn.pointer_parameter(fn.target.index), fn.parameter()
        first, end = ((job + PARTS).load() * each / (job + THREADS).load() for each in (thread, thread + 1))
        for part in fn.loop(end, first):
            fn.call(job.load_pointer(TASK).name, job.load_pointer(CONTEXT), part, thread, fn.index(part - first).min(1))
        return self.module.add(fn, "take_parts")

    def _checked_dims(self, fn: Function) -> Pointer:
        """The entry point's `dims`, from the caller's sizes."""
        sizes, symbols = fn.pointer_parameter(I64), self.generated.interface.symbols
        outcome = fn.call(f"@{self.prefix}_arena_bytes", sizes, returns=I64)
        with fn.when(outcome < 0):
            fn.ret((-outcome).to(np.int32))
        dims = fn.stack(I64, len(symbols))
        for i, name in enumerate(symbols):
            (dims + i).store((sizes + self.contract.sizes.index(name)).load())
        return dims

    def _measuring(self) -> tuple[Function, Pointer]:
        """Start a function whose first parameter points to the open sizes."""
        fn = Function(self.module.target, "i64")
        sizes = fn.pointer_parameter(I64)
        fn.sizes = {name: (sizes + i).load() for i, name in enumerate(self.contract.sizes)}
        return fn, sizes

    def _arena_bytes(self) -> None:
        """`int64 arena_bytes(sizes)`, or the negated number of a problem."""
        fn, _ = self._measuring()
        for name, dim in self.generated.interface.derived.items():
            fn.sizes[name] = _wide(fn, fn.size(dim))
        arena = _wide(fn, fn.size(round_up(self.generated.interface.arena, ALIGNMENT)))  # as aligned_alloc needs
        first = len(self.generated.interface.problems) + 1
        for status, failed in enumerate(self._failures(fn, arena), first):
            with fn.when(failed):
                fn.ret(fn.constant(-status, I64))
        fn.ret(arena)
        self.module.add(fn, f"{self.prefix}_arena_bytes", public=True)

    def _failures(self, fn: Function, arena: Vec) -> Iterator[Vec]:
        positions, outside = fn.constant(1, I64), fn.constant(False, bool)
        for size in (_wide(fn, fn.sizes[name]) for name in self.contract.sizes):
            positions *= size
            outside |= (size < 1) | (size > MOST_POSITIONS) | (positions > MOST_POSITIONS)
        yield outside
        for guard in self.guards:
            yield _wide(fn, fn.size(guard)) < 0
        total = arena + self.contract.weight_bytes + sum(fn.size(spec.type.nbytes) for spec in self.tensors)
        yield (total < 0) | (total > np.iinfo(fn.target.index).max)

    def _tensor_bytes(self) -> None:
        """`int64 tensor_bytes(sizes, int32 tensor, shape)`; inputs are numbered first, and `shape` may be null."""
        fn, sizes = self._measuring()
        tensor, shape = fn.parameter(np.int32), fn.pointer_parameter(I64)
        outcome = fn.call(f"@{self.prefix}_arena_bytes", sizes, returns=I64)
        for i, spec in enumerate(self.tensors):
            with fn.when(tensor.equals(i) & (outcome >= 0)):
                with fn.when(~shape.is_null()):
                    for axis, dim in enumerate(spec.shape):
                        (shape + axis).store(fn.size(dim))
                fn.ret(_wide(fn, fn.size(spec.type.nbytes)))
        fn.ret(select(outcome < 0, outcome, 0))
        self.module.add(fn, f"{self.prefix}_tensor_bytes", public=True)

    def _reset(self) -> None:
        """`void reset(state)`."""
        fn, initial = Function(self.module.target), State(seed=0).block(self.generated.interface.variables)
        state = fn.pointer_parameter()
        source = Pointer(fn, link.embed(self.module, f"{self.prefix}_initial", initial), state.dtype)
        for i in fn.loop(initial.size):
            (state + i).store((source + i).load())
        self.module.add(fn, f"{self.prefix}_reset", public=True)


def _wide(fn: Function, size: Any) -> Vec:
    return size if isinstance(size, Vec) else fn.constant(size, I64)
