"""Balancing channels, so that each uses the whole range of its tensor.

A layer's output channel can be multiplied by any factor if the layers that read it divide by the same. The factor
passes through ReLU, pooling, sums and concatenations, so the tensors that those connect form a family, which is
balanced as a whole. Any other step needs the true values: where it reads or writes a balanced tensor, it must run in
float, beside a multiplication of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from strop.ir import Value
from strop.quantizer.network import Network, Role, Step, partition

MOST_GAIN = 64  # for a channel that the samples leave dead, but other inputs may not
QUIET = 0.1  # of the median channel's range: what a quieter channel is allowed all the same


@dataclass(eq=False)
class Family:
    """`crossings` are where true values are needed: a step and the tensor, or `None` for the model's own ends."""

    factors: dict[Value, np.ndarray]
    crossings: list[tuple[Step | None, Value]]


def find_families(network: Network, integer: frozenset[Step], limits: Mapping[Value, np.ndarray]) -> list[Family]:
    """`limits` has `channel_limits` for each tensor that may be quantised."""
    tensors = [x for x in limits if x in network.axes]
    links = {step: _links(network, step) for step in network.steps if step in integer}
    pairs = [(x, step.output) for step, passed in links.items() for x in passed]
    families = []
    for members in partition(tensors, pairs):
        crossings: list[tuple[Step | None, Value]] = []
        for x in members:
            crossings += [(step, x) for step in network.neighbours(x) if not _carries(network, step, x, links)]
            crossings += [(None, x)] if x in network.graph.inputs or x in network.graph.outputs else []
        families.append(Family(_factors(network, members, links, limits), crossings))
    return families


def _carries(network: Network, step: Step, x: Value, links: Mapping[Step, dict[Value, int]]) -> bool:
    if step.layer:
        depth = step.layer.groups * step.layer.weights.shape[-1]  # more than the channels, if it flattens an image
        has_each = x is step.output or network.channels(x) == depth
        return has_each and network.axes[x] == step.layer.axis % len(network.shapes[x])
    passed = links.get(step, {})
    return x in passed or (x is step.output and bool(passed))


def _links(network: Network, step: Step) -> dict[Value, int]:
    """The inputs whose factors go through the step, each with the output's channel at which it starts."""
    y, axis = step.output, network.axes.get(step.output)
    has_constants = any(x is not None and x.data is not None and x.dtype.kind == "f" for x in step.nodes[0].inputs)
    if axis is None or step.layer or len(step.outputs) > 1 or not _allows_factors(step):
        return {}
    alike = [x for x in step.inputs if x in network.axes and len(network.shapes[x]) == len(network.shapes[y])]
    alike = [x for x in alike if network.axes[x] == axis]
    if step.role is Role.JOIN and step.axis == axis:
        starts = np.cumsum([0, *map(network.channels, alike)]).tolist()
        return dict(zip(alike, starts)) if len(set(alike)) == len(step.inputs) and not has_constants else {}
    if not step.keeps_axes(axis):
        return {}
    if step.role in (Role.MOVE, Role.BLEND, Role.CLAMP):  # a move may add channels of zeros after the others
        return dict.fromkeys(alike[:1], 0) if len(step.inputs) == 1 else {}
    alike = [x for x in alike if network.channels(x) == network.channels(y)]
    if step.role is Role.PRODUCT and len(set(step.inputs)) == len(step.inputs):
        return dict.fromkeys(sorted(alike, key=lambda x: (-network.size(x), _is_gate(network, x)))[:1], 0)
    is_sum = step.role in (Role.SUM, Role.JOIN) and alike == step.inputs and not has_constants
    return dict.fromkeys(alike, 0) if is_sum else {}


def _is_gate(network: Network, x: Value) -> bool:
    return x in network.producers and network.producers[x].role is Role.CURVE


def _allows_factors(step: Step) -> bool:
    """A clamp does if zero is within its bounds: a factor then only makes it clip where the range would."""
    return step.bounds[0] <= 0 <= step.bounds[1]


def _factors(
    network: Network, members: list[Value], links: Mapping[Step, dict[Value, int]], limits: Mapping[Value, np.ndarray]
) -> dict[Value, np.ndarray]:
    """For each channel, the largest factor that takes it past the range of none of its tensors."""
    steps = [network.producers[x] for x in members if network.producers.get(x) in links]
    joined = [
        ((x, i), (step.output, start + i))
        for step in steps
        for x, start in links[step].items()
        for i in range(network.channels(x))
    ]
    moved = [(x, step.output) for step in steps if step.role in (Role.MOVE, Role.BLEND, Role.JOIN) for x in links[step]]
    room = {}
    for alike in partition(members, moved):  # these have one range
        shares = _shares(np.concatenate([limits[x] for x in alike], 1))
        for x, share in zip(alike, np.split(shares, np.cumsum([network.channels(x) for x in alike]))):
            room[x] = np.minimum(1 / share, _room_in_bounds(network, x, limits[x])).tolist()
    factors = {x: np.ones(network.channels(x), np.float32) for x in members}
    for channel in partition([(x, i) for x in members for i in range(network.channels(x))], joined):
        factor = max(min(room[x][i] for x, i in channel), 1)
        for x, i in channel:
            factors[x][i] = factor
    return factors


def _shares(limits: np.ndarray) -> np.ndarray:
    """How much of a common range each channel uses, with the zero point that suits the channels best."""
    splits = np.linspace(0, 1, 33)[:, None].clip(1e-6, 1 - 1e-6)
    needs = np.maximum(limits[0] / splits, limits[1] / (1 - splits))
    need = needs[np.log(needs + 1e-30).mean(1).argmin()]
    if not need.any():
        return np.ones_like(need)
    floor = max(QUIET * np.median(need[need > 0]), need.max() / MOST_GAIN)
    return np.maximum(need, floor) / need.max()


def _room_in_bounds(network: Network, x: Value, limits: np.ndarray) -> np.ndarray:
    """The factors that keep a tensor's channels inside the clamp that ends the step which gives it."""
    if x not in network.producers:
        return np.full(limits.shape[1], np.inf)
    bounds = np.abs(network.producers[x].bounds)[:, None]
    if not _allows_factors(network.producers[x]):
        return np.ones(limits.shape[1])
    return np.where(bounds > 0, bounds / np.maximum(limits, 1e-30), np.inf).min(0)
