"""The native device: generated code, run in this process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from strop.codegen.interface import Interface
from strop.devices.bridge import Call, bridge, spare_arenas
from strop.devices.layouts import CALL
from strop.devices.pacing import first_pace
from strop.devices.protocol import State
from strop.errors import ModelError
from strop.ir import Graph, TensorType
from strop.ir.check import check_arena, check_type
from strop.ir.dims import evaluate
from strop.memory import ALIGNMENT
from strop.simd import llvm

if TYPE_CHECKING:
    from strop.simd.target import Target

BYTE = np.dtype(np.uint8)


@dataclass
class NativeDevice:
    target: Target
    threads: int = 1

    def compile(self, graph: Graph) -> NativeProgram:
        from strop.codegen.generate import generate

        generated = generate(graph, self.target, self.threads)
        code = llvm.compile_object(str(generated.module), self.target)
        return NativeProgram(code, generated.weights, generated.interface, self.threads)


class NativeProgram:
    cacheable = True

    def __init__(self, code: bytes, weights: np.ndarray, interface: Interface, threads: int) -> None:
        self.code, self.weights, self.interface, self.threads = code, weights, interface, threads
        self._library = llvm.Library(code, ["entry"])
        self._arenas = spare_arenas()
        # The bridge compares types by identity, which a pickled dtype has lost.
        self._dtypes = [np.dtype(type.dtype.type) for type in interface.inputs + interface.outputs]
        bridge().hire(threads - 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeProgram, (self.code, self.weights, self.interface, self.threads)

    def bind(self, sizes: Mapping[str, int], state: State, pinned: Mapping[int, np.ndarray] | None = None) -> Call:
        """A builtin for these sizes, which declines other inputs, and those that differ from the `pinned` ones."""
        interface = self.interface
        shapes = [[evaluate(dim, sizes) for dim in type.shape] for type in interface.inputs + interface.outputs]
        for dtype, shape in zip(self._dtypes, shapes):
            check_type(TensorType(dtype, shape), "a tensor")
        check_arena(arena := interface.arena_bytes(sizes))
        blocks = {
            CALL.weights: self.weights,
            CALL.state: state.block(interface.variables),
            CALL.dims: np.array([sizes[name] for name in interface.symbols], np.int64),
            CALL.pace: np.array(first_pace(self.threads), np.int64),
            CALL.arenas: self._arenas,
        }
        tensors = [*zip(self._dtypes, shapes), (BYTE, [arena + ALIGNMENT])]
        entry, inputs = self._library["entry"], len(interface.inputs)
        return bridge().builtin(entry, blocks, tensors, inputs, pinned or {}, interface.problems, self._library)

    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        arrays = [array.view(dtype, np.ndarray) for array, dtype in zip(inputs, self._dtypes)]
        results = self.bind(sizes, state)(*arrays)
        if results is None:
            given = ", ".join(f"{array.dtype.name}{list(array.shape)}" for array in inputs)
            raise ModelError(f"a region takes {', '.join(map(str, self.interface.inputs))}, not {given}")
        return results
