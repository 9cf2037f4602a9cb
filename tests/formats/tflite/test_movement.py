"""Operators that move, make, find and convert elements, against LiteRT."""

import ml_dtypes
import numpy as np
import pytest
from tflite_cases import CASES, RNG, F, Fed, I, fed, model_of
from tflite_models import DEVICES, assert_same, build, compare, litert, op, random_like, tensor

import strop


@pytest.mark.parametrize(("name", "operands", "results", "options"), CASES)
def test_operator_agrees_with_litert(name, operands, results, options):
    compare(*model_of(name, operands, results, **options))


@pytest.mark.parametrize("dtype", "bool int8 uint8 int16 uint32 int64 float16 float64 complex64".split())  # noqa: SIM905
def test_every_type_moves_as_in_numpy(dtype):
    x, mask = tensor(dtype, [3, 5]), RNG.random(5) < 0.5
    data = random_like(x, RNG)
    expected = [
        (("TRANSPOSE", [x, [1, 0]]), data.T),
        (("TILE", [x, [2, 1]]), np.tile(data, (2, 1))),
        (("GATHER", [x, [2, 0, 2]]), data[[2, 0, 2]]),
        (("STRIDED_SLICE", [x, [2, 0], [0, 5], [-1, 2]]), data[2:0:-1, ::2]),
        (("PAD", [x, [[1, 0], [0, 2]]]), np.pad(data, [(1, 0), (0, 2)])),
        (("SELECT_V2", [mask, x, data[:1]]), np.where(mask, data, data[:1])),
        (("PACK", [x, x]), np.stack([data, data])),
        (("ZEROS_LIKE", [x]), np.zeros_like(data)),
    ]
    model = build([x], [op(*call, tensor(dtype)) for call, _ in expected])
    for device in DEVICES:
        assert_same(strop.load(model, device=device).run(data), [result for _, result in expected], tolerance=0)


@pytest.mark.parametrize("seed", range(24))
def test_random_strided_slices(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 6, rng.integers(1, 5))
    count = rng.integers(1, len(shape) + 1)
    shrink = rng.random(count) < 0.3
    steps = np.where(shrink, 1, rng.choice([-2, -1, 1, 1, 3], count))
    begin = np.where(shrink, rng.integers(-shape[:count], shape[:count]), rng.integers(-7, 7, count))
    begin_mask, end_mask = rng.integers(0, 1 << count, 2).tolist()
    bounds = [(Fed if seed % 2 else np.asarray)(x, I) for x in (begin, rng.integers(-7, 7, count))]
    masks = {"begin_mask": begin_mask, "end_mask": end_mask, "shrink_axis_mask": int(shrink @ (1 << np.arange(count)))}
    compare(*model_of("STRIDED_SLICE", [fed(*shape), *bounds, steps.astype(I)], **masks))


@pytest.mark.parametrize(
    ("name", "operands", "result"),
    [("RANDOM_UNIFORM", [[3, 3]], F), ("RANDOM_STANDARD_NORMAL", [[7]], F), ("MULTINOMIAL", [fed(2, 5), 9], np.int64)],
)
def test_seeded_random_streams_are_litert_s(name, operands, result):
    data, inputs = model_of(name, operands, result, seed=-5, seed2=2**40 + 3)
    compare(data, inputs, inputs, inputs)


def test_unseeded_random_streams_differ_between_loads():
    data, _ = model_of("RANDOM_UNIFORM", [[8]])
    assert not np.array_equal(strop.load(data).run(), strop.load(data).run())


def test_a_spectrum_s_magnitude():
    x = tensor(F, [3, 1, 20])
    spectrum = op("RESHAPE", [op("RFFT2D", [x, [1, 32]], tensor(np.complex64)), [3, 17]], tensor(np.complex64))
    compare(build([x], [op("COMPLEX_ABS", [spectrum], tensor(F))]), [random_like(x, RNG)])


@pytest.mark.parametrize("lengths", [[1, 512], [8, 128]])
def test_the_quiet_bins_of_a_spectrum_are_litert_s(lengths):
    tone = np.cos(np.arange(lengths[1]) * 2 * np.pi / 16) * np.ones([lengths[0], 1])
    data, inputs = model_of("RFFT2D", [Fed([np.full(lengths, 0.3), tone], F), lengths], np.complex64)
    np.testing.assert_allclose(strop.load(data).run(*inputs)[0], litert(data)(*inputs)[0], rtol=1e-6, atol=1e-11)


def test_bfloat16_casts():
    x = tensor(F, [40])
    data = build([x], [op("CAST", [op("CAST", [x], tensor(ml_dtypes.bfloat16))], tensor(F))])
    inputs = random_like(x, RNG)
    assert_same(strop.load(data).run(inputs), litert(data)(inputs), tolerance=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("GATHER", [fed(3), Fed([3])]),
        ("GATHER", [fed(3), Fed([-1])]),
        ("GATHER_ND", [fed(3, 2), Fed([[0, 2]])]),
        ("SCATTER_ND", [Fed([[4]]), fed(1), [4]]),
        ("SLICE", [fed(4), Fed([3]), [2]]),
        ("SEGMENT_SUM", [fed(3), Fed([1, 0, 1])]),
        ("RESHAPE", [fed(4), Fed([3])]),
    ],
)
def test_bad_indices_are_input_errors(name, operands, device):
    data, inputs = model_of(name, operands)
    with pytest.raises(strop.InputError):
        strop.load(data, device=device).run(*inputs)
