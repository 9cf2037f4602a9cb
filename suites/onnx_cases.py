"""Running one of ONNX's node tests."""

import numpy as np
import onnx

from strop import ModelError
from strop.compat import onnx_backend


def outcome(model, data_sets, rtol, atol, device="CPU"):
    """ "native", "fallback" or "refused: why". A wrong value fails an assertion."""
    try:
        prepared = onnx_backend.prepare(model, device)
        for inputs, expected in data_sets:
            assert_same(list(prepared.run(list(inputs))), list(expected), rtol, atol)
    except ModelError as error:
        return f"refused: {error}"
    return "native" if prepared.native else "fallback"


def assert_same(got, expected, rtol, atol):
    """As ONNX's own runner compares."""
    if expected is None:
        assert got is None
    elif isinstance(expected, list):
        assert len(got) == len(expected)
        for pair in zip(got, expected):
            assert_same(*pair, rtol, atol)
    else:
        expected = onnx.numpy_helper.to_array(expected) if isinstance(expected, onnx.TensorProto) else expected
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(got, expected)
        else:
            rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
            np.testing.assert_allclose(got.astype(np.complex128), expected.astype(np.complex128), rtol, atol)
