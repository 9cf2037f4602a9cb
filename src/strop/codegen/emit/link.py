"""Object code to executables, libraries and WebAssembly modules, by the linkers that ziglang ships."""

from __future__ import annotations

import functools
import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from strop.errors import InputError, StropError
from strop.simd import Module
from strop.simd.target import Target
from strop.storage.memory import ALIGNMENT

ARCHIVES = {"elf": "gnu", "wasm": "gnu", "coff": "coff", "macho": "darwin"}
OLDEST_APPLE = {"macos": "11.0", "ios": "14.0"}  # where a triple gives no version


def embed(module: Module, name: str, data: np.ndarray, writable: bool = False) -> str:
    """Put bytes in the module's data, and return their symbol."""
    escaped, kind = "\\" + data.tobytes().hex("\\") if data.size else "", "global" if writable else "constant"
    module.declare(f'@{name} = internal {kind} [{data.nbytes} x i8] c"{escaped}", align {ALIGNMENT}')
    return f"@{name}"


def static_library(code: bytes, target: Target, name: str) -> bytes:
    command = ["ar", f"--format={ARCHIVES[target.object_format]}", "rcsD", "output", f"{name}.o"]
    return _zig({f"{name}.o": code}, command)


def shared_library(code: bytes, target: Target, file: str, exports: Sequence[str]) -> bytes:
    """A library that will be called `file`, and needs nothing but its system's loader."""
    if target.object_format == "coff":
        return _dll(code, target, file, exports)
    if target.object_format == "macho":
        system = re.search(r"(?:macosx?|ios)([\d.]+)", target.triple)
        machine = f"{target.architecture}-{target.system}.{system[1] if system else OLDEST_APPLE[target.system]}"
        if target.triple.endswith("-simulator"):
            machine += "-simulator"
        command = ["build-lib", "-dynamic", "-target", machine, "-fno-compiler-rt", "-install_name", f"@rpath/{file}"]
        return _zig({"code.o": code}, [*command, "-OReleaseSmall", "-femit-bin=output", "code.o"])
    options = ["-shared", "-Bsymbolic", "--exclude-libs=ALL", "--gc-sections", "-z", "noexecstack", f"-soname={file}"]
    if target.system == "android":
        options += ["-z", "max-page-size=16384"]
    return _elf(code, target, options)


def import_library(target: Target, file: str, exports: Sequence[str]) -> bytes:
    """What a Windows program links, to call these functions of the DLL `file`."""
    machine = {"x86_64": "i386:x86-64", "aarch64": "arm64"}.get(target.architecture)
    if not machine:
        raise InputError(f"a DLL must be for x86_64 or aarch64, not {target.architecture}; write a .lib")
    return _zig(
        {"names.def": _definition(file, exports)}, ["dlltool", "-m", machine, "-d", "names.def", "-l", "output"]
    )


def wasm_module(code: bytes, exports: Sequence[str]) -> bytes:
    """A module with no imports, which exports its memory and those of the functions that it has."""
    options = ["--no-entry", "--stack-first", "--strip-all", *[f"--export-if-defined={name}" for name in exports]]
    return _zig({"code.o": code}, ["wasm-ld", *options, "-o", "output", "code.o"])


def executable(code: bytes, target: Target, script: str = "") -> bytes:
    """A static program that starts at `_start`, laid out by the linker script if there is one."""
    return _elf(code, target, ["-static", "--gc-sections"], script)


def _elf(code: bytes, target: Target, options: Sequence[str], script: str = "") -> bytes:
    files = {"code.o": code, "layout.ld": script.encode()}
    if target.needs_helpers:
        files["helpers.a"] = _helpers(target)
    return _zig(files, ["ld.lld", *options, "-o", "output", *files])


@functools.cache
def _helpers(target: Target) -> bytes:
    """The compiler's arithmetic helpers, such as soft float and long division. zig builds them once for each CPU."""
    abi = re.search(r"eabi(hf)?", target.triple)
    machine = ["-target", f"{target.architecture}-freestanding" + (f"-{abi[0]}" if abi else "")]
    if target.cpu not in ("", "generic"):
        machine += ["-mcpu", target.cpu.replace("-", "_")]
    command = ["build-lib", *machine, "-OReleaseSmall", "-fPIC", "-fcompiler-rt", "-femit-bin=output", "empty.zig"]
    return _zig({"empty.zig": b""}, command)


def _dll(code: bytes, target: Target, file: str, exports: Sequence[str]) -> bytes:
    """A DLL with no C runtime: the stack probe is the system's, and `_fltused` is a mark that nothing reads."""
    files = {"code.obj": code, "system.lib": import_library(target, "ntdll.dll", ["__chkstk"])}
    files["names.def"] = _definition(file, exports)
    options = ["-dll", "-noentry", "-brepro", f"-alternatename:_fltused={exports[0]}", "-def:names.def"]
    return _zig(files, ["lld-link", *options, "-out:output", "code.obj", "system.lib"])


def _definition(file: str, exports: Sequence[str]) -> bytes:
    return "\n".join([f'LIBRARY "{file}"', "EXPORTS", *exports]).encode()


def find_zig() -> Path:
    package = importlib.util.find_spec("ziglang")
    if not package or not package.origin:
        raise InputError("linking needs ziglang: install strop's `export` extra")
    return Path(package.origin).with_name("zig")


def _zig(files: Mapping[str, bytes], arguments: Sequence[str]) -> bytes:
    """Run a command among these files, and return the one called "output"."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        command = [str(find_zig()), *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise StropError(f"linking failed: {done.stderr.strip()}")
        return Path(folder, "output").read_bytes()
