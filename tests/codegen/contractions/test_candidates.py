"""Every candidate of every method, forced. A method that is listed in `METHODS` is tested here with no more code."""

import numpy as np
import pytest
from candidates import CASES, MODES, accepted, draw, sweep
from guarded import CHOSEN, KERNEL_TARGETS, noise

import strop
from strop.codegen.contractions import METHODS
from strop.operators import primitives as p
from strop.passes import PASSES

each_case = pytest.mark.parametrize(("family", "dtype"), CASES)
# Between them, they have every kind of product.
BROAD = ["wide-adders", "wide-unsigned-dot", "avx2"]
OTHERS = [name for name in KERNEL_TARGETS if CHOSEN or name in (*BROAD, "narrow-signed-dot", "scalar")]


@each_case
def test_on_this_cpu_in_every_mode(family, dtype, monkeypatch):
    sweep(draw(family, dtype, 0), "host", lambda _: MODES, monkeypatch)


@each_case
@pytest.mark.parametrize("target", OTHERS)
def test_on_other_widths_and_products(family, dtype, target, monkeypatch):
    seed = len(target)
    sweep(draw(family, dtype, seed), target, lambda i: [MODES[(seed + i) % len(MODES)]], monkeypatch)


def test_the_sweep_reaches_every_method():
    names = [name for case in CASES for target in BROAD[:2] for name in accepted(draw(*case, len(target)), target)]
    assert {name.partition("/")[0] for name in names} == set(METHODS)


def test_passes_and_methods_can_be_skipped_and_forced_by_name():
    rng = np.random.default_rng(0)
    weights, x = noise(rng, (32, 3, 3, 32), "f"), noise(rng, (1, 20, 20, 32), "f")
    graph = strop.trace(lambda x: p.convolve(x, p.constant(weights)) * 3, x)
    (expected,) = strop.load(graph, device="reference").run(x)

    def chosen(**options):
        for device in ("prepared", "native"):
            model = strop.load(graph, device=device, threads=1, **options)
            np.testing.assert_allclose(model.run(x)[0], expected, atol=1e-3)
        (choice,) = (choice for layer in model.profile(x).layers for choice in layer.choices)
        return choice.chosen

    assert chosen(force="winograd/2x2") == "winograd/2x2"
    assert chosen(skip=["winograd", *PASSES, "bands"]).startswith("direct/")
    assert chosen(force=None, skip=None) == chosen()
    with pytest.raises(strop.InputError, match="a name or a list of names"):
        chosen(skip=[1])
    with pytest.raises(strop.InputError, match="no method is left"):
        strop.load(graph, skip=list(METHODS))
