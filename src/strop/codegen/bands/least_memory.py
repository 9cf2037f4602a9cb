"""The chains that make the arena smallest, for machines whose memory is the limit rather than their caches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from strop.codegen.bands.chain import Chain
from strop.codegen.bands.costs import BandCosts
from strop.kernels.step import Buffer

LINK_SHARE = 0.02  # of the arena, which each step in a chain must save to be worth its calls and copies
BANDS, TALLEST = 8, 4  # in an image, and rows in one


class Run(NamedTuple):
    """Items that run as one: a chain, or a single item."""

    start: int
    end: int
    chain: Chain | None
    live: int  # bytes of whole tensors
    row_buffers: int


def least_memory(
    count: int, chains: Sequence[tuple[int, Chain]], positions: Mapping[Buffer | None, list[int]], costs: BandCosts
) -> list[Run]:
    """Runs that cover `count` items. `chains` has each possible one and its start."""
    lives = {each: (at[0], at[-1]) for each, at in positions.items() if each and each.region == "arena"}

    def run(start: int, chain: Chain | None) -> Run:
        end, row_buffers = start + (len(chain.links) - 1 if chain else 0), chain.row_buffers if chain else {}
        whole = [
            each for each, (first, last) in lives.items() if first <= end and start <= last and each not in row_buffers
        ]
        if chain:
            chain.band = min(max(costs.estimate(chain.links[-1].rows) // BANDS, 1), TALLEST)
        rows = sum(costs.estimate(row_buffer.nbytes(chain.band)) for row_buffer in row_buffers.values()) if chain else 0
        return Run(start, end, chain, sum(costs.estimate(each.nbytes) for each in whole), rows)

    plans = [[run(i, None) for i in range(count)]]
    runs = sorted([*plans[0], *[run(*each) for each in chains]], key=lambda each: each.end)
    while count and (plan := _cover(count, runs, max(each.live for each in plans[-1]) * (1 - LINK_SHARE) - 1)):
        plans.append(plan)
    return min(plans, key=_price) if count else []


def _cover(count: int, runs: Sequence[Run], limit: float) -> list[Run] | None:
    """The runs that cover all items with the fewest bytes of row buffers, and no more than `limit` of whole tensors at
    any time."""
    best: dict[int, tuple[int, list[Run]]] = {0: (0, [])}
    for run in (run for run in runs if run.live <= limit):
        if run.start in best:
            row_buffers, before = best[run.start]
            if run.end + 1 not in best or row_buffers + run.row_buffers < best[run.end + 1][0]:
                best[run.end + 1] = row_buffers + run.row_buffers, [*before, run]
    return best[count][1] if count in best else None


def _price(plan: Sequence[Run]) -> float:
    links = sum(bool(link.step.weights) for run in plan if run.chain for link in run.chain.links)
    return (max(run.live for run in plan) + max(run.row_buffers for run in plan)) * (1 + LINK_SHARE) ** links
