"""An x86-64 CPU's own account of itself. LLVM could give it too, but a load from the cache must not need LLVM."""

from __future__ import annotations

import ctypes
import struct
import sys

from strop import system

EAX, EBX, ECX, EDX = range(4)
CPUID, XGETBV = "0fa2", "0f01d0"
# IR can say neither instruction. This function loads eax and ecx from the four words at rcx, runs the instruction,
# and stores eax, ebx, ecx and edx there.
FUNCTION = "4989c8 53 418b00 418b4808 {} 418900 41895804 41894808 4189500c 5b c3"
OSXSAVE = 27
SAVES_YMM, SAVES_ZMM = 0x06, 0xE6  # bits of XCR0: the system saves these registers when it switches threads

# By LLVM's name for a feature: its leaf, subleaf, register and bit, and the registers that the system must save.
FEATURES = {
    "sse": (1, 0, EDX, 25, 0),
    "sse2": (1, 0, EDX, 26, 0),
    "ssse3": (1, 0, ECX, 9, 0),
    "sse4.1": (1, 0, ECX, 19, 0),
    "fma": (1, 0, ECX, 12, SAVES_YMM),
    "avx": (1, 0, ECX, 28, SAVES_YMM),
    "f16c": (1, 0, ECX, 29, SAVES_YMM),
    "avx2": (7, 0, EBX, 5, SAVES_YMM),
    "bmi2": (7, 0, EBX, 8, 0),
    "avx512f": (7, 0, EBX, 16, SAVES_ZMM),
    "avx512dq": (7, 0, EBX, 17, SAVES_ZMM),
    "avx512bw": (7, 0, EBX, 30, SAVES_ZMM),
    "avx512vl": (7, 0, EBX, 31, SAVES_ZMM),
    "avx512vbmi": (7, 0, ECX, 1, SAVES_ZMM),
    "avx512vnni": (7, 0, ECX, 11, SAVES_ZMM),
    "avxvnni": (7, 1, EAX, 4, SAVES_YMM),
    "avx512bf16": (7, 1, EAX, 5, SAVES_ZMM),
}


def vendor() -> str:
    """Such as "AuthenticAMD"."""
    words = _run(CPUID, 0, 0)
    return struct.pack("<3I", words[EBX], words[EDX], words[ECX]).decode("latin-1")


def features() -> set[str]:
    """Those of `FEATURES` that programs can use here."""
    leaves = {(1, 0): _run(CPUID, 1, 0)}
    if _run(CPUID, 0, 0)[EAX] >= 7:
        leaves[7, 0] = _run(CPUID, 7, 0)
        if leaves[7, 0][EAX] >= 1:
            leaves[7, 1] = _run(CPUID, 7, 1)
    saved = _run(XGETBV, 0, 0)[EAX] if leaves[1, 0][ECX] >> OSXSAVE & 1 else 0
    if sys.platform == "darwin" and saved & SAVES_YMM == SAVES_YMM:
        saved |= SAVES_ZMM  # macOS starts to save them at their first use
    return {
        name
        for name, (leaf, subleaf, register, bit, needed) in FEATURES.items()
        if (leaf, subleaf) in leaves and leaves[leaf, subleaf][register] >> bit & 1 and saved & needed == needed
    }


def _run(instruction: str, eax: int, ecx: int) -> list[int]:
    pages = system.CodePages(bytes.fromhex(FUNCTION.format(instruction)))
    words = (ctypes.c_uint32 * 4)(eax, 0, ecx, 0)
    # rcx holds the first argument on Windows, and the fourth elsewhere.
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(pages.address)(words, words, words, words)
    return list(words)
