"""Every operator of strop.ops against its oracle, in each of the types that it claims."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
from ops.cases import CASES, SYMBOLS

import strop
from strop import Quantization, ops
from strop.ir.dims import evaluate
from strop.ops.meaning import OPERATORS


def each(chosen=lambda case: True):
    return pytest.mark.parametrize("case", [case for case in CASES if chosen(case)], ids=lambda case: case.name)


def takes(kind):
    return lambda case: kind in OPERATORS[case.name.rstrip("_")].kinds and any(map(is_float, leaves(case.tensors)))


def is_float(x):
    return x.dtype.kind == "f"


def leaves(tensors):
    return [leaf for item in tensors for leaf in (item if isinstance(item, list) else [item])]


def nested(tensors, items):
    """`items`, grouped as the leaves of `tensors` are."""
    rest = iter(items)
    return [[next(rest) for _ in item] if isinstance(item, list) else next(rest) for item in tensors]


def converted(case, convert):
    return replace(case, tensors=nested(case.tensors, [convert(x) if is_float(x) else x for x in leaves(case.tensors)]))


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def expected(case):
    return [np.asarray(result) for result in as_list(case.oracle(*case.tensors))]


def traced(case, symbols=None, **options):
    def function(*values):
        return getattr(ops, case.name)(*nested(case.tensors, values), **case.attrs, **options)

    arrays = leaves(case.tensors)
    shapes = [[(symbols or {}).get(dim, dim) for dim in x.shape] for x in arrays]
    return strop.trace(function, *[(s, x.dtype, getattr(x, "quantization", None)) for s, x in zip(shapes, arrays)])


def run(graph, case, device):
    model = strop.load(graph, device=device, threads=1)
    results = model.run(*map(np.asarray, leaves(case.tensors)))
    sizes = {name: size for size, name in SYMBOLS.items()}
    inferred = [(tuple(evaluate(dim, sizes) for dim in x.shape), x.dtype) for x in graph.outputs]
    assert inferred == [(result.shape, result.dtype) for result in results]
    assert device != "native" or model.native
    return results


def assert_close(results, wanted, tolerance=2e-6):
    for result, want in zip(results, wanted, strict=True):
        assert (result.dtype, result.shape) == (want.dtype, want.shape)
        if is_float(want):
            np.testing.assert_allclose(result, want, 0, tolerance * np.abs(want.astype(float)).max())
        else:
            np.testing.assert_array_equal(result, want)


def test_every_operator_has_a_case_a_docstring_and_a_typed_signature():
    assert {case.name.rstrip("_") for case in CASES} == set(OPERATORS)
    for case in CASES:
        function = getattr(ops, case.name)
        assert function.__name__ == case.name and function.__doc__
        assert all(each.annotation is not each.empty for each in inspect.signature(function).parameters.values())


@each()
def test_on_arrays(case):
    assert_close(as_list(getattr(ops, case.name)(*case.tensors, **case.attrs)), expected(case))


@each(lambda case: case.tensors)
def test_records_one_node(case):
    graph = traced(case)
    assert [node.op for node in graph.nodes] == [f"ops.{case.name.rstrip('_')}"]
    assert_close(run(graph, case, "reference"), expected(case))


@each(lambda case: case.tensors)
def test_symbolic_shapes(case, device):
    assert_close(run(traced(case, SYMBOLS), case, device), expected(case))


@each(takes("f"))
def test_float16(case, device):
    half = converted(case, np.float16)
    wanted = [x.astype(np.float16) if is_float(x) else x for x in expected(converted(half, np.float32))]
    assert_close(run(traced(half), half, device), wanted, 1e-3)


@each(takes("i"))
def test_integers(case, device):
    whole = converted(case, lambda x: np.rint(x).astype(np.int32))
    assert_close(run(traced(whole), whole, device), expected(whole))


def covering(x):
    """A quantisation with a zero point that is not 0, whose scale is a power of two so that real values are exact."""
    return Quantization(2 ** np.ceil(np.log2(np.nanmax(np.abs(x)) / 120)), 5)


def stored(x):
    quantization = covering(x)
    return ops.QuantizedArray(np.int8(np.rint(np.nan_to_num(x) / quantization.scale) + 5), quantization)


@each(takes("f"))
def test_quantised(case, device):
    wanted = expected(converted(case, lambda x: (stored(x).data - np.float32(5)) * covering(x).scale))
    case, options = converted(case, stored), {"output_quantization": covering(wanted[0])} if is_float(wanted[0]) else {}
    graph = traced(case, **options)
    for output, result, want in zip(graph.outputs, run(graph, case, device), wanted, strict=True):
        if is_float(want):
            assert (result.dtype, output.quantization) == (np.int8, options["output_quantization"])
            np.testing.assert_allclose(result, (want / output.quantization.scale + 5).clip(-128, 127), 0, 0.51)
        else:
            assert_close([result], [want])
