"""Decoders as their real exporters write them, against ONNX Runtime on the same files.

They are tiny, with random weights. STROP_DECODER names a trained one to use instead, on the hub or in a folder.
"""

import os
import tracemalloc
from pydoc_data.topics import topics

import decoder_files
import numpy as np
import pytest
import tiny_models
from scipy.special import log_softmax
from support.decoder_runtimes import StropGenerate, onnxruntime_session, strop_session

import strop
from strop.runtime.compiler import Compiler

TRAINED = os.environ.get("STROP_DECODER")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("decoders")

    def folder_of(form, name="llama"):
        if TRAINED:
            return decoder_files.decoder_folder(form, TRAINED)
        if not (root / name).exists():
            tiny_models.made(name).save_pretrained(root / name)
            tiny_models.tokenizer().save_pretrained(root / name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STROP_MODELS_DIR", str(root))
            return decoder_files.decoder_folder(form, str(root / name))

    return folder_of


def passage(folder, count):
    """Tokens of Python's manual; for a model that knows no language, random ones."""
    if not TRAINED:
        return np.random.default_rng(0).integers(3, len(tiny_models.WORDS), count).tolist()
    return strop.Decoder(folder).generate(topics["types"][: 6 * count], chat=False).prompt_tokens[:count]


def greedy(runtime, prompt, count):
    runtime.start(prompt)
    return [runtime.token] + [runtime.step() or runtime.token for _ in range(count)]


@pytest.mark.parametrize("name", ["llama"] if TRAINED else ["llama", "gpt2"])
def test_float_exports_give_the_same_tokens(name, folder_of):
    folder = folder_of("float", name)
    prompt = passage(folder, 20)
    expected = greedy(onnxruntime_session(folder, 1), prompt, 40)
    assert greedy(strop_session(folder, 1), prompt, 40) == greedy(StropGenerate(folder, 1), prompt, 40) == expected
    assert len(set(expected)) > 5


def perplexity(logits, texts):
    return np.exp(-np.mean([log_softmax(logits(text)[:-1], -1)[range(len(text) - 1), text[1:]] for text in texts]))


@pytest.mark.parametrize("form", ["genai", "nbits", "int8"])
def test_quantised_exports_have_the_same_perplexity(form, folder_of):
    folder = folder_of(form)
    texts = np.reshape(passage(folder, 3000), (-1, 250)).tolist()
    theirs, ours, decoder = onnxruntime_session(folder, 1), strop_session(folder, 1), strop.Decoder(folder, threads=1)
    found = [perplexity(each.start, texts) for each in (ours, theirs)]
    print(f"{form}: perplexity {found[0]:.3f} on strop, {found[1]:.3f} on ONNX Runtime")
    assert found[0] == pytest.approx(found[1], rel=0.01)

    def our_steps(text):
        context = decoder.context()
        return np.array([context.extend([token]) for token in text])

    def their_steps(text):
        return np.concatenate([theirs.start(text[:1]), *[theirs.extend([token]) for token in text[1:]]])

    some = texts[:3] if TRAINED else texts
    assert perplexity(our_steps, some) == pytest.approx(perplexity(their_steps, some), rel=0.01)


@pytest.mark.parametrize("runtime", [StropGenerate, strop_session])
@pytest.mark.parametrize("form", ["genai", "nbits"])
def test_a_hundred_prompts_compile_nothing_and_memory_stays_flat(form, runtime, folder_of, monkeypatch):
    folder = folder_of(form)
    opened, tokens = runtime(folder, 1), passage(folder, 101)
    greedy(opened, tokens, 2)
    monkeypatch.setattr(Compiler, "compile", lambda *given: pytest.fail(f"compiled for {given[1]}"))
    tracemalloc.start()
    held = []
    for lengths in np.random.default_rng(0).permutation(np.arange(1, 101)).reshape(4, -1):
        for length in lengths:
            greedy(opened, tokens[:length], 2)
        greedy(opened, tokens, 2)
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[-1] - held[0] < 8e6  # calls that are bound to their sizes are kept, up to a limit
