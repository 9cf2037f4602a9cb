"""A forest as the tables that `Trees` reads.

The trees are cut into runs, and each run is threaded into one long path: the record of a leaf is a copy of the next
tree's root, tagged with the leaf. A walk so wastes no step on trees of unequal depth, and has no branch to mispredict.

    record  test      children  tag
    0       never     0         spare slot         every run ends here
    1       x3 > 7    2, 3      slot 0             the root of tree 0
    2       x1 > 2    6, 7      slot 0, leaf 0     a leaf of tree 0, and the root of tree 1
    3       x0 > 5    4, 5      slot 0             an inner node of tree 0

Keys are unsigned, and two siblings' records are interleaved by halves. A step is then a comparison and an addition with
carry, of a number that addressing modes can scale.
"""

from __future__ import annotations

import numpy as np

from strop.errors import ModelError
from strop.operators.primitives.forest import Forest

CHAINS = 12  # walks that overlap, to hide the time that each waits for its loads
LONGEST = 64  # trees in a run
SLOT_BITS = 8
THRESHOLD, COLUMN, CHILD, TAG = 0, 1, 4, 5  # the words of a record
START, COUNT, TARGET, FIRST = range(4)  # of a run


def cut_into_runs(forest: Forest) -> list[np.ndarray]:
    """The trees of each run: of one target, and in order. There are whole groups of `CHAINS`, so some may be empty."""
    order = np.argsort(forest.targets, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(forest.targets[order])) + 1)
    sizes = np.array([len(group) for group in groups])
    length = min(range(1, LONGEST + 1), key=lambda n: -((-sizes // n).sum() // CHAINS) * (n + 2))
    runs = [run for group in groups for run in np.array_split(group, -(-len(group) // length) or 1)]
    return runs + [order[:0]] * (-len(runs) % CHAINS)


def threaded(forest: Forest, runs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The records, and the table of runs."""
    if len(forest.values) >> (31 - SLOT_BITS):
        raise ModelError(f"the trees have {len(forest.values)} leaves, and may have {2 ** (31 - SLOT_BITS) - 1}")
    count, nodes, order = len(forest.roots), len(forest.columns), np.concatenate(runs)
    lengths = np.array([len(run) for run in runs])
    firsts = np.cumsum(lengths) - lengths
    slots, following = np.empty(count, int), np.empty(count, int)
    slots[order], following[order] = np.arange(count) - firsts.repeat(lengths), np.roll(order, -1)
    following[[run[-1] for run in runs if len(run)]] = -1
    # After the end come a record for each root, a pair for each node's children, and a pair for each tree that is
    # only a leaf, which gets a test that decides nothing.
    stumps, roots, filler = np.flatnonzero(forest.roots < 0), forest.roots.copy(), np.zeros(1 - count % 2, int)
    roots[stumps] = nodes + np.arange(len(stumps))
    links = np.concatenate([roots, filler, forest.children.ravel(), forest.roots[stumps].repeat(2)])
    owners = np.concatenate([np.arange(count), filler, forest.trees.repeat(2), stumps.repeat(2)])
    tests = np.zeros((nodes + len(stumps) + 1, 4), f"u{forest.thresholds.itemsize}")
    tests[:nodes, 0], tests[:nodes, 1] = forest.thresholds ^ np.iinfo(forest.thresholds.dtype).min, forest.columns
    tests[:-1, 2] = _place(1 + count + len(filler) + 2 * np.arange(len(tests) - 1))
    tests[-1] = np.iinfo(tests.dtype).max, 0, 0, LONGEST
    records = tests[np.concatenate([[-1], np.where(links >= 0, links, np.append(roots, -1)[following[owners]])])]
    records[1:, 3] = np.maximum(~links, 0) << SLOT_BITS | slots[owners]
    records = records.reshape(-1, 2, 2, 2).swapaxes(1, 2).ravel()
    table = [(_place(1 + run[0]), len(run), forest.targets[run[0]]) if len(run) else (0, 0, 0) for run in runs]
    return records, np.column_stack([np.array(table), firsts]).astype(np.int32)


def _place(record: np.ndarray) -> np.ndarray:
    """Where a record starts, counted in pairs of the table's elements."""
    return 2 * record - record % 2


def is_sweepable(forest: Forest) -> bool:
    """Whether no node or leaf is reached in two ways."""
    links = np.concatenate([forest.roots, forest.children.ravel()])
    return bool(np.bincount(links - links.min(initial=0)).max(initial=0) <= 1)


def swept(forest: Forest, runs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The steps of a sweep, and for each tree in the order of the runs its first step, its end and its first leaf.

    A row's place in a tree is named by the leftmost leaf below it, so only a step to the right changes the name.
    """

    def leftmost(links: np.ndarray) -> np.ndarray:
        links = links.copy()
        while len(inner := np.flatnonzero(links >= 0)):
            links[inner] = forest.children[links[inner], 0]
        return ~links

    steps = np.column_stack([forest.thresholds, forest.columns, *map(leftmost, forest.children.T)])
    order = np.concatenate(runs)
    spans = [np.searchsorted(forest.trees, order, side) for side in ("left", "right")]
    return steps.astype(forest.thresholds.dtype), np.column_stack([*spans, leftmost(forest.roots)[order]])


def typical_steps(forest: Forest) -> float:
    """The tests that one row meets, if every leaf of a tree is as likely as any other and trees are near balanced."""
    return float(np.log2(np.bincount(forest.trees, minlength=len(forest.roots)) + 2).sum())
