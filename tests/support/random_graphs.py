"""Seeded float networks in ONNX and TFLite, large enough for bands, Winograd and threads, held to the float contract.

For more seeds than the tests take, of these and of the other kinds of random graph:
`python tests/support/random_graphs.py FIRST COUNT`.
"""

import math
import os
import sys
from dataclasses import dataclass, field
from functools import partial

import contract
import numpy as np
import random_attention
import random_sizes
import tflite_models as tfl
from contract import Bounded
from guarded import KERNEL_TARGETS, Guarded
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

import strop
from strop import formats
from strop.settings import Settings

CHANNELS = [(1, 2, 3, 6, 16), (1, 2, 3, 5, 7, 12, 19), (16, 24, 33, 48, 64)]  # each network draws from one
ELEMENTS = (2_000, 8_000, 30_000, 160_000)
LAYERS = ["convolve"] * 5 + ["pointwise", "pointwise", "depthwise", "dense", "transposed", "pool", "norm", "join"]
WEIGHTS = ("positive", "whole", "pruned", "blocks", "unread", "spikes", "tap", "first-axis", "last-axis", "heavy-tails")
NARROWER = "avx2" if "avx2" in KERNEL_TARGETS else "host"
ACTIVATIONS = {"Relu": ("RELU", 0.0), "LeakyRelu": ("LEAKY_RELU", 0.01)}


class Onnx:
    """Channels first."""

    def __init__(self, shape, varies):
        self.nodes, self.constants, self.rank = [], [], len(shape)
        sides = [f"side{i}" if varies else side for i, side in enumerate(shape[1:-1])]
        self.input = helper.make_tensor_value_info("x", TensorProto.FLOAT, [shape[0], shape[-1], *sides])
        self.first = "x"

    def op(self, name, *inputs, **attrs):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(name, names, [f"t{len(self.nodes)}"], **attrs))
        return self.nodes[-1].output[0]

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def convolve(self, x, weights, bias, strides, dilations, pads, groups):
        attrs = {"strides": strides, "dilations": dilations, "pads": np.ravel(np.transpose(pads)).tolist()}
        return self.op("Conv", x, np.moveaxis(weights, -1, 1), bias, group=groups, **attrs)

    def transposed(self, x, weights, strides, shape):
        return self.op("ConvTranspose", x, np.moveaxis(weights, -1, 0), strides=strides)

    def dense(self, x, weights):
        last = self.op("Transpose", x, perm=[0, *range(2, self.rank), 1])
        return self.op("Transpose", self.op("MatMul", last, weights), perm=[0, self.rank - 1, *range(1, self.rank - 1)])

    def pool(self, x, size):
        return self.op("AveragePool", x, kernel_shape=size, strides=size)

    def mean(self, x):
        return self.op("GlobalAveragePool", x)

    def activation(self, x, name):
        return self.op(name, x)

    def binary(self, name, x, y):
        return self.op(name, x, y if isinstance(y, str) else y.reshape(-1, *[1] * (self.rank - 2)))

    def concat(self, *parts):
        return self.op("Concat", *parts, axis=1)

    def file(self, y):
        graph = helper.make_graph(self.nodes, "random", [self.input], [ValueInfoProto(name=y)], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()

    def run(self, function, x):
        return np.moveaxis(function(np.ascontiguousarray(np.moveaxis(x, -1, 1))), 1, -1)


class Tflite:
    """Channels last. A signal is an image of one row."""

    def __init__(self, shape, varies):
        self.first, self.rank = tfl.tensor("f", shape), len(shape)

    def op(self, name, *inputs, **options):
        return tfl.op(name, inputs, tfl.tensor("f"), **options)

    def convolve(self, x, weights, bias, strides, dilations, pads, groups):
        x = self.op("PAD", x, [[0, 0], *pads, [0, 0]]) if np.any(pads) else x
        options = self.per_axis("stride_{}", strides) | self.per_axis("dilation_{}_factor", dilations)
        if self.rank == 5:
            return self.op("CONV_3D", x, np.moveaxis(weights, 0, -1), bias, padding="VALID", **options)
        if groups > 1:
            return self.op("DEPTHWISE_CONV_2D", x, weights.swapaxes(0, 3), bias, padding="VALID", **options)
        return self.op("CONV_2D", x, weights, bias, padding="VALID", **options)

    def per_axis(self, name, numbers):
        return {name.format(axis): number for axis, number in zip("whd", numbers[::-1])}

    def transposed(self, x, weights, strides, shape):
        return self.op(
            "TRANSPOSE_CONV", list(shape), weights, x, padding="VALID", **self.per_axis("stride_{}", strides)
        )

    def dense(self, x, weights):
        return self.op("FULLY_CONNECTED", x, weights.T, None, keep_num_dims=True)

    def pool(self, x, size):
        options = self.per_axis("stride_{}", size) | {"filter_height": size[0], "filter_width": size[1]}
        return self.op("AVERAGE_POOL_2D", x, padding="VALID", **options)

    def mean(self, x):
        return self.op("MEAN", x, list(range(1, self.rank - 1)), keep_dims=True)

    def activation(self, x, name):
        return self.op(ACTIVATIONS[name][0], x, **({"alpha": 0.01} if name == "LeakyRelu" else {}))

    def binary(self, name, x, y):
        return self.op(name.upper(), x, y)

    def concat(self, *parts):
        return self.op("CONCATENATION", *parts, axis=-1)

    def file(self, y):
        return tfl.build([self.first], [y])

    def run(self, function, x):
        return function(x)


def shaped(rng, weights, kind, depth):
    """Normal weights made into one of the `WEIGHTS`. Their first and last axes are channels, and the others taps."""
    size, corner = np.float32(10 ** rng.uniform(0, 5)), (0,) * (weights.ndim - 2)
    if kind == "positive":
        return np.abs(weights)
    if kind == "whole":
        return np.round(3 * weights * depth**0.5)
    if kind == "pruned":
        weights[..., : weights.shape[-1] * 2 // 3] = 0
    elif kind == "blocks":
        weights[: len(weights) // 2][..., : weights.shape[-1] // 2] = 0
    elif kind == "unread":
        weights[rng.integers(len(weights))] = weights[..., rng.integers(weights.shape[-1])] = 0
    elif kind == "spikes":
        weights.flat[rng.integers(weights.size, size=rng.integers(1, 4))] *= size
    elif kind == "tap":
        weights[(slice(rng.integers(len(weights)) + 1), *corner)] *= size
    elif kind == "first-axis":
        weights.T[...] *= size ** rng.uniform(-0.5, 0.5, len(weights))
    elif kind == "last-axis":
        weights *= size ** rng.uniform(-0.5, 0.5, weights.shape[-1])
    elif kind == "heavy-tails":
        weights *= np.exp(rng.standard_normal(weights.shape) * rng.uniform(0, 2))
    return weights


@dataclass
class Network:
    """A network as it grows, with the float64 value and the allowed error of each tensor."""

    rng: np.random.Generator
    format: Onnx | Tflite
    widths: tuple
    tensor: object
    expected: Bounded
    precision: int
    earlier: list = field(default_factory=list)
    names: list = field(default_factory=list)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    @property
    def sides(self):
        return self.expected.value.shape[1:-1]

    @property
    def channels(self):
        return self.expected.value.shape[-1]

    def weights(self, *shape, depth):
        weights = self.rng.standard_normal(shape, np.float32) / np.float32(math.sqrt(depth))
        kind = self.pick(*["plain"] * 9, *WEIGHTS)
        self.names.append(kind)
        return weights if kind == "plain" else shaped(self.rng, weights, kind, depth)

    def add(self, name):
        self.earlier.append((self.tensor, self.expected))
        limited = isinstance(self.format, Tflite) and len(self.sides) == 3  # it has few operators on volumes
        self.names.append(name := "convolve" if limited and name in ("depthwise", "transposed", "pool") else name)
        getattr(self, name)()
        if activation := self.pick(None, *ACTIVATIONS):
            slope = ACTIVATIONS[activation][1]
            self.tensor = self.format.activation(self.tensor, activation)
            self.expected = contract.mapped(lambda x: np.where(x < 0, x * slope if slope else 0, x), self.expected)
        if self.pick(False, False, False, True):
            self.by_channel("Div", np.divide, self.rng.uniform(1, 3, self.channels).astype("f"))

    def by_channel(self, name, function, numbers):
        self.tensor = self.format.binary(name, self.tensor, numbers)
        self.expected = contract.mapped(lambda x: function(x, numbers), self.expected)

    def convolve(self, groups=1, choices=None):
        choices = (
            choices or [(3, 3, 4, 5, 7, 9, 11), (1, 2, 3, 3, 3, 3, 5), (1, 2, 3)][sum(n > 1 for n in self.sides) - 1]
        )
        taps = [min(self.pick(*choices), side) for side in self.sides]
        strides = [self.pick(1, 1, 1, 1, 1, 2, 3)] * len(taps)
        dilations = [self.pick(1, 1, 1, 2, 3) if side > 3 * k > 3 else 1 for k, side in zip(taps, self.sides)]
        pads = [self.pick(*[[(k - 1) * d // 2] * 2] * 2, [0, 0], [(k - 1) * d, 0]) for k, d in zip(taps, dilations)]
        outs, ins = self.pick(*self.widths) if groups == 1 else groups, self.channels // groups
        weights, bias = self.weights(outs, *taps, ins, depth=math.prod(taps) * ins), self.weights(outs, depth=1)
        window = {"strides": strides, "dilations": dilations, "pads": pads, "groups": groups}
        self.tensor = self.format.convolve(self.tensor, weights, bias, **window)
        total = contract.summed(partial(contract.convolve, **window), self.expected, weights, self.precision)
        self.expected = contract.mapped(np.add, total, contract.exact(bias))

    def pointwise(self):
        self.convolve(choices=[1])

    def depthwise(self):
        self.convolve(self.channels)

    def dense(self):
        weights = self.weights(self.channels, self.pick(*self.widths, 4 * self.widths[-1]), depth=self.channels)
        self.tensor = self.format.dense(self.tensor, weights)
        self.expected = contract.summed(np.matmul, self.expected, weights, self.precision)

    def transposed(self):
        taps = [self.pick(2, 3, 4) if side > 1 else 1 for side in self.sides]
        strides = [min(k, 2 if len(taps) < 3 or i == 0 else 1) for i, k in enumerate(taps)]
        weights = self.weights(self.pick(*self.widths[:3]), *taps, self.channels, depth=self.channels)
        linear = partial(contract.convolve_transposed, strides=strides, dilations=[1] * len(taps))
        self.expected = contract.summed(linear, self.expected, weights, self.precision)
        self.tensor = self.format.transposed(self.tensor, weights, strides, self.expected.value.shape)

    def pool(self):
        size = [min(self.pick(2, 3), side) for side in self.sides]
        window = {"strides": size, "dilations": [1] * len(size), "pads": [(0, 0)] * len(size), "groups": self.channels}
        ones = np.ones((self.channels, *size, 1))
        total = contract.summed(partial(contract.convolve, **window), self.expected, ones)
        self.tensor, self.expected = self.format.pool(self.tensor, size), Bounded(*[x / ones[0].size for x in total])

    def norm(self):
        """Takes each channel's mean off."""
        axes = tuple(range(1, len(self.sides) + 1))
        value, error = self.expected
        total = contract.summed(lambda x, w: x.sum(axes, keepdims=True) * w, contract.exact(value), np.ones(()))
        # One channel's errors need not cancel: a no-data value rounds the same way wherever it is.
        total = total._replace(error=total.error + error.sum(axes, keepdims=True))
        self.tensor = self.format.binary("Sub", self.tensor, self.format.mean(self.tensor))
        self.expected = contract.mapped(
            np.subtract, self.expected, Bounded(*[x / math.prod(self.sides) for x in total])
        )

    def join(self):
        """Join the tensor with the earliest tensor of the same size, which may be this one."""
        tensor, other = next(pair for pair in self.earlier if pair[1].value.shape[1:-1] == self.sides)
        if other.value.shape[-1] == self.channels and self.pick(True, True, False):
            self.tensor = self.format.binary("Add", self.tensor, tensor)
            self.expected = contract.mapped(np.add, self.expected, other)
        else:
            self.tensor = self.format.concat(self.tensor, tensor)
            self.expected = Bounded(*[np.concatenate(pair, -1) for pair in zip(self.expected, other)])


def draw(seed):
    """A file, an input for it, the network that made it, and options for `strop.load`."""
    rng = np.random.default_rng(seed)
    family, rank, widths = (
        (Onnx, Onnx, Tflite)[seed % 3],
        (1, 1, 2, 2, 2, 3)[rng.integers(6)],
        CHANNELS[rng.integers(3)],
    )
    elements, channels, batch = rng.choice(ELEMENTS), int(rng.choice(widths)), int(rng.choice([1, 1, 1, 2]))
    side = (elements / batch / max(channels, widths[-1] // 8)) ** (1 / rank)
    sides = [int(side * rng.uniform(0.7, 1.3)) + 2 for _ in range(rank)]
    if family is Tflite and rank == 1:
        sides.insert(0, 1)
    sides[-1] = -(-sides[-1] // 16) * 16 if rank == 1 and rng.random() < 0.5 else sides[-1]
    kind = contract.KINDS[rng.integers(len(contract.KINDS))]
    x = contract.awkward(rng, (batch, *sides, channels), kind)
    format = family(x.shape, varies=seed % 4 == 1)
    precision, names = int(rng.choice([32, 32, 16])), [family.__name__, kind, *x.shape]
    network = Network(rng, format, widths, format.first, contract.exact(x), precision, names=names)
    for _ in range(rng.choice([2, 2, 3] if precision == 32 else [1, 1, 2])):
        network.add(network.pick(*LAYERS))
    options = {"threads": network.pick(1, 1, 2, 3), "target": network.pick("host", "host", "host", NARROWER)}
    options |= {"precision": precision, "force": network.pick((), ("dynamic-quantized",))}  # small layers too
    return format.file(network.tensor), x, network, options


def check(seed):
    """A call on NaN leaves its poison in the arena. One graph in four instead runs between guard pages, in an arena
    with all bits set, on a target with so small a cache that it is sure to need bands."""
    data, x, network, options = draw(seed)
    if seed % 4 == 3:
        settings = Settings(options["precision"], options["force"])
        guarded = Guarded(formats.read(data), None, "wide-adders", options["threads"], settings, l2_bytes=48 << 10)
        got = network.format.run(lambda x: guarded.run([x], seed % 8 == 3)[0], x)
    else:
        model = strop.load(data, **options)
        got = network.format.run(lambda x: [model.run(each)[0] for each in (np.full_like(x, np.nan), x)][1], x)
    contract.assert_meets(got, network.expected, f"seed {seed}, {network.names}, {options}")


def main(first, count):
    """Each seed goes to one kind of graph. Their number is odd, so that each kind meets seeds of all remainders."""
    os.environ["STROP_NO_CACHE"] = "1"
    kinds = [check, check, check, random_attention.check, random_sizes.check]
    failures = 0
    for seed in range(first, first + count):
        kind = kinds[seed % len(kinds)]
        try:
            kind(seed)
        except Exception as error:
            failures += 1
            print(f"{kind.__module__}.check({seed}): {type(error).__name__}: {error}", flush=True)
    print(f"{failures} of {count} graphs failed")
    return failures


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])) > 0)
