"""Which weights a path stands for, told by their logits."""

import shutil

import numpy as np
import pytest
from checkpoint_files import logits_after, write_gguf, write_safetensors
from decoder_folders import oracle

import strop

TOKENS = [3, 4, 5]


def assert_logits(path, wanted):
    found = strop.Decoder(path, threads=1).context().extend(TOKENS)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4 * np.ptp(wanted))


def test_a_file_that_is_named_goes_before_those_beside_it(folder, tmp_path):
    write_safetensors(shutil.copytree(folder, tmp_path, dirs_exist_ok=True))
    assert_logits(tmp_path, oracle(folder)(TOKENS))
    assert_logits(tmp_path / "model.safetensors", logits_after(TOKENS))
    with pytest.raises(strop.InputError, match="strop quantize"):
        strop.Decoder(tmp_path / "model.onnx", bits=8)


def test_a_gguf_file_is_found_in_its_folder_and_known_by_its_content(tmp_path):
    wanted = logits_after(TOKENS, write_gguf(tmp_path / "m-F32.gguf", "F32", with_tokenizer=True))
    (tmp_path / "config.json").write_text("{}")
    assert_logits(tmp_path, wanted)
    assert_logits(shutil.copy(tmp_path / "m-F32.gguf", tmp_path / "sha256-0123"), wanted)
    write_gguf(tmp_path / "m-Q8_0.gguf")
    with pytest.raises(strop.ModelError, match=r"several models.*m-F32\.gguf, m-Q8_0\.gguf"):
        strop.Decoder(tmp_path)


def test_a_file_that_is_no_model_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("Hello")
    with pytest.raises(strop.ModelError, match=r"notes\.txt is not a GGUF"):
        strop.Decoder(tmp_path / "notes.txt")
