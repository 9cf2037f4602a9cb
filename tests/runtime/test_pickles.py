"""A pickled model is one record of plain data, and one function that makes a model of it."""

import io
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from commands import INT8
from numpy.testing import assert_array_equal
from onnx_models import parse, single
from runtime.models import WEIGHTS, counter, python, whole_numbers

import strop
from strop import homes, ops
from strop.compat.rewrites import Overridden, Replaced, Selected
from strop.runtime import pickles
from strop.runtime.plain_data import Decoder, Encoder
from strop.runtime.source import Source

X = whole_numbers(3, 128)


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert (module, name) == ("strop.runtime.pickles", "restore")
        return pickles.restore


class Negating:
    name, priority = "negating", 1

    def takes(self, node):
        return node.op == "ops.relu"

    def compile(self, region):
        return lambda x: [-x]


def travelled(model):
    return PlainUnpickler(io.BytesIO(pickle.dumps(model))).load()


def test_a_file_with_its_data_options_and_shapes(tmp_path):
    (folder := tmp_path / "private-client").mkdir()
    onnx.save(single("MatMul", [X], [WEIGHTS]), folder / "m.onnx", save_as_external_data=True, location="w")
    shapes = {strop.load(folder / "m.onnx").inputs[0].name: [np.int64(2), 128]}
    model = strop.load(folder / "m.onnx", threads=3, rounding="micro", shapes=shapes, skip="bands", cache=False)
    for each in (model, travelled(model), strop.load(model.graph)):
        assert b"private-client" not in pickle.dumps(each)
    other = travelled(travelled(model))
    assert (other.options, other.options.cache, other.inputs[0].shape) == (model.options, False, (2, 128))
    assert_array_equal(other.run(X[:2])[0], X[:2] @ WEIGHTS)


def test_a_graph_with_state_and_expressions_for_sizes():
    stream = strop.load(counter())
    stream.run(np.ones(4))
    assert travelled(stream).run(np.ones(4))[0].tolist() == [2] * 4
    graph = strop.trace(lambda x: ops.reshape(x @ WEIGHTS, (x.shape[0] * 2, 64))[1::2], (("n", 128), "f4"))
    assert_array_equal(travelled(strop.load(graph)).run(X)[0], (X @ WEIGHTS)[:, 64:])


def test_only_seeded_random_numbers_go_on_in_each_receiver():
    text = """() => (float[8] a, float[8] b) {
        a = RandomUniform<shape = [8], seed = 1.0>()  b = RandomUniform<shape = [8]>()
    }"""
    model = strop.load(parse(text).SerializeToString())
    model.run()
    seeded, unseeded = zip(travelled(model).run(), travelled(model).run(), model.run())
    assert len({x.tobytes() for x in seeded}) == 1 and len({x.tobytes() for x in unseeded}) == 3


def test_a_graph_that_takes_a_map():
    text = """(map(string, float) x) => (float[1, 2] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)
    }"""
    proto = parse(text)
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    model = strop.load(strop.load(proto.SerializeToString()).graph)
    assert travelled(model).run({"b": 2.5})[0].tolist() == [[0, 2.5]]


def test_a_long_graph_does_not_nest():
    def chain(x):
        for _ in range(3000):
            x = -x
        return x

    assert_array_equal(travelled(strop.load(strop.trace(chain, X), device="reference")).run(X)[0], X)


@pytest.mark.parametrize("suffix", [".tflite", ".tosa"])
def test_a_graph_that_was_read_from_a_file(suffix, tmp_path):
    strop.save(strop.load(INT8), path := tmp_path / f"m{suffix}")
    model = strop.load(strop.load(path).graph)
    x = np.random.default_rng(0).integers(-128, 128, model.inputs[0].shape, np.int8)
    assert_array_equal(travelled(model).run(x)[0], model.run(x)[0])


def test_a_rewritten_source_opens_in_a_new_process(tmp_path):
    text = "(float[2] x, float[2] a) => (float[2] y, float[2] z) <float[2] a = {1, 2}, float[2] b = {3, 4}>"
    source = Source.open(parse(text + "{ y = Neg(x) t = Add(x, a) z = Mul(t, b) }").SerializeToString())
    for rewrite in (Replaced({"b": np.float32([10, 100])}), Overridden(("a",)), Selected((1,))):
        source = source.rewritten(rewrite)
    (path := tmp_path / "model").write_bytes(pickle.dumps(travelled(strop.load(source))))
    script = "import pickle; print(*pickle.load(open(sys.argv[1], 'rb')).run([1, 1], [5, 6])[0])"
    assert python(script, path) == "60.0 700.0"


def test_a_user_s_device_travels_as_itself():
    model = strop.load(strop.trace(ops.relu, X), devices=[Negating()])
    assert_array_equal(pickle.loads(pickle.dumps(model)).run(X)[0], -X)


def test_a_later_format_is_named():
    with pytest.raises(strop.ModelError, match="later strop"):
        pickles.restore({"format": pickles.FORMAT + 1})


def test_plain_data_keeps_types_and_sharing():
    shared = np.arange(6, dtype=">i2").reshape(2, 3).T
    arrays = [shared, np.zeros((0, 2), ml_dtypes.bfloat16), np.array([["a", b"b"]], object), np.array(True)]
    simple = [(1, [2.5, None]), {(1, 2): {"a"}}, slice(1, None), ..., np.float16(3), np.int8, np.dtype("u2"), "é"]
    encoded = pickle.dumps(Encoder().encode([simple, arrays, shared]))
    plain, decoded, again = Decoder().decode(PlainUnpickler(io.BytesIO(encoded)).load())
    assert repr(plain) == repr(simple) and again is decoded[0]
    for array, other in zip(arrays, decoded, strict=True):
        assert (other.dtype, other.shape, other.tolist()) == (array.dtype, array.shape, array.tolist())


def test_every_stored_name_has_its_home():
    assert {name: homes.stored_class(name).__module__ for name in homes.STORED} == homes.STORED
    homes.import_operators(homes.OPERATORS)
