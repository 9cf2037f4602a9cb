"""`strop opt`."""

import numpy as np
import pytest
from commands import strop as command
from tflite_models import build, litert, op, tensor
from tosa_programs import real

import strop
from strop.passes import PASSES

TEXT = """\
// Größen
func.func @main(%a: tensor<?x3xf32>, %b: tensor<3xf32>) -> tensor<?x3xf32> {
  %r = tosa.add %a, %b : (tensor<?x3xf32>, tensor<3xf32>) -> tensor<?x3xf32>
  return %r : tensor<?x3xf32>
}
"""
INPUTS = real(2, 3), real(3)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "in.mlir").write_bytes(TEXT.encode())
    return tmp_path / "in.mlir"


@pytest.fixture
def tflite(tmp_path):
    a, b = tensor("float32", (2, 3), name="a"), tensor("float32", (3,), name="b")
    (tmp_path / "in.tflite").write_bytes(build([a, b], [op("ADD", [a, b], tensor("float32", (2, 3)))]))
    return tmp_path / "in.tflite"


def test_it_lists_the_passes():
    listed = command("opt", "--list", "--json").json
    assert list(listed) == ["decompose", "make-broadcastable", *PASSES] and all(listed.values())
    assert [line.split()[0] for line in command("opt", "--list").out.splitlines()] == list(listed)


def test_text_keeps_its_lines(text, tmp_path):
    assert command("opt", text, "-o", tmp_path / "out.mlir", "--pass", "make-broadcastable") == (0, "", "")
    written = (tmp_path / "out.mlir").read_bytes().decode()
    assert [line for line in written.splitlines() if "%broadcast" not in line] == [
        line for line in TEXT.splitlines() if "tosa.add" not in line
    ]
    assert command("opt", text, "--pass", "make-broadcastable").out == written


@pytest.mark.parametrize("passes", [[], ["make-broadcastable"], ["decompose", *PASSES, "make-broadcastable"]])
def test_it_converts_in_a_circle(tflite, tmp_path, passes):
    path = tflite
    for suffix in ("circle", "tosa", "mlir", "tflite"):
        source, path = path, tmp_path / f"out.{suffix}"
        assert command("opt", source, "-o", path, *(["--pass", *passes] if passes else [])) == (0, "", "")
        np.testing.assert_array_equal(strop.load(path, device="reference").run(*INPUTS)[0], np.add(*INPUTS))
    np.testing.assert_array_equal(litert(path.read_bytes())(*INPUTS)[0], np.add(*INPUTS))


def test_it_prints_after_each_pass(tflite):
    _, first, second = command(
        "opt", tflite, "--pass", "make-broadcastable", "--pass", "decompose", "--print-after-each"
    ).out.split("// after ")
    assert first.startswith("make-broadcastable") and "tflite.RESHAPE(" in first
    assert second.startswith("decompose") and "= add(" in second
    assert command("opt", tflite, "--pass", "decompose", "--json").json["passes"] == [{"pass": "decompose", "nodes": 1}]


def test_operators_that_strop_lacks_pass_through(text):
    text.write_bytes(TEXT.replace("tosa.add", "tosa.novel").encode())
    assert "tosa.novel %a, %b" in command("opt", text, "--pass", "make-broadcastable").out
    assert "unsupported operators tosa.novel" in command("opt", text, "--pass", "decompose").err


def test_it_fixes_shapes(text, tmp_path):
    assert "fix its shape" in command("opt", text, "-o", tmp_path / "out.tosa", "--pass", "decompose").err
    assert command("opt", text, "-o", tmp_path / "out.tflite", "--shape", "a=2,3").status == 0
    assert strop.load(tmp_path / "out.tflite").outputs[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pass", "polish"], "no pass is called 'polish'"),
        (["stray"], "unexpected argument"),
        (["--rounding", "up"], "rounding"),
        (["--shape", "z=1"], "no input 'z'"),
    ],
)
def test_mistakes_write_nothing(text, tmp_path, arguments, message):
    status, _, err = command("opt", text, "-o", tmp_path / "out.tosa", *arguments)
    assert status == 2 and message in err and not (tmp_path / "out.tosa").exists()
