"""Templates, tokenizers, penalties and beams, against transformers and llama.cpp.

STROP_LLAMA_CPP may name the `models` folder of llama.cpp's source, whose vocabularies and templates are then added.
"""

import json
import os
import random
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import llama_cpp
import numpy as np
import pytest
import sentencepiece
import tiny_models
import torch
import transformers
from huggingface_hub import hf_hub_download

import strop
from strop.generation.folder import DecoderFolder
from strop.generation.sampling import Sampler, Sampling
from strop.generation.text.from_folder import read_tokenizer
from strop.generation.text.from_gguf import GgufTokenizer
from strop.generation.text.splitting import SCHEMES
from strop.generation.text.template import render

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXTRAS = Path(os.environ.get("STROP_LLAMA_CPP", "missing"))

TOOL = {"name": "weather", "description": "<Météo> & more", "parameters": {"type": "object", "required": ["city"]}}
TOOL["parameters"]["properties"] = {"city": {"type": "string", "description": "A city"}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
USER, SYSTEM = {"role": "user", "content": " Hi {{ 1 }} é\n"}, {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHello"}
CALLING = [{"role": "assistant", "content": "", "tool_calls": [CALL]}]
CALLING += [{"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": "Rain"}]
CONVERSATIONS = [
    ([USER], {}),
    ([SYSTEM, USER, ANSWER, USER], {"enable_thinking": False}),
    ([USER, *CALLING], {"tools": [{"type": "function", "function": TOOL}]}),
    ([USER], {"documents": [{"title": "a", "text": "b"}], "date_string": "1 May", "add_generation_prompt": False}),
]
NAMES = "tools documents bos_token eos_token unk_token pad_token sep_token additional_special_tokens add_bos_token"
EVERYTHING = "".join(
    f"{name}={{{{ {name} }}}}/{{{{ {name} is defined }}}} " for name in [*NAMES.split(), "image_token"]
)
TEMPLATES = {
    "variables": EVERYTHING + "{{ enable_thinking }} {{ add_generation_prompt }} {{ strftime_now('%Y%z') }}",
    "json": "{{ tools | tojson }}{{ messages | tojson(indent=2, sort_keys=true) }}{{ messages | tojson(true) }}",
    "blocks": "{% for m in messages %}\n  {% if loop.index > 3 %}{% break %}{% endif %}\n"
    "  {%- generation %}\n{% set seen = 1 %}{{ m.content | trim }}{% endgeneration %}\n{{ seen }}{% endfor %}\n",
    "quoted": "{{ '{% generation %}' }}{% raw %}{% endgeneration %}{% endraw %}\r\n",
    "refusing": "{% if messages | length > 1 %}{{ raise_exception('one only') }}{% endif %}ok",
}
TEMPLATES |= {path.stem: path.read_text() for path in sorted(EXTRAS.glob("templates/*.jinja"))}
ADDED = {"96": {"content": "<added>", "special": False, "rstrip": True, "normalized": False}}
NAMED = [{"name": "default", "template": "D" + EVERYTHING}, {"name": "tool_use", "template": "T"}]
FOLDERS = {
    "nulls": {"tokenizer_config.json": {"bos_token": None, "eos_token": "w1", "add_bos_token": True}},
    "map": {
        "tokenizer_config.json": {"bos_token": "w1"},
        "special_tokens_map.json": {"bos_token": {"content": "<s>"}, "additional_special_tokens": ["</s>"]},
    },
    "map-ignored": {
        "tokenizer_config.json": {"bos_token": "<s>", "added_tokens_decoder": ADDED},
        "special_tokens_map.json": {"bos_token": "w2", "pad_token": "w3"},
    },
    "extra": {"tokenizer_config.json": {"extra_special_tokens": {"image_token": "w5"}}},
    "llama": {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizerFast", "add_eos_token": True}},
    "named": {"tokenizer_config.json": {"chat_template": NAMED}},
    "files": {"chat_template.jinja": "F" + EVERYTHING, "additional_chat_templates/tool_use.jinja": "T"},
}


def both_tokenizers(folder, files):
    tiny_models.tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": EVERYTHING}
    for name, content in (files | {"tokenizer_config.json": settings | files.get("tokenizer_config.json", {})}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return read_tokenizer(DecoderFolder(folder)), transformers.AutoTokenizer.from_pretrained(folder)


def check_conversations(ours, theirs):
    for messages, arguments in CONVERSATIONS:
        try:
            wanted = theirs.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True} | arguments)
        except Exception:
            with pytest.raises(strop.StropError):
                render(ours, messages, arguments)
        else:
            assert render(ours, messages, arguments) == wanted


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_render_as_in_transformers(name, tmp_path):
    settings = {"bos_token": "<s>", "eos_token": "</s>"}
    check_conversations(
        *both_tokenizers(tmp_path, {"chat_template.jinja": TEMPLATES[name], "tokenizer_config.json": settings})
    )


@pytest.mark.parametrize("name", FOLDERS)
def test_token_files_are_read_as_in_transformers(name, tmp_path):
    ours, theirs = both_tokenizers(tmp_path, FOLDERS[name])
    check_conversations(ours, theirs)
    text = "w7 <added> w8</s>w9"
    assert ours.encode(text) == theirs.encode(text)


def texts(added):
    bits = [
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "'s",
        "'LL",
        "Hello",
        "camelCase",
        "1234567",
        "3.14",
        "é",
        "e\u0301",
        "ß",
        "?!",
    ]
    bits += [
        "中文",
        "한국어",
        "Ünï",
        "😀",
        "👨‍👩‍👧",
        "\xa0",
        "\u2581",
        "$+<=>`",
        "/",
        "٣٤",
        "Привет",
        "\x04",
        *added[:6],
        *added[-3:],
    ]
    chooser = random.Random(0)
    return ["", topics["types"][:6000], *["".join(chooser.choices(bits, k=chooser.randint(1, 12))) for _ in range(300)]]


def check_gguf(path, fields):
    ours, theirs = GgufTokenizer(fields), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    names, kinds = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    for text in texts([name for name, kind in zip(names, kinds) if kind in (3, 4)]):
        assert ours.encode(text) == theirs.tokenize(text.encode(), special=True), text
    tokens = ours.encode(" Hello, wörld 😀\n", framed=False)
    assert b"".join(ours.token_bytes(token) for token in tokens) == theirs._model.detokenize(tokens)


def check_vocabulary(path, **fields):
    fields = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in fields.items():
        kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    check_gguf(path, fields)


@pytest.mark.parametrize("scheme", {scheme: name for name, scheme in SCHEMES.items()}.values())
def test_byte_level_gguf_vocabularies_tokenise_as_in_llama_cpp(scheme, tmp_path):
    definition = json.loads(Path(hf_hub_download(SMOLLM2, "tokenizer.json")).read_text())
    tokens, added = list(definition["model"]["vocab"])[:12000], len(definition["added_tokens"])
    known = set(tokens)
    merges = [merge for merge in definition["model"]["merges"] if merge.replace(" ", "") in known]
    kinds = [3] * (added - 1) + [4] + [1] * (len(tokens) - added)
    fields = {"tokens": tokens, "token_type": kinds, "merges": merges, "bos_token_id": 1, "eos_token_id": 2}
    check_vocabulary(tmp_path / "a.gguf", model="gpt2", pre=scheme, **fields)


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_gguf_vocabularies_tokenise_as_in_llama_cpp(adds_space, tmp_path):
    pieces = json.loads(Path(hf_hub_download("google-t5/t5-small", "tokenizer.json")).read_text())["model"]["vocab"]
    pieces = dict(pieces[3:12000]) | {"\u2581" * count: -20.0 for count in (2, 3, 4)}
    tokens = ["<unk>", "<s>", "</s>", "<user>", *[f"<0x{byte:02X}>" for byte in range(256)], *pieces]
    kinds, scores = [2, 3, 3, 4] + [6] * 256 + [1] * len(pieces), [0.0] * 260 + list(pieces.values())
    fields = {"tokens": tokens, "token_type": kinds, "scores": scores, "add_space_prefix": adds_space}
    check_vocabulary(tmp_path / "a.gguf", model="llama", **fields)
    for path in sorted(EXTRAS.glob("ggml-vocab-*.gguf")) if adds_space else ():
        if path.stem.removeprefix("ggml-vocab-") in ("llama-spm", "llama-bpe", "phi-3", "qwen2", "deepseek-coder"):
            check_gguf(path, {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()})


@pytest.mark.parametrize("seed", range(20))
def test_the_same_tokens_may_be_drawn_with_the_same_weights(seed):
    rng = np.random.default_rng(seed)
    logits, seen = np.float32(rng.standard_normal(500) * 3), rng.integers(500, size=200).tolist()
    options = {"repetition_penalty": 1.3, "temperature": 0.7, "top_k": 100, "top_p": 0.95, "min_p": 0.02}
    stages = [
        "RepetitionPenaltyLogitsProcessor",
        *[f"{name}LogitsWarper" for name in ("Temperature", "TopK", "TopP", "MinP")],
    ]
    wanted = torch.tensor(logits)[None]
    kept = [(name, stage) for name, stage in zip(options, stages) if name == "temperature" or rng.random() < 0.6]
    for name, stage in kept:
        wanted = getattr(transformers, stage)(options[name])(torch.tensor([seen]), wanted)
    sampler = Sampler(Sampling(**{name: options[name] for name, _ in kept}), seen[:150])
    sampler.adjust(logits, seen[150:])
    tokens, weights = sampler._candidates(logits, logits.max())
    np.testing.assert_allclose(np.bincount(tokens, weights / weights.sum(), 500), wanted.softmax(-1)[0], atol=1e-6)


RULES = [
    {},
    {
        "bad_words_ids": [[2], *[[i] for i in range(20, 60)], *[[i, i] for i in range(60, 96)]],
        "renormalize_logits": True,
    },
    {"length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2, "min_length": 12},
    {"length_penalty": 0.0, "suppress_tokens": list(range(20, 50)), "begin_suppress_tokens": list(range(50, 90))},
    {"early_stopping": "never", "forced_bos_token_id": 7, "forced_eos_token_id": 2, "min_new_tokens": 3},
]


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_beams_and_rules_give_the_tokens_and_scores_of_transformers(name, rules, tmp_path):
    model, ends = tiny_models.made(name), [2, 11, 12, 13]
    model.generation_config.update(eos_token_id=ends, num_beams=2, **rules)
    model.save_pretrained(tmp_path)
    tiny_models.tokenizer().save_pretrained(tmp_path)
    decoder, rng = strop.Decoder(tmp_path, threads=1), np.random.default_rng(0)
    for beams, length, penalty in [(1, 5, 1.0), (1, 1, 1.2), (2, 1, 1.0), (3, 9, 1.0), (5, 4, 1.2), (8, 30, 1.0)]:
        prompt = rng.integers(14, len(tiny_models.WORDS), length).tolist()
        options = {"max_new_tokens": 20, "num_beams": beams, "repetition_penalty": penalty}
        theirs = model.generate(torch.tensor([prompt]), output_scores=True, return_dict_in_generate=True, **options)
        wanted = theirs.sequences[0, 1 if name == "t5" else length :].tolist()
        answer = decoder.generate(prompt, max_tokens=20, beams=beams, repetition_penalty=penalty)
        list(answer)
        assert (answer.tokens, answer.reason) == ((wanted[:-1], "stop") if wanted[-1] in ends else (wanted, "length"))
        assert beams == 1 or answer.score == pytest.approx(theirs.sequences_scores.item(), rel=1e-4, abs=1e-5)


def test_marian_translates_as_in_transformers(tmp_path):
    sentences = [line for line in topics["types"].splitlines() if line.strip()]
    with open(cutter := tmp_path / "cutter.spm", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences), model_writer=file, vocab_size=200, num_threads=1
        )
    pieces = sentencepiece.SentencePieceProcessor(str(cutter)).id_to_piece(list(range(199, 10, -1)))
    numbers = {piece: i for i, piece in enumerate(["</s>", "<unk>", ">>de<<", *pieces, "<pad>"])}
    (tmp_path / "numbers.json").write_text(json.dumps(numbers))
    tokenizer, pad = (
        transformers.MarianTokenizer(str(cutter), str(cutter), str(tmp_path / "numbers.json")),
        len(numbers) - 1,
    )
    sizes = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 64))
    }
    sizes |= {
        "d_model": 128,
        "init_std": 0.3,
        "pad_token_id": pad,
        "decoder_start_token_id": pad,
        "bad_words_ids": [[pad]],
    }
    torch.manual_seed(0)
    model = transformers.MarianMTModel(transformers.MarianConfig(len(numbers), **sizes)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "marian")
    decoder = strop.Decoder(tmp_path / "marian", threads=1)
    for text, beams in [("The value of an objéct  can change.", 1), (">>de<< Numbers are immutable!", 4)]:
        source = tokenizer(text, return_tensors="pt")
        wanted = model.generate(**source, num_beams=beams, max_new_tokens=12)[0]
        answer = decoder.generate(text, beams=beams, max_tokens=12)
        assert answer.prompt_tokens == source.input_ids[0].tolist()
        assert answer.text.strip() == tokenizer.decode(wanted, skip_special_tokens=True) != ""


def test_a_name_on_the_hub_gives_the_answer_of_transformers():
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    wanted = transformers.pipeline("text-generation", SMOLLM2, dtype=torch.float32)(
        question, max_new_tokens=24, do_sample=False
    )
    assert (
        strop.generate(SMOLLM2, question, max_tokens=24, threads=1).text == wanted[0]["generated_text"][-1]["content"]
    )
