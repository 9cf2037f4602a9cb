"""Storage, metadata, round trips and damaged files."""

import io
import zipfile
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from tflite_models import assert_same, build, compare, const, graph, litert, op, random_like, tensor

import strop
from strop import ModelError, formats
from strop.formats import tflite
from strop.formats.tflite import metadata, writer
from strop.formats.tflite.schema import dialect

F = np.float32
RNG = np.random.default_rng(0)


def edited(data, edit):
    """The file after `edit(model, its first subgraph's tensors)`."""
    schema = dialect("circle" if data[4:8] == b"CIR0" else "tflite").schema
    model = schema.read(data, "Model")
    edit(model, model["subgraphs"][0]["tensors"])
    return schema.write(model, "Model")


def dense_layer(weights, circle=False, through=None):
    x = tensor(F, [2, weights.shape[1]], name="x")
    weights = op(through, [weights], tensor(F, weights.shape)) if through else weights
    return build([x], [op("FULLY_CONNECTED", [x, weights, None], tensor(F, name="y"))], circle), [random_like(x, RNG)]


def with_weights(data, stored, **fields):
    def edit(model, tensors):
        tensors[1].update(fields)
        model["buffers"][tensors[1]["buffer"]]["data"] = stored

    return edited(data, edit)


def rewritten(data):
    return tflite.write(tflite.read(data), data[4:8] == b"CIR0")


def sparse_layer(block):
    dense = RNG.standard_normal((6, 8), F) * np.kron(
        RNG.random((6 // block[0], 8 // block[1])) < 0.4, np.ones(block, F)
    )
    matrix = scipy.sparse.bsr_matrix(dense, blocksize=block)
    rows = {
        "array_segments": ("Int32Vector", {"values": matrix.indptr}),
        "array_indices": ("Uint8Vector", {"values": matrix.indices}),
    }
    blocked = [axis for axis in (0, 1) if block[axis] > 1]
    levels = [
        {"dense_size": 6 // block[0]},
        {"format": "SPARSE_CSR", **rows},
        *[{"dense_size": block[i]} for i in blocked],
    ]
    sparsity = {"traversal_order": range(len(levels)), "block_map": blocked, "dim_metadata": levels}
    data, inputs = dense_layer(const(dense), through="DENSIFY")
    return with_weights(data, matrix.data.tobytes(), sparsity=sparsity), inputs


@pytest.mark.parametrize("block", [(1, 1), (1, 4), (3, 2)])
def test_sparse_weights(block):
    data, inputs = sparse_layer(block)
    compare(data, inputs)
    assert_same(litert(rewritten(data))(*inputs), litert(data)(*inputs))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.int2])
def test_packed_weights(dtype):
    steps = RNG.integers(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1, (3, 7))
    data, inputs = dense_layer(const(steps, dtype, scale=0.5), through="DEQUANTIZE")
    assert tflite.read(data).nodes[0].inputs[0].data.tolist() == steps.tolist()
    assert_same(litert(rewritten(data))(*inputs), [inputs[0] @ (steps.T * 0.5).astype(F)])


@pytest.mark.parametrize("circle", [False, True])
def test_block_quantisation_survives_a_round_trip(circle):
    weights = const(
        RNG.integers(-8, 8, (4, 64)), ml_dtypes.int4, scale=RNG.integers(1, 9, (4, 2)) / 64, axis=1, block_size=32
    )
    data, _ = dense_layer(weights, circle)
    assert rewritten(rewritten(data)) == rewritten(data)
    assert tflite.read(rewritten(data)).nodes[0].inputs[1].quantization == weights.quantization


def test_circle_s_unsigned_and_ggml_weights():
    steps = RNG.integers(0, 16, (3, 32))
    data, inputs = dense_layer(const(steps, ml_dtypes.uint4, scale=0.25, zero_point=8), True, "DEQUANTIZE")
    expected = [inputs[0] @ ((steps.T - 8) * 0.25).astype(F)]
    assert_same(strop.load(data).run(*inputs), expected)
    scale, plain = np.float16(0.25).tobytes(), dense_layer(const(steps, F), True)[0]
    blocks = {
        "GGML_Q4_0": [scale + bytes((row[:16] + 16 * row[16:]).tolist()) for row in steps],
        "GGML_Q4_1": [scale + np.float16(-2).tobytes() + bytes((row[:16] + 16 * row[16:]).tolist()) for row in steps],
        "GGML_Q8_1": [scale + bytes(2) + np.int8(row - 8).tobytes() for row in steps],
        "GGML_Q8_0": [scale + np.int8(row - 8).tobytes() for row in steps],
    }
    for type, rows in blocks.items():
        model = strop.load(rewritten(with_weights(plain, b"".join(rows), type=type)))
        assert_same(model.run(*inputs), expected)
        assert "_gemm" in (kernel := model.profile(*inputs).layers[0].kernel) and "_q" in kernel


def test_buffers_past_the_flatbuffer(monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 0)
    weights = RNG.standard_normal((3, 5), F)
    data, inputs = dense_layer(const(weights))
    assert data.endswith(weights.tobytes())
    compare(data, inputs)
    with pytest.raises(ModelError, match="cut off"):
        strop.load(data[:-1])


def test_weights_in_another_file(tmp_path):
    weights = RNG.standard_normal((3, 5), F)
    data, inputs = dense_layer(const(weights))

    def stored_in(name):
        def edit(model, tensors):
            tensors[1].update(buffer=0, external_buffer=7)
            model.update(
                external_buffer_groups=[{"name": name}], external_buffers=[{"id": 7, "offset": 4, "length": 60}]
            )

        (tmp_path / "model/m.tflite").write_bytes(edited(data, edit))
        return tmp_path / "model/m.tflite"

    (tmp_path / "model").mkdir()
    for scale in (1, 2):  # the same model file, so a cached program would be stale
        (tmp_path / "model/weights.bin").write_bytes(b"head" + (weights * scale).tobytes())
        assert_same(strop.load(stored_in("weights.bin")).run(*inputs), [inputs[0] @ weights.T * scale])
    (tmp_path / "outside.bin").write_bytes(bytes(64))
    with pytest.raises(ModelError, match="outside the model's folder"):
        strop.load(stored_in("../outside.bin"))


def test_labels_and_input_scaling():
    described = {
        "input_tensor_metadata": [
            {"process_units": [{"options": ("NormalizationOptions", {"mean": [1.5], "std": [2]})}]}
        ],
        "output_tensor_metadata": [{"associated_files": [{"name": "classes.txt", "type": 2}]}],
    }
    attachment = metadata.SCHEMA.write({"subgraph_metadata": [described]}, "ModelMetadata")
    model = tflite.read(dense_layer(const(np.ones((2, 2), F)))[0])
    file = io.BytesIO(tflite.write(replace(model, attachments={"TFLITE_METADATA": attachment})))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("classes.txt", "cat\r\nstraße\n")
    for data in (file.getvalue(), rewritten(file.getvalue())):
        found = strop.load(data).metadata
        assert (found["labels"], found["normalization"]) == (["cat", "straße"], {"x": {"mean": (1.5,), "std": (2.0,)}})


def test_open_sizes():
    x = tensor(F, ["n", "length", 2])
    data = tflite.write(replace(graph([x], [op("NEG", [x], tensor(F))]), usual={"n": 1, "length": 5}))
    assert tflite.read(data).usual == {"batch": 1, "input0_dim1": 5}
    compare(data, *[[RNG.random(shape, F)] for shape in ((1, 5, 2), (3, 1, 2), (2, 9, 2))])


def test_a_variable_tensor_is_read_as_it_is_now():
    x, state = tensor(F, [1, 2]), tensor(F, [1, 3], name="state")
    hidden = op("RNN", [x, RNG.random((3, 2), F), RNG.random((3, 3), F), np.ones(3, F), state], tensor(F, [1, 3]), [4])
    data = rewritten(build([x], [hidden, op("NEG", [state], tensor(F))]))
    compare(data, *[[random_like(x, RNG)] for _ in range(3)])


def test_everything_unsupported_is_named_at_once():
    x = y = tensor(F, [2], name="words")
    for name in ("custom.FlexErf", "HASHTABLE_SIZE", "custom.edgetpu-custom-op"):
        y = op(name, [y], tensor(F))
    data = build([x], [y])
    with pytest.raises(ModelError, match=r"HASHTABLE_SIZE.*FlexErf.*edgetpu-custom-op.*TensorFlow.*Edge TPU"):
        strop.load(data)
    with pytest.raises(ModelError, match=r"FlexErf.*'words' \(STRING\)"):
        strop.load(edited(data, lambda _, tensors: tensors[0].update(type="STRING")))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": [3, 50]}, "needs 600 bytes"),
        ({"shape": [3, -5]}, "negative"),
        ({"shape": [2**30, 2**30]}, "max_tensor_bytes"),
        ({"buffer": 9}, "buffer 9"),
        ({"buffer": 0}, "read before anything writes it"),
        ({"type": "INT8", "quantization": {"scale": [1, 2]}}, "2 scales"),
        ({"type": "INT8", "quantization": {"scale": [np.nan]}}, "not finite"),
        ({"sparsity": {"traversal_order": [0]}}, "sparsity"),
    ],
)
def test_bad_tensors_are_named(fields, message):
    data, _ = dense_layer(const(np.ones((3, 5), F)))
    with pytest.raises(ModelError, match=message):
        strop.load(edited(data, lambda _, tensors: tensors[1].update(fields)))


def test_a_subgraph_that_calls_itself():
    x = tensor(F, [1])
    data = build([x], op("STABLEHLO_COMPOSITE", [x], [tensor(F)], decomposition_subgraph_index=0))
    with pytest.raises(ModelError, match="calls itself"):
        strop.load(data)


def test_damage_gives_only_strop_s_errors():
    rng, refused = np.random.default_rng(0), 0
    blocks = const(np.ones((2, 64)), ml_dtypes.int4, scale=np.ones((2, 2)), axis=1, block_size=32)
    for data, inputs in (sparse_layer((1, 4)), dense_layer(blocks, circle=True)):
        for trial in range(250):
            damaged = np.frombuffer(data, np.uint8).copy()
            damaged[rng.integers(0, len(data), 2)] = rng.choice([0, 1, 2, 4, 127, 128, 255], 2)
            try:
                strop.load(damaged.tobytes()[: trial if trial % 10 == 0 else None], device="reference").run(*inputs)
            except strop.StropError:
                refused += 1
    assert 100 < refused < 500


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>func tosa.add</html>", "HTML"),
        (b"PK\3\4\x14\0", "zip"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b"Bad request", "not a TFLite"),
    ],
)
def test_files_that_are_not_models(data, message):
    with pytest.raises(ModelError, match=message):
        strop.load(data)


def test_formats_are_known_by_content():
    assert formats.detect(b"\xef\xbb\xbfmodule {\r\n  func.func @main() {\r\n return\r\n}}") == "tosa"
    assert formats.detect(b"\x12\x07pytorch\x08\x09") == "onnx"


@pytest.mark.parametrize("suffix", [".tflite", ".circle", ".tosa", ".mlir"])
def test_save_picks_the_format_by_extension(suffix, tmp_path):
    model = strop.load(
        strop.trace(lambda x: strop.ops.relu(x) + 1, strop.TensorType(F, ["n", 2])), shapes={"x": (3, 2)}
    )
    strop.save(model, tmp_path / f"model{suffix}")
    saved, x = strop.load(tmp_path / f"model{suffix}"), RNG.standard_normal((3, 2), F)
    assert saved.inputs[0].shape == (3, 2)
    assert_same(saved.run(x), [np.maximum(x, 0) + 1])
    with pytest.raises(strop.InputError, match=r"\.tflite"):
        strop.save(model, tmp_path / "model.bin")
