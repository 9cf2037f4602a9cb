"""Each of ONNX Runtime's CPU operators, with each attribute and input, is supported or has a reason not to be."""

import inspect
import runpy
from pathlib import Path
from types import FunctionType

from onnxruntime.capi import _pybind_state

from strop.formats.onnx import refusals
from strop.operators.registry import DECOMPOSITIONS

PICKED = {"onnx.Scan": {"directions"}}  # attributes that a function takes from its `**` parameter by name
mentions = runpy.run_path(str(Path(__file__).parents[1] / "docs/generate_operators.py"))["mentions"]


def full_name(domain, name):
    return ".".join(filter(None, ["onnx", domain, name]))


def cpu_schemas():
    """The schemas of the versions for which there is a kernel."""
    kernels = [each for each in _pybind_state.get_all_opkernel_def() if each.provider == "CPUExecutionProvider"]
    versions = {}
    for kernel in kernels:
        versions.setdefault(full_name(kernel.domain, kernel.op_name), []).append(kernel.version_range)
    for schema in _pybind_state.get_all_operator_schema():
        op = full_name(schema.domain, schema.name)
        if any(first <= schema.since_version <= last for first, last in versions.get(op, ())):
            yield op, schema


def parameters(function):
    """Those of a function, and of each that it can hand its `attrs` on to."""
    found, pending, seen = [], [function], set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, FunctionType):
            own = inspect.signature(item).parameters.values() if ".formats.onnx" in item.__module__ else ()
            found += own
            if not any(each.kind == each.VAR_KEYWORD or each.name == "attrs" for each in own):
                continue
        pending += mentions(item)
    return found


def unaccounted(op, schema):
    function = inspect.getclosurevars(DECOMPOSITIONS[op]).nonlocals["function"]
    features = refusals.FEATURES.get(op.removeprefix(refusals.PREFIX), ())
    known = {each.name for each in parameters(function)} | {name for each in features for name in each.attributes}
    known |= PICKED.get(op, set())
    yield from schema.attributes.keys() - known - {"consumed_inputs"}  # opset 1's hint about memory
    refused = {position: name for each in features for position, name in each.inputs.items()}
    assert all(schema.inputs[position].name == name for position, name in refused.items()), op
    own = inspect.signature(function).parameters.values()
    if all(each.kind != each.VAR_POSITIONAL for each in own):
        taken = sum(each.kind == each.POSITIONAL_OR_KEYWORD for each in own)
        yield from [each.name for position, each in enumerate(schema.inputs) if position not in refused][taken:]


def test_every_operator_is_supported_or_has_a_reason():
    operators = {op for op, _ in cpu_schemas()}
    assert len(operators) > 300
    assert operators - DECOMPOSITIONS.keys() == {refusals.PREFIX + name for name in refusals.OPERATORS}


def test_every_attribute_and_input_is_supported_or_has_a_reason():
    found = {f"{op} {name}" for op, schema in cpu_schemas() if op in DECOMPOSITIONS for name in unaccounted(op, schema)}
    assert not found
