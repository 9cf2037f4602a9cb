"""LLVM IR to object code, and object code into this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from strop import system
from strop.errors import ModelError, StropError
from strop.simd import elf

if TYPE_CHECKING:
    from strop.simd.target import Target


def compile_object(ir: str, target: Target, quick: bool = False) -> bytes:
    """Object code for IR. With `quick` it is not optimised, which takes a third of the time or less."""
    with _prepared(ir, target, quick) as (machine, module):
        return _emit_object(machine, module)


def compile_assembly(ir: str, target: Target) -> str:
    with _prepared(ir, target) as (machine, module):
        machine.set_asm_verbosity(True)  # comments mark loops and spills
        return machine.emit_assembly(module)


class Library:
    """Loaded object code, which is freed with this object. Several objects may call each other."""

    def __init__(self, code: bytes | list[bytes] | elf.Linked, symbols: list[str]) -> None:
        self.code, self.symbols = [code] if isinstance(code, bytes) else code, symbols
        try:
            if isinstance(self.code, list) and elf.can_link(self.code[0]):
                block, offsets = elf.link(*self.code)
                self.code = elf.Linked(block, {symbol: offsets[symbol] for symbol in symbols})
            memory, self._addresses = (
                _load_with_llvm(self.code, symbols) if isinstance(self.code, list) else _load(self.code)
            )
            self._memory = memory  # set last, and so freed last
        except OSError as error:
            remedy = "allow it to make executable memory, or use device='reference'"
            raise StropError(f"this process cannot load generated code ({error}); {remedy}") from error
        except (ValueError, RuntimeError) as error:
            raise StropError(f"generated code cannot be loaded: {error}") from error

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.code)) if isinstance(self.code, list) else len(self.code.block)

    def __getitem__(self, symbol: str) -> int:
        return self._addresses[symbol]

    def __reduce__(self) -> tuple[Any, ...]:
        return Library, (self.code, self.symbols)


def _load(code: elf.Linked) -> tuple[Any, Any]:
    pages = system.CodePages(code.block)
    return pages, {symbol: pages.address + offset for symbol, offset in code.offsets.items()}


def _load_with_llvm(objects: list[bytes], symbols: Iterable[str]) -> tuple[Any, Any]:
    """Load objects with LLVM's linker, for Linux on the architectures that `elf` does not know."""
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
    """The CPU features that LLVM finds; `simd.host` has them all."""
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


_idle_machines: dict[tuple[str, str, str, bool], list[Any]] = {}


@contextlib.contextmanager
def _machine(target: Target, quick: bool) -> Iterator[Any]:
    """A target machine that no other thread is using."""
    idle = _idle_machines.setdefault((target.triple, target.cpu, target.features, quick), [])
    try:
        machine = idle.pop()
    except IndexError:
        relocation = "static" if target.triple.startswith("wasm") else "pic"
        architecture = _initialized().Target.from_triple(target.triple)
        machine = architecture.create_target_machine(
            target.cpu, target.features, opt=0 if quick else 2, reloc=relocation, codemodel="default"
        )
    try:
        yield machine
    finally:
        idle.append(machine)


@contextlib.contextmanager
def _prepared(ir: str, target: Target, quick: bool = False) -> Iterator[tuple[Any, Any]]:
    """A target machine, and the IR as a module that is ready for it.

    Kernels are written as they should run, so variables are only put in registers: no other pass gains.
    """
    llvm = _initialized()
    # Closed in this order: after an exception the collector might free the context first, and so the module twice.
    with (
        _machine(target, quick) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\n{ir}', context) as module,
    ):
        module.triple = target.triple
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0)))
        yield machine, module


def _emit_object(machine: Any, module: Any) -> bytes:
    """As `machine.emit_object`, but outside llvmlite's one lock, so that several threads can compile at once.

    LLVM allows that when each has its own context and machine.
    """
    ffi = binding().ffi
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
