"""Decision trees whose every test is `key > threshold`, on integers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from strop.errors import ModelError
from strop.ir import TensorType, Value
from strop.operators.primitives.reduction import COMBINE, identity
from strop.operators.registry import PRIMITIVES, Primitive, apply

Aggregate = Literal["sum", "min", "max"]


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """Decision trees as tables.

    Node `n` goes on to `children[n, int(row[columns[n]] > thresholds[n])]`. A root or child `~i` is leaf `i`.

    Each node is of one tree, `trees[n]`. Nodes are in the order of their trees, and come before their children.
    The leaf that tree `t` reaches adds its row of `values` to the results from `targets[t]` on.
    """

    roots: np.ndarray
    trees: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    values: np.ndarray
    targets: np.ndarray
    width: int  # of a result
    kind: Aggregate = "sum"

    def __repr__(self) -> str:
        return f"<{len(self.roots)} trees, {len(self.columns)} tests>"

    def evaluate(self, keys: np.ndarray) -> np.ndarray:
        result = np.full((len(keys), self.width), identity(self.kind, self.values.dtype))
        for root, target in zip(self.roots, self.targets):
            places = np.full(len(keys), root)
            while len(rows := np.flatnonzero(places >= 0)):
                nodes = places[rows]
                goes_right = keys[rows, self.columns[nodes]] > self.thresholds[nodes]
                places[rows] = self.children[nodes, goes_right.astype(int)]
            part = result[:, target : target + self.values.shape[1]]
            COMBINE[self.kind](part, self.values[~places], out=part)
        return result


def descend(keys: Value, forest: Forest) -> Value:
    """For each row of `keys`, the leaves that it reaches, combined in the order of the trees.

    The order matters: equal numbers of votes then give equal sums.
    """
    return apply("forest", keys, forest=forest)


def _forest_type(keys: TensorType, forest: Forest) -> TensorType:
    if len(keys.shape) != 2 or keys.dtype != forest.thresholds.dtype or forest.columns.max(initial=0) >= keys.shape[1]:
        raise ModelError(f"{forest} cannot test {keys}")
    return TensorType(forest.values.dtype, (keys.shape[0], forest.width))


PRIMITIVES["forest"] = Primitive("forest", _forest_type, lambda keys, forest: forest.evaluate(keys))
