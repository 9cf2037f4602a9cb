"""A freestanding program around an entry point, for emulators.

It works on one block of memory, the image, which starts with these int64 words: the image's length, the status, then
the offsets of the arena, the state, the dimensions, and each input and output.
"""

from __future__ import annotations

import numpy as np

from strop.codegen import link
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


def link_harness(generated: Generated) -> bytes:
    """A WebAssembly module that exports `run(image)`, or a Linux program whose image is the file on standard input."""
    module, target = generated.module, generated.module.target
    _add_run(generated)
    if target.architecture == "wasm32":
        return link.wasm_module(llvm.compile_object(str(module), target), ["run"])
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
