"""The code generator, from a graph of primitives to LLVM IR and packed weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from strop.codegen.arena import pack_weights, plan_arena
from strop.codegen.bands import Chain, chain_steps, parts_of
from strop.codegen.entry import Entry
from strop.codegen.interface import Interface, state_offsets
from strop.codegen.items import Item, Unshared, items_within, views_of
from strop.codegen.prepare import prepare
from strop.codegen.schedule import make_schedule
from strop.ir import Graph
from strop.ir.dims import TYPICAL, evaluate, symbols_of
from strop.ir.inner import INNER, inner_symbols
from strop.kernels.step import Step
from strop.passes import simplify
from strop.simd import Module
from strop.simd.target import Target


@dataclass
class Generated:
    module: Module
    weights: np.ndarray
    interface: Interface
    items: list[Item | Chain]
    kernels: list[list[str]]  # for each item, the functions that it calls


def generate(graph: Graph, target: Target, threads: int = 1, name: str = "entry", timed: bool = False) -> Generated:
    """Code whose one public function is `name`; `codegen.entry` describes it."""
    with _tuning_for(graph, sequence=64):
        return _generate(graph, target, threads, name, timed)


def _generate(graph: Graph, target: Target, threads: int, name: str, timed: bool) -> Generated:
    inputs, outputs = (tuple(value.type for value in values) for values in (graph.inputs, graph.outputs))
    schedule = make_schedule(prepare(simplify(graph), target), target)
    with _tuning_for(graph, sequence=256):  # bands cost a short sequence little, and save a long one much
        items = chain_steps(schedule.items, target, threads)
    arena, weights = plan_arena(items, threads), pack_weights(list(schedule.constants.values()))
    variables = tuple(schedule.variables)
    for buffer, offset in zip(schedule.variables.values(), state_offsets(variables)):
        buffer.position = offset
    nested = [inner for item in items for part in parts_of(item) for inner in items_within(part)]
    steps = [item for item in nested if isinstance(item, Step)]
    dims = [dim for step in steps for dim in step.extents] + list(arena.derived.values())
    dims += [dim for item in nested for view in views_of(item) for dim in (view.offset, *view.strides)]
    symbols = tuple(sorted(each for each in symbols_of(dims) if not each.startswith(("#loop", "#arena", INNER))))
    entry = Entry(Module(target), arena, symbols, threads, len(inputs + outputs) if timed else None)
    entry.generate(items, name)
    macs = sum(step.macs for step in steps)
    macs = evaluate(macs, dict.fromkeys(inner_symbols([macs]), 1))
    in_place = tuple(item.ends(len(inputs)) for item in items if isinstance(item, Unshared))
    interface = Interface(inputs, outputs, symbols, variables, tuple(entry.problems), arena.nbytes, arena.derived, macs)
    interface = replace(interface, threads=entry.most_threads, in_place=in_place)
    return Generated(entry.module, weights, interface, items, entry.kernels)


@contextmanager
def _tuning_for(graph: Graph, sequence: int) -> Iterator[None]:
    """Guess sizes from each symbol's name and place: a batch of 1, an image side, a sequence, or a long vector."""
    sizes = {"#count": 4}
    for value in graph.inputs:
        for axis, dim in enumerate(value.shape):
            guess = 1 << 16 if value.rank == 1 else 1 if axis == 0 else 320 if value.rank == 4 else sequence
            for name in symbols_of([dim]):
                sizes[name] = 1 if "batch" in name.lower() else min(sizes.get(name, guess), guess)
    token = TYPICAL.set(sizes)
    try:
        yield
    finally:
        TYPICAL.reset(token)
