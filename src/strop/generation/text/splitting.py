"""How byte-level tokenizers cut a text into words. A GGUF file holds only the name of its scheme."""

from __future__ import annotations

from typing import NamedTuple


class Scheme(NamedTuple):
    """Each of the `patterns` cuts the words that the one before it left."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make
    begins_with_bos: bool = False  # unless the file says otherwise


_SUFFIX = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _gpt4(number: str) -> str:
    return "|".join([_SUFFIX, _LEAD + r"\p{L}+", number, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _by_case(number: str, suffix: str) -> str:
    """Words that also end where a capital follows a small letter. llama.cpp tells the case of ASCII letters only."""
    upper, lower = r"(?:(?=[\p{L}\p{M}])[^a-z])", r"(?:(?=[\p{L}\p{M}])[^A-Z])"
    words = [f"{_LEAD}{upper}*{lower}+{suffix}", f"{_LEAD}{upper}+{lower}*{suffix}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_NAMES = {
    "default": Scheme((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo": Scheme((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": Scheme((r"\p{N}", _GPT2)),
    "falcon": Scheme((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": Scheme((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "llama3 llama-v3 llama-bpe falcon3": Scheme((_gpt4(r"\p{N}{1,3}"),), True, True),
    "dbrx smaug-bpe": Scheme((_gpt4(r"\p{N}{1,3}"),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": Scheme((_gpt4(r"\p{N}"),)),
    "tekken pixtral": Scheme((_by_case(r"\p{N}", ""),), True, True),
    "gpt-4o llama4": Scheme((_by_case(r"\p{N}{1,3}", f"{_SUFFIX}?"),)),
}
SCHEMES = {name: scheme for names, scheme in _NAMES.items() for name in names.split()}
