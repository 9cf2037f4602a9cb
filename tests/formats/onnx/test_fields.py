"""Nothing in a file is read past: each field and attribute is used, refused by name, or listed here as inert."""

import ast
import inspect
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import floats, single
from onnxruntime.capi import _pybind_state

import strop
import strop.formats.onnx
from strop.formats.onnx.protobuf import FIELDS
from strop.ir import Node
from strop.operators.registry import DECOMPOSITIONS

PACKAGE = Path(strop.formats.onnx.__file__).parent
INERT_ATTRIBUTES = {
    "accuracy_level": "allows less precision, and demands none",
    "chunk_size": "a hint",
    "nodes_hitrates": "a hint",
    "nodes_hitrates_as_tensor": "a hint",
    "EmbedLayerNormalization.mask_index_type": "says whether there is a second output",
    "LinearClassifier.multi_class": "says how it was trained; `post_transform` decides the scores",
    "MatMulBnb4.training_mode": "only gradients depend on it",
    "Optional.type": "an empty optional is never read",
    "Range.stash_type": "16-bit floats are always computed in float32",
    "RotaryEmbedding.scale": "ONNX Runtime does not apply it",
    "SVMRegressor.post_transform": "ONNX Runtime does not apply it",
    "SequenceEmpty.dtype": "tensors keep their own types",
    "TopK.sorted": "a sorted result is one of those allowed",
}
INERT_FIELDS = {
    "doc_string": "for people",
    "denotation": "for people",
    "metadata_props": "for people",
    "Model.training_info": "only training reads it",
    "Model.configuration": "spreads the same computation over devices",
    "Node.device_configurations": "likewise",
    "Graph.quantization_annotation": "the nodes name their own scales",
    "Function.attribute": "names that the nodes give again",
    "Function.value_info": "inner types are inferred",
}
REFUSED_FIELDS = {f"Attribute.{name}" for name in ("tensors", "graphs", "sparse_tensors", "type_protos")}


def test_every_field_of_the_file_is_accounted_for():
    source = "".join(path.read_text() for path in PACKAGE.glob("*.py") if path.name != "protobuf.py")
    pending, seen, skipped = [(onnx.ModelProto.DESCRIPTOR, "Model")], set(), set()
    while pending:
        theirs, ours = pair = pending.pop()
        for field in theirs.fields if pair not in seen and ours != "Unread" else ():
            name, kind = FIELDS[ours].get(field.number, (None, ""))
            if name == field.name and (f".{name}" in source or f'"{name}"' in source):
                pending += [(field.message_type, kind.lstrip("*"))] if field.message_type else []
            elif field.name not in INERT_FIELDS:
                skipped.add(f"{ours}.{field.name}")
        seen.add(pair)
    assert skipped == REFUSED_FIELDS | {name for name in INERT_FIELDS if "." in name}


@pytest.mark.parametrize("kind", ["TENSORS", "GRAPHS", "SPARSE_TENSORS", "TYPE_PROTOS"])
def test_attributes_of_other_types_are_refused(kind):
    model = single("Relu", [floats(2)])
    model.graph.node[0].attribute.add(name="several", type=kind)
    with pytest.raises(strop.ModelError, match="'several'"):
        strop.load(model.SerializeToString())


def test_a_segment_of_a_tensor_is_refused():
    model = single("Add", [floats(2)], [floats(2)])
    model.graph.initializer[0].segment.end = 2
    with pytest.raises(strop.ModelError, match=r"'c0'.*segment"):
        strop.load(model.SerializeToString())


def schemas():
    """The attributes of all versions of each operator."""
    found = defaultdict(set)
    for schema in [*onnx.defs.get_all_schemas_with_history(), *_pybind_state.get_all_operator_schema()]:
        found[".".join(filter(None, ["onnx", schema.domain, schema.name]))] |= set(schema.attributes)
    return {op: found[op] for op in DECOMPOSITIONS if op.startswith("onnx.")}


def function_of(decomposition):
    return inspect.getclosurevars(decomposition).nonlocals["function"]


def reads(function):
    """The names that a function's body reads, but for dicts from which it only picks."""
    nodes = list(ast.walk(function))
    picked = {id(node.value) for node in nodes if isinstance(node, ast.Attribute | ast.Subscript)}
    others = function.args.kwarg and function.args.kwarg.arg
    loads = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    return {node.id for node in loads if node.id != others or id(node) not in picked}


def test_every_attribute_that_a_function_takes_is_used():
    """A `**` parameter must be handed on whole, so that Python refuses by name what nothing takes in the end."""
    names, unused = set().union(*schemas().values()), set()
    for path in PACKAGE.glob("operators/**/*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            if isinstance(function, ast.FunctionDef):
                taken = {each.arg for each in (*function.args.args, *function.args.kwonlyargs)} & names
                taken |= {function.args.kwarg.arg} if function.args.kwarg else set()
                unused |= {f"{function.name}.{name}" for name in taken - reads(function) - INERT_ATTRIBUTES.keys()}
    assert unused == {name for name in INERT_ATTRIBUTES if "." in name}


def test_every_other_attribute_is_refused_by_name():
    refused = 0
    for op, attributes in schemas().items():
        parameters = inspect.signature(function_of(DECOMPOSITIONS[op])).parameters
        if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
            for name in attributes - parameters.keys() | {"unheard_of"}:
                with pytest.raises(strop.ModelError, match=f"attribute '?{name}('|=7) is not supported"):
                    DECOMPOSITIONS[op](Node(op, [], [], {name: 7}))
                refused += name in attributes
    assert refused > 50


def test_an_attribute_that_is_handed_on_is_refused_by_name():
    with pytest.raises(strop.ModelError, match="unheard_of"):
        strop.load(single("MaxPool", [floats(1, 1, 4)], kernel_shape=[2], unheard_of=1).SerializeToString())


def test_a_norm_may_ask_for_float64():
    x, ones = np.float32([[[3e25], [-3e25]]]), np.ones(2, np.float32)
    for op, constants, attrs in [
        ("RMSNormalization", [ones[:, None]], {"axis": 1}),
        ("GroupNormalization", [ones, 0 * ones], {"num_groups": 1}),
    ]:
        model = single(op, [x], constants, opset=23, stash_type=onnx.TensorProto.DOUBLE, **attrs)
        np.testing.assert_allclose(strop.load(model.SerializeToString()).run(x)[0], np.sign(x), strict=True)
