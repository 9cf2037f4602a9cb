import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime.models import both_devices, dense, load

import strop
from strop import InputError, Quantization
from strop.operators import primitives as p
from strop.settings import Workload

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Foreign:
    """A tensor of another library."""

    def __dlpack__(self, **options):
        return X.T.copy().T.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


FORMS = {
    "strided": np.repeat(X, 2, 1)[:, ::2],
    "reversed": X[::-1].copy()[::-1],
    "fortran": np.asfortranarray(X),
    "unaligned": np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(2, 3),
    "read-only": np.frombuffer(X.tobytes(), np.float32).reshape(2, 3),
    "byte-swapped": X.astype(">f4"),
    "float64": X.astype(np.float64),
    "float16": X.astype(np.float16),
    "list": X.tolist(),
    "list of integers": X.astype(int).tolist(),
    "subclass": np.ma.array(X),
    "buffer": memoryview(X),
    "pickled": pickle.loads(pickle.dumps(X)),
    "dlpack": Foreign(),
    "by name": {"x": X},
}


@pytest.fixture(scope="module")
def double():
    model = load(lambda x: x * 2, X)
    model.run(X)  # so that each input meets the bound call first
    return model


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_clean_result(double, form):
    assert_array_equal(double.run(FORMS[form])[0], X * 2, strict=True)


def test_an_unpickled_array_needs_no_new_binding(double):
    call = double._dispatcher.last_call
    double.run(FORMS["pickled"])
    assert double._dispatcher.last_call is call


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), r"expected 1 input\(s\) \['x'\], got 0"),
        ((X, X), "got 2"),
        (({"y": X},), r"expected the inputs \['x'\], got \['y'\]"),
        ((X.T,), r"'x': expected float32\[2, 3\], got float32\[3, 2\]"),
        ((X[0],), r"got float32\[3\]"),
        ((X.astype(np.uint8),), "expected float32, got uint8; scale it"),
        ((X.astype(complex),), "got complex128"),
        ((X.astype(str).astype(np.dtypes.StringDType()),), "got StringDType"),
        (("parrot.jpg",), "got str"),
        ((None,), "got object"),
        (([[1, 2, 3], [4]],), "cannot read a list"),
    ],
)
def test_a_wrong_input_is_explained(double, inputs, message):
    with pytest.raises(InputError, match=message):
        double.run(*inputs)


def test_a_quantised_input_takes_only_its_own_integers():
    model = load(lambda x: x, ((2,), np.int8, Quantization(0.5, 3)))
    assert model.run([1, -2])[0].tolist() == [1, -2]
    for given in ([0.5, 1], np.uint8([1, 2])):
        with pytest.raises(InputError, match=r"np.round\(x / 0.5\) \+ 3, -128, 127"):
            model.run(given)
    with pytest.raises(InputError, match="outside its range"):
        model.run([1, 200])


def test_integers_convert_if_they_fit():
    model = load(lambda x: x + 1, ((), np.int32))
    assert model.run(np.int64(4))[0] == model.run(4)[0] == model.run(np.array(4, ">i4"))[0] == 5
    for given in (2**31, 2**70, 1.5):
        with pytest.raises(InputError):
            model.run(given)


@both_devices
def test_outputs_are_new_arrays(device):
    model = load(lambda x: [x, x, p.constant(X)], X, device=device)
    given = X.copy()
    for _ in range(2):
        for output in model.run(given):
            assert_array_equal(output, X)
            output[...] = -1
    assert_array_equal(given, X)


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"threads": 1.5},
        {"rounding": "up"},
        {"target": "z80"},
        {"target": None},
        {"workload": {"decodes": True}},
        {"device": "abacus"},
        {"shapes": {"y": [1]}},
        *[{"shapes": {"x": shape}} for shape in (5, "n", [-1, 128], [None, 128], ["2*n", 128])],
    ],
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(InputError):
        strop.load(dense(), **options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "HTML"),
        (b"PK\x03\x04\x14\x00", "zip archive"),
    ],
)
def test_what_is_not_a_model_is_named(data, message):
    with pytest.raises(strop.ModelError, match=message):
        strop.load(data)


def test_errors_name_the_file(tmp_path):
    (path := tmp_path / "modèle 1.tflite").write_bytes(dense()[:100])
    for bad in (path, tmp_path, tmp_path / "absent"):
        with pytest.raises(strop.ModelError) as caught:
            strop.load(bad)
        assert str(caught.value).count(f"{bad}: ") == 1
    with pytest.raises(InputError, match="not a ndarray"):
        strop.load(X)


@both_devices
def test_a_scalar_input_takes_one_element(device):
    model = strop.load(strop.trace(lambda x, gain: x * gain, X, np.array(0, np.float32)), device=device)
    for gain in (2, [2], np.float32([[2]])):
        assert_array_equal(model.run(X, gain)[0], 2 * X)
    with pytest.raises(InputError, match=r"expected float32\[\], got float32\[2\]"):
        model.run(X, [2, 2])


def test_a_typical_size_must_be_a_number():
    with pytest.raises(InputError, match="typical"):
        Workload(typical={"n": "5"})
