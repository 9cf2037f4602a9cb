"""Decoders from safetensors and GGUF, and their paged cache, against a Llama in plain NumPy."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from checkpoint_files import VOCABULARY, WEIGHTS, logits_after, write_gguf, write_safetensors

import strop
from strop.generation.checkpoints import open_engine, pages

TEXT = np.random.default_rng(1).integers(0, VOCABULARY, 600).tolist()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return open_engine(write_safetensors(tmp_path_factory.mktemp("llama")), threads=2)


def last_logits(engine, tokens):
    return engine.run([(engine.cache(), tokens)])[0]


def error_of(got, expected):
    return np.abs(got - expected).max() / np.ptp(expected)


@pytest.mark.parametrize("length", [1, 16, 17, 512, 513, 600])
def test_a_prompt_of_any_length(engine, length):
    assert error_of(last_logits(engine, TEXT[:length]), logits_after(TEXT[:length])) < 1e-5


@pytest.mark.parametrize("seed", range(3))
def test_sequences_that_are_copied_rewound_and_dropped_never_disturb_each_other(engine, seed, monkeypatch):
    monkeypatch.setattr(pages, "LEAST_PAGES", 2)  # so that the pool often grows and shrinks
    engine, rng = type(engine)(engine.model), np.random.default_rng(seed)
    held = [(engine.cache(), [])]
    for _ in range(60):
        cache, text = held[rng.integers(len(held))]
        match rng.integers(5):
            case 0 | 1:
                held.append((cache.copy(), list(text)))
            case 2:
                del text[rng.integers(len(text) + 1) :]
                cache.rewind(len(text))
            case 3:
                del held[1 : rng.integers(len(held) + 1)]
        rows = [(each, rng.integers(0, VOCABULARY, rng.choice([1, 1, 3, 18])).tolist()) for each in held[-4:]]
        for logits, ((cache, text), new) in zip(engine.run([(each[0], new) for each, new in rows]), rows):
            text += new
            assert cache.length == len(text)
            assert error_of(logits, logits_after(text)) < 1e-5


def test_memory_is_shared_by_copies_and_goes_back_at_once(engine):
    engine = type(engine)(engine.model)
    engine.run([(first := engine.cache(), TEXT)])
    copies = [first.copy() for _ in range(20)]
    engine.run([(each, [i]) for i, each in enumerate(copies)])
    assert first.pool.capacity == pages.LEAST_PAGES
    engine.run([(each, TEXT) for each in copies])
    assert first.pool.capacity > 6 * pages.LEAST_PAGES
    del copies
    assert first.pool.capacity < 2 * pages.LEAST_PAGES
    assert error_of(engine.run([(first, [5])])[0], logits_after([*TEXT, 5])) < 1e-5


def test_a_pass_that_fails_changes_nothing(engine, monkeypatch):
    engine.run([(cache := engine.cache(), TEXT[:20])])
    passes = iter([engine.model.run])
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(engine.model, "run", lambda *inputs, out: next(passes)(*inputs, out=out))
        engine.run([(cache, TEXT)])
    assert error_of(engine.run([(cache, [3])])[0], logits_after([*TEXT[:20], 3])) < 1e-5


def test_many_threads(engine):
    lengths = range(100, 600, 50)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda length: last_logits(engine, TEXT[:length]), lengths))
    np.testing.assert_array_equal(results, [last_logits(engine, TEXT[:length]) for length in lengths])


@pytest.mark.parametrize(("bits", "most"), [(8, 0.02), (4, 0.2)])
def test_bits_at_load(tmp_path, bits, most):
    weights = {name: array.astype(ml_dtypes.bfloat16) for name, array in WEIGHTS.items()}
    got = last_logits(open_engine(write_safetensors(tmp_path, weights), bits=bits), TEXT[:40])
    assert most / 20 < error_of(got, logits_after(TEXT[:40], weights)) < most


@pytest.mark.parametrize(("form", "most"), [("Q4_0", 0.02), ("Q5_1", 0.02), ("BF16", 1e-5)])
def test_gguf(tmp_path, form, most):
    """Quantised weights meet inputs that are rounded to bytes. Then a row has the same bits in any company."""
    weights = write_gguf(tmp_path / "model.gguf", form)
    engine = open_engine(tmp_path / "model.gguf")
    alone = last_logits(engine, TEXT[:40])
    assert error_of(alone, logits_after(TEXT[:40], weights)) < most
    engine.run([(other := engine.cache(), TEXT[:530]), (cache := engine.cache(), TEXT[:39])])
    np.testing.assert_allclose(
        engine.run([(other, [1, 2]), (cache, TEXT[39:40])])[1], alone, 0, 1e-5 * (form == "BF16")
    )


def test_a_split_gguf_file_pickles_after_it_is_gone(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    weights = write_gguf(folder / "model.gguf", "F16", split_max_tensors=7)
    engine = open_engine(folder / "model-00001-of-00003.gguf")
    shutil.rmtree(folder)
    assert error_of(last_logits(pickle.loads(pickle.dumps(engine)), TEXT[:9]), logits_after(TEXT[:9], weights)) < 1e-5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba' is not one of llama.*optimum-cli export onnx"),
        ({"residual_multiplier": 0.22}, "field 'residual_multiplier' .* not understood.*optimum-cli"),
        ({"quantization_config": {"quant_method": "awq"}}, "field 'quantization_config'"),
        ({"rope_interleaved": True}, "field 'rope_interleaved'"),
        ({"rope_scaling": {"rope_type": "mrope"}}, "rope type 'mrope'"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "alpha": 3}}, "rope field 'alpha'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks 'low_freq_factor'"),
        ({"layer_types": ["chunked_attention"] * 2}, "layer type 'chunked_attention'"),
        ({"hidden_act": "xielu"}, "activation 'xielu'"),
        ({"num_hidden_layers": 10**9}, "'num_hidden_layers' .* from 1 to 1024"),
        ({"num_hidden_layers": 1}, r"tensor 'layers\.1\..*' has no place"),
        ({"num_hidden_layers": 3}, r"lack the tensor 'layers\.2\."),
        ({"tie_word_embeddings": False}, "lack the tensor 'lm_head.weight'"),
        ({"num_key_value_heads": 4}, r"k_proj.weight' has the shape \[32, 64\], where the model needs \[64, 64\]"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, fields, message):
    with pytest.raises(strop.ModelError, match=message):
        open_engine(write_safetensors(tmp_path, **fields))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "model.gguf"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_a_file_that_is_cut_short_is_named(tmp_path, name, share):
    write_gguf(write_safetensors(tmp_path) / "model.gguf")
    data = (path := tmp_path / name).read_bytes()
    path.write_bytes(data[: int(share * len(data))])
    with pytest.raises(strop.ModelError, match=name):
        open_engine(path if name.endswith("gguf") else tmp_path)


def test_gguf_files_of_other_kinds_are_refused_by_name(tmp_path):
    write_gguf(tmp_path / "model.gguf", architecture="falcon")
    with pytest.raises(strop.ModelError, match="architecture 'falcon'"):
        open_engine(tmp_path / "model.gguf")
