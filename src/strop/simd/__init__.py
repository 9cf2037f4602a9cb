"""The vector language: Python that prints LLVM IR for whichever target it is given."""

from strop.simd.function import Function, Module, Pointer, Var
from strop.simd.vector import Index, Vec, join, select
