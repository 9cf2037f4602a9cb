"""Scalar code for any CPU that LLVM knows, microcontrollers without a floating-point unit included."""

from __future__ import annotations

import re
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np

from strop.errors import InputError
from strop.simd import llvm, portable
from strop.simd.target import Target
from strop.simd.triple import spelled_out
from strop.simd.vector import Vec, element_type

# LLVM only warns of a CPU that it does not know, or ends the process, so it is first asked in a process of its own.
_PROBE = """
import sys, llvmlite.binding as llvm
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(sys.argv[2], codemodel="default")
machine.emit_object(llvm.parse_assembly(f'target triple = "{sys.argv[1]}" define void @f() {{ ret void }}'))
print(machine.target_data)
"""


@dataclass(frozen=True)
class Scalar(Target):
    def sqrt(self, x: Vec) -> Vec:
        """By the instruction, unless LLVM would call the C library."""
        type = element_type(x.dtype)
        trial = f"define {type} @f({type} %x) {{ %y = call {type} @llvm.sqrt({type} %x) ret {type} %y }}"
        calls = re.search(rb"sqrtf?\0", llvm.compile_object(trial, self))
        return portable.sqrt(x) if calls else super().sqrt(x)


def scalar_target(triple: str, cpu: str) -> Target:
    name = f"{triple}:{cpu}"
    triple = spelled_out(triple)
    probe = subprocess.run([sys.executable, "-c", _PROBE, triple, cpu], capture_output=True, text=True)
    if probe.returncode or probe.stderr or not re.fullmatch(r"[\w.+-]+", triple + cpu):
        reason = next((line for line in probe.stderr.splitlines() if re.search("recognized|Error:|ERROR", line)), "")
        raise InputError(f"LLVM cannot compile for the triple {triple!r} with the CPU {cpu!r}. {reason}")
    pointer = re.search(r"-p0?:(\d+)", probe.stdout)
    bits = int(pointer[1]) if pointer else 64
    if not probe.stdout.startswith("e") or bits not in (32, 64):
        raise InputError(f"{triple} is not a little-endian machine with 32-bit or 64-bit addresses")
    target = Scalar(name, triple, cpu, index=np.dtype(f"i{bits // 8}"), needs_helpers=True)
    return replace(target, registers=10) if bits == 32 else target  # sums share the registers with addresses
