"""`strop run` and `strop inspect`, and what all commands share."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from commands import FLOAT, HOSTILE, INT8, SEVEN, strop
from PIL import Image
from tflite_models import build, litert, op, tensor

from strop.cli import COMMANDS
from strop.files import whole_file

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture
def subtract(tmp_path):
    a, b = tensor("float32", [1, 3], name="a"), tensor("float32", [1, 3], name="b")
    (tmp_path / "sübtract it.tflite").write_bytes(
        build([a, b], [op("SUB", [a, b], tensor("float32", [1, 3], name="file"))])
    )
    return tmp_path / "sübtract it.tflite"


def test_the_example_is_a_seven():
    assert INT8.stat().st_size < 100_000
    assert strop("run", INT8, SEVEN).out.splitlines()[1].endswith("class 7")
    assert strop("run", FLOAT, SEVEN, "--mean", 0, "--std", 255, "--json").json["outputs"][0]["top"][0]["index"] == 7


def test_labels_and_saved_outputs(tmp_path):
    (tmp_path / "labels.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(WORDS)).encode())
    options = ["--labels", tmp_path / "labels.txt", "--top", 2, "--rounding", "reference", "-o", tmp_path / "out.npz"]
    top = strop("run", INT8, SEVEN, *options, "--json").json["outputs"][0]["top"]
    pixels = np.array(Image.open(SEVEN).resize((16, 16), Image.Resampling.BILINEAR), int)
    (expected,) = litert(INT8.read_bytes())(np.int8(pixels - 128).reshape(1, 16, 16, 1))
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["digit"], expected)
    assert len(top) == 2
    assert top[0] == {"index": 7, "label": "seven", "score": (int(expected[0, 7]) + 128) / 256}


def test_inputs_by_position_or_by_name(subtract, tmp_path):
    a, b = np.array([[5.0, np.nan, 9]]), np.float32([[1, 2, 3]])
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    np.savez(tmp_path / "named.npz", b=b, a=a)
    np.savez(tmp_path / "plain.npz", a, b)
    for names in (["a.npy", "b.npy"], ["named.npz"], ["plain.npz"]):
        outcome = strop("run", subtract, *[tmp_path / name for name in names], "--json", "-o", tmp_path / "out")
        assert outcome.json["outputs"][0]["values"] == [4, None, 6]
        np.testing.assert_array_equal(np.load(tmp_path / "out")["file"], a - b)


def test_a_folder_goes_on_past_bad_files(tmp_path):
    (tmp_path / "deeper").mkdir()
    for name in ("a.png", "deeper/z é.png", ".hidden.png"):
        shutil.copy(SEVEN, tmp_path / name)
    (tmp_path / "cut.png").write_bytes(SEVEN.read_bytes()[:200])
    for _ in range(2):  # the first run's results are not the second's inputs
        status, out, err = strop("run", INT8, tmp_path, "--output", tmp_path / "results", "--json")
        rows = [json.loads(line) for line in out.splitlines()]
        assert [(row["file"], "error" in row) for row in rows] == [
            ("a.png", False),
            ("cut.png", True),
            (str(Path("deeper/z é.png")), False),
        ]
        assert status == 2 and "cut.png" in err and "1 of 3" in err
    assert np.load(tmp_path / "results/deeper/z é.png.npz")["digit"].argmax() == 7
    assert "a.png: class 7" in strop("run", INT8, tmp_path).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "nowhere.tflite", SEVEN], "nowhere.tflite"),
        (["run", SEVEN, INT8], "not a model"),
        (["run", INT8], "takes 1 input"),
        (["run", INT8, "nowhere.png"], "nowhere.png: No such file"),
        (["run", INT8, __file__], "not a .npy, .npz, WAV or image"),
        (["run", FLOAT, SEVEN], "--mean and --std"),
        (["run", FLOAT, SEVEN, "--mean", "red"], "--mean and --std take a number"),
        (["run", INT8, SEVEN, "--labels", __file__], "[10] classes"),
        (["run", INT8, SEVEN, "-o", "nowhere/out.npz"], f"{Path('nowhere/out.npz')}: No such file"),
        (["run", INT8, SEVEN, "--ray"], "folder"),
        (["inspect", INT8, "--shape", "1,2"], "--shape takes"),
        (["inspect", INT8, "--shape", "other=1,2"], "other"),
        (["inspect", INT8, "--rounding", "up"], "'up'"),
        (["inspect", INT8, "--target", "z80"], "z80"),
        (["inspect", INT8, "--device", "abacus"], "abacus"),
        (["run", INT8.parent], "is a folder; give a model file"),
        (["warm", INT8.parent], "name the model files in it"),
        (["inspect", INT8, "--precision", 0], "32, 16 or 8, not 0"),
        (["inspect", INT8, "--skip", "abacus"], "no pass or method is called 'abacus'"),
        (["profile", INT8, "--threads", 0], "--threads"),
        (["bench", INT8, "--against", "abacus"], "unknown peer 'abacus'"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(arguments, message):
    status, out, err = strop(*arguments)
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize(
    "words", ["run -o", "compile -o", "opt -o", "profile --trace", "profile --html", "verify --junit", "verify --html"]
)
def test_a_bad_destination_is_refused_before_the_model_is_read(words, tmp_path):
    (tmp_path / "folder.o").mkdir()
    for path, problem in ((tmp_path / "nowhere/a.o", "No such file"), (tmp_path / "folder.o", "Is a directory")):
        status, out, err = strop(*words.split(), path, "missing.tflite")
        assert (status, out) == (2, "") and f"{path}: {problem}" in err


def test_a_missing_linker_is_named_before_the_model_is_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert "`export` extra" in strop("compile", "missing.tflite", "-o", "m.so").err


@pytest.mark.parametrize("device", ["native", "reference", "prepared"])
def test_partitions_on_each_of_strops_devices(device):
    facts = strop("inspect", INT8, "--json", "--partitions", "--device", device, "--pin", f"SOFTMAX={device}").json
    assert [region["device"] for region in facts["partitions"]] == [device]


def test_inspect():
    facts = strop("inspect", INT8, "--json", "--partitions").json
    assert facts["inputs"] == [
        {
            "name": "image",
            "dtype": "int8",
            "shape": [1, 16, 16, 1],
            "scale": [pytest.approx(1 / 255)],
            "zero_point": [-128],
        }
    ]
    assert facts["operators"] == {"tflite.CONV_2D": 3, "tflite.RESHAPE": 1, "tflite.SOFTMAX": 1}
    assert facts["macs"] == 7 * 7 * 16 * 16 + 3 * 3 * 32 * 144 + 10 * 288
    assert facts["native"] and 0 < facts["arena_bytes"] < 100_000
    assert [(region["device"], len(region["nodes"])) for region in facts["partitions"]] == [("native", 5)]
    assert "pinned by name" in strop("inspect", INT8, "--partitions", "--pin", "conv2=native").out


def test_inspect_sizes_open_axes(tmp_path):
    header = '<ir_version: 9, opset_import: ["": 19]>'
    onnx.save(
        onnx.parser.parse_model(header + "g (float[n, k] a, float[k, 5] b) => (float[n, 5] y) { y = MatMul(a, b) }"),
        tmp_path / "a.onnx",
    )
    facts = strop("inspect", tmp_path / "a.onnx", "--json").json
    assert facts["inputs"][0]["shape"] == ["n", "k"] and facts["macs"] == 5 * np.prod(facts["sized_for"]["a"])
    assert "105 MAC" in strop("inspect", tmp_path / "a.onnx", "--shape", "a=3,7", "--shape", "b=7x5").out


@pytest.mark.parametrize("command", [["inspect", "--graph"], ["profile"], ["run", SEVEN, "--std", 1]])
def test_hostile_names_stay_text(tmp_path, command):
    x = tensor("float32", [4, 4], name="x")
    (tmp_path / "a.tflite").write_bytes(build([x], [op("TANH", [x], tensor("float32", [4, 4], name=HOSTILE))]))
    out = strop(command[0], tmp_path / "a.tflite", *command[1:]).out
    assert HOSTILE.replace("\x1b", "\\x1b") in out and "\x1b" not in out


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command):
    status, out, _ = strop(command, "--help")
    assert status == 0 and f"strop {command}" in out


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "strop", "--help"], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"numpy", "llvmlite", "rich", "PIL", "onnx"}


def test_names_that_are_not_ascii(tmp_path, monkeypatch):
    """In a process of its own, whose pipes have the system's encoding."""
    (folder := tmp_path / "Zoë 模型 🦜").mkdir()
    model, image, labels, results = (folder / name for name in ("数字.tflite", "sieben ü.png", "метки.txt", "結果.npz"))
    shutil.copy(INT8, model)
    shutil.copy(SEVEN, image)
    labels.write_text("\n".join("零一二三四五六七八九"), "utf-8")
    monkeypatch.setenv("STROP_CACHE_DIR", str(folder / "кэш"))
    command = [sys.executable, "-m", "strop", "run", model, image, "--labels", labels]
    assert json.dumps("七").encode() in subprocess.check_output([*command, "--json", "-o", results])
    assert np.load(results)["digit"].argmax() == 7 and list(folder.glob("кэш/*/*"))
    missing = subprocess.run([*command[:4], folder / "没有.onnx"], capture_output=True)
    assert missing.returncode == 2 and b".onnx" in missing.stderr and b"Traceback" not in missing.stderr


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), whole_file(tmp_path / "a") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
