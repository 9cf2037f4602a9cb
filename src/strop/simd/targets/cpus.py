"""The target for a triple and a CPU, which may have features as in GCC: `cortex-m4+nofp`."""

from __future__ import annotations

import functools
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np

from strop.errors import InputError
from strop.simd.target import Target
from strop.simd.targets.arm32 import NEON32
from strop.simd.targets.cortex_m import with_dsp, with_helium
from strop.simd.targets.scalar import Scalar
from strop.simd.triple import architecture, spelled_out, system

# LLVM only warns of a CPU that it does not know, or ends the process, so it is first asked in a process of its own.
_PROBE = """
import sys, llvmlite.binding as llvm
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(*sys.argv[2:], codemodel="default")
print(machine.target_data)
print(machine.emit_assembly(llvm.parse_assembly(f'target triple = "{sys.argv[1]}" define void @f() {{ ret void }}')))
"""
# GCC's features of 32-bit Arm that LLVM spells otherwise. A CPU brings its own floating-point unit.
_ARM_FEATURES = {"fp": "", "nofp": "-vfp2sp", "nofp.dp": "-fp64", "simd": "+neon", "nosimd": "-neon"}
# Tags of Arm's build attributes, by which LLVM says what it may use.
ARCHITECTURE, PROFILE, HARD_FLOAT, DSP, MVE = 6, 7, 28, 46, 48
V7EM, V81M = 13, 21


@functools.cache
def cpu_target(triple: str, cpu: str, vectors: bool = True) -> Target:
    """Scalar code, unless `vectors` allows what a 32-bit Arm processor has."""
    name, triple = f"{triple}:{cpu}", spelled_out(triple)
    is_arm = architecture(triple) in ("arm", "thumb")
    cpu, *extras = cpu.split("+")
    spelled = [f"-{extra[2:]}" if extra.startswith("no") else f"+{extra}" for extra in extras]
    features = ",".join(filter(None, map(_ARM_FEATURES.get, extras, spelled) if is_arm else spelled))
    assembly = _probe(triple, cpu, features)
    pointer = re.search(r"-p0?:(\d+)", assembly.partition("\n")[0])
    bits = int(pointer[1]) if pointer else 64
    if not assembly.startswith("e") or bits not in (32, 64):
        raise InputError(f"{triple} is not a little-endian machine with 32-bit or 64-bit addresses")
    registers = 10 if bits == 32 else 16  # sums share them with addresses
    target = Scalar(
        name,
        triple,
        cpu,
        features,
        registers=registers,
        index=np.dtype(f"i{bits // 8}"),
        needs_helpers=True,
        keeps_weights_small=True,
        small_memory=system(triple) == "none",
    )
    return _arm(target, extras, assembly, vectors) if is_arm else target


def _probe(triple: str, cpu: str, features: str) -> str:
    """The data layout, and the assembly of an empty function."""
    reason = ""
    if re.fullmatch(r"[\w.,+-]+", triple + cpu + features):
        probe = subprocess.run([sys.executable, "-c", _PROBE, triple, cpu, features], capture_output=True, text=True)
        if not (probe.returncode or probe.stderr):
            return probe.stdout
        reason = next((line for line in probe.stderr.splitlines() if re.search("recognized|Error:|ERROR", line)), "")
    asked = f"with the CPU {cpu!r}" if cpu else "(a triple is like aarch64-linux-android or thumbv7em-none-eabi)"
    raise InputError(f"LLVM cannot compile for the triple {triple!r} {asked}. {reason}")


def _arm(target: Target, extras: list[str], assembly: str, vectors: bool) -> Target:
    tags = {int(tag): int(value) for tag, value in re.findall(r"\.eabi_attribute\s+(\d+), (\d+)", assembly)}
    microcontroller, has_fpu = tags.get(PROFILE) == ord("M"), ".fpu" in assembly
    if HARD_FLOAT in tags and not (has_fpu or MVE in tags):
        raise InputError(f"{target.name} has no floating-point unit, so its triple must end in eabi, not eabihf")
    # Start-up code leaves the unit off in a soft-float program.
    if MVE not in tags and (not has_fpu or (microcontroller and HARD_FLOAT not in tags and "fp" not in extras)):
        target = replace(target, features=f"{target.features},-fpregs".lstrip(","))
    if tags[ARCHITECTURE] == V81M:  # earlier microcontrollers have only instructions that qemu-user has too
        target = replace(target, qemu_board="mps3-an547")
    if not vectors:
        return target
    if re.search(r"\.fpu\s+(crypto-)?neon", assembly):
        return replace(
            NEON32, name=target.name, triple=target.triple, cpu=target.cpu, features=target.features, qemu_cpu=""
        )
    if MVE in tags:
        return with_helium(target)
    has_dsp = (DSP in tags or tags[ARCHITECTURE] == V7EM) and "nodsp" not in extras
    return with_dsp(target) if has_dsp else target
