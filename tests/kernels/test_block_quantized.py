"""Products and gathers with block-quantised weights, against float64 NumPy."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from block_weights import CASES, check_product, rounded, source, weights
from guarded import ALL_TARGETS, HOST, KERNEL_TARGETS, Guarded

import strop
from strop.kernels.matrix.block_layout import BlockLayout
from strop.operators import primitives as p
from strop.operators.numbers import block_quantized as blocks
from strop.operators.numbers import ggml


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


def ggml_rows(name, channels, depth):
    """Random bytes whose float16 fields are ordinary numbers, and their values by GGML's own Python package."""
    kind, form, rng = gguf.GGMLQuantizationType[name.upper()], ggml.FORMATS[name], np.random.default_rng(0)
    candidates = rng.integers(0, 256, (40 * channels * depth // form.weights, form.size), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(candidates, kind)).max(1)
    rows = candidates[(sizes > 1e-3) & (sizes < 1e3)][: channels * depth // form.weights].reshape(channels, -1)
    return rows, gguf.dequantize(rows, kind)


WIDENED = {"q2_k": 100, "q3_k": 146, "q4_k": 148, "q5_k": 180, "iq4_nl": 34, "mxfp4": 22}  # bytes of a block
GGML_NAMES = [name for name in ggml.FORMATS if name not in ("q8_1", "q8_k")]  # which hold activations, not weights


@pytest.mark.parametrize("name", GGML_NAMES)
@pytest.mark.parametrize("rounds", [False, True])
def test_ggml_s_forms_keep_their_values_and_their_size(name, rounds):
    """The forms take the targets in turn."""
    (rows, real), form = ggml_rows(name, 64, 512), ggml.FORMATS[name]
    codes, *parameters = arrays = form.unpack(rows)
    block = 512 // arrays.scales.shape[1]

    def layers(x, ids):
        matrix = blocks.dequantize(p.constant(codes), *parameters, bits=form.bits)
        return [(blocks.rounded(x, block) if rounds else x) @ p.transpose(matrix, (1, 0)), p.take(matrix, ids)]

    target = list(KERNEL_TARGETS)[GGML_NAMES.index(name) % len(KERNEL_TARGETS)]
    guarded = Guarded(layers, [(("n", 512), np.float32), ids := np.array([63, 0, 17])], target)
    for count in (1, 9, 23):
        x = source(np.random.default_rng(count), count, 512)
        exact = rounded(x, block) if rounds else x.astype(float)
        product, looked_up = guarded.run([x, ids], at_end=count % 2)
        np.testing.assert_allclose(looked_up, real[ids], rtol=1e-6, atol=1e-6)
        assert (np.abs(product - exact @ real.T) <= 2e-6 * np.abs(exact) @ np.abs(real).T).all()
    layout = replace(BlockLayout.of(ALL_TARGETS["avx2"], arrays, form.bits), width=8)
    assert layout.panel_bytes(form.weights // block) == 8 * WIDENED.get(name, form.size)


def test_a_precision_of_8_is_not_disturbed_by_an_input_that_nothing_reads():
    rng = np.random.default_rng(0)
    codes, x = rng.integers(16, size=(100, 64), dtype=np.uint8), source(rng, 5, 64)
    codes[:, 3], x[:, 3] = 8, 1.7e9
    scales, zeros = np.ones((100, 2), "f"), np.full((100, 2), 8)
    graph = strop.trace(lambda x: x @ p.transpose(blocks.from_integers(codes, scales, zeros, 32), (1, 0)), x)
    np.testing.assert_allclose(strop.load(graph, precision=8).run(x)[0], x @ (codes.T - 8.0), atol=1e-3)
