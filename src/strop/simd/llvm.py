"""LLVM IR to object code, and object code into this process."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import llvmlite.binding as llvm

if TYPE_CHECKING:
    from strop.simd.target import Target


def compile_object(ir: str, target: Target) -> bytes:
    with _prepared(ir, target) as (machine, module):
        return machine.emit_object(module)


def compile_assembly(ir: str, target: Target) -> str:
    with _prepared(ir, target) as (machine, module):
        machine.set_asm_verbosity(True)  # comments mark loops and spills
        return machine.emit_assembly(module)


class Library:
    """Loaded object code, which is freed with this object."""

    def __init__(self, code: bytes, symbols: Iterable[str]) -> None:
        _initialize()
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        # A JIT of its own: a shared one keeps some memory for every library that it has held.
        jit = llvm.create_lljit_compiler()
        self._tracker = builder.link(jit, "strop")
        self._jit = jit

    def __getitem__(self, symbol: str) -> int:
        return self._tracker[symbol]


def host_triple() -> str:
    return llvm.get_process_triple()


def host_features() -> set[str]:
    return {name for name, present in llvm.get_host_cpu_features().items() if present}


def host_cpu() -> str:
    return llvm.get_host_cpu_name()


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


_machines = threading.local()


@contextlib.contextmanager
def _prepared(ir: str, target: Target) -> Iterator[tuple[Any, Any]]:
    """Kernels are written as they should run, so variables are only put in registers: no other pass gains."""
    _initialize()
    machines, key = vars(_machines), f"{target.triple} {target.cpu} {target.features}"
    if key not in machines:
        relocation = "static" if target.triple.startswith("wasm") else "pic"
        machine = llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, target.features, opt=2, reloc=relocation, codemodel="default"
        )
        machines[key] = machine
    machine = machines[key]
    text = f'target datalayout = "{machine.target_data}"\n{ir}'
    # Closed in this order: after an exception the collector might free the context first, and so the module twice.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = target.triple
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0)))
        yield machine, module
