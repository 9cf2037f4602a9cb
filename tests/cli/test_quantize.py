"""`strop quantize`, and `strop verify` against a float model."""

import json

import numpy as np
import pytest
from commands import FLOAT, INT8, SEVEN, strop
from float_networks import F, network
from PIL import Image

import strop as library

SCALING = ("--mean", 0, "--std", 255)
ROWS = F(np.random.default_rng(0).random((24, 8)))


@pytest.fixture
def dense(tmp_path):
    text = "g (float[n, 8] x) => (float[n, 4] y) { a = Gemm(x, w1, b) r = Relu(a) y = MatMul(r, w2) }"
    return network(tmp_path / "float.onnx", text, w1=[8, 8], b=[8], w2=[8, 4])


def test_a_folder_of_photos_to_a_file_and_a_report(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for angle in range(-36, 36, 3):
        Image.open(SEVEN).rotate(angle).save(folder / f"{angle}.png")
    path, page = tmp_path / "digits.tflite", tmp_path / "<b>.html"
    outcome = strop("quantize", FLOAT, "--data", folder, "-o", path, *SCALING, "--io", "int8", "--html", page)
    assert (outcome.status, outcome.err) == (0, "")
    assert "on 4 sample(s) that were held out" in outcome.out and "Layers that lose most" in outcome.out
    assert f"{library.load(path, device='reference').inputs[0].quantization.scale.item():.9g}" in outcome.out
    assert "What each layer loses" in page.read_text()
    outcome = strop("verify", path, "--against", FLOAT, "--data", folder, *SCALING, "--json", "--max-error", 0.1)
    report = json.loads(outcome.out)
    assert outcome.status == 0 and report["samples"] == 24 and report["outputs"][0]["top_class"] > 0.9
    assert len(report["layers"]) > 2 and max(layer["accumulated"] for layer in report["layers"]) < 0.1


def test_verify_finds_the_layer_that_was_spoilt(tmp_path):
    graph = library.load(INT8, device="reference").graph
    bias = graph.nodes[1].inputs[2]
    bias.data = bias.data * 50
    library.save(graph, tmp_path / "bad.tflite")
    outcome = strop("verify", tmp_path / "bad.tflite", "--against", FLOAT, "-i", SEVEN, *SCALING, "--json")
    assert next(layer["name"] for layer in json.loads(outcome.out)["layers"] if layer["error"] > 0.2) == "conv2"


def test_verify_counts_a_tensor_as_it_comes_out_of_its_quantiser(tmp_path):
    head = "g (float[8] x) => (float[8] y) { a = Abs(x) b = Exp(a) "
    original = network(tmp_path / "float.onnx", head + "y = Neg(b) }")
    tail = "q = QuantizeLinear(b, step) d = DequantizeLinear(q, step) y = Neg(d) }"
    clipped = network(tmp_path / "clipped.onnx", head + tail, step=F(0.001))
    np.save(tmp_path / "x.npy", np.linspace(-1, 1, 8))
    outcome = strop(
        "verify", clipped, "--against", original, "--data", tmp_path / "x.npy", "--json", "--max-error", 0.1
    )
    errors = {layer["name"]: round(layer["error"], 1) for layer in json.loads(outcome.out)["layers"]}
    assert (outcome.status, errors) == (1, {"a": 0, "b": 0.9, "y": 0})


@pytest.mark.parametrize(
    ("rows", "options", "status", "message"),
    [
        (ROWS[:2], [], 0, "2 sample(s) are too few"),
        (ROWS * 255, [], 0, "looks too large for the first layer"),
        (ROWS / 255, [], 0, "looks too small for the first layer"),
        (np.where(ROWS > 0.99, np.nan, ROWS), [], 2, "input 'x' has NaN or infinity"),
        (ROWS * 0, [], 2, "every sample is the same"),
        (ROWS[:, :7], [], 2, "sample 1: input 'x': expected float32[n, 8], got float32[1, 7]"),
        (ROWS[:0], [], 2, "there are no samples"),
        (ROWS, ["--max-error", 1e-9], 1, "nothing was written"),
        (ROWS, ["--weights", 4, "--full-integer"], 2, "excludes --full-integer"),
        (ROWS, ["--io", "uint8"], 2, "io is float or int8"),
    ],
)
def test_poor_samples_and_options(dense, tmp_path, rows, options, status, message):
    np.save(tmp_path / "rows.npy", rows)
    outcome = strop("quantize", dense, "--data", tmp_path / "rows.npy", "-o", tmp_path / "ours.onnx", *options)
    assert outcome.status == status and message in outcome.err
    assert (tmp_path / "ours.onnx").exists() == (status == 0)


def test_mistakes_about_files(dense, tmp_path):
    np.save(rows := tmp_path / "rows.npy", ROWS)
    before = dense.read_bytes()
    assert "is the float model itself" in strop("quantize", dense, "--data", rows, "-o", dense).err
    assert dense.read_bytes() == before
    assert "give samples" in strop("quantize", dense, "-o", tmp_path / "a.onnx").err
    assert "cannot tell a format" in strop("quantize", dense, "--data", rows, "-o", tmp_path / "a.pb").err
    assert "only an ONNX model" in strop("quantize", FLOAT, "--data", SEVEN, *SCALING, "-o", tmp_path / "a.onnx").err
    assert "nothing to quantise" in strop("quantize", INT8, "--data", SEVEN, *SCALING, "-o", tmp_path / "a.tflite").err


def test_tosa_is_refused_at_once_what_it_cannot_hold(dense, tmp_path):
    np.save(rows := tmp_path / "rows.npy", ROWS * np.nan)
    assert "give them with --shape" in strop("quantize", dense, "--data", rows, "-o", tmp_path / "a.tosa").err
    assert "leave out --weights" in strop("quantize", dense, "--weights", 8, "-o", tmp_path / "a.tosa").err


def test_a_shape_that_the_model_cannot_take(dense, tmp_path):
    outcome = strop("quantize", dense, "--weights", 8, "--shape", "x=1,7", "-o", tmp_path / "a.onnx")
    assert outcome.status == 2 and not (tmp_path / "a.onnx").exists()


def test_verify_refuses_integer_ends_that_have_no_scale(dense, tmp_path):
    np.save(rows := tmp_path / "rows.npy", ROWS)
    library.quantize(dense, path := tmp_path / "ours.tosa", ROWS, io="int8", shapes={"x": [1, 8]})
    outcome = strop("verify", path, "--against", dense, "--data", rows)
    assert outcome.status == 2 and "is int8 with no scale" in outcome.err


def test_verify_matches_inputs_by_name(tmp_path):
    text = "g (float[1, 8] {}, float[1, 8] {}) => (float[1, 8] y) {{ y = Sub(a, b) }}"
    one, other = (network(tmp_path / f"{order}.onnx", text.format(*order)) for order in ("ab", "ba"))
    np.savez(rows := tmp_path / "rows.npz", a=ROWS[:, None], b=ROWS[::-1])  # along a new axis, and along the batch
    report = json.loads(strop("verify", one, "--against", other, "--data", rows, "--json").out)
    assert (report["samples"], report["error"]) == (24, 0)


def test_rows_that_do_not_fill_a_fixed_batch_are_left_out(dense, tmp_path):
    np.save(rows := tmp_path / "rows.npy", ROWS)
    outcome = strop("verify", dense, "--against", dense, "--data", rows, "--shape", "x=5,8", "--json")
    assert json.loads(outcome.out)["samples"] == 4


@pytest.mark.parametrize(
    ("sample", "message"),
    [([ROWS[:4], np.arange(4)], r"expected 1 input\(s\) \['x'\], got 2"), ([[1, 2], [3]], "cannot make an array")],
)
def test_samples_with_labels_or_uneven_rows(dense, tmp_path, sample, message):
    with pytest.raises(library.InputError, match=message):
        library.quantize(dense, tmp_path / "ours.onnx", [sample] * 20)


def test_an_iterator_that_reuses_its_buffer(dense, tmp_path):
    def rows(buffer):
        for row in ROWS:
            buffer[0] = row
            yield {"x": buffer}

    library.quantize(dense, tmp_path / "iterated.onnx", rows(np.zeros((1, 8), F)))
    library.quantize(dense, tmp_path / "stacked.onnx", ROWS)
    assert (tmp_path / "iterated.onnx").read_bytes() == (tmp_path / "stacked.onnx").read_bytes()


def test_a_precision_that_changes_nothing_says_so(tmp_path):
    outcome = strop(
        "compile",
        FLOAT,
        "--triple",
        "thumbv7em-none-eabihf",
        "--cpu",
        "cortex-m4",
        "--precision",
        8,
        "-o",
        tmp_path / "m.o",
    )
    assert outcome.status == 0 and "changes nothing" in outcome.err and "strop quantize" in outcome.err
