"""Caches that are rewound, copied, reused and dropped, against ONNX Runtime run afresh."""

import gc
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from decoder_folders import FORMS, VOCABULARY, oracle, write_decoder

import strop


def finished(answer):
    list(answer)
    return answer


@pytest.mark.parametrize("form", FORMS)
def test_contexts_rewind_and_copy_independently(form, tmp_path):
    decoder, expected = strop.Decoder(write_decoder(tmp_path, form)), oracle(tmp_path)
    rng, live = np.random.default_rng(0), [(decoder.context(), [])]
    for _ in range(80):
        context, tokens = live[rng.integers(len(live))]
        if rng.random() < 0.4:
            context, tokens = context.copy(), list(tokens)
            live = [*live[-3:], (context, tokens)]
        if rng.random() < 0.4 or len(tokens) > 500:
            context.rewind(length := rng.integers(min(len(tokens), 500) + 1))
            del tokens[length:]
        tokens += (new := rng.integers(VOCABULARY, size=rng.choice([1, 1, 3, 150])).tolist())
        wanted = expected(tokens)
        np.testing.assert_allclose(context.extend(new), wanted, rtol=0, atol=1e-4 * np.ptp(wanted))


def test_a_failed_extend_changes_nothing(folder, decoder, monkeypatch):
    context, run = decoder.context(), decoder.engine.model.run
    context.extend([1, 2, 3])
    for tokens in ([4] * 600 + [VOCABULARY], [-1], [1.5], "ab", [], [5] * 700):
        with pytest.raises(strop.InputError):
            context.extend(tokens)
    with pytest.raises(strop.InputError, match="rewind"):
        context.rewind(4)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            decoder.engine.model, "run", lambda ids, *rest, out: run(ids, *rest, out=out) if ids.size > 99 else 1 / 0
        )
        context.extend([4] * 600)
    np.testing.assert_allclose(context.extend([9]), oracle(folder)([1, 2, 3, 9]), atol=1e-3)


def test_a_prompt_reuses_the_longest_known_prefix(folder, decoder):
    first = finished(decoder.generate([1, 2, 3, 4], max_tokens=6))
    finished(decoder.generate([9, 9, 9], max_tokens=2))
    history = first.prompt_tokens + first.tokens
    for prompt, reused in [([*history, 7], 9), ([1, 2, 8], 2), ([1, 2, 3, 4], 3), ([5, 2, 3], 0)]:
        answer = finished(decoder.generate(prompt, max_tokens=8))
        assert answer.reused_tokens == reused
        assert answer.tokens == finished(strop.generate(folder, prompt, max_tokens=8, threads=1)).tokens


@pytest.mark.parametrize(("limit", "reused"), [(0, [0, 0]), (1, [3, 0]), (1 << 20, [3, 3])])
def test_kept_prefixes_are_bounded(limit, reused, decoder, monkeypatch):
    monkeypatch.setattr(strop.limits, "max_prefix_bytes", limit)
    found = [finished(decoder.generate([token] * 4, max_tokens=1)).reused_tokens for token in (1, 2, 2, 1)]
    assert found == [0, 0, *reused]


def test_threads_share_a_decoder(folder, decoder):
    prompts = [[1] * 20 + [i % 5] * (i % 7) for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda prompt: decoder.generate(prompt, max_tokens=20).text, prompts))
    alone = strop.Decoder(folder, threads=1)
    assert texts == [alone.generate(prompt, max_tokens=20).text for prompt in prompts]


def test_an_abandoned_answer_frees_its_cache_at_once(decoder):
    gc.disable()
    try:
        answer = decoder.generate("Hi")
        next(answer)
        buffer = weakref.ref(answer.search.rows()[0][0].buffer)
        del answer
        assert buffer() is None
    finally:
        gc.enable()


def test_an_interrupted_answer_says_so(decoder, monkeypatch):
    def interrupt(rows):
        raise KeyboardInterrupt

    answer = decoder.generate("Hi")
    next(answer)
    monkeypatch.setattr(decoder.engine, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(answer)
    assert answer.reason == "interrupted"
    with pytest.raises(strop.StropError, match="interrupted"):
        str(answer)


def test_a_decoder_needs_no_file_after_loading_and_pickles_without_its_prompts(folder, tmp_path):
    decoder = strop.Decoder(shutil.copytree(folder, tmp_path / "copy"), threads=1)
    shutil.rmtree(tmp_path / "copy")
    options = {"max_tokens": 12, "schema": {"type": "array"}}
    wanted = finished(decoder.generate("Hi", **options))
    answer = finished(pickle.loads(pickle.dumps(decoder)).generate("Hi", **options))
    assert (answer.prompt_tokens, answer.tokens, answer.reused_tokens) == (wanted.prompt_tokens, wanted.tokens, 0)
    assert bytes(answer.prompt_tokens[:6]) == b"[user]"
