"""Which of a repository's files are fetched. The hub's client is replaced by a list of names."""

import json
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from checkpoint_files import CONFIG

import strop
from strop.generation.hub import locate

CLUTTER = ["README.md", "modeling.py", "pytorch_model.bin", "original/consolidated.pth"]
SETTINGS = ["config.json", "tokenizer.json"]
INDEX = "model.safetensors.index.json"
SHARDS = {"a": "part.safetensors", "b": "pytorch_model.bin"}
PAIR = ["encoder_model.onnx", "decoder_model.onnx"]
QUANTIZED = ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "big/m-F16-00001-of-00002.gguf", "big/m-F16-00002-of-00002.gguf"]
EXPORTS = ["onnx/model.onnx", "onnx/model.onnx_data", "onnx/model_q4.onnx"]
VARIANT = ["cpu/genai_config.json", "cpu/tokenizer.json", "cpu/m.onnx"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = SimpleNamespace(files=[], fetched=[], config=CONFIG)

    def download(repository, name, local_files_only):
        hub.fetched.append(name)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(hub.config if name == "config.json" else {"weight_map": SHARDS}))
        return str(tmp_path / name)

    def model_info(self, repository, timeout):
        return SimpleNamespace(sha="0" * 40, siblings=[SimpleNamespace(rfilename=name) for name in CLUTTER + hub.files])

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", model_info)
    return hub


@pytest.mark.parametrize(
    ("files", "choice", "fetched", "result"),
    [
        ([*SETTINGS, "model.safetensors", *EXPORTS], "", [*SETTINGS, "model.safetensors"], "."),
        ([*SETTINGS, INDEX, "part.safetensors", "all.safetensors"], "", [*SETTINGS, INDEX, "part.safetensors"], "."),
        ([*SETTINGS, *PAIR, "decoder_with_past_model.onnx"], "", SETTINGS + PAIR, "."),
        (QUANTIZED, "", QUANTIZED[:1], QUANTIZED[0]),
        (QUANTIZED, ":q8_0", QUANTIZED[1:2], QUANTIZED[1]),
        (QUANTIZED, ":F16", QUANTIZED[2:], QUANTIZED[2]),
        (["m-Q4_K_M-00001-of-00002.gguf", *QUANTIZED], "", QUANTIZED[:1], QUANTIZED[0]),
        ([*VARIANT, "gpu/genai_config.json", "gpu/m.onnx"], ":cpu/m.onnx", VARIANT, "cpu/m.onnx"),
        (SETTINGS + EXPORTS, "", SETTINGS + EXPORTS[:2], EXPORTS[0]),
        (SETTINGS + EXPORTS, ":onnx/model_q4.onnx", SETTINGS + EXPORTS[2:], EXPORTS[2]),
    ],
)
def test_only_the_needed_files_are_fetched(files, choice, fetched, result, hub, tmp_path):
    hub.files = files
    assert locate(f"owner/name{choice}") == tmp_path / result
    assert hub.fetched == fetched


def test_an_export_that_was_fetched_before_does_not_replace_the_weights(hub, tmp_path):
    hub.files = [*SETTINGS, "model.safetensors", *EXPORTS]
    locate("owner/name:onnx/model_q4.onnx")
    assert locate("owner/name") == tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    ("files", "name", "problem"),
    [
        (SETTINGS, "owner/name", "does not unpickle"),
        (QUANTIZED, "owner/name:Q2_K", "choose a file.*m-Q8_0.gguf"),
        (QUANTIZED, "models/typo", "no such folder"),
        (QUANTIZED, Path("owner/name"), "no such folder"),
    ],
)
def test_nothing_is_fetched_in_vain(files, name, problem, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    hub.files = files
    with pytest.raises(strop.ModelError, match=problem):
        strop.Decoder(name)
    assert not hub.fetched


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub):
    hub.files, hub.config = [*SETTINGS, "model.safetensors"], {"model_type": "novel"}
    with pytest.raises(strop.ModelError, match=r"novel.*optimum-cli export onnx --model owner/name"):
        strop.Decoder("owner/name")
    assert hub.fetched == SETTINGS
