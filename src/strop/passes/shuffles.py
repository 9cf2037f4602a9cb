"""Channel shuffles as addressing: a convolution reads channels in the order in which they lie, with its weights
reordered to match. A shuffle whose users all do so is then dead."""

from __future__ import annotations

from itertools import groupby

import numpy as np

from strop.ir import Graph, Node, Value
from strop.operators import primitives as p
from strop.operators.registry import apply
from strop.passes.rewrite import has_operator, is_elementwise, made_by, rewrite

Channels = list[tuple[Value, int]]  # for each channel of an image, the image and the channel that it comes from
SHORTEST_RUN = 4  # of channels, on average; shorter ones are slower to copy than a shuffle


def absorb_shuffles(graph: Graph) -> Graph:
    """Fold channel shuffles into the weights of the convolutions after them."""
    return rewrite(graph, lambda _: _Follower()) if has_operator(graph, "convolve") else graph


class _Follower:
    def __init__(self) -> None:
        self.shuffled: dict[Value, Channels] = {}  # by the value in the old graph
        self.rebuilt: dict[Value, Value] = {}

    def __call__(self, node: Node, inputs: list[Value]) -> Value | None:
        self.rebuilt.update(zip(node.inputs, inputs))
        if len(node.outputs) != 1 or node.output.rank != 4 or not isinstance(node.output.shape[3], int):
            return None
        if shuffle := _shuffle(node):
            channels = self.channels(shuffle[0])
            self.shuffled[node.output] = [channels[i] for i in shuffle[1]]
        elif not self.shuffled.keys().isdisjoint(node.inputs):
            return self.follow(node, inputs)
        return None

    def channels(self, x: Value) -> Channels:
        if x not in self.shuffled and (joined := made_by(x, "concat")) and joined.attrs["axis"] == 3:
            return [each for part in joined.inputs for each in self.channels(part)]
        return self.shuffled.get(x) or [(self.rebuilt[x], i) for i in range(int(x.shape[3]))]

    def follow(self, node: Node, inputs: list[Value]) -> Value | None:
        attrs, x, result = node.attrs, node.inputs[0], node.output
        if node.op == "concat" and attrs["axis"] == 3:
            self.shuffled[result] = [each for part in node.inputs for each in self.channels(part)]
        elif x not in self.shuffled or any(other.data is None for other in inputs[1:]):
            return None
        elif node.op == "slice" and result.shape[:3] == x.shape[:3] and attrs["steps"] == (1,) * 4:
            if isinstance(start := attrs["starts"][3], int) and result.shape[3]:
                self.shuffled[result] = self.shuffled[x][start : start + int(result.shape[3])]
        elif stored := _as_stored(self.shuffled[x]):
            if node.op == "convolve" and attrs["groups"] == 1:
                return apply(node.op, stored[0], p.take(inputs[1], stored[1], 3), **attrs)
            self.by_channel(node, *stored, inputs[1:])
        return None

    def by_channel(self, node: Node, x: Value, order: np.ndarray, constants: list[Value]) -> None:
        """The node on unshuffled channels, since an operator that keeps them apart can take them in any order."""
        if node.op == "convolve" and node.attrs["groups"] == len(order) == node.output.shape[3]:
            constants = [p.take(constants[0], order, 0)]
        elif node.op == "window" or (is_elementwise(node) and node.output.shape == x.shape):
            constants = [p.take(each, order, -1) if each.shape[-1:] == x.shape[3:] else each for each in constants]
        else:
            return
        result = apply(node.op, x, *constants, **node.attrs)
        self.shuffled[node.output] = [(result, int(i)) for i in np.argsort(order)]


def _shuffle(node: Node) -> tuple[Value, np.ndarray] | None:
    """(x, order) if the node ends a reshape, transpose and reshape that only reorder the channels of `x`."""
    swap = made_by(node.inputs[0], "transpose") if node.op == "reshape" else None
    split = swap and made_by(swap.inputs[0], "reshape")
    if not swap or not split or swap.attrs["order"] != (0, 1, 2, 4, 3) or node.output.size == 0:
        return None
    x, shape = split.inputs[0], split.output.shape
    if x.shape != node.output.shape or x.shape[:3] != shape[:3]:
        return None
    return x, np.arange(int(x.shape[3])).reshape(int(shape[3]), -1).T.ravel()


def _as_stored(channels: Channels) -> tuple[Value, np.ndarray] | None:
    """The same channels joined from runs of neighbours, and which of them each place holds."""
    ranks = {source: i for i, source in enumerate(dict.fromkeys(source for source, _ in channels))}
    order = sorted(range(len(channels)), key=lambda i: (ranks[channels[i][0]], channels[i][1]))
    places = enumerate(channels[i] for i in order)
    runs = [[each for _, each in run] for _, run in groupby(places, lambda at: (at[1][0], at[1][1] - at[0]))]
    if len(runs) * SHORTEST_RUN > len(channels):
        return None
    return p.concat([run[0][0][..., run[0][1] : run[-1][1] + 1] for run in runs], 3), np.array(order)
