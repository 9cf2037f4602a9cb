"""Object code to executables, libraries and WebAssembly modules, by the linker that ziglang ships."""

from __future__ import annotations

import importlib.util
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from strop.errors import InputError, StropError
from strop.memory import ALIGNMENT
from strop.simd import Module
from strop.simd.target import Target


def embed(module: Module, name: str, data: np.ndarray) -> str:
    """Put bytes in the module's read-only data, and return their symbol."""
    escaped = "\\" + data.tobytes().hex("\\") if data.size else ""
    module.declare(f'@{name} = internal constant [{data.nbytes} x i8] c"{escaped}", align {ALIGNMENT}')
    return f"@{name}"


def static_library(code: bytes, name: str) -> bytes:
    return _zig(code, ["ar", "rcsD", "output"], f"{name}.o")


def shared_library(code: bytes) -> bytes:
    return _zig(code, ["ld.lld", "-shared", "-Bsymbolic", "-z", "noexecstack", "-o", "output"])


def wasm_module(code: bytes, exports: Sequence[str]) -> bytes:
    """A module with no imports, which exports its memory and those of the functions that it has."""
    options = ["--no-entry", "--stack-first", "--strip-all", *[f"--export-if-defined={name}" for name in exports]]
    return _zig(code, ["wasm-ld", *options, "-o", "output"])


def executable(code: bytes, target: Target) -> bytes:
    """A static program that starts at `_start`. For a CPU named by its triple, zig builds the arithmetic helpers."""
    if not target.needs_helpers:
        return _zig(code, ["ld.lld", "-static", "-o", "output"])
    abi = (
        "-" + target.triple.rpartition("-")[2].removeprefix("gnu").removeprefix("musl")
        if "eabi" in target.triple
        else ""
    )
    machine = ["-target", f"{target.architecture}-freestanding{abi}", "-mcpu", target.cpu.replace("-", "_")]
    return _zig(code, ["build-exe", *machine[: 4 if target.cpu else 2], "-OReleaseSmall", "-femit-bin=output"])


def _zig(code: bytes, arguments: Sequence[str], name: str = "code.o") -> bytes:
    package = importlib.util.find_spec("ziglang")
    if not package or not package.origin:
        raise InputError("linking needs ziglang: pip install ziglang")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(code)
        command = [str(Path(package.origin).with_name("zig")), *arguments, name]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise StropError(f"linking failed: {done.stderr.strip()}")
        return Path(folder, "output").read_bytes()
