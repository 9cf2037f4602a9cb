"""From a model to the files that a C or JavaScript program needs."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from strop.codegen.emit import link
from strop.codegen.generate import Generated, generate
from strop.codegen.interface import state_offsets
from strop.errors import InputError, ModelError
from strop.export.contract import Contract
from strop.export.functions import Functions, size_problems
from strop.export.header import c_header
from strop.export.loader import javascript_loader, typescript_declarations
from strop.export.lowering import lower_whole, must_be_fixed, open_sizes
from strop.export.systems import OBJECTS, SHARED, STATIC, choose_target
from strop.files import check_destination, whole_file
from strop.ir import Expr, Graph, NeedsFacts
from strop.ir.inner import LOOP_CAPACITY
from strop.operators.tape import Rounding
from strop.runtime.binding import Spec
from strop.runtime.model import load
from strop.simd import llvm
from strop.simd.target import Target


@dataclass(frozen=True)
class Export:
    """What `compile` wrote: the code, its C header or JavaScript loader, and an import library or type declarations."""

    code: Path
    header: Path
    contract: Contract
    others: tuple[Path, ...] = ()


def compile(
    model: Any,
    output: str | os.PathLike[str],
    *,
    target: str | None = None,
    triple: str | None = None,
    cpu: str | None = None,
    prefix: str | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    rounding: Rounding = "fast",
    threads: int = 1,
    precision: int = 32,
) -> Export:
    """Write `model` (a path, a file's bytes or a Graph) as an object file, a library or a WebAssembly module.

    The extension of `output` says which. `target` names the instructions and `triple` the system; a `triple` and a
    `cpu` alone name any CPU that LLVM knows. Symbols start with `prefix`, by default the output's name. A name in one
    of the `shapes` leaves that dimension open. With `threads`, the caller may share a run among so many.
    """
    path = Path(output)
    machine, prefix = choose_target(path, target, triple, cpu), _choose_prefix(prefix, path)
    if path.suffix == ".wasm" and threads != 1:
        raise InputError("a .wasm module has memory of its own, and so runs on one thread")
    check_destination(path)
    if path.suffix not in OBJECTS:
        link.find_zig()  # before the long part
    loaded = load(
        model, device="reference", devices=(), shapes=shapes, rounding=rounding, threads=threads, precision=precision
    )
    given = {spec.name: spec.shape for spec in loaded.inputs if spec.name in (shapes or {})}
    lowered = lower_whole(loaded.graph, rounding, given)
    settings = loaded.options.settings
    generate_with = partial(generate, lowered.graph, machine, threads, f"{prefix}_entry")
    try:
        generated = generate_with(settings=settings)
    except NeedsFacts as need:
        raise must_be_fixed(need.names) from None
    if precision != 32 and str(generate_with(settings=replace(settings, precision=32)).module) == str(generated.module):
        problem = f"precision {precision} changes nothing for this model on {machine.name}"
        warnings.warn(f"{problem}; for integer weights and arithmetic, use `strop quantize`", stacklevel=2)
    if LOOP_CAPACITY.text in generated.interface.symbols:
        raise ModelError("cannot export a loop that copies a slice whose size has no bound")
    contract = _contract(prefix, loaded.graph, generated, list(lowered.guards), threads)
    Functions(generated, contract, list(lowered.guards)).add(compact=path.suffix == ".wasm")
    files = _files(llvm.compile_object(str(generated.module), machine), path, machine, contract)
    with ExitStack() as stack:
        for name, data in files.items():
            stack.enter_context(whole_file(name)).write(data)
    _, header, *others = files
    return Export(path, header, contract, tuple(others))


def _choose_prefix(prefix: str | None, path: Path) -> str:
    if prefix is None:
        stem = path.stem.removeprefix("lib") if path.suffix in STATIC + SHARED else path.stem
        prefix = re.sub(r"\W", "_", stem, flags=re.ASCII)
        return prefix if prefix[:1].isalpha() else f"model_{prefix}"
    if not re.fullmatch(r"[A-Za-z]\w*", prefix, re.ASCII):
        raise InputError(f"the prefix must be a letter followed by letters, digits and underscores, not {prefix!r}")
    return prefix


def _contract(prefix: str, graph: Graph, generated: Generated, guards: Sequence[Expr], threads: int) -> Contract:
    interface, target = generated.interface, generated.module.target
    inputs, outputs = (
        [Spec(value.name, type.shape, type.dtype, value.quantization) for value, type in zip(values, types)]
        for values, types in ((graph.inputs, interface.inputs), (graph.outputs, interface.outputs))
    )
    fixed = state_offsets(interface.variables)[-1], generated.weights.nbytes
    if sizes := open_sizes([spec.shape for spec in inputs]):
        problems = (*interface.problems, *size_problems(guards))
        return Contract(prefix, target.name, inputs, outputs, None, *fixed, problems, sizes, threads)
    arena = interface.arena_bytes({})
    if arena + sum(fixed) + sum(int(spec.type.nbytes) for spec in inputs + outputs) > np.iinfo(target.index).max:
        raise InputError(f"the model's tensors do not fit the addresses of {target.name}")
    return Contract(prefix, target.name, inputs, outputs, arena, *fixed, interface.problems, (), threads)


def _files(code: bytes, path: Path, target: Target, contract: Contract) -> dict[Path, bytes]:
    """The contents of each file to write: the code, its header or loader, and any others."""
    if path.suffix == ".wasm":
        return {
            path: link.wasm_module(code, contract.functions),
            path.with_suffix(".mjs"): javascript_loader(contract, path.name).encode(),
            path.with_suffix(".d.mts"): typescript_declarations(contract).encode(),
        }
    if path.suffix in STATIC:
        code = link.static_library(code, target, contract.prefix)
    elif path.suffix not in OBJECTS:
        code = link.shared_library(code, target, path.name, contract.functions)
    files = {path: code, path.with_suffix(".h"): c_header(contract).encode()}
    if path.suffix == ".dll":
        files[path.with_suffix(".dll.lib")] = link.import_library(target, path.name, contract.functions)
    return files
