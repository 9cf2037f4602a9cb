"""LLVM IR to object code, and object code into this process."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from strop import system
from strop.errors import ModelError, StropError
from strop.simd import elf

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
    """Loaded object code, which is freed with this object. Of several objects, each may call those before it."""

    def __init__(self, code: bytes | list[bytes], symbols: list[str]) -> None:
        self.objects, self.symbols = [code] if isinstance(code, bytes) else code, symbols
        try:
            load = _load if elf.can_link(self.objects[0]) else _load_with_llvm
            memory, self._addresses = load(self.objects, symbols)
            self._memory = memory  # set last, and so freed last
        except OSError as error:
            remedy = "allow it to make executable memory, or use device='reference'"
            raise StropError(f"this process cannot load generated code ({error}); {remedy}") from error
        except (ValueError, RuntimeError) as error:
            raise StropError(f"generated code cannot be loaded: {error}") from error

    def __getitem__(self, symbol: str) -> int:
        return self._addresses[symbol]

    def __reduce__(self) -> tuple[Any, ...]:
        return Library, (self.objects, self.symbols)


def _load(objects: list[bytes], symbols: Iterable[str]) -> tuple[Any, Any]:
    block, offsets = elf.link(*objects)
    pages = system.CodePages(block)
    return pages, {symbol: pages.address + offsets[symbol] for symbol in symbols}


def _load_with_llvm(objects: list[bytes], symbols: Iterable[str]) -> tuple[Any, Any]:
    """For Linux on other architectures."""
    llvm = _initialized()
    builder = llvm.JITLibraryBuilder()
    for code in objects:
        builder.add_object_img(code)
    for symbol in symbols:
        builder.export_symbol(symbol)
    # A JIT of its own: a shared one keeps some memory for every library that it has held.
    jit = llvm.create_lljit_compiler()
    return jit, builder.link(jit, "strop")


@functools.cache
def host_triple() -> str:
    return binding().get_process_triple()


def host_features() -> set[str]:
    """Those that LLVM finds; `simd.host` has them all."""
    with contextlib.suppress(RuntimeError):  # where it cannot tell
        return {name for name, present in binding().get_host_cpu_features().items() if present}
    return set()


def host_cpu() -> str:
    return binding().get_host_cpu_name()


def binding() -> Any:
    """llvmlite, which is imported only to compile: code from the cache runs where it is not installed."""
    try:
        import llvmlite.binding
    except ModuleNotFoundError as error:
        raise ModelError("compiling needs llvmlite: install it, or fill the cache with `strop warm`") from error
    return llvmlite.binding


@functools.cache
def _initialized() -> Any:
    llvm = binding()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


_machines = threading.local()


@contextlib.contextmanager
def _prepared(ir: str, target: Target) -> Iterator[tuple[Any, Any]]:
    """Kernels are written as they should run, so variables are only put in registers: no other pass gains."""
    llvm = _initialized()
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
