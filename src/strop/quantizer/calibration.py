"""From a float graph and samples to quantised graphs: gather statistics, measure what each tensor costs, and plan."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from strop.errors import InputError, ModelError
from strop.ir import Expr, Graph, Node, Quantization, Value
from strop.ir.dims import is_static
from strop.quantizer import ranges
from strop.quantizer.assembly import Assembly, Mode
from strop.quantizer.balance import Family, find_families
from strop.quantizer.dialect import Dialect
from strop.quantizer.network import ONE, Network, Role, Step, build_network, partition
from strop.quantizer.plan import Plan, Planner, integer_core, is_quantized, step_time
from strop.quantizer.simulation import Simulation
from strop.quantizer.statistics import Moments, Peaks
from strop.runtime.model import Model, load
from strop.terminal import track, working

Sample = list[np.ndarray]
MOST_TRIALS = 12  # samples on which each tensor's loss is measured
TRIAL_NANOSECONDS = 8e9  # after which fewer are used
LEAST_GAIN = 1.2  # of the median channel, for a family to be worth measuring
UNLIKE = 8  # ranges that differ by more than this factor should not share a scale
ODD_SCALE = 40  # the first layer's sums over its bias, or the reverse, from which the samples look wrongly scaled


class Calibration:
    """`options` are for `strop.load`."""

    def __init__(self, graph: Graph, dialect: Dialect, samples: Iterable[Sample], mode: Mode, **options: Any) -> None:
        self.dialect, self.mode = dialect, mode
        samples = iter(samples)
        first = next(samples)
        with working("Compiling the float model"):
            self.network = _network_of(dialect.prepare(graph), dialect, first)
        network = self.network
        ends = filter(network.shapes.__contains__, (*network.graph.inputs, *network.graph.outputs))
        self.peaks = {x: Peaks(network.channels(x), network.axes.get(x)) for x in (*network.tensors, *ends)}
        self.moments = {
            step: Moments.of(step.layer) for step in network.steps if step.layer and not step.layer.transposed
        }
        self.trials = self._observe(chain([first], samples), options)
        self._check_scale()
        integer = frozenset(self._integer_steps())
        free, dear = self._families(integer)
        self.fastest = Plan(integer, frozenset(free))
        self.planner = Planner(network, [*free, *dear], self._losses(dear, options))

    def default_plan(self) -> Plan:
        """With `full_integer`, only the families that need no float step are balanced."""
        return self.fastest if self.mode.full_integer else self.planner.default(self.fastest)

    def plans(self) -> list[Plan]:
        """From the fastest to the most accurate."""
        if self.mode.full_integer:
            return [self.fastest]
        plans = [self.fastest, *[plan for plan, _, _ in self.planner.improvements(self.fastest)]]
        return [*plans, *[replace(plans[-1], float_weights=share) for share in (0.1, 0.33)]]

    def build(self, plan: Plan) -> Graph:
        grids = {x: grid for x, grid in self._grids(plan).items() if self._is_rounded(plan, x)}
        return Assembly(self.network, self.dialect, plan, grids, self.moments, self.mode).build()

    def step_losses(self, plan: Plan) -> dict[Step, float]:
        """For each step, the worst output's relative squared error if its result alone is rounded."""
        losses = dict.fromkeys(self.network.steps, 0.0)
        for x in self.network.tensors:
            losses[self.network.neighbours(x)[0]] += float(np.max(self.planner.loss_of(plan, x)))
        return losses

    def _is_end(self, x: Value) -> bool:
        return x in self.network.graph.inputs or x in self.network.graph.outputs

    def _is_rounded(self, plan: Plan, x: Value) -> bool:
        return is_quantized(self.network, plan.integer, x) or (self.mode.integer_ends and self._is_end(x))

    def _observe(self, samples: Iterable[Sample], options: dict[str, Any]) -> list[Sample]:
        """Gathers the statistics, and gives the samples that are kept for trials."""
        network, rng, kept = self.network, np.random.default_rng(0), []
        tensors = list(self.peaks)
        model = load(network.graph.with_outputs(tensors), **options)
        for count, sample in enumerate(samples):
            arrays = dict(zip(tensors, _run(model, sample)))
            for x, peaks in self.peaks.items():
                if not peaks.add(arrays[x]):
                    self._keep_in_float(x, count)
            for step, moments in self.moments.items():
                moments.add(arrays[step.inputs[0]], rng)
            if count < MOST_TRIALS:
                kept.append(sample)
            elif (place := rng.integers(count + 1)) < MOST_TRIALS:
                kept[place] = sample
        return kept

    def _keep_in_float(self, x: Value, count: int) -> None:
        """A mask may hold infinities, but a layer's input or result must not."""
        if x in self.network.producers and self.network.producers[x].role is Role.MOVE:
            return  # padding for a maximum, which saturates to the same effect
        for step in self.network.neighbours(x):
            if step.layer:
                raise InputError(f"on sample {count + 1}, the float model has NaN or infinity at layer {step.name!r}")
            step.role = Role.FLOAT

    def _check_scale(self) -> None:
        """Training leaves a first layer's sums about as large as its bias, so a gulf between them is the samples'."""
        step = next(step for step in self.network.steps if step.layer)
        image = next((x for x in self.network.graph.inputs if x in self.peaks), None)
        assert step.layer
        if image is None or step not in self.moments or not step.layer.bias.all():
            return
        below, above = self.peaks[image].sizes.max((1, 2))
        moments = self.moments[step]
        weights = moments.cut_weights(step.layer.weights)
        power = np.sum(weights @ moments.products * weights, (1, 3)) / max(moments.count, 1)
        ratio = np.median(np.sqrt(power.ravel()) / np.abs(step.layer.bias))
        peak = max(below, above)
        if (ratio > ODD_SCALE and peak > ODD_SCALE) or (0 < ratio < 1 / ODD_SCALE and peak < ODD_SCALE):
            fault = "large" if ratio > 1 else "small"
            warnings.warn(
                f"the samples run from {0 - below:.3g} to {above:.3g}, which looks too {fault} "
                f"for the first layer, {step.name!r}; scale them as in training (--mean and --std)",
                stacklevel=2,
            )

    def _integer_steps(self) -> set[Step]:
        """Parts of unlike size are joined in float, unless layers read the result: then they can be balanced."""
        network = self.network
        unlike = [step for step in network.steps if step.role is Role.JOIN and self._is_unlike(step)]
        if not self.mode.full_integer:
            apart = {step for step in unlike if not all(reader.layer for reader in network.readers[step.output])}
            # A tensor that the samples leave at zero has no known range: a mask on texts with no padding, say.
            idle = [x for x, peaks in self.peaks.items() if not peaks.sizes.any()]
            return integer_core(
                network, apart | {step for x in idle for step in network.neighbours(x) if not step.layer}
            )
        steps = {step for step in network.steps if step.inputs and any(x in network.shapes for x in step.outputs)}
        for step in [] if self.mode.integer_ends else unlike:
            if all(later.role in (Role.MOVE, Role.JOIN) for later in network.after(step)):
                steps -= {step, *network.after(step)}
        if left := [step for step in network.steps if step in steps and step.role is Role.FLOAT]:
            names = ", ".join(f"{step.op} {step.name!r}" for step in left[:3])
            raise ModelError(
                f"{len(left)} operator(s) have no integer kernel, such as {names}; leave out --full-integer"
            )
        return steps

    def _is_unlike(self, join: Step) -> bool:
        sizes = [self.peaks[x].sizes.max() for x in join.inputs]
        is_unlike = max(sizes) > UNLIKE * min(sizes)
        if is_unlike and self.mode.integer_ends and not any(later.layer for later in self.network.after(join)):
            warnings.warn(
                f"the parts that {join.name!r} joins reach {min(sizes):.3g} and {max(sizes):.3g}, but an int8 output "
                "has one scale; leave out --io int8, or export the parts as outputs of their own",
                stacklevel=2,
            )
        return is_unlike

    def _grids(self, plan: Plan) -> dict[Value, Quantization]:
        """Tensors that integer steps only move or join have one grid."""
        network = self.network
        factors = plan.factors
        keeping = [step for step in plan.integer if step.role in (Role.MOVE, Role.BLEND, Role.JOIN, Role.CLAMP)]
        fixed = {step.output: step.fixed for step in plan.integer if step.fixed}
        links = [
            (x, y)
            for step in keeping
            for x in step.inputs
            for y in step.outputs
            if x not in fixed or step.role is not Role.JOIN
        ]
        grids: dict[Value, Quantization] = {}
        for group in partition(self.peaks, links):
            useful = [ranges.useful_interval(network, x) for x in group]
            limits = [ranges.tensor_limits(self.peaks[x], each, factors.get(x, ONE)) for x, each in zip(group, useful)]
            grid = next(filter(None, map(fixed.get, group)), None) or ranges.grid_for(np.max(limits, 0))
            grids |= dict.fromkeys(group, grid)
        return grids

    def _families(self, integer: frozenset[Step]) -> tuple[list[Family], list[Family]]:
        """Those that can be balanced for nothing, and those that may be worth the float steps that it takes."""
        network, plan = self.network, Plan(integer)
        tensors = [x for x in self.peaks if self._is_rounded(plan, x)]
        limits = {x: ranges.channel_limits(self.peaks[x], ranges.useful_interval(network, x)) for x in tensors}
        families = find_families(network, integer, limits)
        free = [family for family in families if not family.crossings]
        return free, [family for family in families if family.crossings and self._may_balance(family)]

    def _losses(self, dear: list[Family], options: dict[str, Any]) -> dict[tuple[Value, bool], np.ndarray]:
        """What each tensor loses in the fastest plan, and what those of the `dear` families lose if balanced."""
        network, balanced = self.network, Plan(self.fastest.integer, frozenset(dear))
        tensors = [x for x in self.peaks if self._is_rounded(self.fastest, x) and not self._is_moved(x)]
        cases = [(x, self.fastest) for x in tensors] + [(x, balanced) for x in tensors if x in balanced.factors]
        nanoseconds = len(cases) * sum(step_time(network, step, integer=False) for step in network.steps)
        trials = self.trials[: max(2, int(TRIAL_NANOSECONDS / max(nanoseconds, 1)))]
        with working("Compiling the simulation"):
            simulation = Simulation(network, tensors, trials, **options)
        grids = {plan: self._grids(plan) for plan in (self.fastest, balanced)}
        return {
            (x, x in plan.factors): simulation.loss(x, grids[plan][x], plan.factors.get(x, ONE))
            for x, plan in track("Measuring each tensor's loss", cases, len(cases))
        }

    def _is_moved(self, x: Value) -> bool:
        producer = self.network.producers.get(x)
        return producer in self.fastest.integer and producer.role in (Role.MOVE, Role.JOIN)

    def _may_balance(self, family: Family) -> bool:
        if self.mode.full_integer or (self.mode.integer_ends and any(map(self._is_end, family.factors))):
            return False
        return max(np.median(factors) for factors in family.factors.values()) > LEAST_GAIN


def _run(model: Model, sample: Sequence[np.ndarray]) -> list[np.ndarray]:
    model.reset()
    return model.run(*sample)


def _network_of(graph: Graph, dialect: Dialect, sample: Sample) -> Network:
    shapes = _float_shapes(graph, sample)
    network = build_network(graph, shapes, _open_axes(graph, list(shapes)), dialect.describe)
    if not any(step.layer for step in network.steps):
        raise ModelError(
            "there is nothing to quantise: outside control flow, no convolution or matrix product has float weights"
        )
    return network


def _float_shapes(graph: Graph, sample: Sample) -> dict[Value, tuple[int, ...]]:
    """The shape of each float32 tensor on one sample. Nothing is computed that the shapes do not depend on."""
    tensors = [*graph.inputs, *[x for node in graph.nodes for x in node.outputs if _is_tensor(node)]]
    shapes = {x.name: array.shape for x, array in zip(graph.inputs, sample)}
    model = load(graph.with_outputs(tensors), device="reference", shapes=shapes)
    found: Sequence[Any] = model.outputs
    if not all(spec.ranked and is_static(spec.shape) for spec in found):
        found = model.run(*sample)
    return {x: tuple(each.shape) for x, each in zip(tensors, found) if each.dtype == np.float32}


def _open_axes(graph: Graph, tensors: list[Value]) -> set[tuple[Value, int]]:
    """The axes of these tensors whose sizes follow an open size of the inputs."""
    if not tensors or all(x.type.ranked and is_static(x.shape) for x in graph.inputs):
        return set()
    specs = load(graph.with_outputs(tensors), device="reference").outputs
    return {
        (x, axis) for x, spec in zip(tensors, specs) for axis, dim in enumerate(spec.shape) if isinstance(dim, Expr)
    }


def _is_tensor(node: Node) -> bool:
    """Whether its results are tensors, and not sequences, optionals or handles."""
    return not any(word in node.op for word in ("Sequence", "Optional", "ZipMap", "VAR_HANDLE"))
