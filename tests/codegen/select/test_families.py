"""The chooser's families: each listed method is forced on the graphs of `fused_cases`, and names are checked."""

import re
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from fused_cases import CASES
from guarded import Guarded, noise

import strop
from strop.codegen.contractions import METHODS
from strop.codegen.emit import sharing
from strop.codegen.select import families
from strop.codegen.select.prepare import prepare
from strop.codegen.select.workload import workload_of
from strop.operators import primitives as p
from strop.operators.layers.normalization import rms_norm
from strop.passes.decompose import decompose
from strop.settings import PRECISIONS, Settings, Workload
from strop.simd.targets import find_target

ERRORS = {32: 1e-5, 16: 2e-3, 8: 2e-2}  # as shares of the largest result


def graph_of(case):
    function, shapes = CASES[case]
    return strop.trace(function, *[strop.TensorType("float32", shape) for shape in shapes])


def inputs_of(case, size):
    rng = np.random.default_rng(size)
    return [noise(rng, [size if isinstance(dim, str) else dim for dim in shape], "f") for shape in CASES[case][1]]


@cache
def offered(case, target):
    """The candidates other than plain products, each with the highest precision at which it is offered."""
    found = {}
    for bits in PRECISIONS:
        for choice in prepare(decompose(graph_of(case)).graph, find_target(target), Settings(bits))[1]:
            found = dict.fromkeys(choice.cycles, bits) | found
    return {name: bits for name, bits in found.items() if name.partition("/")[0] not in METHODS}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("threads", [1, 2])
def test_every_candidate_gives_what_the_primitives_mean(case, threads, monkeypatch):
    sweep(case, threads, monkeypatch)


def test_the_recipe_in_the_manual(monkeypatch):
    manual = (Path(__file__).parents[3] / "CONTRIBUTING.md").read_text()
    family = ModuleType("rms_norm")
    exec(re.findall(r"## A fused kernel.*?```python(.*?)```", manual, re.DOTALL)[0], vars(family))
    monkeypatch.setattr(families, "BEFORE_PASSES", [*families.BEFORE_PASSES, family])
    monkeypatch.setitem(CASES, "rms-norm", (lambda x: rms_norm(x, None) * 3, [(2, "n", 37)]))
    assert list(offered("rms-norm", "host")) == family.NAMES
    sweep("rms-norm", 2, monkeypatch)


def sweep(case, threads, monkeypatch):
    monkeypatch.setattr(sharing, "PART_CYCLES", 1)  # so that even these layers are shared out
    for name, bits in offered(case, "host").items():
        guarded = Guarded(graph_of(case), None, "host", threads, Settings(bits, force=(name,)))
        assert name in guarded.chosen
        for size in (1, 7, 32, 101):
            arrays = inputs_of(case, size)
            guarded.check(*arrays, share=ERRORS[bits])
            for got, want in zip(guarded.run_prepared(arrays), guarded.reference.run(*arrays), strict=True):
                np.testing.assert_allclose(got, want, atol=ERRORS[bits] * np.abs(want).max())


def test_the_cases_reach_every_method():
    reached = {name.partition("/")[0] for case in CASES for name in offered(case, "avx2")}
    assert reached == set(families.method_names()) - set(METHODS)


@pytest.mark.parametrize(("case", "method"), [("attention", "attention"), ("block-product", "block-quantized")])
def test_a_skipped_family_leaves_plain_products(case, method):
    guarded = Guarded(graph_of(case), None, "host", settings=Settings(skip=(method,)))
    assert guarded.chosen and all(name.partition("/")[0] in METHODS for name in guarded.chosen)
    guarded.check(*inputs_of(case, 9), share=ERRORS[32])


def test_trees_need_some_kernel():
    with pytest.raises(strop.InputError, match="with trees skipped, no method is left"):
        strop.load(graph_of("forest"), skip="trees")


@pytest.mark.parametrize("case", CASES)
def test_a_profile_lists_the_candidates(case):
    layers = strop.load(graph_of(case), threads=1).profile(*inputs_of(case, 3)).layers
    listed = {name for layer in layers for choice in layer.choices for name in choice.cycles}
    assert listed >= {name for name, bits in offered(case, "host").items() if bits == 32}


@pytest.mark.parametrize("device", ["native", "reference"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "vinograd"}, "no pass or method is called 'vinograd'; there are .*sink-layout.*trees.*winograd"),
        ({"force": "fold-scales"}, "no method is called 'fold-scales'"),
        ({"force": "winograd/9x9"}, "winograd has no candidate called 'winograd/9x9'; it has .*winograd/4x4"),
        ({"skip": ["bands", "direct/nonsense"]}, "direct/PRODUCT/fold1.*PRODUCT is one of .*uint8x4"),
        ({"skip": "scaled/int16x2"}, "'scaled' is now called 'dynamic-quantized'"),
        ({"force": "excited"}, "'excited' is now called 'squeeze-excite'"),
    ],
)
def test_a_wrong_name_is_refused_with_the_right_ones(options, message, device):
    with pytest.raises(strop.InputError, match=message):
        strop.load(graph_of("attention"), device=device, **options)


def test_a_workload_overrides_the_guesses():
    types = [strop.TensorType("float32", (1, 2, length, 8)) for length in ("past", "new")]
    extends = decompose(strop.trace(lambda cache, new: p.concat([cache, new], 2), *types)).graph
    plain = decompose(graph_of("block-product")).graph
    assert workload_of(extends, Workload()).decodes and not workload_of(plain, Workload()).decodes
    given = workload_of(plain, Workload(decodes=True, typical={"n": 7}))
    assert given.decodes and given.typical["n"] == 7
