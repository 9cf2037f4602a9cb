"""A compiled region, loaded into this process, and its calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from strop import limits
from strop.codegen.interface import Interface
from strop.devices.native.bridge import bridge, has_bridge
from strop.devices.native.entering import Binding
from strop.devices.native.pacing import first_pace
from strop.devices.native.records import address
from strop.devices.protocol import Call, Program, State
from strop.errors import ModelError
from strop.ir import Graph, TensorType
from strop.ir.check import check_arena, check_type
from strop.settings import DEFAULT, Settings
from strop.simd import llvm
from strop.storage.weights import shared_weights

if TYPE_CHECKING:
    from strop.simd.target import Target

WIDEST = 16  # bytes in an element


@dataclass
class NativeDevice:
    target: Target
    threads: int = 1
    settings: Settings = DEFAULT

    def compile(self, graph: Graph) -> NativeProgram:
        return self.compile_all([graph])[0]

    def compile_all(self, graphs: Sequence[Graph]) -> list[NativeProgram]:
        """A program for each region.

        They share their kernels. LLVM works on some while Python generates others and packs the weights.
        """
        from strop.codegen.generate import generate
        from strop.simd.jobs import Jobs
        from strop.simd.split import SplitModule

        if not graphs:
            return []
        names = ["entry", *[f"entry{i}" for i in range(1, len(graphs))]]
        with Jobs() as jobs:
            if not has_bridge():
                jobs.add(bridge)
            module = SplitModule(self.target, jobs)
            write = partial(generate, settings=self.settings, external_weights=True, module=module)
            made = [write(graph, self.target, self.threads, name) for graph, name in zip(graphs, names)]
            module.flush()
            blocks = [shared_weights(each.weights, each.external_weights) for each in made]
        library, parts = llvm.Library(module.objects(), names), zip(blocks, made, names)
        return [NativeProgram(library, block, each.interface, self.threads, name) for block, each, name in parts]


class NativeProgram(Program):
    cacheable = True
    checks_arguments = True
    interface: Interface

    def __init__(
        self, library: llvm.Library, weights: np.ndarray, interface: Interface, threads: int, entry: str = "entry"
    ) -> None:
        self.library, self.weights, self.interface, self.entry = library, weights, interface, entry
        # The bridge compares types by identity, which a pickled dtype has lost.
        self._dtypes = [np.dtype(type.dtype.type) for type in interface.inputs + interface.outputs]
        self._calls = bridge().calls(self._dtypes, interface)
        self._addresses = library[entry], address(weights)
        self.use_threads(threads)

    def use_threads(self, threads: int) -> None:
        """Run on so many threads from now on. Code that was made for any number of threads runs on any other."""
        threads = min(threads, self.interface.threads)
        self._pace, self._pool = first_pace(threads), bridge().pool.header(threads)
        bridge().pool.start_workers(threads - 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeProgram, (self.library, self.weights, self.interface, 1, self.entry)

    def bind(
        self, sizes: Mapping[str, int], state: State, pinned: Mapping[int, np.ndarray] | None = None, into: bool = False
    ) -> Call:
        dims, shapes, arena = self.interface.measure(sizes)
        axes, counts = self.interface.extents(sizes)
        if min(axes) < 1 or max(counts) * WIDEST > limits.max_tensor_bytes:  # a quick test, which few calls fail
            for dtype, shape in zip(self._dtypes, shapes):
                check_type(TensorType(dtype, shape), "a tensor")
        check_arena(arena)
        arena += -arena % (1 << max(arena.bit_length() - 4, 0))  # so that sizes which creep up seldom need a new one
        memory = state.block(self.interface.variables) if self.interface.variables else None
        words = [*self._addresses, 0 if memory is None else address(memory), self._pool, *self._pace, *dims]
        return self._calls.make(Binding(words, (self.library, self.weights, memory), shapes, arena, pinned or {}, into))

    def memory(self) -> dict[Any, int]:
        held: dict[Any, int] = {pack: pack.blob.data.size for pack in getattr(self.weights, "packs", ())}
        held[self.library] = self.library.nbytes
        held[self] = self.weights.nbytes
        if isinstance(self.interface.arena, int):
            held[self] += self.interface.arena
        return held

    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        call = self.bind(sizes, state)
        if (results := call(*inputs)) is None:
            results = call(*[array.view(dtype, np.ndarray) for array, dtype in zip(inputs, self._dtypes)])
        if results is None:
            given = ", ".join(f"{array.dtype.name}{list(array.shape)}" for array in inputs)
            raise ModelError(f"a region takes {', '.join(map(str, self.interface.inputs))}, not {given}")
        return results
