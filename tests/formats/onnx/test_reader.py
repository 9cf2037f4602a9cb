import contextlib
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import assert_agrees, floats, parse, single

import strop
from strop import ModelError, formats
from strop.compat import onnxruntime
from strop.formats.onnx.reader import NEWEST_OPSET
from strop.formats.onnx.tensors import TYPES
from strop.passes.decompose import decompose


def read(model):
    return formats.read(model.SerializeToString())


def holding(tensor):
    graph = helper.make_graph([], "holder", [], [onnx.ValueInfoProto(name=tensor.name)], [tensor])
    return helper.make_model(graph)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("number", TYPES.keys() - {onnx.TensorProto.STRING})
def test_stored_tensors(number, raw):
    dtype = helper.tensor_dtype_to_np_dtype(number)
    array = np.array([[1, -2, 3], [0, 1, -1], [2, 100, 1]]).astype(dtype)
    tensor = numpy_helper.from_array(array, "t") if raw else helper.make_tensor("t", number, (3, 3), array)
    got, expected = read(holding(tensor)).outputs[0].data, numpy_helper.to_array(tensor)
    assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializer(indices):
    model = parse("(float[2,3] x) => (float[2,3] y) { y = Add(x, s) }")
    parts = numpy_helper.from_array(np.float32([7, 9]), "s"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert read(model).nodes[0].inputs[1].data.tolist() == [[0, 7, 0], [0, 0, 9]]


def test_weights_are_views_of_the_file():
    data = single("Add", [floats(64)], [floats(64)]).SerializeToString()
    assert np.shares_memory(formats.read(data).nodes[0].inputs[1].data, np.frombuffer(data, np.uint8))


def test_reading_does_not_import_onnx(tmp_path):
    onnx.save(single("Relu", [floats(3)]), tmp_path / "m.onnx")
    code = "import sys, strop; strop.load(sys.argv[1]); print({'onnx', 'ml_dtypes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.onnx"], text=True) == "set()\n"


def test_dimension_names():
    dims = [-1, "?", None, "batch", "batch", "a.b", "a_b", "#0", "2x", 0]
    info = helper.make_tensor_value_info("in:0", onnx.TensorProto.FLOAT, dims)
    graph = read(helper.make_model(helper.make_graph([], "g", [info], [info])))
    *names, last = graph.inputs[0].shape
    assert all(str(name).isidentifier() for name in names) and last == 0
    assert len(set(names)) == len(names) - 1 and str(names[3]) == str(names[4]) == "batch"
    assert graph.metadata["inputs"] == [{"name": "in:0", "type": "tensor(float)", "shape": [None, *dims[1:]]}]


def test_shapeless_input_takes_any_rank():
    assert_agrees(parse("(float[] x) => (float[] y) { y = Neg(x) }"), [floats(3)], [floats(2, 3, 4)])


def test_initializers_listed_as_inputs_are_constants():
    model = parse("(float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Add(x, w) }")
    assert [value.name for value in read(model).inputs] == ["x"]


def test_outputs_may_be_inputs_or_constants():
    assert_agrees(parse("(float[2] x) => (float[2] x, float[1] c) { c = Constant<value_floats=[2.5]>() }"), [[1, 2]])


def test_only_unknown_operators_keep_declared_types():
    model = parse("(float[n] x) => (float[n] y) <float[9] a, float[n,2] b> { a = Neg(x)  b = Own(a)  y = Neg(b) }")
    first, second, _ = formats.read(model.SerializeToString(), any_operators=True).nodes
    assert not first.output.type.ranked and str(second.output.type) == "float32[n, 2]"


def test_nodes_are_sorted():
    model = parse("(float[2] x) => (float[2] y) { y = Add(a, b)  b = Neg(a)  a = Exp(x) }")
    assert [node.op for node in read(model).nodes] == ["onnx.Exp", "onnx.Neg", "onnx.Add"]


def test_functions_take_attributes_and_omitted_inputs():
    functions = """
        <domain: "local", opset_import: ["": 18]>
        Leak <slope: float = 0.25> (x, top) => (y) { t = LeakyRelu<alpha: float = @slope>(x)  y = Clip(t, "", top) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <a> (x) => (y) { t = local.Leak<slope: float = @a>(x)  y = local.Leak(t) }
    """
    text = "(float[5] x, float top) => (float[5] y) { t = local.Twice<a = 0.5>(x)  y = local.Leak(t, top) }"
    model, x = parse(text, functions=functions), np.float32([-64, -32, 0, 1, 5])
    assert strop.load(model.SerializeToString()).run(x, np.float32(2))[0].tolist() == [-2, -1, 0, 1, 2]


def function(name, *calls):
    steps = " ".join(f"t{i + 1} = local.{call}(t{i})" for i, call in enumerate(calls))
    return f'<domain: "local", opset_import: ["": 18, "local": 1]> {name} (t0) => (t{len(calls)}) {{ {steps} }}'


DOUBLING = " ".join(function(f"F{i}", f"F{i + 1}", f"F{i + 1}") for i in range(30))


@pytest.mark.parametrize(
    ("body", "options", "problem"),
    [
        ("y = Add(x, z)  z = Neg(y)", {}, "cycle"),
        ("y = Add(x, z)", {}, "nothing writes the tensor 'z'"),
        ("y = Neg(x)  y = Abs(x)", {}, "written twice"),
        ("y = Frobnicate(x)", {}, "unsupported operators: onnx.Frobnicate"),
        ("y = other.Neg(x)", {}, "does not import"),
        ("y = Neg<sharpness = 2>(x)", {}, "sharpness"),
        ("y = Neg(x)", {"opset": NEWEST_OPSET + 1}, "opset"),
        ("y = Constant()", {}, "has no value"),
        ("y = local.F(x)", {"functions": function("F", "F")}, "max_nesting"),
        ("y = local.F0(x)", {"functions": DOUBLING}, "max_nodes"),
        ("s = SequenceConstruct(x)  y = Neg(s)", {}, "not sequences"),
    ],
)
def test_bad_graphs_are_refused(body, options, problem):
    with pytest.raises(ModelError, match=problem):
        strop.load(parse(f"(float[2] x) => (float[2] y) {{ {body} }}", **options).SerializeToString())


@pytest.mark.parametrize(
    ("declared", "problem"), [("sparse_tensor(float[2])", "sparse_tensor"), ("seq(seq(float[2]))", "seq.seq")]
)
def test_unsupported_input_types(declared, problem):
    with pytest.raises(ModelError, match=problem):
        read(parse(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}"))


def save_external(folder, **entries):
    model = single("Add", [floats(4)], [np.zeros(4, np.float32)])
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.extend(onnx.StringStringEntryProto(key=key, value=str(text)) for key, text in entries.items())
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


@pytest.fixture
def folder(tmp_path):
    inner = tmp_path / "model"
    (inner / "data").mkdir(parents=True)
    for path in (inner / "data" / "w.bin", tmp_path / "outside.bin"):
        np.arange(6, dtype=np.float32).tofile(path)
    (inner / "link.bin").symlink_to(tmp_path / "outside.bin")
    return inner


def test_external_data(folder):
    path = save_external(folder, location="data/w.bin", offset=8, length=16)
    model = strop.load(path)
    assert model.run(np.zeros(4, np.float32))[0].tolist() == [2, 3, 4, 5]
    assert model.metadata["files"] == [str((folder / "data" / "w.bin").resolve())]
    with pytest.raises(ModelError, match="by its path"):
        strop.load(path.read_bytes())


def test_a_length_of_zero_means_the_whole_tensor(folder):
    model = strop.load(save_external(folder, location="data/w.bin", length=0))
    assert model.run(np.zeros(4, np.float32))[0].tolist() == [0, 1, 2, 3]


def test_a_linked_model_may_have_its_data_where_the_link_leads(folder):
    (snapshot := folder.parent / "snapshot").mkdir()
    (snapshot / "m.onnx").symlink_to(save_external(folder, location="weights"))
    (snapshot / "weights").symlink_to(folder / "data" / "w.bin")
    assert strop.load(snapshot / "m.onnx").run(np.zeros(4, np.float32))[0].tolist() == [0, 1, 2, 3]
    (snapshot / "weights").unlink()
    (snapshot / "weights").symlink_to(folder / "link.bin")
    with pytest.raises(ModelError, match="outside"):
        strop.load(snapshot / "m.onnx")


def test_a_session_option_names_the_folder_of_a_model_in_bytes(folder):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    session = onnxruntime.InferenceSession(save_external(folder, location="data/w.bin").read_bytes(), options)
    assert session.run(None, {"x0": np.zeros(4, np.float32)})[0].tolist() == [0, 1, 2, 3]
    with pytest.raises(strop.StropError, match="outside"):
        onnxruntime.InferenceSession(save_external(folder, location="../outside.bin").read_bytes(), options)


def test_a_model_keeps_the_weights_that_it_was_loaded_with(folder):
    path, x = save_external(folder, location="data/w.bin"), np.zeros(4, np.float32)
    model = strop.load(path)
    np.ones(6, np.float32).tofile(folder / "data" / "w.bin")
    results = [*model.run(x, tensors=["y0"]), *pickle.loads(pickle.dumps(model)).run(x)]
    assert [y.tolist() for y in results] == [[0, 1, 2, 3]] * 3
    assert strop.load(path).run(x)[0].tolist() == [1] * 4


def test_long_lists_that_are_not_packed():
    rng = np.random.default_rng(0)
    whole = (rng.integers(-(2**63), 2**63, 999) >> rng.integers(64, size=999)).tolist()
    texts = ["é\n" * size for size in rng.integers(50, size=999)]
    for attrs in ({"value_ints": whole}, {"value_floats": floats(999).tolist()}, {"value_strings": texts}):
        assert read(single("Constant", [], **attrs)).outputs[0].data.tolist() == next(iter(attrs.values()))
    assert (
        read(holding(helper.make_tensor("t", onnx.TensorProto.INT64, [999], whole))).outputs[0].data.tolist() == whole
    )


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def test_messages_in_pieces_are_merged_and_unknown_groups_skipped():
    model = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }")
    name, first, second = (
        onnx.TensorProto(**fields).SerializeToString()
        for fields in ({"data_type": 1, "dims": [2]}, {"float_data": [10]}, {"float_data": [20]})
    )
    attribute = (
        onnx.AttributeProto(name="value", type=4).SerializeToString() + field(5, name + first) + field(5, second)
    )
    node = onnx.NodeProto(op_type="Constant", output=["w"]).SerializeToString() + field(5, attribute)
    nested_groups = bytes([0xA3, 6, 8, 1, 0x0B, 0x0C, 0xA4, 6])
    data = model.SerializeToString() + nested_groups + field(7, field(1, node))
    assert strop.load(data).run(np.float32([1, 2]))[0].tolist() == [11, 22]
    assert str(formats.read(data)) == str(read(onnx.load_from_string(data)))


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ({"location": "../outside.bin"}, "outside"),
        ({"location": "link.bin"}, "outside"),
        ({"location": "{parent}/outside.bin"}, "outside"),
        ({"location": "none.bin"}, "missing"),
        ({"location": "data"}, "missing"),
        ({"location": "data/w.bin", "offset": "12"}, "do not lie in"),
        ({"location": "data/w.bin", "offset": "-4"}, "do not lie in"),
        ({"location": "data/w.bin", "offset": "many"}, "cannot read"),
        ({"location": "data/w.bin", "length": "8"}, "not 4 elements"),
    ],
)
def test_bad_external_data(folder, entries, problem):
    path = save_external(folder, **{key: text.format(parent=folder.parent) for key, text in entries.items()})
    with pytest.raises(ModelError, match=problem):
        strop.load(path)


def test_damaged_files_raise_only_model_errors():
    text = """(float[n,2,5,5] x, bool c) => (float[] y) <float[2,2,1,1] w = {1, 2, 3, 4}, int64[2] s = {0, -1}> {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
        b = If(c) <then_branch = t () => (float[] p) { p = Relu(a) }, else_branch = e () => (float[] q) { q = Neg(a) }>
        f = Reshape(b, s)
        y = Softmax<axis = 1>(f)
    }"""
    data, rng, survived = parse(text).SerializeToString(), np.random.default_rng(0), 0
    for trial in range(1500):
        damaged = bytearray(data[: rng.integers(len(data))] if trial % 10 == 0 else data)
        for place in rng.integers(len(damaged), size=rng.integers(1, 3)) if damaged else ():
            damaged[place] = rng.integers(256) if trial % 2 else damaged[place] ^ 1 << rng.integers(8)
        with contextlib.suppress(ModelError):
            decompose(formats.read(bytes(damaged)))
            survived += 1
    assert 0 < survived < 750
