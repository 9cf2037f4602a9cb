"""A seeded sweep of products and convolutions, on which every candidate that a method offers is forced in turn."""

from dataclasses import dataclass
from functools import cache, partial

import contract
import numpy as np
from guarded import ALL_TARGETS, Guarded, noise

import strop
from strop import TensorType
from strop.codegen.bands.chain import Chain
from strop.codegen.emit import sharing
from strop.codegen.select.prepare import prepare
from strop.operators import primitives as p
from strop.operators.numbers.quantized import centered
from strop.passes.decompose import decompose
from strop.settings import PRECISIONS, Settings

FAMILIES = ("product", "wide", "signal", "image", "filter", "depthwise", "grouped", "pruned", "excited", "run-time")
CASES = [(family, dtype) for family in FAMILIES for dtype in ("float32", "int8", "uint8")]
CASES = [case for case in CASES if case[1] == "float32" or case[0] not in ("wide", "excited")]
MODES = [(threads, banded) for banded in (False, True) for threads in (1, 2)]


@dataclass
class Case:
    shape: tuple
    weights: np.ndarray
    window: dict | None
    zeros: tuple  # the zero points of the input and of the weights
    family: str
    varies: bool  # whether the first two sizes are left open

    def layer(self, x, *given, banded=False):
        """The case as a function of values. In bands, one step makes its input and another takes its result."""
        weights = given[0] if self.family == "run-time" else p.constant(self.weights)
        x = (-x if x.dtype.kind == "f" else ~x) if banded else x
        x = x * given[0] if self.family == "excited" else x
        if x.dtype.kind != "f":
            x, weights = centered(x, self.zeros[0]), centered(weights, self.zeros[1])
        y = p.convolve(x, weights, **self.window) if self.window else p.contract(x, weights)
        return p.broadcast_to(y[..., None], (*y.shape, 2)) if banded else y

    def inputs(self, rng, kind):
        dtype = self.weights.dtype
        x = contract.awkward(rng, self.shape, kind) if dtype.kind == "f" else noise(rng, self.shape, dtype)
        if self.family == "excited":
            return [x, rng.random((len(x), 1, 1, x.shape[3]), np.float32)]
        return [x, self.weights] if self.family == "run-time" else [x]

    def expected(self, x, *given, precision=32):
        linear = partial(contract.convolve, **self.window) if self.window else np.matmul
        if x.dtype.kind == "f":
            x = x * given[0] if self.family == "excited" else x
            if precision == 8:
                return contract.on_bytes(linear, x, self.weights)
            return contract.summed(linear, contract.exact(x), self.weights, precision)
        return contract.exact(linear(x.astype(float) - self.zeros[0], self.weights.astype(float) - self.zeros[1]))

    def types(self, arrays):
        shape = ("n", "h", *self.shape[2:]) if self.varies else self.shape
        others = [TensorType(x.dtype, (shape[0], *x.shape[1:]) if x.ndim == 4 else x.shape) for x in arrays[1:]]
        return [TensorType(arrays[0].dtype, shape), *others]


def draw(family, dtype, seed):
    rng = np.random.default_rng([seed, *f"{family}{dtype}".encode()])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    ins, outs, groups = pick(3, 16, 21, 40), pick(5, 16, 19, 33, 70), 1
    image, taps = [pick(7, 10, 13), pick(5, 9, 18)], [pick(1, 2, 3, 5), pick(2, 3)]
    strides, dilations = [pick(1, 1, 2), pick(1, 2, 3)], [pick(1, 1, 2), pick(1, 1, 2)]
    if family == "signal":
        ins, outs, image, taps = pick(1, 2, 3, 6), pick(2, 3, 4), [1, pick(61, 96)], [1, pick(4, 7, 9)]
        dilations = [1, 1]
    elif family == "filter":
        ins, taps, strides = pick(16, 35), pick([3, 3], [3, 3], [1, 5], [2, 3]), [1, 1]
    elif family == "depthwise":
        ins, groups = 1, pick(7, 35, 64, 99)
        outs = groups * pick(1, 1, 2)
    elif family == "grouped":
        ins, groups, outs = pick(2, 5, 8), 3, 3 * pick(2, 17)
    elif family == "excited":
        ins, taps, strides = pick(16, 37), [1, 1], [1, 1]
    zeros = (int(noise(rng, (), dtype)), int(noise(rng, (), dtype)))
    if dtype != "uint8":
        zeros = zeros[0], 0
    if family in ("product", "wide", "run-time"):
        ins, outs = (pick(97, 192), pick(48, 101)) if family == "wide" else (pick(9, 50, 1100), pick(1, 2, 11, 67))
        return Case((2, pick(17, 26), ins), noise(rng, (ins, outs), dtype), None, zeros, family, rng.random() < 0.4)
    weights = noise(rng, (outs, *taps, ins), dtype)
    if dtype == "int8" and seed % 2:  # as TFLite's are, which some products need
        weights = np.maximum(weights, -127)
    if family == "pruned":
        weights[:, :, 0] = weights[..., ins // 3 :] = zeros[1]
    pads = [[int(rng.integers(k)) if k > 1 else 0 for _ in range(2)] for k in taps]
    image = [max(side, (k - 1) * gap + 2) if k > 1 else side for side, k, gap in zip(image, taps, dilations)]
    window = {"strides": strides, "dilations": dilations, "pads": pads, "groups": groups}
    return Case((2, *image, ins * groups), weights, window, zeros, family, family != "signal" and rng.random() < 0.4)


def accepted(case, target):
    """The candidates that take the case when they are forced, each with the highest precision at which it does."""
    graph = decompose(strop.trace(case.layer, *case.types(case.inputs(np.random.default_rng(0), "noise")))).graph

    def choice(precision, *force):
        return prepare(graph, ALL_TARGETS[target], Settings(precision, force))[1][0]

    found = {}
    for bits in PRECISIONS if case.weights.dtype.kind == "f" else [32]:
        found |= {name: bits for name in choice(bits).cycles if name not in found and choice(bits, name).chosen == name}
    return found


def sweep(case, target, modes, monkeypatch):
    """Force each candidate, on inputs of every kind. `modes(i)` gives (threads, banded) pairs for the `i`th."""
    monkeypatch.setattr(sharing, "PART_CYCLES", 1)  # so that even these layers are shared out
    rng = np.random.default_rng(len(case.weights))
    calls = [case.inputs(rng, kind) for kind in (contract.KINDS if case.weights.dtype.kind == "f" else ["noise"])]
    answers = cache(lambda bits: [case.expected(*arrays, precision=bits) for arrays in calls])
    for i, (name, bits) in enumerate(accepted(case, target).items()):
        for turn, (threads, banded) in enumerate(modes(i)):
            settings = Settings(bits, (name, "bands")) if banded else Settings(bits, (name,), skip=("bands",))
            guarded = Guarded(partial(case.layer, banded=banded), case.types(calls[0]), target, threads, settings)
            assert guarded.generated.choices[0].chosen == name
            assert any(isinstance(item, Chain) for item in guarded.generated.items) == banded, name
            for call, ((x, *given), expected) in enumerate(zip(calls, answers(bits))):
                arrays = [(-x if x.dtype.kind == "f" else ~x) if banded else x, *given]
                results = [guarded.run(arrays, call % 2 == 0)]
                if turn == 0:
                    results.append(guarded.run_prepared(arrays))
                for (got,) in results:
                    what = f"{name}, {threads} thread(s), {'in bands' if banded else 'alone'}, {contract.KINDS[call]}"
                    contract.assert_meets(got[..., 1] if banded else got, expected, what)
