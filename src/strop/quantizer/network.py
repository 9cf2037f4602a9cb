"""A float graph as the quantiser sees it, whatever its format: steps, each with a role, and the tensors between."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from strop.ir import Graph, Node, Quantization, Value

Interval = tuple[float, float]
Shapes = Mapping[Value, tuple[int, ...]]
OpenAxes = Collection[tuple[Value, int]]
LEAST_TABLE = 1 << 14  # elements
EVERYTHING = (-math.inf, math.inf)
ONE = np.ones(1, np.float32)  # the factors of a tensor that is not balanced


class Role(Enum):
    LAYER = auto()  # a product with constant weights
    SUM = auto()  # of two tensors, or a mean: channels keep their places and their scales
    PRODUCT = auto()  # of two tensors
    CLAMP = auto()
    MOVE = auto()  # of elements, which keeps their quantisation
    BLEND = auto()  # of neighbouring pixels, which keeps the quantisation but rounds
    JOIN = auto()  # a concatenation
    CURVE = auto()  # anything else that the format can do in integers
    FLOAT = auto()


@dataclass
class Layer:
    """`weights` is [outputs, *kernel, inputs of a group]. Input and output have their channels on `axis`."""

    weights: np.ndarray
    bias: np.ndarray
    axis: int
    groups: int = 1
    dilations: tuple[int, ...] = ()
    padded: bool = False
    transposed: bool = False

    def scaled(self, inputs: np.ndarray, outputs: np.ndarray) -> Layer:
        """The layer that is given `x * inputs`, and gives `y * outputs`. Each has one number, or one for a channel."""
        ones = (1,) * (self.weights.ndim - 2)
        weights = self.weights / self.for_each_weight(inputs) * np.reshape(outputs, (-1, *ones, 1))
        return replace(self, weights=weights.astype(np.float32), bias=(self.bias * outputs).astype(np.float32))

    def for_each_weight(self, per_input: np.ndarray) -> np.ndarray:
        """Numbers for the input's channels, shaped to broadcast against the weights."""
        outputs, *kernel, depth = self.weights.shape
        grouped = np.broadcast_to(per_input, self.groups * depth).reshape(self.groups, *[1] * len(kernel), depth)
        return grouped if self.groups == 1 else np.repeat(grouped, outputs // self.groups, 0)


@dataclass(eq=False)
class Step:
    """A node, with the clamps that follow it. `inputs` are the float tensors that it reads, without constants."""

    role: Role
    nodes: list[Node]
    inputs: list[Value]
    layer: Layer | None = None
    bounds: Interval = EVERYTHING  # to which it holds its result
    reads: Interval = EVERYTHING  # outside this, the size of its input makes no difference
    fixed: Quantization | None = None  # what its integer kernel gives
    keeps_axes: Callable[[int], bool] = lambda axis: False  # whether an axis goes through with its elements unmixed
    axis: int = 0  # of a JOIN
    has_kernel: bool = True  # false if the format's runtime computes it in float between conversions
    gives_floats: bool = False  # whether its integer kernel can give floats, with no rounding

    @property
    def outputs(self) -> list[Value]:
        return self.nodes[-1].outputs

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def name(self) -> str:
        return self.nodes[0].name or self.output.name

    @property
    def op(self) -> str:
        return self.nodes[0].op.rpartition(".")[2]


@dataclass
class Network:
    """`shapes` has each float32 tensor's shape for one sample, and `axes` its axis of channels, if it has one.

    `open_axes` are those whose size may change from call to call, so they cannot hold channels.
    """

    graph: Graph
    steps: list[Step]
    shapes: Shapes
    open_axes: OpenAxes
    producers: dict[Value, Step] = field(init=False)
    readers: dict[Value, list[Step]] = field(init=False)
    axes: dict[Value, int] = field(init=False)

    def __post_init__(self) -> None:
        self.producers = {x: step for step in self.steps for x in step.outputs if x in self.shapes}
        self.readers = {x: [] for x in self.shapes}
        for step in self.steps:
            for x in dict.fromkeys(step.inputs):
                self.readers[x].append(step)
        self.axes = {}
        for step in self.steps:
            self._find_axes(step)

    @property
    def tensors(self) -> list[Value]:
        """Those that may be quantised."""
        steps = [step for step in self.steps if step.role is not Role.FLOAT]
        return list(dict.fromkeys(x for step in steps for x in (*step.inputs, *step.outputs)))

    def neighbours(self, x: Value) -> list[Step]:
        return [self.producers[x], *self.readers[x]] if x in self.producers else self.readers[x]

    def after(self, step: Step) -> set[Step]:
        """The steps that depend on it."""
        found = {step}
        for later in self.steps:
            if any(self.producers.get(x) in found for x in later.inputs):
                found.add(later)
        return found - {step}

    def size(self, x: Value) -> int:
        return math.prod(self.shapes[x])

    def channels(self, x: Value) -> int:
        return self.shapes[x][self.axes[x]] if x in self.axes else 1

    def along_channels(self, x: Value, numbers: np.ndarray) -> np.ndarray:
        """A number for each channel, shaped to broadcast against the tensor."""
        later = len(self.shapes[x]) - 1 - self.axes[x] if x in self.axes else 0
        return np.reshape(numbers, (-1, *[1] * later) if x in self.axes else ()).astype(np.float32)

    def macs(self, step: Step) -> int:
        if step.layer is None:
            return 0
        x = step.inputs[0] if step.layer.transposed else step.output
        return step.layer.weights.size * self.size(x) // self.shapes[x][step.layer.axis]

    def _find_axes(self, step: Step) -> None:
        if step.layer:
            for x in (step.output, *step.inputs):
                self.axes.setdefault(x, step.layer.axis % len(self.shapes[x]))
            return
        for x in step.inputs:
            for y in step.outputs:
                if x not in self.axes or y not in self.shapes or len(self.shapes[y]) != len(self.shapes[x]):
                    continue
                goes_through = step.keeps_axes(self.axes[x]) or self.shapes[x] == self.shapes[y]
                if goes_through and (y, self.axes[x]) not in self.open_axes:
                    self.axes.setdefault(y, self.axes[x])


def build_network(
    graph: Graph, shapes: Shapes, open_axes: OpenAxes, describe: Callable[[Step, Shapes], Step]
) -> Network:
    """`describe` is given a FLOAT step whose results are all float32, and gives it the role that it has."""
    users = graph.users()
    steps: list[Step] = []
    open_ends: dict[Value, Step] = {}  # results that a clamp may join
    for node in graph.nodes:
        step = Step(Role.FLOAT, [node], [x for x in node.inputs if x in shapes])
        if step.inputs and all(x in shapes for x in node.outputs):
            step = describe(step, shapes)
        if step.role is Role.CLAMP and (earlier := open_ends.pop(step.inputs[0], None)):
            earlier.nodes.append(node)
            earlier.bounds = (max(earlier.bounds[0], step.bounds[0]), min(earlier.bounds[1], step.bounds[1]))
            step = earlier
        else:
            steps.append(step)
        takes_clamps = step.role in (Role.LAYER, Role.SUM, Role.PRODUCT, Role.CLAMP)
        if takes_clamps and len(users[step.output]) == 1 and step.output not in graph.outputs:
            open_ends[step.output] = step
    inner = {node.output for step in steps for node in step.nodes[:-1]}
    return Network(graph, steps, {x: shape for x, shape in shapes.items() if x not in inner}, open_axes)


def is_matrix(x: Value) -> bool:
    return x.data is not None and x.dtype == np.float32 and x.rank == 2


def is_look_up(node: Node) -> bool:
    """Whether it takes rows from a table that is large enough to be worth quantising."""
    if node.op not in ("onnx.Gather", "tflite.GATHER") or node.attrs.get("axis") or node.attrs.get("batch_dims"):
        return False
    return is_matrix(node.inputs[0]) and node.inputs[0].size >= LEAST_TABLE


def partition(items: Iterable[Any], links: Iterable[tuple[Any, Any]]) -> list[list[Any]]:
    """The items, in the groups that the links join."""
    groups = {item: [item] for item in items}
    for a, b in links:
        smaller, larger = sorted((groups[a], groups[b]), key=len)
        if smaller is not larger:
            larger += smaller
            groups.update(dict.fromkeys(smaller, larger))
    return list({id(group): group for group in groups.values()}.values())


def private_copy(graph: Graph) -> Graph:
    """A graph whose nodes and results may be changed. Constants and subgraphs are shared."""
    results = [x for node in graph.nodes for x in node.outputs]
    values: dict[Any, Value] = {x: Value(x.type, x.name) for x in (*graph.inputs, *results)}

    def copies(side: list[Any]) -> list[Any]:
        return [values.get(x, x) for x in side]

    nodes = [Node(n.op, copies(n.inputs), copies(n.outputs), dict(n.attrs), n.name) for n in graph.nodes]
    return Graph(copies(graph.inputs), copies(graph.outputs), nodes, graph.name, graph.usual, dict(graph.metadata))
