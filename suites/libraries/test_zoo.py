"""A share of the zoo, exported afresh: each agrees with ONNX Runtime at six sizes, and soon stops compiling."""

import pytest
import torch_zoo
import zoo

SHARE = [
    "swin.script",
    "segformer.dynamo",
    "bit.script",
    "wav2vec2-conformer.script",
    "encodec.script",
    "llama.script",
    "convtasnet.dynamo",
    "bert4rec.script",
]


def test_exports_take_any_size(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_MODELS_DIR", str(tmp_path))
    paths = {name: zoo.files()[name] for name in SHARE}
    zoo.export(list(paths.values()))
    assert {name: zoo.judge(path) for name, path in paths.items()} == dict.fromkeys(SHARE, zoo.Outcome("passed"))


@pytest.mark.parametrize("name", ["unet", "sasrec", "dlrm"])
def test_torch_compile_takes_any_size(name):
    outcome = torch_zoo.judge(name)
    assert outcome.graphs and not outcome.problem and not outcome.left
