"""From a model to the files that a C or JavaScript program needs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from strop.codegen import link
from strop.codegen.generate import Generated, generate
from strop.codegen.interface import state_offsets
from strop.devices.protocol import State
from strop.errors import InputError
from strop.export.contract import Contract
from strop.export.header import c_header
from strop.export.loader import javascript_loader
from strop.export.lowering import lower_whole
from strop.files import whole_file
from strop.ir import Graph
from strop.operators.tape import Rounding
from strop.runtime.binding import Spec
from strop.runtime.model import load
from strop.simd import Function, Pointer, llvm
from strop.simd.target import Target
from strop.simd.targets import find_target

SUFFIXES = (".o", ".a", ".so", ".wasm")


@dataclass(frozen=True)
class Export:
    """What `compile` wrote: the code, and its C header or JavaScript loader."""

    code: Path
    header: Path
    contract: Contract


def compile(
    model: Any,
    output: str | os.PathLike[str],
    *,
    target: str | None = None,
    triple: str | None = None,
    cpu: str | None = None,
    prefix: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    rounding: Rounding = "fast",
) -> Export:
    """Write `model` (a path, a file's bytes or a Graph) as an object file, a library or a WebAssembly module.

    The extension of `output` (.o, .a, .so or .wasm) says which. `triple` and `cpu` name any CPU that LLVM knows, for
    scalar code. Symbols start with `prefix`, by default the output's name.
    """
    path, machine = Path(output), _choose_target(target, triple, cpu)
    _check_suffix(path, machine)
    prefix = _choose_prefix(prefix, path)
    graph = load(model, device="reference", devices=(), shapes=shapes, rounding=rounding).graph
    generated = generate(lower_whole(graph, rounding, shapes or {}), machine, name=f"{prefix}_entry")
    contract = _contract(prefix, graph, generated)
    _add_run(generated, contract)
    if contract.state_bytes:
        _add_reset(generated, prefix)
    code = _package(llvm.compile_object(str(generated.module), machine), path.suffix, prefix)
    wasm = path.suffix == ".wasm"
    header = path.with_suffix(".mjs" if wasm else ".h")
    with whole_file(path) as code_file, whole_file(header) as header_file:
        code_file.write(code)
        header_file.write((javascript_loader(contract, path.name) if wasm else c_header(contract)).encode())
    return Export(path, header, contract)


def _choose_target(target: str | None, triple: str | None, cpu: str | None) -> Target:
    if not (triple or cpu):
        return find_target(target or "host")
    if not triple:
        raise InputError("a CPU needs a triple, as in --triple thumbv7em-none-eabi --cpu cortex-m4")
    if target not in (None, "scalar"):
        raise InputError(f"a triple gives scalar code, so it cannot go with the target {target!r}")
    return find_target(f"{triple}:{cpu or ''}")


def _check_suffix(path: Path, target: Target) -> None:
    wasm = target.architecture == "wasm32"
    allowed = [suffix for suffix in SUFFIXES if suffix != (".so" if wasm else ".wasm")]
    if path.suffix not in allowed:
        raise InputError(f"{path}: for {target.name}, the output's name must end in {', '.join(allowed)}")


def _choose_prefix(prefix: str | None, path: Path) -> str:
    if prefix is None:
        stem = path.stem.removeprefix("lib") if path.suffix in (".a", ".so") else path.stem
        prefix = re.sub(r"\W", "_", stem, flags=re.ASCII)
        return prefix if prefix[:1].isalpha() else f"model_{prefix}"
    if not re.fullmatch(r"[A-Za-z]\w*", prefix, re.ASCII):
        raise InputError(f"the prefix must be a letter followed by letters, digits and underscores, not {prefix!r}")
    return prefix


def _contract(prefix: str, graph: Graph, generated: Generated) -> Contract:
    interface, target = generated.interface, generated.module.target
    inputs, outputs = (
        [Spec(value.name, type.shape, type.dtype, value.quantization) for value, type in zip(values, types)]
        for values, types in ((graph.inputs, interface.inputs), (graph.outputs, interface.outputs))
    )
    sizes = interface.arena_bytes({}), state_offsets(interface.variables)[-1], generated.weights.nbytes
    if sum(sizes) + sum(int(spec.type.nbytes) for spec in inputs + outputs) > np.iinfo(target.index).max:
        raise InputError(f"the model's tensors do not fit the addresses of {target.name}")
    return Contract(prefix, target.name, inputs, outputs, *sizes, interface.problems)


def _add_run(generated: Generated, contract: Contract) -> None:
    """`int32 run(arena, [state,] inputs..., outputs...)`."""
    module, prefix = generated.module, contract.prefix
    fn, count = Function(module.target, "i32"), len(contract.inputs) + len(contract.outputs)
    arena, state = fn.pointer_parameter(), fn.pointer_parameter() if contract.state_bytes else "ptr null"
    io = fn.stack(module.target.index, count)
    for i in range(count):
        io.store_pointer(i, fn.pointer_parameter())
    weights = link.embed(module, f"{prefix}_weights", generated.weights)
    fn.ret(fn.call(f"@{prefix}_entry", f"ptr {weights}", arena, state, io, "ptr null", "ptr null", returns="int32"))
    module.add(fn, f"{prefix}_run", public=True)


def _add_reset(generated: Generated, prefix: str) -> None:
    """`void reset(state)`."""
    module = generated.module
    fn, initial = Function(module.target), State().block(generated.interface.variables)
    state = fn.pointer_parameter()
    source = Pointer(fn, link.embed(module, f"{prefix}_initial", initial), state.dtype)
    for i in fn.loop(initial.size):
        (state + i).store((source + i).load())
    module.add(fn, f"{prefix}_reset", public=True)


def _package(code: bytes, suffix: str, prefix: str) -> bytes:
    if suffix == ".wasm":
        return link.wasm_module(code, [f"{prefix}_run", f"{prefix}_reset"])
    if suffix == ".a":
        return link.static_library(code, prefix)
    return link.shared_library(code) if suffix == ".so" else code
