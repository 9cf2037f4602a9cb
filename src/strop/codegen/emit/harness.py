"""A freestanding program around an entry point, for emulators.

It works on one block of memory, the image, which starts with these int64 words: the image's length, the status, then
the offsets of the arena, the state, the dimensions, and each input and output.
"""

from __future__ import annotations

import numpy as np

from strop.codegen.emit import link
from strop.codegen.generate import Generated
from strop.simd import Function, Module, Pointer, llvm

LENGTH, STATUS, OFFSETS = range(3)
PAGE = 1 << 16  # the largest in common use

# LLVM's assembler is not in llvmlite, so the one instruction that IR cannot say is given as machine code. Each of these
# functions takes six arguments and then a Linux call's number. Beside it are the numbers of read, mmap and exit.
_ARM = "b0b5 049c 059d 069f 00df b0bd", (3, 192, 1)  # save, load r4, r5 and r7, svc, return; in Thumb
_RISCV = "93080800 73000000 67800000", (63, 222, 93)  # number to a7, ecall, return
SYSTEM_CALLS = {
    "x86_64": ("4989ca 8b442408 0f05 c3", (0, 9, 60)),  # fourth argument to r10, number to eax, syscall, return
    "aarch64": ("e80306aa 010000d4 c0035fd6", (63, 222, 93)),  # number to x8, svc, return
    "arm": _ARM,
    "thumb": _ARM,
    "riscv32": _RISCV,
    "riscv64": _RISCV,
}

# Arm's MPS3 AN547 board. The program lies at the start of its memory, and the image after that.
BOARD_MEMORY, BOARD_BYTES, BOARD_IMAGE, BOARD_STACK = 0x6000_0000, 2 << 30, 1 << 29, 0x2008_0000
BOARD_LAYOUT = f"""SECTIONS {{
  .vectors 0 : {{ KEEP(*(.vectors)) }}
  .text {BOARD_MEMORY} : {{ *(.text*) *(.rodata*) }}
  /DISCARD/ : {{ *(.ARM.exidx*) }}
}}"""
CPACR, UNITS_ON = 0xE000_ED88, 0xF << 20  # the register that switches on floats and vectors
AIRCR, RESET = 0xE000_ED0C, 0x05FA_0004


def link_harness(generated: Generated) -> bytes:
    """A WebAssembly module that exports `run(image)`, a board's firmware, or a Linux program whose image is the file
    on standard input."""
    module, target = generated.module, generated.module.target
    _add_run(generated)
    if target.architecture == "wasm32":
        return link.wasm_module(llvm.compile_object(str(module), target), ["run"])
    if target.qemu_board:
        _add_reset_handler(module)
        return link.executable(llvm.compile_object(str(module), target), target, BOARD_LAYOUT)
    _add_start(module)
    return link.executable(llvm.compile_object(str(module), target), target)


def _add_run(generated: Generated) -> None:
    module, interface = generated.module, generated.interface
    fn, count = Function(module.target), len(interface.inputs + interface.outputs)
    image, io = fn.pointer_parameter(), fn.stack(module.target.index, count)
    words = image.to(np.int64)
    arena, state, dims, *tensors = (image + (words + OFFSETS + i).load().to(fn.target.index) for i in range(3 + count))
    for i, tensor in enumerate(tensors):
        io.store_pointer(i, tensor)
    weights = link.embed(module, "weights", generated.weights)
    status = fn.call("@entry", f"ptr {weights}", arena, state, io, dims, "ptr null", returns=np.int32)
    (words + STATUS).store(status.to(np.int64))
    module.add(fn, "run", public=True)


def _add_reset_handler(module: Module) -> None:
    """The firmware's start. It ends by resetting the board, which stops qemu; a fault is qemu's to report."""
    fn = Function(module.target)
    if "-fpregs" not in module.target.features:
        fn.emit(f"store volatile i32 {UNITS_ON}, ptr inttoptr (i32 {CPACR} to ptr)")
        fn.emit("call void @llvm.arm.isb(i32 15)")
    fn.call("@run", f"ptr inttoptr (i32 {BOARD_MEMORY + BOARD_IMAGE} to ptr)")
    fn.emit(f"store volatile i32 {RESET}, ptr inttoptr (i32 {AIRCR} to ptr)")
    with fn.forever():
        pass
    module.add(fn, "_start", public=True)
    module.declare(f'@vectors = constant {{i32, ptr}} {{i32 {BOARD_STACK}, ptr @_start}}, section ".vectors"')


def _add_start(module: Module) -> None:
    fn, machine = Function(module.target), module.target.architecture
    code, (read, mmap, leave) = SYSTEM_CALLS[machine]
    data, word = bytes.fromhex(code), fn.index(0).type
    mode = '"target-features"="+thumb-mode"' if machine == "arm" else ""
    prologue = f"prologue [{len(data)} x i8] [{', '.join(f'i8 {byte}' for byte in data)}]"
    module.declare(
        f"define internal ptr @system({', '.join([word] * 7)}) naked nounwind {mode} {prologue} {{ unreachable }}"
    )

    def call(number: int, *arguments: object) -> Pointer:
        return fn.call("@system", *arguments, *[0] * (6 - len(arguments)), number, returns="ptr")

    length = fn.stack(np.int64, 1)
    call(read, 0, length, 8)
    # Shared, to read and write. The mapping outruns the file, so that an access past the arena faults.
    fn.call("@run", call(mmap, 0, length.load().to(fn.target.index) + PAGE, 3, 1))
    call(leave, 0)
    module.add(fn, "_start", public=True)
    # x86 starts a process with the stack aligned otherwise than a call leaves it.
    module.definitions[-1] = module.definitions[-1].replace(" #0 ", ' #0 "stackrealign" ', 1)
