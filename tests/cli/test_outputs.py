"""What `strop run` says about outputs and folders."""

import shutil

import numpy as np
import pytest
from commands import FLOAT, INT8, SEVEN, strop
from flatbuffers import flexbuffers
from tflite_models import build, op, tensor

F = np.float32


@pytest.fixture
def detect(tmp_path):
    """Runs a detector of two anchors and two classes, whose outputs are in TensorFlow 2's order."""
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.3}
    options |= dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale"], 1.0)
    x, anchors = tensor(F, [1, 2, 3]), F([[0.25, 0.5, 0.5, 0.25], [0.75, 0.75, 0.5, 0.5]])
    boxes, classes, scores, count = op(
        "custom.TFLite_Detection_PostProcess",
        [np.zeros((1, 2, 4), F), x, anchors],
        [tensor(F) for _ in range(4)],
        custom_options=flexbuffers.Dumps(options),
    )
    (tmp_path / "a.tflite").write_bytes(build([x], [scores, boxes, count, classes]))
    (folder := tmp_path / "inputs").mkdir()
    np.save(folder / "both.npy", F([[[0, 0, 0.75], [0, 0.875, 0]]]))
    np.save(folder / "none.npy", np.zeros((1, 2, 3), F))
    (tmp_path / "labels.txt").write_text("???\ncat\ndog\n")
    return lambda name, *more: strop(
        "run", tmp_path / "a.tflite", folder / name, "--labels", tmp_path / "labels.txt", *more
    )


def test_a_detector_gives_objects(detect):
    assert [output.get("top") for output in detect("both.npy", "--json", "--top", 1).json["outputs"]] == [
        None,
        [{"index": 0, "label": "cat", "score": 0.875, "box": [0.5, 0.5, 1, 1]}],
        None,
        None,
    ]
    assert "0.75   dog  x 0.38 to 0.62, y 0.00 to 0.50" in detect("both.npy").out
    assert detect(".").out == "both.npy: cat (0.875), dog (0.75)\nnone.npy: nothing found\n"


def test_a_detector_s_labels_must_suit_its_classes(detect, tmp_path):
    (tmp_path / "labels.txt").write_text("\ndog\n")
    assert detect(".").out.startswith("both.npy: class 0 (0.875), dog (0.75)")
    (tmp_path / "labels.txt").write_text("dog\n")
    status, _, err = detect("both.npy")
    assert status == 2 and "1 labels, but the model's outputs have [2] classes" in err


def test_of_several_outputs_only_probabilities_are_classes(tmp_path):
    x = tensor(F, [1, 3])
    outputs = [op("NEG", [x], tensor(F, [1, 3])), op("SOFTMAX", [x], tensor(F, [1, 3]), beta=1.0)]
    (tmp_path / "a.tflite").write_bytes(build([x], outputs))
    np.save(tmp_path / "x.npy", F([[1, 3, 2]]))
    lines = strop("run", tmp_path / "a.tflite", tmp_path / "x.npy").out.splitlines()
    assert (lines[1], lines[3]) == ("  -1 -3 -2", "  0.6652   class 1")


def test_stray_files_are_skipped_and_unreadable_photos_are_not(tmp_path):
    for name in ("Thumbs.db", "notes.txt", "more.TXT"):
        (tmp_path / name).write_text("stray")
    assert "holds no images" in strop("run", INT8, tmp_path).err
    shutil.copy(SEVEN, tmp_path / "IMG 1.PNG")
    status, out, err = strop("run", INT8, tmp_path)
    assert status == 0 and out.startswith("IMG 1.PNG: class 7") and "3 file(s) of other types: .db, .txt" in err
    (tmp_path / "IMG 2.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    status, _, err = strop("run", INT8, tmp_path)
    assert status == 2 and "HEIC as JPEG" in err and err.count("IMG 2.HEIC") == 1


def test_missing_scaling_is_said_once_for_a_folder(tmp_path):
    for name in ("a.png", "b.png"):
        shutil.copy(SEVEN, tmp_path / name)
    status, out, err = strop("run", FLOAT, tmp_path)
    assert (status, out, err.count("--mean and --std")) == (2, "", 1)
