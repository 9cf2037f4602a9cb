"""Tree ensembles. The two older operators name nodes by tree and number, and the newer one by position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice
from strop.formats.onnx.operators.ml.scores import (
    TRANSFORMS,
    Numbers,
    as_rows,
    both_classes,
    labels_of,
    ml_operator,
    transformed,
)
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.classical.trees import EQ, LEQ, Ensemble, Scores, Tests
from strop.operators.tensors.reductions import argmax

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF"]
MEMBER, LEAF = 6, 7
AGGREGATES = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}  # in the order of their numbers


@ml_operator
def TreeEnsemble(
    x: Value,
    *,
    tree_roots: np.ndarray,
    nodes_featureids: np.ndarray,
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_truenodeids: np.ndarray,
    nodes_trueleafs: np.ndarray,
    nodes_falsenodeids: np.ndarray,
    nodes_falseleafs: np.ndarray,
    leaf_targetids: np.ndarray,
    leaf_weights: np.ndarray,
    n_targets: int,
    nodes_missing_value_tracks_true: Numbers = (),
    nodes_hitrates: Any = None,
    membership_values: Numbers = (),
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Value:
    missing = _flags(nodes_missing_value_tracks_true, len(nodes_modes))
    links, leafs = (nodes_truenodeids, nodes_falsenodeids), (nodes_trueleafs, nodes_falseleafs)
    _same_lengths("nodes", nodes_featureids, nodes_modes, nodes_splits, missing, *links, *leafs)
    _same_lengths("leaf", leaf_targetids, leaf_weights)
    ids, is_leaf = np.column_stack(links), np.column_stack(leafs) != 0
    if (ids < 0).any() or (tree_roots < 0).any() or (ids[is_leaf] >= len(leaf_weights)).any():
        raise ModelError("a branch leads to a node or a leaf that does not exist")
    tests = Tests(tree_roots, nodes_featureids, nodes_modes, nodes_splits, missing, np.where(is_leaf, ~ids, ids))
    scores = Scores(np.arange(len(leaf_weights)), leaf_targetids, leaf_weights, n_targets)
    aggregate = choice("aggregate_function", str(aggregate_function), dict(zip("0123", AGGREGATES)))
    totals = _aggregated(_ensemble(x, _without_sets(tests, np.asarray(membership_values))), scores, aggregate)
    return transformed(totals, choice("post_transform", str(post_transform), dict(zip("01234", TRANSFORMS))))


@ml_operator
def TreeEnsembleRegressor(
    x: Value,
    *,
    target_treeids: np.ndarray,
    target_nodeids: np.ndarray,
    target_ids: np.ndarray,
    n_targets: int,
    target_weights: Numbers = (),
    target_weights_as_tensor: Numbers = (),
    base_values: Numbers = (),
    base_values_as_tensor: Numbers = (),
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Any,
) -> Value:
    weights = _either(target_weights, target_weights_as_tensor)
    tests, scores = _by_position(target_treeids, target_nodeids, target_ids, weights, n_targets, **nodes)
    totals = _aggregated(_ensemble(x, tests), scores, aggregate_function, _either(base_values, base_values_as_tensor))
    return p.cast(transformed(totals, post_transform), np.float32)


@ml_operator
def TreeEnsembleClassifier(
    x: Value,
    *,
    class_treeids: np.ndarray,
    class_nodeids: np.ndarray,
    class_ids: np.ndarray,
    class_weights: Numbers = (),
    class_weights_as_tensor: Numbers = (),
    classlabels_int64s: Numbers = (),
    classlabels_strings: Sequence[str] = (),
    base_values: Numbers = (),
    base_values_as_tensor: Numbers = (),
    post_transform: str = "NONE",
    **nodes: Any,
) -> list[Value]:
    labels = labels_of(classlabels_int64s, classlabels_strings)
    weights, base = _either(class_weights, class_weights_as_tensor), _either(base_values, base_values_as_tensor)
    tests, scores = _by_position(class_treeids, class_nodeids, class_ids, weights, int(labels.size), **nodes)
    trees, decide = _ensemble(x, tests), _two_classes if labels.size == 2 else _many_classes
    chosen, totals = decide(trees, scores, base.astype(trees.dtype), post_transform)
    return [p.take(labels, chosen), p.cast(totals, np.float32)]


def _many_classes(trees: Ensemble, scores: Scores, base: np.ndarray, transform: str) -> tuple[Value, Value]:
    totals = candidates = trees.total(scores)
    if len(base):
        totals = candidates = totals + np.pad(base, (0, scores.width - len(base)))
    elif (scores.weights <= 0).any():  # a class that no leaf has scored does not win with its 0
        candidates = p.where(trees.is_scored(scores), totals, -np.inf)
    return argmax(candidates, 1), transformed(totals, transform)


def _two_classes(trees: Ensemble, scores: Scores, base: np.ndarray, transform: str) -> tuple[Value, Value]:
    """The labels and scores of a binary classifier.

    Most files score only one class. If no weight is negative, that score is a probability.
    """
    is_probability, second = bool((scores.weights >= 0).all()), bool(scores.targets.any())
    middle = 0.5 if is_probability and second == scores.targets.all() else 0
    if not second and len(base) < 2:
        score = trees.total(replace(scores, width=1))
        score = score + base if len(base) else score
        return p.cast(score[:, 0] > middle, np.int32), both_classes(score, transform, is_probability)
    totals = trees.total(scores)
    if len(base) == 2 and second:
        totals = (totals[:, :1] + base[1]) * np.array([-1, 1], base.dtype)
    elif len(base):
        totals = totals + np.pad(base, (0, 2 - len(base)))
    totals = p.where(trees.is_scored(scores), totals, 0)
    return p.cast(totals[:, int(second)] > middle, np.int32), transformed(totals, transform)


def _ensemble(x: Value, tests: Tests) -> Ensemble:
    return Ensemble(as_rows(x, np.float64 if x.dtype == np.float64 else np.float32), tests)


def _aggregated(trees: Ensemble, scores: Scores, aggregate: str, base: Numbers = ()) -> Value:
    """The ensemble's scores. A result that no leaf has scored is 0, without its base value."""
    totals = trees.total(scores, choice("aggregate_function", aggregate, AGGREGATES))
    totals = totals / len(trees.roots) if aggregate == "AVERAGE" else totals
    if not len(base) and aggregate in ("SUM", "AVERAGE"):
        return totals
    totals = totals + np.asarray(base, totals.dtype).reshape(scores.width) if len(base) else totals
    return p.where(trees.is_scored(scores), totals, 0)


def _by_position(
    trees: np.ndarray,
    nodes: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    width: int,
    *,
    nodes_treeids: np.ndarray,
    nodes_nodeids: np.ndarray,
    nodes_featureids: np.ndarray,
    nodes_modes: Sequence[str],
    nodes_truenodeids: np.ndarray,
    nodes_falsenodeids: np.ndarray,
    nodes_values: Numbers = (),
    nodes_values_as_tensor: Numbers = (),
    nodes_missing_value_tracks_true: Numbers = (),
    nodes_hitrates: Any = None,
    nodes_hitrates_as_tensor: Any = None,
) -> tuple[Tests, Scores]:
    """The older operators' lists. The first node of each tree is its root."""
    numbers = {mode: i for i, mode in enumerate(MODES) if i != MEMBER}
    for mode in set(nodes_modes):
        choice("a node's mode", mode, numbers)
    modes = np.fromiter(map(numbers.__getitem__, nodes_modes), np.int8)
    splits, links = _either(nodes_values, nodes_values_as_tensor), (nodes_truenodeids, nodes_falsenodeids)
    missing = _flags(nodes_missing_value_tracks_true, len(modes))
    _same_lengths("nodes", nodes_treeids, nodes_nodeids, nodes_featureids, modes, splits, missing, *links)
    _same_lengths("target and class", trees, nodes, targets, weights)
    names = nodes_treeids << 32 | nodes_nodeids
    order, inner = np.argsort(names, kind="stable"), modes != LEAF
    places, names = np.where(inner, np.cumsum(inner) - 1, -np.cumsum(~inner)), names[order]
    if (names[1:] == names[:-1]).any():
        raise ModelError("two nodes of a tree have the same number")

    def find(tree: np.ndarray, node: np.ndarray) -> np.ndarray:
        found = np.searchsorted(names, wanted := tree << 32 | node).clip(max=len(names) - 1)
        if len(wrong := np.flatnonzero(names[found] != wanted)):
            raise ModelError(f"tree {tree[wrong[0]]} has no node {node[wrong[0]]}")
        return places[order[found]]

    roots = places[np.sort(np.unique(nodes_treeids, return_index=True)[1])]
    branches = np.column_stack([find(nodes_treeids[inner], each[inner]) for each in links])
    leaves = ~find(trees, nodes)
    kept = leaves >= 0  # some exporters give weights to inner nodes too
    tests = Tests(roots, nodes_featureids[inner], modes[inner], splits[inner], missing[inner], branches)
    return tests, Scores(leaves[kept], targets[kept], weights[kept], width)


def _without_sets(tests: Tests, members: np.ndarray) -> Tests:
    """The same trees with no test of a set.

    Each test of membership becomes a binary search that ends in a test of equality.
    """
    nodes = np.flatnonzero(tests.modes == MEMBER)
    sets = np.split(members, np.flatnonzero(np.isnan(members)))
    if len(sets) < len(nodes):
        raise ModelError(f"membership_values has {len(sets)} sets for {len(nodes)} nodes")
    if not len(nodes):
        return tests
    fields = [each.tolist() for each in (tests.features, tests.modes, tests.splits, tests.missing, tests.branches)]
    rows = list(zip(*fields))

    def search(node: int, values: np.ndarray) -> tuple[Any, ...]:
        feature, _, _, missing, branches = rows[node]
        if len(values) < 2:
            return feature, EQ, values[0] if len(values) else np.nan, missing, branches
        halves = np.array_split(values, 2)
        rows.extend([search(node, half) for half in halves])
        return feature, LEQ, halves[0][-1], missing, [len(rows) - 2, len(rows) - 1]

    for node, values in zip(nodes.tolist(), sets):
        rows[node] = search(node, np.unique(values[~np.isnan(values)]))
    return Tests(tests.roots, *map(np.array, zip(*rows)))


def _either(listed: Numbers, tensor: Numbers) -> np.ndarray:
    return np.ravel(tensor if np.size(tensor) else listed)


def _flags(given: Numbers, count: int) -> np.ndarray:
    return np.asarray(given) == 1 if len(given) else np.zeros(count, bool)


def _same_lengths(family: str, *lists: np.ndarray) -> None:
    if len({each.shape for each in lists}) > 1 or lists[0].ndim != 1:
        raise ModelError(f"the {family} attributes differ in length: {[each.size for each in lists]}")
