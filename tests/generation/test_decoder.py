"""Generating, against ONNX Runtime run afresh on all the tokens so far."""

import json
import shutil

import numpy as np
import onnx
import pytest
from commands import strop as command
from decoder_folders import CONTEXT, END, FORMS, VOCABULARY, oracle, write_decoder
from onnx import numpy_helper
from onnx_models import floats

import strop
from strop.codegen.select.prepare import prepare
from strop.ir.dims import evaluate
from strop.passes.decompose import decompose
from strop.simd.targets import find_target


@pytest.mark.parametrize("form", FORMS)
def test_logits_agree_as_the_cache_grows(form, tmp_path):
    decoder, expected = strop.Decoder(write_decoder(tmp_path, form)), oracle(tmp_path)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=CONTEXT).tolist()
    for counts in [(1, 1, 5, 1, 250, 1, 1, 300), (600, 1, 99)]:
        context = decoder.context()
        for count in counts:
            got = context.extend(tokens[context.length : context.length + count])
            wanted = expected(tokens[: context.length])
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.ptp(wanted))
    plans = [plan for plan in decoder.engine.model.plans if not plan.needs]
    assert len(plans) <= 1 + (form == "merged")
    (interface,) = plans[-1].interfaces
    assert form not in ("concat", "grouped") or len(interface.in_place) == 2


def test_only_the_last_logits_are_computed(decoder):
    two, one = (evaluate(decoder.engine.model.macs, {"tokens": n, "past_length": 1, "capacity": 9}) for n in (2, 1))
    assert one > 16 * VOCABULARY > two - one


def test_greedy_tokens_are_the_likeliest(folder, decoder):
    answer, logits = decoder.generate("Hello", chat=False, max_tokens=30), oracle(folder)
    tokens = list(b"Hello")
    for _ in range(30):
        tokens.append(int(logits(tokens).argmax()))
    assert answer.text and (answer.prompt_tokens + answer.tokens, answer.reason) == (tokens, "length")
    assert answer.prompt_speed > 0 and answer.speed > 0


def test_the_chat_template_is_applied(decoder):
    expected = [*b"[system] {{ 1 }}", END, *"\n[user] é".encode(), END, *b"\n[assistant]"]
    messages = [{"role": "system", "content": "{{ 1 }}"}, {"role": "user", "content": "é"}]
    assert decoder.generate("é", system="{{ 1 }}").prompt_tokens == decoder.generate(messages).prompt_tokens == expected


def test_an_answer_ends_at_a_stop_token_or_with_the_context(folder, decoder, tmp_path):
    whole = decoder.generate([1, 2, 3], max_tokens=20)
    assert whole.text
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [whole.tokens[9], 999]}))
    short = strop.generate(tmp_path, [1, 2, 3], threads=1)
    list(short)
    assert (short.tokens, short.reason) == (whole.tokens[: whole.tokens.index(whole.tokens[9])], "stop")
    late = decoder.generate([7] * (CONTEXT - 2), max_tokens=None)
    list(late)
    assert (len(late.tokens), late.reason) == (3, "context")


def test_a_seed_repeats_an_answer(decoder):
    texts = [decoder.generate("a", top_k=40, top_p=0.9, seed=seed, max_tokens=20).text for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("prompt", "options", "problem"),
    [
        ("x" * (CONTEXT + 1), {"chat": False}, f"{CONTEXT + 1} tokens, but the model's context is {CONTEXT}"),
        ("", {"chat": False}, "no tokens"),
        ("\udc80", {}, "Unicode"),
        ([3, VOCABULARY], {}, "token 258"),
        (["hello"], {}, "a prompt is"),
        ([{"role": "tool", "content": ""}], {}, "no tools"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"stop": 13}, "stop"),
        ("a", {"min_p": "0.1"}, "min_p"),
        ("a", {"logit_bias": {VOCABULARY: 1}}, "logit_bias: token 258"),
        ("a", {"beams": 2, "top_k": 5}, "beams"),
        ("a", {"schema": {"type": "nothing"}}, "schema cannot be followed"),
        ("a", {"tools": "all"}, "tools"),
        ("many words " * 100_000, {}, f"too many: the model's context is {CONTEXT}"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_prompt_is_refused(prompt, options, problem, decoder):
    with pytest.raises(strop.InputError, match=problem):
        decoder.generate(prompt, **options)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("model.onnx", None, "no .onnx file"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json"),
        ("config.json", "[", "config.json: not JSON"),
        ("config.json", '{"model_type": "whisper"}', "strop transcribe"),
        ("generation_config.json", '{"suppress_tokens": [999]}', "suppress_tokens"),
        ("genai_config.json", '{"model": {"decoder": {"filename": "../model.onnx"}}}', "outside"),
        ("chat_template.jinja", "{{ messages.__class__.__mro__ }}", "template failed.*unsafe"),
    ],
)
def test_a_bad_folder_is_refused(name, content, problem, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_text(content)
    with pytest.raises(strop.ModelError, match=problem):
        strop.generate(tmp_path, "a")


def test_precision_reaches_the_model(folder):
    assert strop.Decoder(folder, precision=16).engine.model.options.settings.precision == 16
    assert "precision must be" in command("generate", folder, "Hi", "--precision", "7").err


def test_the_command_checks_its_options_before_the_folder():
    assert "top_p must" in command("generate", "missing", "Hello", "--top-p", 90).err


def test_the_command(folder, decoder):
    expected = decoder.generate("Hi", max_tokens=9, top_k=5, seed=3)
    arguments = ["generate", folder, "Hi", "--max-tokens", "9", "--top-k", "5", "--seed", "3"]
    printed = json.loads(command(*arguments, "--json").out)
    assert (printed["text"], printed["tokens"]) == (expected.text, expected.tokens)
    outcome = command(*arguments)
    assert outcome.status == 0 and "\x1b" not in outcome.out and "answer: 9 tokens" in outcome.err
    assert command("generate", folder, "x" * 999).status == 2


@pytest.mark.parametrize("form", ["concat", "grouped"])
def test_weights_that_fit_float16_are_stored_so(form, tmp_path):
    model = onnx.load(write_decoder(tmp_path, form) / "model.onnx")
    del model.graph.initializer[[each.name for each in model.graph.initializer].index("bias")]
    head = next(each for each in model.graph.initializer if each.name == "head")
    head.CopyFrom(numpy_helper.from_array(floats(16, 4096).astype(np.float16).astype(np.float32), "head"))
    model.graph.initializer.append(numpy_helper.from_array(floats(4096), "bias"))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 4096
    onnx.save(model, tmp_path / "model.onnx")
    decoder, wanted = strop.Decoder(tmp_path), oracle(tmp_path)([1, 2, 3])
    np.testing.assert_allclose(decoder.context().extend([1, 2, 3]), wanted, rtol=0, atol=1e-4 * np.ptp(wanted))
    prepared, _ = prepare(decompose(decoder.engine.model.graph).graph, find_target("avx2"))
    assert [x.dtype for x in prepared.values() if x.data is not None and x.data.size >= 16 * 4096] == [np.float16]
