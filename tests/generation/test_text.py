"""Streamed text against the tokenizer's decoding of the whole, stop strings, templates and the chat command."""

import io
import json
import random
import shutil

import pytest
from commands import strop as command
from decoder_folders import scripted

import strop
from strop.generation.text.from_gguf import GgufTokenizer
from strop.generation.text.pieces import Detokenizer
from strop.generation.text.tokenizer import BYTE_OF_LETTER

PIECES = ["\u2581", "a", "b", "é", "\u2581a", "ab", "\u2581\u2581", "\u2581ab"]
SENTENCEPIECE = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", *[f"<0x{byte:02X}>" for byte in range(256)], *PIECES],
    "token_type": [2, 3, 3] + [6] * 256 + [1] * len(PIECES),
    "scores": [0] * 259 + [-9, -9, -9, -9, -2, -1, -3, -4],
}
BYTE_LEVEL = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": ["<s>", *BYTE_OF_LETTER, "Ġa", "Ġä", "ä\xb8"],
    "token_type": [3] + [1] * 259,
    "merges": ["Ġ a", "Ġ ä", "ä \xb8"],
}


def tokenizer_of(fields):
    return GgufTokenizer({f"tokenizer.ggml.{name}": value for name, value in fields.items()})


@pytest.mark.parametrize("fields", [SENTENCEPIECE, BYTE_LEVEL], ids=["sentencepiece", "byte-level"])
def test_pieces_add_up_to_the_whole_decoding(fields):
    tokenizer, chooser = tokenizer_of(fields), random.Random(0)

    def tokens_of(count):
        return tokenizer.encode("".join(chooser.choices(["a", " ", "ab", "é", "中", "😀", "\n", "<s>"], k=count)))

    for _ in range(1000):
        prompt, answer = tokens_of(chooser.randint(0, 4)), tokens_of(8)
        for _ in range(chooser.randint(0, 2)):  # bytes that make no character, and tokens that only pad the vocabulary
            answer[chooser.randrange(len(answer))] = chooser.randrange(len(fields["tokens"]) + 20)
        before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + answer)
        stream = Detokenizer(tokenizer, prompt)
        streamed = "".join(map(stream.add, answer)) + stream.rest()
        if whole.startswith(before):  # else bad bytes have spoilt the prompt's last characters too
            assert streamed == whole[len(before) :]
        assert "\ufffd" in whole or b"".join(map(tokenizer.token_bytes, prompt)).decode().count("中") == before.count(
            "中"
        )


def test_sentencepiece_merges_by_score():
    tokenizer = tokenizer_of(SENTENCEPIECE)
    names = [SENTENCEPIECE["tokens"][token] for token in tokenizer.encode("ab   a</s>ñ")]
    assert " ".join(names).replace("\u2581", "_") == "<s> _ab __ _a </s> _ <0xC3> <0xB1>"


def test_an_unknown_gguf_tokenizer_is_refused_by_name():
    with pytest.raises(strop.ModelError, match="'novel'"):
        tokenizer_of(BYTE_LEVEL | {"pre": "novel"})


@pytest.mark.parametrize(
    ("stop", "expected"), [((), "añ中 ab 😀 abc!"), (["abc", "zz"], "añ中 ab 😀 "), (["!?"], "añ中 ab 😀 abc!")]
)
def test_pieces_are_whole_characters_and_end_before_a_stop_string(stop, expected, decoder):
    pieces = list(scripted(decoder, "añ中 ab 😀 abc!").generate("Hi", stop=stop))
    assert "".join(pieces) == expected and len(pieces) >= 3


def test_arguments_reach_the_template(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ tools | tojson }} {{ enable_thinking }} {{ day }}{{ bos_token }}")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": None}))
    decoder = strop.Decoder(tmp_path, threads=1)
    assert bytes(decoder.generate("a").prompt_tokens) == b"null  "
    answer = decoder.generate("a", tools=[{"é": 1}], enable_thinking=False, template_arguments={"day": 3})
    assert bytes(answer.prompt_tokens).decode() == '[{"é": 1}] False 3'


def test_a_chat_goes_on_after_a_line_that_is_not_text(folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\nHi\n"), "utf-8"))
    outcome = command("chat", folder, "--max-tokens", 3)
    assert outcome.status == 0 and "not valid Unicode" in outcome.err
    assert outcome.out == command("generate", folder, "Hi", "--max-tokens", 3).out


def test_a_chat_keeps_its_history_and_ctrl_c_stops_only_the_answer(folder, monkeypatch):
    asked, generate = [], strop.Decoder.generate

    def interrupted():
        yield "par"
        raise KeyboardInterrupt

    def noting(self, messages, **options):
        asked.append([message["content"] for message in messages])
        return (
            interrupted() if len(asked) == 2 else generate(scripted(strop.Decoder(folder), "ok"), messages, **options)
        )

    monkeypatch.setattr(strop.Decoder, "generate", noting)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"one\\\ntwo\n\nb\n{'x' * 800}\nc\n/clear\nd\n/exit\nunread\n"))
    outcome = command("chat", folder)
    assert (outcome.status, outcome.out) == (0, "ok\npar\nok\nok\n")
    assert asked[3:] == [["one\ntwo", "ok", "b", "par", "c"], ["d"]]
    assert "stopped" in outcome.err and "context" in outcome.err
