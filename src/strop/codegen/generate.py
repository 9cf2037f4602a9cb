"""The code generator, from a graph of primitives to LLVM IR and packed weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from strop.codegen.bands.chain import Chain
from strop.codegen.bands.costs import BandCosts
from strop.codegen.bands.search import chain_steps
from strop.codegen.emit.entry import Entry, all_items
from strop.codegen.interface import Interface, state_offsets
from strop.codegen.schedule.arena import Arena, pack_weights, plan_arena
from strop.codegen.schedule.items import Item, Unshared, views_of
from strop.codegen.schedule.scheduler import make_schedule
from strop.codegen.select.chooser import Choice
from strop.codegen.select.prepare import prepare
from strop.codegen.select.workload import KEPT_TOKENS, workload_of
from strop.ir import Dim, Graph
from strop.ir.dims import evaluate, symbols_of
from strop.ir.inner import inner_symbols, upper_bound
from strop.ir.names import InnerName, LocalName
from strop.kernels.step import Buffer, Step
from strop.settings import DEFAULT, Settings
from strop.simd import Module
from strop.simd.target import Target

LONG_SEQUENCE = 256  # for bands, which cost a short sequence little and save a long one much


@dataclass
class Generated:
    module: Module
    weights: np.ndarray
    interface: Interface
    items: list[Item | Chain]
    kernels: list[list[str]]  # for each item, the functions that it calls
    choices: list[Choice] = field(default_factory=list)
    # The large tensors, by the place in `weights` that wants their address.
    external_weights: dict[int, np.ndarray] = field(default_factory=dict)


def generate(
    graph: Graph,
    target: Target,
    threads: int = 1,
    name: str = "entry",
    timed: bool = False,
    settings: Settings = DEFAULT,
    external_weights: bool = False,
    module: Module | None = None,
) -> Generated:
    """Code whose one public function is `name`; `emit.entry` describes it.

    With `external_weights`, large constants stay out of the block, for `storage.weights` to share. Graphs that are
    given one `module` share its kernels.
    """
    prepared, choices = prepare(graph, target, settings)
    typical = workload_of(graph, settings.workload).typical
    schedule = make_schedule(prepared, target, typical, loads_scalars=not target.small_memory)
    long = workload_of(graph, settings.workload, LONG_SEQUENCE).typical
    items = chain_steps(schedule.items, BandCosts(target, threads, long, settings))
    arena = plan_arena(items, threads, typical)
    arena.derived = {str(name): dim for dim, name in schedule.names.items()} | arena.derived
    variables = tuple(schedule.variables)
    for buffer, offset in zip(schedule.variables.values(), state_offsets(variables)):
        buffer.position = offset
    nested = all_items(items)
    steps = [item for item in nested if isinstance(item, Step)]
    weights, large = pack_weights(_in_order_of_use(schedule.constants.values(), steps), external_weights)

    symbols = _given_symbols(nested, arena)
    clock_output = len(graph.inputs) + len(graph.outputs) if timed else None
    entry = Entry(module or Module(target), arena, symbols, threads, clock_output)
    entry.generate(items, name)
    macs = sum(_with_no_padding(step.macs) for step in steps)
    interface = Interface(
        inputs=tuple(value.type for value in graph.inputs),
        outputs=tuple(value.type for value in graph.outputs),
        symbols=symbols,
        variables=variables,
        problems=tuple(entry.problems),
        arena=arena.nbytes,
        derived=arena.derived,
        macs=evaluate(macs, dict.fromkeys(inner_symbols([macs]), 1)),
        threads=entry.launcher.most_threads,
        in_place=tuple(item.ends(len(graph.inputs)) for item in items if isinstance(item, Unshared)),
    )
    return Generated(entry.module, weights, interface, items, entry.kernels, choices, large)


def _in_order_of_use(constants: Iterable[Buffer], steps: Sequence[Step]) -> list[Buffer]:
    """The constants, with those that are seldom read last: a kernel prefetches the weights that follow its own."""
    rare = {step.views[view].buffer for step in steps for view in step.kernel.rare_views}
    return sorted(constants, key=lambda buffer: buffer in rare)


def _given_symbols(items: Sequence[Item], arena: Arena) -> tuple[str, ...]:
    """The names of the sizes that the caller must pass."""
    dims = [dim for item in items if isinstance(item, Step) for dim in item.extents] + list(arena.derived.values())
    dims += [dim for item in items for view in views_of(item) for dim in (view.offset, *view.strides)]
    return tuple(sorted(name for name in symbols_of(dims) if not isinstance(name, InnerName | LocalName)))


def _with_no_padding(macs: Dim) -> Dim:
    return upper_bound(macs) or macs if KEPT_TOKENS in symbols_of([macs]) else macs
