"""Ensembles of decision trees on floats, as the `forest` primitive.

Features become integer keys in the same order. A missing value is the least key in one column and the greatest in
another, and an equality is a column of its own. Every kind of test is then one comparison.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from strop import limits
from strop.errors import ModelError
from strop.ir import TensorType, Value
from strop.ir.check import check_type
from strop.operators import primitives as p
from strop.operators.primitives.forest import Aggregate, Forest, descend
from strop.operators.primitives.reduction import COMBINE, identity
from strop.operators.replay import compute
from strop.operators.tape import assume_at_least

LEQ, LT, GTE, GT, EQ, NEQ = range(6)


@dataclass(frozen=True)
class Tests:
    """The inner nodes of a forest.

    Node `n` asks whether `features[n]` is `modes[n]` to `splits[n]`, and then goes to `branches[n, 0]` if so, else to
    `branches[n, 1]`. A NaN passes the test where `missing[n]` is true. A root or a branch `~i` is leaf `i`.
    """

    roots: np.ndarray
    features: np.ndarray
    modes: np.ndarray
    splits: np.ndarray
    missing: np.ndarray
    branches: np.ndarray


@dataclass(frozen=True)
class Scores:
    """The leaves of a forest. Leaf `leaves[i]` gives `weights[i]` to the result `targets[i]`, of `width` results."""

    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    width: int


class Ensemble:
    """Trees over the rows of a float matrix."""

    def __init__(self, x: Value, tests: Tests) -> None:
        self.roots, self.trees, nodes, branches = _unfolded(tests)
        features, modes, missing = tests.features[nodes], tests.modes[nodes], tests.missing[nodes] != 0
        if features.min(initial=0) < 0 or not np.isin(modes, range(6)).all():
            raise ModelError("a node has a negative feature or an unknown mode")
        needed = int(features.max(initial=0)) + 1
        assume_at_least(x.shape[1], needed, f"the trees read {needed} features, but the input is {x.type}")
        splits = tests.splits[nodes].astype(x.dtype)
        (bounds,) = compute(lambda each: [_ordered(each)], splits)
        span, equality, true_above = np.iinfo(bounds.dtype), modes >= EQ, np.isin(modes, (GTE, GT, EQ))
        never = np.where(true_above, span.max - 1, span.min)
        thresholds = np.where(np.isnan(splits), never, bounds - np.isin(modes, (LT, GTE)))
        missing_above = (missing | (modes == NEQ)) == true_above
        self.columns, sources = _distinct(features, missing_above, equality, np.where(equality, bounds, 0))
        self.thresholds = np.where(equality, 0, thresholds).astype(bounds.dtype)
        self.children = np.where(true_above[:, None], branches[:, ::-1], branches)
        self.keys, self.dtype = _keys(x, *sources), x.dtype
        links = np.concatenate([self.roots, branches.ravel()])
        self.leaves = ~links[links < 0]
        self.owners = np.concatenate([np.arange(len(self.roots)), self.trees.repeat(2)])[links < 0]  # of those leaves

    def total(self, scores: Scores, kind: Aggregate = "sum") -> Value:
        """The combined scores of the leaves that each row reaches, [rows, width].

        A result that no leaf of a row has a weight for is the identity of `kind`.
        """
        tests = self.roots, self.trees, self.columns, self.thresholds, self.children
        return descend(self.keys, Forest(*tests, *self._values(scores, kind), scores.width, kind))

    def is_scored(self, scores: Scores) -> Value:
        """Whether a leaf that the row reaches has a weight for each result. That is nearly always known now."""
        ones = replace(scores, weights=np.ones(len(scores.weights)))
        values, firsts = self._values(ones, "max")
        surely = np.zeros(scores.width, bool)
        for column, weights in enumerate(values.T):
            gaps = np.bincount(self.owners[weights[self.leaves] < 0], minlength=len(self.roots))
            surely[firsts[gaps == 0] + column] = True
        if np.array_equal(surely, np.isin(range(scores.width), scores.targets)):
            return p.constant(surely)
        return self.total(ones, "max") > 0

    def _values(self, scores: Scores, kind: Aggregate) -> tuple[np.ndarray, np.ndarray]:
        """A row for each leaf, and each tree's first target. Boosting gives a tree one target, and a row one number."""
        if not ((scores.targets >= 0) & (scores.targets < scores.width)).all():
            raise ModelError(f"a leaf's target is not among the {scores.width} results")
        count = int(max(self.leaves.max(initial=0), scores.leaves.max(initial=0))) + 1

        def extreme(function: np.ufunc, start: int) -> np.ndarray:
            by_leaf, by_tree = np.full(count, start), np.full(len(self.roots), start)
            function.at(by_leaf, scores.leaves, scores.targets)
            function.at(by_tree, self.owners, by_leaf[self.leaves])
            return by_tree

        low, high = extreme(np.minimum, scores.width - 1), extreme(np.maximum, 0)
        single = bool((high <= low).all())
        check_type(type := TensorType(self.dtype, (count, 1 if single else scores.width)), "the table of leaves")
        values = np.full(type.size, identity(kind, self.dtype))
        places = scores.leaves if single else scores.leaves * scores.width + scores.targets
        COMBINE[kind].at(values, places, scores.weights.astype(self.dtype))
        return values.reshape(type.shape), low * single


def _ordered(x: Value) -> Value:
    """Integers in the order of the floats, with the two zeros equal."""
    bits = p.bitcast(x, f"i{x.dtype.itemsize}")
    return p.where(bits < 0, int(np.iinfo(bits.dtype).min) - bits, bits)


def _keys(x: Value, features: np.ndarray, missing_above: np.ndarray, equality: np.ndarray, bounds: np.ndarray) -> Value:
    """A column for each of these ways to read a feature."""
    whole = len(features) == x.shape[1] and np.array_equal(features, np.arange(len(features)))
    x = x if whole else p.take(x, features.astype(np.int32), 1)
    keys = _ordered(x)
    if equality.any():
        keys = p.where(equality, p.cast(p.equal(keys, bounds), keys.dtype), keys)
    span = np.iinfo(keys.dtype)
    return p.where(p.equal(x, x), keys, np.where(missing_above, span.max, span.min).astype(keys.dtype))


def _distinct(*fields: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """For each record, given field by field, the number of its distinct value; and the fields of those values.

    There is always at least one value.
    """
    if not len(fields[0]):
        return np.zeros(0, int), [np.zeros(1, field.dtype) for field in fields]
    order = np.lexsort(fields[::-1])
    fresh = np.concatenate([[True], np.any([field[order[1:]] != field[order[:-1]] for field in fields], 0)])
    numbers = np.empty(len(order), int)
    numbers[order] = np.cumsum(fresh) - 1
    return numbers, [field[order[fresh]] for field in fields]


def _unfolded(tests: Tests) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """What the roots lead to, numbered tree by tree and level by level: the new roots, and for each new node its tree,
    its old number and its new branches. A node is repeated for each tree and each depth at which it is met."""
    count, total = len(tests.features), 0
    if max(tests.roots.max(initial=-1), tests.branches.max(initial=-1)) >= count:
        raise ModelError("a branch leads to a node that does not exist")
    owners, links, found, renumbered = np.arange(len(tests.roots)), tests.roots, [], []
    while True:
        inner = links >= 0
        level, places = np.unique(owners[inner] * count + links[inner], return_inverse=True)
        renumbered.append(links.copy())
        renumbered[-1][inner] = total + places
        found.append(level)
        total += len(level)
        if not len(level):
            break
        if len(found) > min(count, limits.max_tree_depth) or total > count + limits.max_nodes:
            raise ModelError(f"a tree has a cycle, or is over strop.limits.max_tree_depth ({limits.max_tree_depth})")
        owners, links = np.repeat(level // count, 2), tests.branches[level % count].ravel()
    trees, nodes = np.divmod(np.concatenate(found), max(count, 1))
    order, links = np.argsort(trees, kind="stable"), np.concatenate(renumbered)
    links[links >= 0] = np.argsort(order)[links[links >= 0]]
    roots, branches = np.split(links, [len(tests.roots)])
    return roots, trees[order], nodes[order], branches.reshape(-1, 2)[order]
