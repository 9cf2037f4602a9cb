"""Records of 64-bit words, which Python fills in and generated code reads, and calls of the C functions in them."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.simd import Pointer, Vec, host
from strop.simd.vector import BOOL, Index

WORD = np.dtype(np.int64)


class Record(np.ndarray):
    """Words that keep alive what they point to."""

    __slots__ = ("keeps",)
    keeps: Any


def record(words: Sequence[int], *keeps: Any) -> Record:
    result = Record(len(words), WORD)
    _layout(len(words)).pack_into(result, 0, *words)  # type: ignore[arg-type]
    result.keeps = keeps
    return result


@functools.cache
def _layout(words: int) -> struct.Struct:
    return struct.Struct(f"{words}q")


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def python_function(name: str, returns: Any = None, *arguments: Any) -> Any:
    """A function of CPython's C interface."""
    return ctypes.PYFUNCTYPE(returns, *arguments)((name, ctypes.pythonapi))


def function_address(function: Any) -> int:
    return ctypes.c_void_p.from_buffer(function).value or 0


def call_c(table: Pointer, position: int, *arguments: Any, returns: Any = None) -> Any:
    return table.fn.call(table.load_pointer(position).name, *arguments, returns=returns, convention=host.c_convention())


def as_word(pointer: Pointer) -> Vec:
    return pointer.fn.pure(f"ptrtoint {pointer} to i64", WORD, 1)


def atomic_load(word: Pointer) -> Vec:
    return Vec(word.fn, word.fn.assign(f"load atomic i64, {word} acquire, align 8"), WORD, 1)


def atomic_store(word: Pointer, value: Index) -> None:
    word.fn.emit(f"store atomic {word.fn.index(value)}, {word} release, align 8")


def exchange(word: Pointer, value: Index) -> Vec:
    return Vec(word.fn, word.fn.assign(f"atomicrmw xchg {word}, {word.fn.index(value)} acq_rel"), WORD, 1)


def compare_exchange(word: Pointer, old: Index, new: Index) -> Vec:
    """Whether the word held `old`, and so now holds `new`."""
    fn = word.fn
    pair = fn.assign(f"cmpxchg {word}, {fn.index(old)}, {fn.index(new)} acq_rel acquire")
    return fn.pure(f"extractvalue {{ i64, i1 }} {pair}, 1", BOOL, 1)
