"""The one bridge of this process: the generated code that all programs share, between them and Python."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence

import numpy as np

from strop import system
from strop.codegen.interface import Interface
from strop.devices.native import builtin, entering, pool
from strop.devices.native.foreign import ForeignCalls
from strop.errors import StropError
from strop.simd import Function, Module, host, llvm
from strop.storage.cache import cached

WORDS = 6  # that `call_words` passes


def _write_relay(fn: Function) -> None:
    code, *words = (fn.pointer_parameter() for _ in range(1 + WORDS))
    fn.ret(fn.call(code.name, *words, returns=np.int32))


# Each function's result and writer. C calls the first group, in its system's convention, and entries the second.
FOR_C = {
    "call": ("ptr", builtin.write_call),
    "enter": ("i32", entering.write_enter),
    "relay": ("i32", _write_relay),
    "work": ("void", pool.write_work),
    "ticks": ("i64", pool.write_ticks),
}
FOR_ENTRIES = {"run": ("void", pool.write_run), "cancelled": ("i32", pool.write_cancelled)}


class Bridge:
    def __init__(self) -> None:
        if ctypes.sizeof(ctypes.c_void_p) != 8:
            raise StropError("generated code needs a 64-bit Python; device='reference' runs on any")
        self.library = llvm.Library(bridge_code(), [*FOR_C, *FOR_ENTRIES])
        self.pool = pool.Pool(self.library)
        self.relay = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * (1 + WORDS))(self.library["relay"])

    def calls(self, dtypes: Sequence[np.dtype], interface: Interface) -> builtin.Builtins | ForeignCalls:
        """The maker of bound calls for a program whose inputs and outputs have these types."""
        return (builtin.Builtins if builtin.layouts_hold() else ForeignCalls)(self.library, dtypes, interface)


_made: list[Bridge] = []
_making = [threading.Lock()]
system.at_fork(after_in_child=lambda: _making.append(threading.Lock()))  # its holder may have been left behind


def has_bridge() -> bool:
    return bool(_made)


def bridge() -> Bridge:
    if not _made:
        with _making[-1]:
            _made[:] = _made or [Bridge()]
    return _made[0]


def call_words(code: int, *words: int) -> int:
    """Call generated code on a few addresses or integers. ctypes cannot: its convention may be another."""
    return bridge().relay(code, *words, *[0] * (WORDS - len(words)))


def bridge_code() -> bytes:
    return cached(("bridge", host.code_triple(), host.c_convention(), builtin.TYPE), _compile)


def _compile() -> bytes:
    """The bridge's code, for the least CPU of this architecture, so that one entry of the cache serves them all."""
    from strop.simd.targets import find_target

    module = Module(find_target({"x86_64": "sse2", "aarch64": "neon"}.get(host.architecture(), "scalar")))
    for name, (returns, write) in (FOR_C | FOR_ENTRIES).items():
        write(fn := Function(module.target, returns))
        module.add(fn, name, public=True, convention=host.c_convention() if name in FOR_C else "")
    return llvm.compile_object(str(module), module.target)
