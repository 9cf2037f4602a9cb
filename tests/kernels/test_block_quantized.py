"""Products and gathers with block-quantised weights, against float64 NumPy."""

import numpy as np
import pytest
from block_weights import CASES, check_product, rounded, source, weights
from guarded import HOST, KERNEL_TARGETS, Guarded

import strop
from strop.operators import primitives as p
from strop.operators.numbers import block_quantized as blocks


@pytest.mark.parametrize("target", KERNEL_TARGETS)
@pytest.mark.parametrize("rounds", [False, True])
def test_products(target, rounds):
    """Each target takes a share of the cases, in turn; the host's takes all."""
    for case in CASES if target == HOST else CASES[(list(KERNEL_TARGETS).index(target) + rounds) % 3 :: 3]:
        check_product(target, rounds, case)


@pytest.mark.parametrize("rows", [1, 5, 16, 23])
@pytest.mark.parametrize("device", ["native", "reference"])
def test_fixed_rows_on_several_threads(rows, device):
    record, real = weights(rng := np.random.default_rng(rows), 1000, 512, 4, 32)
    graph = strop.trace(lambda x: blocks.rounded(x, 32) @ p.transpose(record(), (1, 0)), x := source(rng, rows, 512))
    np.testing.assert_allclose(
        strop.load(graph, threads=3, device=device).run(x)[0], rounded(x, 32) @ real.T, atol=1e-2
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("tied", [False, True])
def test_a_table_stays_compact_and_a_tied_one_is_stored_once(bits, tied):
    record, real = weights(rng := np.random.default_rng(bits), 250, 512, bits, 128, zeros=True)

    def layers(ids):
        rows = p.take(record(), ids)
        return [rows, *[blocks.rounded(rows, 128) @ p.transpose(record(), (1, 0))] * tied]

    guarded = Guarded(layers, [ids := np.array([[0, 249, 33], *rng.integers(0, 250, (3, 3))])], "narrow-signed-dot")
    np.testing.assert_array_equal(guarded.run([ids], at_end=True)[0], real[ids].astype(np.float32))
    assert guarded.generated.weights.nbytes < 1.4 * real.size * bits / 8


def test_other_uses_expand_them():
    record, real = weights(rng := np.random.default_rng(0), 40, 64, 4, 32)
    graph = strop.trace(lambda x: [x @ record(), record()[:3, :40] + x], x := source(rng, 3, 40))
    for got, expected in zip(strop.load(graph).run(x), [x @ real, real[:3, :40] + x], strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("device", ["native", "prepared"])
@pytest.mark.parametrize("precision", [32, 8])
def test_a_precision_of_8_rounds_the_source(device, precision):
    record, real = weights(rng := np.random.default_rng(0), 70, 96, 4, 32, zeros=True, scales="float16")
    graph = strop.trace(lambda x: x @ p.transpose(record(), (1, 0)), x := source(rng, 9, 96))
    (got,) = strop.load(graph, device=device, precision=precision).run(x)
    np.testing.assert_allclose(got, (rounded(x, 32) if precision == 8 else x) @ real.T, atol=1e-3)
