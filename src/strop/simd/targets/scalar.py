"""Scalar code for any CPU that LLVM knows, microcontrollers without a floating-point unit included."""

from __future__ import annotations

import re
from dataclasses import dataclass

from strop.simd import llvm, portable
from strop.simd.target import Target
from strop.simd.vector import Vec, element_type


@dataclass(frozen=True)
class Scalar(Target):
    def sqrt(self, x: Vec) -> Vec:
        """The root by the instruction, unless LLVM would call the C library."""
        type = element_type(x.dtype)
        trial = f"define {type} @f({type} %x) {{ %y = call {type} @llvm.sqrt({type} %x) ret {type} %y }}"
        calls = re.search(rb"sqrtf?\0", llvm.compile_object(trial, self))
        return portable.sqrt(x) if calls else super().sqrt(x)
