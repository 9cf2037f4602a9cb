"""The commands on a model with strings going in, and strings and maps coming out."""

import numpy as np
import pytest
from commands import strop
from ort_oracle import Net


@pytest.fixture
def model(tmp_path):
    net = Net()
    x = net.ml("OneHotEncoder", net.input(np.array(["a"], object), ["n"]), cats_strings=["a", "b"])
    names = {"classlabels_strings": ["no", "yes"]}
    label, scores = net.ml("LinearClassifier", x, coefficients=[1.0, 0, 0, 2], intercepts=[0.0] * 2, outputs=2, **names)
    (tmp_path / "m.onnx").write_bytes(net.model([label, net.ml("ZipMap", scores, **names)]).SerializeToString())
    np.save(tmp_path / "x.npy", np.array(["b", "a"]))
    return tmp_path / "m.onnx"


def test_run(model, tmp_path):
    assert "'yes' 'no'" in strop("run", model, tmp_path / "x.npy").out
    found = strop("run", model, tmp_path / "x.npy", "--json", "-o", tmp_path / "y.npz").json["outputs"]
    assert [each["values"] for each in found] == [["yes", "no"], [{"no": 0, "yes": 2}, {"no": 1, "yes": 0}]]
    with np.load(tmp_path / "y.npz") as stored:
        assert [each.tolist() for each in stored.values()] == [["yes", "no"], [[0, 2], [1, 0]]]


def test_verify(model, tmp_path):
    assert "agrees with onnxruntime" in strop("verify", model).out
    assert strop("run", model, tmp_path / "x.npy", "-o", tmp_path / "y.npz").status == 0
    assert strop("verify", model, "--input", tmp_path / "x.npy", "--against", tmp_path / "y.npz").status == 0
    np.savez(tmp_path / "y.npz", np.array(["yes", "yes"]), np.float32([[0, 2], [1, 0]]))
    wrong = strop("verify", model, "--input", tmp_path / "x.npy", "--against", tmp_path / "y.npz")
    assert wrong.status == 1 and "off by 1 string" in wrong.out
