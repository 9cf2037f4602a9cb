"""Armv7-A with NEON. Its vectors have no float64, division or fused multiply-add, and flush denormals to zero."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from strop.simd.function import Function
from strop.simd.targets.neon import BYTE_PAIRS, INT16_PRODUCT, Neon
from strop.simd.tile_products import ByElement
from strop.simd.vector import F32, I32, Vec

FLOATS = ByElement(F32, F32, F32, steps=2)
INTRINSICS = {
    "smull": "vmulls",
    "sadalp": "vpadals",
    "sqxtn": "vqmovns",
    "sqxtun": "vqmovnsu",
    "srshl": "vrshifts",
    "sqrdmulh": "vqrdmulh",
}


@dataclass(frozen=True)
class Neon32(Neon):
    def intrinsic(self, name: str) -> str:
        return f"arm.neon.{INTRINSICS[name]}"

    def add_pairs(self, total: Vec, halves: Vec) -> Vec:
        return self.call("sadalp", total, total, halves)

    def lanes(self, dtype: np.dtype) -> int:
        return 1 if dtype == np.float64 else super().lanes(dtype)

    def extreme(self, kind: str, a: Vec, b: Vec, b_is_number: bool) -> Vec:
        if a.dtype == F32 and a.lanes > 1:
            return a.intrinsic(f"{kind}imum", b)
        return super().extreme(kind, a, b, b_is_number)

    def pause(self, fn: Function) -> None:
        fn.emit("call void @llvm.arm.hint(i32 1)")  # yield


NEON32 = Neon32(
    "neon32",
    "armv7-unknown-linux-gnueabihf",
    "generic",
    "+neon",
    vector_bytes=16,
    registers=15,
    products=(FLOATS, replace(BYTE_PAIRS, steps=2, sharing=2, spare=5), INT16_PRODUCT),
    index=I32,
    flushes=True,
    has_maximum=True,
    most_columns=2,  # a vector load takes no offset
    needs_helpers=True,
    qemu_cpu="cortex-a8",
)

TARGETS = [NEON32]
