"""ONNX's node tests. Run this file to rewrite the list of those that pass."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from strop import ModelError
from strop.compat import onnx_backend

PASSING = Path(__file__).with_name("onnx_passing.txt")


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def outcome(model, data_sets, rtol, atol, device="CPU"):
    """One of "native", "fallback" and "refused: why". A wrong value fails an assertion."""
    try:
        prepared = onnx_backend.prepare(model, device)
        for inputs, expected in data_sets:
            assert_same(list(prepared.run(list(inputs))), list(expected), rtol, atol)
    except ModelError as error:
        return f"refused: {error}"
    return "native" if prepared.native else "fallback"


def judge(name):
    """The outcome of a case, or "wrong: how"."""
    case = cases()[name]
    try:
        return outcome(case.model, case.data_sets, case.rtol, case.atol)
    except AssertionError as error:
        return f"wrong: {error}"


def assert_same(got, expected, rtol, atol):
    """Compare as ONNX's own runner does, but with integers exact and the lengths of sequences checked."""
    if expected is None:
        assert got is None
    elif isinstance(expected, list):
        assert len(got) == len(expected)
        for pair in zip(got, expected):
            assert_same(*pair, rtol, atol)
    else:
        expected = onnx.numpy_helper.to_array(expected) if isinstance(expected, onnx.TensorProto) else expected
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(got, expected, strict=True)
        Runner.assert_similar_outputs([expected], [got], rtol, atol)


if __name__ == "__main__":
    outcomes = {name: judge(name).split(":")[0] for name in sorted(cases())}
    PASSING.write_text("".join(f"{name}\n" for name, kind in outcomes.items() if kind in ("native", "fallback")))
    print({kind: list(outcomes.values()).count(kind) for kind in sorted(set(outcomes.values()))})
