"""LLVM's triples, each of which names an architecture and the system whose conventions the code follows."""

from __future__ import annotations

import re

# Each system, and the words that stand for it in a triple.
SYSTEMS = {
    "android": "android",
    "linux": "linux",
    "windows": "windows|win32|mingw",
    "macos": "darwin|macos",
    "ios": "ios",
}


def architecture(triple: str) -> str:
    """The family of a triple, without its version."""
    return re.sub(r"^(arm|thumb)v.*", r"\1", triple.split("-")[0].replace("arm64", "aarch64"))


def system(triple: str) -> str:
    """A key of `SYSTEMS`, or "none"."""
    return next((name for name, words in SYSTEMS.items() if re.search(f"-({words})", triple)), "none")


def object_format(triple: str) -> str:
    """One of "elf", "coff", "macho" and "wasm"."""
    if architecture(triple) == "wasm32":
        return "wasm"
    formats = {"windows": "coff", "macos": "macho", "ios": "macho"}
    return "elf" if triple.endswith("-elf") else formats.get(system(triple), "elf")


def spelled_out(triple: str) -> str:
    """The triple with its vendor, as llvmlite wants it."""
    triple = re.sub(r"^([^-]+)-(macos|ios|darwin)", r"\1-apple-\2", triple.replace("-w64-mingw32", "-windows-gnu"))
    return re.sub(r"^([^-]+)-(none|linux|windows)\b", r"\1-unknown-\2", triple)
