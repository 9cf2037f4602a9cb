"""Seeded random TFLite models, and the check of each against LiteRT. The layers are in `random_layers`."""

from dataclasses import dataclass, field

import numpy as np
from tflite_micro import runtime
from tflite_models import DEVICES, assert_same, build, litert, random_like, tensor

import strop

LAYERS = {}


@dataclass(frozen=True)
class Layer:
    """`make(draft, x)` gives the output. An `abrupt` layer would magnify the last bit of a computed float input."""

    make: object
    types: tuple
    ranks: tuple
    abrupt: bool

    def follows(self, x):
        return x.dtype.name in self.types and x.rank in self.ranks and not (self.abrupt and x.dtype.kind == "f")


def layer(names, types, ranks=(1, 2, 3, 4), abrupt=False):
    """Register `function(draft, x, name)` as the maker of each of these operators."""

    def register(function):
        for name in names.split():
            operator = name.split("/")[0]
            LAYERS[name] = Layer(lambda d, x, op=operator: function(d, x, op), tuple(types.split()), ranks, abrupt)
        return function

    return register


@dataclass
class Draft:
    """A model as it grows. `calls` holds the arrays for each input; a `tame` draft keeps to what converters write."""

    rng: np.random.Generator
    tame: bool = False
    inputs: list = field(default_factory=list)
    calls: list = field(default_factory=lambda: [[], [], []])
    outputs: list = field(default_factory=list)
    names: list = field(default_factory=list)
    kernels: str = "reference"
    slack: int = 0  # steps by which LiteRT may be off
    unsure: int | None = None  # a result in whose place LiteRT may give anything

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def channels(self):
        return self.number(1, 9) if self.chance(0.6) else self.pick(15, 16, 17, 31, 32, 33, 47, 64, 67)

    def shape(self, rank):
        return [self.pick(1, 1, 2, 3), *[self.number(1, 9) for _ in range(rank - 2)], self.channels()][-rank:]

    def around(self, scale):
        """A scale near this one: sometimes far off, and sometimes a power of two, which makes ties common."""
        octaves = self.rng.uniform(-1, 1) * (7 if self.chance(0.15) and not self.tame else 1.5)
        power = np.clip(np.log2(scale) + octaves, -28, 30)  # LiteRT refuses a RELU6 on less
        return np.float32(2.0 ** (np.round(power) if self.chance(0.2) else power))

    def typed(self, dtype, reach=4.0, shape=()):
        """A tensor; one of 8 or 16 bits is quantised to hold about `reach` either side of zero."""
        dtype = np.dtype(dtype)
        if dtype.kind not in "iu" or dtype.itemsize > 2:
            return tensor(dtype, shape)
        span = np.iinfo(dtype)
        zero = self.pick(span.min, span.max, span.min + 128, *[self.number(span.min, span.max)] * 5)
        scale = self.around(2 * reach / 256**dtype.itemsize)
        return tensor(dtype, shape, scale, zero if dtype.itemsize == 1 else 0)

    def feed(self, value, change=lambda array: array):
        """`value` as an input of the model."""
        self.inputs.append(value)
        for arrays in self.calls:
            arrays.append(np.asarray(change(random_like(value, self.rng)), value.dtype))
        return value

    def given(self, value, change=lambda array: array, fixed=False):
        """`value` as a constant or, now and then, as an input."""
        if self.chance(0.25) and not (self.tame or fixed):
            return self.feed(value, change)
        value.data = np.asarray(change(random_like(value, self.rng)), value.dtype)
        return value

    def activation(self):
        return {"fused_activation_function": self.pick("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")}

    def data(self):
        return build(self.inputs, self.outputs)

    def add(self, name, x):
        """Append a layer, and return its first output with the shape that LiteRT gives it, and a sample of it."""
        results = LAYERS[name].make(self, x)
        self.names.append(f"{name} {x.dtype}")
        self.outputs = results if isinstance(results, list) else [results]
        samples = litert(self.data(), self.kernels)(*self.calls[0])
        for value, sample in zip(self.outputs, samples):
            value.type = strop.TensorType(value.dtype, sample.shape, value.quantization)
        return self.outputs[0], samples[0]


def scale(x):
    return float(x.quantization.scale.max()) if x.quantization else 1.0


def reach(x):
    """About the largest real number in a tensor."""
    return scale(x) * 256**x.dtype.itemsize / 2 if x.quantization else 4.0


def like(x, shape=()):
    value = tensor(x.dtype, shape)
    value.type = strop.TensorType(x.dtype, shape, x.quantization)
    return value


def draw(seed, name=None, dtype=None, depth=None, tame=False):
    """A model that starts with this layer and type, or any, and has up to `depth` layers."""
    draft = Draft(np.random.default_rng(seed), tame)
    weights = np.array([6 if "CONV_2D" in each or "FULLY" in each or each == "ADD" else 1 for each in LAYERS])

    def choose(x=None):
        odds = weights * [x is None or each.follows(x) for each in LAYERS.values()]
        return draft.rng.choice(list(LAYERS), p=odds / odds.sum()) if odds.any() else None

    name = name or choose()
    shape = draft.shape(draft.pick(*LAYERS[name].ranks))
    x, sample = draft.add(name, draft.feed(draft.typed(dtype or draft.pick(*LAYERS[name].types), shape=shape)))
    for _ in range((depth or draft.pick(1, 1, 2, 3, 5)) - 1):
        floating = x.dtype.kind == "f"
        if x.dtype == np.float16 or not 0 < x.size < 20000 or (floating and not abs(sample).max() < 50):
            break
        if x.dtype == np.int16 and x.quantization.zero_point.any():
            break
        name = choose(x)
        if name is None or draft.kernels != "reference" or draft.slack or draft.unsure is not None:
            break
        x, sample = draft.add(name, x)
    return draft


def check(draft, devices=DEVICES):
    """Reference rounding gives LiteRT's integers. Fast rounding is a step away after one layer, on any device alike."""
    data = draft.data()
    oracle = litert(data, draft.kernels)
    expected = [oracle(*arrays) for arrays in draft.calls]
    for device in devices:
        exact = run(draft, data, device=device, rounding="reference")
        compare(exact, expected, draft.slack, draft.unsure)
    if any(value.dtype.kind in "iu" for value in [draft.inputs[0], *draft.outputs]) or len(draft.names) > 1:
        fast = run(draft, data, device="reference")
        if len(draft.names) == 1:
            compare(fast, exact, steps=int(draft.outputs[0].quantization is not None))
        for device in set(devices) - {"reference"}:
            compare(run(draft, data, device=device), fast)


def check_micro(draft, devices=DEVICES):
    oracle = micro(draft.data())
    expected = [oracle(*arrays) for arrays in draft.calls]
    for device in devices:
        compare(run(draft, draft.data(), device=device, rounding="micro"), expected, unsure=draft.unsure)


def micro(data, outputs=1):
    """TensorFlow Lite Micro as a function from inputs to outputs, which keeps its state between calls."""
    interpreter = runtime.Interpreter.from_bytes(data, arena_size=1 << 25)

    def call(*arrays):
        for position, array in enumerate(arrays):
            interpreter.set_input(array, position)
        interpreter.invoke()
        return [interpreter.get_output(position).copy() for position in range(outputs)]

    return call


def run(draft, data, **options):
    model = strop.load(data, threads=1, **options)
    return [model.run(*arrays) for arrays in draft.calls]


def compare(calls, expected, steps=0, unsure=None):
    """Floats may be off by a small part of their tensor's range."""
    for results, wanted in zip(calls, expected, strict=True):
        assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in wanted]
        for result, truth in zip(results, wanted):
            if truth.dtype.kind == "f":
                part = 2e-3 if truth.dtype == np.float16 else 2e-5
                span = float(abs(truth[np.isfinite(truth)]).max(initial=1))
                np.testing.assert_allclose(result, truth, rtol=0, atol=part * span)
            else:
                assert_same([result[result != unsure]], [truth[result != unsure]], steps=steps)
