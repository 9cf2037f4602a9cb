"""Every field of the TFLite and Circle schemas is used, refused by name, or listed as unable to change a result."""

import importlib
import inspect
import pkgutil
import re
from dataclasses import replace

import circle_schema.v0_10.circle
import flatbuffers
import numpy as np
import pytest
import random_layers  # noqa: F401
import random_recurrent  # noqa: F401
from ai_edge_litert import schema_py_generated
from random_models import LAYERS, draw
from tflite_cases import CASES, F, Fed, I, fed, model_of
from tflite_models import assert_same, build, compare, const, graph, litert, op, tensor

import strop
from strop.formats import tflite
from strop.formats.tflite import assumptions, schema
from strop.ir import Node, Quantization, TensorType
from strop.operators.registry import DECOMPOSITIONS

INERT = {
    "for people and tools": """Model.version Model.metadata_buffer Operator.debug_metadata_index
        SubGraph.debug_metadata_index QuantizationParameters.min QuantizationParameters.max""",
    "it has one value": "Operator.custom_options_format STABLEHLO_COMPOSITE.composite_attributes_format",
    "the tensors say the same": """DEPTHWISE_CONV_2D.depth_multiplier CAST.in_data_type CAST.out_data_type
        SPLIT.num_splits SPLIT_V.num_splits PACK.values_count UNPACK.num Operator.mutating_variable_inputs
        UNIDIRECTIONAL_SEQUENCE_LSTM.diagonal_recurrent_tensors""",
    "the decomposition says the same": """STABLEHLO_COMPOSITE.name STABLEHLO_COMPOSITE.version
        STABLEHLO_COMPOSITE.composite_attributes""",
    "a promise about the indices": """SPARSE_TO_DENSE.validate_indices STABLEHLO_GATHER.indices_are_sorted
        STABLEHLO_SCATTER.indices_are_sorted STABLEHLO_SCATTER.unique_indices""",
    "the format's runtime does not read it": "CustomQuantization.custom GRU.time_major",
    "it is for a type that is refused": "Tensor.variant_tensors VariantSubType.shape VariantSubType.type "
    "VariantSubType.has_rank",
}
LISTED = set(" ".join(INERT.values()).split())
REFUSED_TABLES = ("MultiAxisQuantization", "MXQuantization")
formats = pytest.mark.parametrize("format", ["tflite", "circle"])


def schema_fields(format):
    """The fields of each table, from the bindings that each format generates."""
    package = circle_schema.v0_10.circle
    modules = [f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__)]
    tables = {}
    for module in [schema_py_generated] if format == "tflite" else map(importlib.import_module, modules):
        for name, cls in vars(module).items():
            if name.endswith("T") and hasattr(cls, "InitFromObj"):
                fields = [re.sub("(?=[A-Z2])", "_", key).lower() for key in vars(cls())]
                tables[name[:-1]] = [x for x in fields if x.removesuffix("_type") not in set(fields) - {x}]
    return tables


@formats
def test_every_field_is_known(format):
    own = schema.dialect(format)
    missing = {name.partition(".")[2].replace("_", "") for name in own.operators.values() if name not in DECOMPOSITIONS}
    readers = [tflite.reader, tflite.buffers, tflite.storage, tflite.metadata]
    source = "".join(map(inspect.getsource, readers)).replace("'", '"')
    for table, fields in schema_fields(format).items():
        if table in REFUSED_TABLES or table.removesuffix("Options").upper() in missing:
            continue
        if table.endswith("Options"):  # test_schema.py holds each to its slot, and the next test sees that it is used
            assert len(fields) == len(own.schema.tables.get(table, ())), table
            continue
        for field in fields:
            known = field in [x.name for x in own.schema.tables.get(table, ())] and f'"{field}"' in source
            assert known or f"{table}.{field}" in LISTED, (table, field)


def other_samples():
    """Models of the operators that have options, but neither a random layer nor a case."""
    x, n, flag = tensor(F, [2, 1, 6]), tensor(I, [1]), tensor(bool, [1])
    same, test = graph([x], [x]), graph([x], [const([False])])
    weights, codes = np.ones([18, 6], F), [F([1]), [[0]]]
    scatter = {"update_window_dims": [0, 1], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0]}
    pair = [tensor(F), tensor(F)]
    body = graph(pair, [op("STABLEHLO_ADD", pair, tensor(F))])
    handle = op("VAR_HANDLE", [], tflite.records.new_handle())
    for name, operands, options in [
        ("IF", [flag, x], {"then_subgraph": same, "else_subgraph": same}),
        ("WHILE", [x], {"cond_subgraph": test, "body_subgraph": same}),
        ("STABLEHLO_COMPOSITE", [x], {"decomposition_subgraph": same}),
        ("STABLEHLO_CASE", [n, x], {"branch_0": same}),
        ("STABLEHLO_REDUCE_WINDOW", [x, 0.0], {"body_subgraph": body}),
        ("STABLEHLO_SCATTER", [x, n, np.ones([1, 6], F)], {"update_computation_subgraph": body, **scatter}),
        ("READ_VARIABLE", [handle], {}),
        ("RANDOM_UNIFORM", [[2]], {}),
        ("RANDOM_STANDARD_NORMAL", [[2]], {}),
        ("circle.ROPE", [x, x, x], {}),
        ("circle.RMS_NORM", [x, F([1])], {}),
        ("circle.INSTANCE_NORM", [x, F([1]), F([1])], {}),
        ("circle.GRU", [x, weights, None, weights, None, weights[0]], {}),
        ("circle.BCQ_GATHER", [*codes, n, [[1, 1]]], {"input_hidden_size": 6}),
        ("circle.BCQ_FULLY_CONNECTED", [weights[:6], *codes, None, [[1, 1]]], {"weights_hidden_size": 6}),
    ]:
        yield build([x, n, flag], [op(name, operands, tensor(F), **options)], circle=True)
    yield tflite.write(graph([x], [x], [Node("tflite.CALL_ONCE", [], [], {"init_subgraph": graph([], [])})]))
    yield model_of("MULTINOMIAL", [fed(1, 3), 2], I)[0]
    wide, weights = tensor(np.int16, [1, 1, 1, 1], 1), const(np.ones([1] * 4), np.int8, scale=1)
    for name, operands in [("CONV_2D", [wide, weights]), ("TRANSPOSE_CONV", [[1] * 4, weights, wide])]:
        yield build([wide], [op(name, operands, tensor(np.int16, [], 1), stride_w=1, stride_h=1)])
    yield build([wide], [op("FULLY_CONNECTED", [wide, const([[1]], np.int8, scale=1)], tensor(np.int16, [], 1))])


def test_every_option_is_read():
    read = set()

    class Watched(dict):
        def __getitem__(self, key):
            read.add(f"{self.op}.{key}")
            return super().__getitem__(key)

        def get(self, key, default=None):
            read.add(f"{self.op}.{key}")
            return super().get(key, default)

    options = {name: table for format in ("tflite", "circle") for name, table in schema.dialect(format).options.items()}
    layers = [(name, layer) for name, layer in LAYERS.items() if f"tflite.{name.split('/')[0]}" in options]
    samples = [draw(0, name, dtype, depth=1).data() for name, layer in layers for dtype in layer.types[:3]]
    samples += [model_of(*case.values[:3], **case.values[3])[0] for case in CASES if f"tflite.{case.id}" in options]
    for data in [*samples, *other_samples()]:
        model = strop.formats.read(data)
        for node in model.nodes:
            node.attrs = Watched(node.attrs)
            node.attrs.op = node.op.partition(".")[2]
        shapes = {x.name: x.shape for x in model.inputs}
        loaded = strop.load(model, device="reference", rounding="reference", shapes=shapes)
        if any(node.op.endswith(("MULTINOMIAL", "UNIQUE")) for node in model.nodes):
            loaded.run(*[np.ones(x.shape, x.dtype) for x in model.inputs])
    tables = schema.dialect("circle").schema.tables | schema.dialect("tflite").schema.tables
    wanted = {f"{name.partition('.')[2]}.{x.name}" for name, (_, table) in options.items() for x in tables[table]}
    wanted = {name.replace("subgraph_index", "subgraph") for name in wanted if "branch_subgraph" not in name}
    assert wanted - read - LISTED == set()
    assert read & LISTED == set()


def test_a_quant_spec_is_refused():
    weights = const(np.ones([2, 32]), np.int8, scale=1)
    with pytest.raises(strop.ModelError, match="quant_spec"):
        strop.load(model_of("FULLY_CONNECTED", [fed(1, 32), weights], quant_spec=b"\1")[0])


@pytest.mark.parametrize("table", ["ReducerOptions", "QuantizationParameters"])
def test_a_field_from_a_newer_schema_is_refused(table, monkeypatch):
    data, inputs = model_of("SUM", [Fed([[1, 2]], np.int8, scale=1), [1]], tensor(np.int8, [], 1))
    model = schema_py_generated.ModelT.InitFromPackedBuf(data)
    monkeypatch.setattr(schema_py_generated, f"{table}Start", lambda builder: builder.StartObject(12))
    monkeypatch.setattr(schema_py_generated, f"{table}End", lambda b: (b.PrependInt8Slot(11, 1, 0), b.EndObject())[1])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    assert strop.load(data, device="reference").run(*inputs)[0].tolist() == [3]
    with pytest.raises(strop.ModelError, match="newer than this strop"):
        strop.load(bytes(builder.Output()))


def test_unknown_kinds_of_quantisation_are_refused():
    model = schema_py_generated.ModelT.InitFromPackedBuf(model_of("DEQUANTIZE", [Fed([1], np.int8, scale=1)])[0])
    quantization = model.subgraphs[0].tensors[0].quantization
    quantization.detailsType, quantization.details = 3, schema_py_generated.MultiAxisQuantizationT()
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    with pytest.raises(strop.ModelError, match="MultiAxisQuantization is not supported"):
        strop.load(bytes(builder.Output()))


def real(value, array):
    """The numbers that an array stands for."""
    if not (quantization := value.quantization):
        return array
    shape = [-1 if axis == quantization.axis else 1 for axis in range(array.ndim)]
    return F((array - quantization.zero_point.reshape(shape)) * quantization.scale.reshape(shape))


def meaning(node, arrays):
    """The node's first result in steps, from LiteRT's float kernel."""
    operands = [None if x is None else const(real(x, arrays.get(x, x.data))) for x in node.inputs]
    results = [tensor(F if y.quantization else y.dtype) for y in node.outputs]
    Node(node.op, operands, results, node.attrs)
    result, y = litert(build([], results))()[0], node.outputs[0]
    if not y.quantization:
        return result
    steps = result / y.quantization.scale + y.quantization.zero_point
    return steps.clip(np.iinfo(y.dtype).min, np.iinfo(y.dtype).max)


def quantized_samples():
    """(name, inputs, arrays, output) with every tensor quantised as the kernels expect."""
    by_bits = ("BITWISE_XOR", "RIGHT_SHIFT", "QUANTIZE", "DEQUANTIZE", "ADD/shifts", "SUB/shifts")
    for name, layer in LAYERS.items():
        types = ["float32"] if "hybrid" in name else [x for x in layer.types if x in ("int8", "int16")]
        for dtype in [] if name in by_bits or any(word in name for word in assumptions.RECURRENT) else types:
            draft = draw(1, name, dtype, depth=1, tame=True)
            yield pytest.param(draft.inputs, draft.calls[0], draft.outputs, id=f"{name} {dtype}")
    for case in CASES:
        name, operands, results, options = case.values
        floats = [x for x in operands if isinstance(x, Fed) and x.array.dtype == F]
        if name in (*assumptions.PASSING, *assumptions.CENTERED) and floats and results is F:
            if any(isinstance(x, float) for x in operands):
                continue
            operands = [Fed(np.int8(x.array * 9), scale=0.1) if any(x is y for y in floats) else x for x in operands]
            y = op(name, [x.value if isinstance(x, Fed) else x for x in operands], tensor(np.int8, [], 0.1), **options)
            given = [x for x in operands if isinstance(x, Fed)]
            yield pytest.param([x.value for x in given], [x.array for x in given], [y], id=name)


@pytest.mark.parametrize(("inputs", "arrays", "outputs"), list(quantized_samples()))
def test_every_scale_and_zero_point_of_a_circle_file_counts(inputs, arrays, outputs):
    node = outputs[0].producer
    operands = [x for x in node.inputs if x is not None and x.quantization]
    factors, biases = [x for x in operands if x.dtype.itemsize <= 2], [x for x in operands if x.dtype.itemsize > 2]
    for value in factors + [y for y in outputs if y.quantization]:
        old, type = value.quantization, value.type
        moved = old.zero_point - np.where(old.zero_point > 0, 1, -1) * (30 if value.dtype.itemsize == 1 else 3000)
        for scale, zero_point in [(old.scale * 1.7, old.zero_point), (old.scale, moved)]:
            value.type = TensorType(type.dtype, type.shape, Quantization(scale, zero_point, old.axis))
            for bias in biases:  # a bias is in steps of the products, whatever its own scale
                product = np.prod(np.broadcast_arrays(*[x.quantization.scale for x in factors]), 0)
                bias.type = replace(bias.type, quantization=Quantization(product))
            data, expected = build(inputs, outputs, circle=True), F(meaning(node, dict(zip(inputs, arrays))))
            value.type = type
            try:
                result = strop.load(data, device="reference").run(*arrays)[0]
            except strop.InputError as error:  # the new zero point has made some input a negative number or a zero
                assert re.search("negative|zero", str(error))
                continue
            unit = abs(expected).max() / 30 if result.dtype == F else 2 if result.dtype.itemsize == 1 else 300
            wrong = abs(result - expected) > (0 if result.dtype.name in ("bool", "int32") else unit)
            assert wrong.sum() <= 0.02 * wrong.size, (value, scale, zero_point)


def pool(name, scale):
    x, window = Fed([[[[130], [140]]]], np.uint8, scale=0.1, zero_point=128), {"stride_w": 2, "filter_width": 2}
    return model_of(name, [x], tensor(np.uint8, [], scale), stride_h=1, filter_height=1, **window)


@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_a_tflite_pool_overlooks_its_output_s_scale_as_litert_does(name):
    compare(*pool(name, 0.05))


@pytest.mark.parametrize(("rounding", "kernels"), [("fast", "default"), ("reference", "reference")])
@pytest.mark.parametrize(
    ("dtype", "y"),
    [(np.uint8, (np.uint8, [], 0.01)), (np.uint8, (np.uint8, [], 1 / 255, 9)), (np.int8, (np.int16, [], 2**-15))],
)
def test_a_softmax_into_another_scale_follows_litert_s_kernels(dtype, y, rounding, kernels):
    data, inputs = model_of("SOFTMAX", [Fed([[10, 30, 22]], dtype, scale=0.05)], tensor(*y), beta=1.0)
    steps = 2 if rounding == "fast" and dtype == np.int8 else 0
    compare(data, inputs, kernels=kernels, rounding=rounding, steps=steps)


def test_what_litert_refuses_has_its_real_meaning():
    weights = const([[10, 20], [30, 40]], np.int8, scale=[1, 2], zero_point=[20, -5])
    blocks = const([[1, 2, 3, 4]], np.int8, scale=[[1, 2]], zero_point=[[1, -1]], axis=1, block_size=2)
    for name, operands, y, expected in [
        ("FULLY_CONNECTED", [Fed([[1.0, 1.0]]), weights], F, F([[-10, 160]])),
        ("EMBEDDING_LOOKUP", [Fed([1, 0]), weights], F, F([[70, 90], [-10, 0]])),
        ("EMBEDDING_LOOKUP", [Fed([0]), blocks], F, F([[0, 1, 8, 10]])),
        ("EXPAND_DIMS", [Fed([3, 50], np.int8, scale=2), 0], tensor(np.int8, [], 1, 7), np.int8([[13, 107]])),
    ]:
        data, inputs = model_of(name, operands, y)
        assert_same(strop.load(data).run(*inputs), [expected])


def test_circle_s_uint4_weights_have_zero_points():
    x, weights = tensor(F, [1, 2]), const([[0, 15], [8, 3]], np.uint8, scale=[0.5, 2], zero_point=[8, 1])
    stored = tflite.records.FileTensor(weights.type, None, {"name": "w", "type": "UINT4"}, weights.data)
    data = build([x], [op("FULLY_CONNECTED", [x, stored], tensor(F))], circle=True)
    assert_same(strop.load(data).run(F([[1, 2]])), [F([[3, 22]])])


@pytest.mark.parametrize(("name", "position"), [("CONV_2D/hybrid", 1), ("CONV_2D", 2), ("SVDF", 1)])
def test_a_zero_point_that_litert_would_overlook_is_refused(name, position):
    draft = draw(0, name, "float32" if "hybrid" in name else "int8", depth=1, tame=True)
    x = draft.outputs[0].producer.inputs[position]
    x.type = replace(x.type, quantization=Quantization(x.quantization.scale, 3))
    with pytest.raises(strop.ModelError, match="zero_point of tensor"):
        strop.load(draft.data())
