"""Which steps run in integers, and which families are balanced: the least error for the time that it takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from strop.ir import Value
from strop.quantizer.balance import Family
from strop.quantizer.network import Network, Role, Step

# Rough nanoseconds on one core, in the formats' own runtimes. Only their ratios matter.
INTEGER_MAC, FLOAT_MAC = 1 / 200, 1 / 55
INTEGER_TAP, FLOAT_TAP = 1 / 30, 1 / 20  # of a depthwise layer
INTEGER_PASS, FLOAT_PASS, CONVERSION = 0.08, 0.15, 0.15  # for each element
OVERHEAD = 500  # of an operator
SLOWEST = 1.25  # by default, over the time of the fastest plan
FLOAT_MACS = 0.1  # by default, the most of the layers' work that is done in float
WEIGHTS_SHARE = 0.01  # a guess at what rounding the weights loses, beside the tensors; no plan removes it
WORTH = 0.3  # the dB that a change must gain for each hundredth that it adds to that time


@dataclass(frozen=True)
class Plan:
    """`float_weights` is the share of all weights that float layers may keep in float, the smallest first."""

    integer: frozenset[Step]
    balanced: frozenset[Family] = frozenset()
    float_weights: float = 0.015

    @cached_property
    def factors(self) -> dict[Value, np.ndarray]:
        return {x: factors for family in self.balanced for x, factors in family.factors.items()}


class Change(NamedTuple):
    """The steps that it takes out of integers, and the families that it balances."""

    floated: frozenset[Step]
    balanced: frozenset[Family] = frozenset()

    def on(self, plan: Plan) -> Plan:
        return Plan(plan.integer - self.floated, plan.balanced | self.balanced)


def is_quantized(network: Network, integer: frozenset[Step], x: Value) -> bool:
    producer = network.producers.get(x)
    return (producer in integer and not producer.gives_floats) or not integer.isdisjoint(network.readers[x])


def integer_core(network: Network, excluded: set[Step]) -> set[Step]:
    """The layers, and the steps on a way of integer kernels from one of them or to one.

    What only leads to the outputs stays in float, so results of unlike size never share a scale.
    """
    able = [step for step in network.steps if step.role is not Role.FLOAT and step.has_kernel and step not in excluded]
    core = set(able)
    for step in reversed(able):
        readers = [reader for x in step.outputs for reader in network.readers[x]]
        if not step.layer and all(reader not in core and not _is_between(network, reader, core) for reader in readers):
            core.remove(step)
    return core


def _is_between(network: Network, step: Step, core: set[Step]) -> bool:
    """Whether a step is an activation in float whose result goes straight back into integers."""
    return step.role is Role.CURVE and not core.isdisjoint(network.readers[step.output])


class Planner:
    """`losses` has each output's loss from each tensor, plain and balanced."""

    def __init__(self, network: Network, families: list[Family], losses: Mapping[tuple[Value, bool], np.ndarray]):
        self.network, self.families, self.losses = network, families, losses
        self.family_of = {x: family for family in families for x in family.factors}

    def improvements(self, plan: Plan, most_macs: float = 1) -> Iterator[tuple[Plan, float, float]]:
        """Ever more accurate plans, each with its gain in dB and its time. The best value for its time comes first.

        At most the share `most_macs` of the layers' work goes into float.
        """
        changes, macs = self._changes(plan), {step: self.network.macs(step) for step in plan.integer}
        spare = most_macs * sum(macs.values())
        loss, time = self._measure(plan, self.network.steps, self.network.tensors, self.families)
        loss = loss * (1 + WEIGHTS_SHARE) + 1e-30

        def is_open(change: Change) -> bool:
            return change.on(plan) != plan and sum(macs[step] for step in change.floated & plan.integer) <= spare

        def value(effect: tuple[np.ndarray, float]) -> float:
            gain = _decibels(loss, effect[0])
            return math.inf if effect[1] <= 0 <= gain else gain / max(effect[1], 1)

        while changes := list(filter(is_open, changes)):
            effects = {change: self._effect(plan, change) for change in changes}
            best = max(changes, key=lambda change: value(effects[change]))
            less, more = effects[best]
            gain, spare = _decibels(loss, less), spare - sum(macs[step] for step in best.floated & plan.integer)
            plan, loss, time = best.on(plan), np.maximum(loss - less, 1e-30), time + more
            yield plan, gain, time

    def default(self, plan: Plan) -> Plan:
        """Takes improvements while they are worth their time."""
        fastest = before = self._measure(plan, self.network.steps, self.network.tensors, self.families)[1]
        for better, gain, time in self.improvements(plan, FLOAT_MACS):
            if time > SLOWEST * fastest or gain < WORTH * 100 * (time - before) / fastest:
                break
            plan, before, fastest = better, time, min(fastest, time)
        return plan

    def loss_of(self, plan: Plan, x: Value) -> np.ndarray | float:
        """A tensor that was only moved loses nothing more."""
        producer = self.network.producers.get(x)
        is_moved = producer in plan.integer and producer.role in (Role.MOVE, Role.JOIN)
        if is_moved or not is_quantized(self.network, plan.integer, x):
            return 0.0
        return self.losses.get((x, self.family_of.get(x) in plan.balanced), 0.0)

    def _changes(self, plan: Plan) -> list[Change]:
        network, found = self.network, []
        for step in filter(plan.integer.__contains__, network.steps):
            found.append(Change(frozenset([step])))
        for x in network.tensors:
            found.append(Change(plan.integer.intersection(network.neighbours(x))))
        for family in self.families:
            crossed = plan.integer.intersection(step for step, _ in family.crossings if step)
            found.append(Change(crossed, frozenset([family])))
        return list(dict.fromkeys(found))

    def _effect(self, plan: Plan, change: Change) -> tuple[np.ndarray, float]:
        """The loss that a change removes, and the time that it adds."""
        tensors = {x for step in change.floated for x in (*step.inputs, *step.outputs)}
        tensors.update(x for family in change.balanced for x in family.factors)
        before, after = (
            self._measure(each, change.floated, tensors, change.balanced) for each in (plan, change.on(plan))
        )
        return before[0] - after[0], after[1] - before[1]

    def _measure(
        self, plan: Plan, steps: Iterable[Step], tensors: Iterable[Value], families: Iterable[Family]
    ) -> tuple[np.ndarray, float]:
        """The loss and the time of a part of the network."""
        network, loss = self.network, np.zeros(len(self.network.graph.outputs))
        time = sum(step_time(network, step, step in plan.integer) for step in steps)
        for x in tensors:
            loss += self.loss_of(plan, x)
            is_inside = x in network.producers and network.readers[x] and plan.integer.issuperset(network.neighbours(x))
            if is_quantized(network, plan.integer, x) and not is_inside:
                time += OVERHEAD + CONVERSION * network.size(x)
        for family in filter(plan.balanced.__contains__, families):
            time += sum(OVERHEAD + FLOAT_PASS * network.size(x) for _, x in family.crossings)
        return loss, time


def _decibels(loss: np.ndarray, less: np.ndarray) -> float:
    """The mean gain of the outputs."""
    return 10 * sum(math.log10(a / max(a - b, 1e-6 * a)) for a, b in zip(loss.tolist(), less.tolist())) / len(loss)


def step_time(network: Network, step: Step, integer: bool) -> float:
    elements = sum(network.size(x) for x in (*step.inputs, *step.outputs) if x in network.shapes) / 2
    time = OVERHEAD + elements * (INTEGER_PASS if integer else FLOAT_PASS)
    if step.layer is None:
        return time
    if step.layer.weights.shape[-1] == 1:
        time += network.macs(step) * (INTEGER_TAP if integer else FLOAT_TAP)
    else:
        time += network.macs(step) * (INTEGER_MAC if integer else FLOAT_MAC)
    return time + step.layer.weights.size * (0.02 if integer else FLOAT_PASS)
