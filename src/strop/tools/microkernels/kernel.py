"""One microkernel: a name, read as parameters of `Loops`."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from strop.codegen.emit.entry import Entry
from strop.codegen.emit.harness import link_harness
from strop.codegen.generate import Generated
from strop.codegen.interface import Interface
from strop.codegen.schedule.arena import plan_arena
from strop.codegen.schedule.scheduler import make_schedule
from strop.codegen.select.prepare import prepare
from strop.devices.emulated import EmulatedProgram, emulator_for
from strop.devices.native import NativeProgram
from strop.devices.protocol import State
from strop.errors import InputError
from strop.ir import TensorType, symbol
from strop.kernels.loops.general import Loops
from strop.kernels.step import Step
from strop.kernels.terms import F32
from strop.operators.tracing import trace
from strop.simd import Module, llvm
from strop.simd.targets import find_target, runs_here
from strop.tools.microkernels.families import FAMILIES

MOST_VECTORS = 16
REGISTER_GROUPS = (1, 2, 4, 8)
SCALABLE_LANES = 2  # LLVM counts a scalable register as 64 bits times the vector scale
_NAME = re.compile(
    r"f32_(?P<family>[a-z]+)_(?P<target>[a-z0-9]+)(?:_(?P<strategy>[a-z]+))?"
    r"_[xu](?P<unroll>[1-9][0-9]{0,5})(?P<registers>v?)(?:_acc(?P<accumulators>[1-9][0-9]{0,5}))?"
)


def plain_name(name: str) -> str:
    """XNNPACK's function names and file names, spelled one way."""
    return name.replace("-", "_").removeprefix("xnn_").replace("_ukernel__", "_")


class Microkernel:
    """A callable on float32 arrays, such as `Microkernel("f32-vlrelu-neon-x8")(x, 0.1)`."""

    def __init__(self, name: str) -> None:
        self.name = name
        parts = _NAME.fullmatch(plain_name(name))
        if not parts:
            raise self._refusal("expected a name like f32-rmax-avx-u32-acc4 or xnn_f32_vlrelu_ukernel__neon_x8")
        if parts["family"] not in FAMILIES:
            raise self._refusal(f"the families are {', '.join(FAMILIES)}")
        self.family, self.target = FAMILIES[parts["family"]], find_target(parts["target"])
        self.unroll = parts["unroll"] + parts["registers"]
        strategy, accumulators = parts["strategy"] or "", int(parts["accumulators"] or 1)
        if strategy and strategy not in self.family.strategies:
            raise self._refusal(f"this family's strategies are: {', '.join(self.family.strategies) or 'none'}")
        if accumulators > 1 and not self.family.reduction:
            raise self._refusal("only reductions have accumulators")
        vectors, lanes = self._tile(int(parts["unroll"]), bool(parts["registers"]), accumulators)
        self.loops = Loops(self.family.reduction, vectors, accumulators, lanes, strategy)

    def _tile(self, unroll: int, in_registers: bool, accumulators: int) -> tuple[int, int]:
        """Vectors per iteration, and the lanes of each."""
        if in_registers != self.target.scalable:
            raise self._refusal("rvv, and no other target, counts its unroll in vector registers, as in u4v")
        if in_registers:
            if unroll not in REGISTER_GROUPS or unroll % accumulators:
                raise self._refusal("the unroll must be 1v, 2v, 4v or 8v, and a multiple of the accumulators")
            return accumulators, SCALABLE_LANES * unroll // accumulators
        lanes = self.target.lanes(F32)
        if unroll % lanes or unroll > MOST_VECTORS * lanes:
            raise self._refusal(f"the unroll must be a multiple of {lanes}, up to {MOST_VECTORS * lanes}")
        if accumulators > unroll // lanes:
            raise self._refusal(f"an iteration has only {unroll // lanes} vector(s) for {accumulators} accumulators")
        return unroll // lanes, lanes

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"no kernel is called {self.name!r}: {reason}")

    def generate(self, name: str = "entry") -> Generated:
        """The family's operator, compiled as a model is but for the parameters of its one step."""
        types = [TensorType(F32, (symbol("n", least=0),))] * self.family.arrays
        if self.family.numbers:
            types.append(TensorType(F32, ()))
        graph = trace(lambda *operands: self.family.operator(*operands), *types)
        (step,) = make_schedule(prepare(graph, self.target)[0], self.target).items
        assert isinstance(step, Step)
        items: list[Any] = [replace(step, kernel=self.loops)]
        entry = Entry(Module(self.target), plan_arena(items, 1), ["n"], 1, None)
        entry.generate(items, name)
        interface = Interface(tuple(types), (graph.outputs[0].type,), ("n",), (), (), 0, {}, 0)
        return Generated(entry.module, np.zeros(0, np.uint8), interface, items, entry.kernels)

    @cached_property
    def assembly(self) -> str:
        """The kernel's own function, without the entry point that calls it."""
        generated = self.generate()
        text = llvm.compile_assembly(str(generated.module), self.target)
        return text[text.index(f"\n{generated.kernels[0][0]}:") + 1 : text.index("-- End function")].rstrip("#/; \t\n")

    @cached_property
    def _program(self) -> NativeProgram | EmulatedProgram:
        generated = self.generate()
        if runs_here(self.target):
            code = llvm.compile_object(str(generated.module), self.target)
            return NativeProgram(llvm.Library(code, ["entry"]), generated.weights, generated.interface, 1)
        emulator = emulator_for(self.target)
        return EmulatedProgram(link_harness(generated), generated.interface, emulator)

    def __call__(self, *operands: Any) -> np.ndarray:
        """A new array of the operands' shape; for a reduction, one of rank 0."""
        (result,) = self.bind(*operands)()
        return result if self.family.reduction else result.reshape(np.shape(operands[0]))

    def bind(self, *operands: Any) -> Callable[[], Any]:
        """The call on these operands, with nothing left to check."""
        count, scalars = self.family.arrays, [()] if self.family.numbers else []
        wanted = f"{self.name} takes {count} real array(s) of one shape{' and a number' if scalars else ''}"
        try:
            given = [np.asarray(x).astype(F32, "C", "same_kind", copy=False) for x in operands]
        except (TypeError, ValueError) as error:
            raise InputError(f"{wanted}: {error}") from error
        if not given or [x.shape for x in given] != [given[0].shape] * count + scalars:
            raise InputError(f"{wanted}, not shapes {[x.shape for x in given]}")
        flat, sizes = [x.reshape(-1) for x in given[:count]] + given[count:], {"n": given[0].size}
        if isinstance(self._program, NativeProgram):
            return partial(self._program.bind(sizes, State()), *flat)
        return partial(self._program.run, flat, sizes, State())
