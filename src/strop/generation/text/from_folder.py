"""The tokenizer of a Hugging Face folder, put together from its files as transformers does."""

from __future__ import annotations

from typing import Any

import tokenizers

from strop.errors import ModelError
from strop.generation.folder import DecoderFolder
from strop.generation.text.marian import MarianTokenizer
from strop.generation.text.tokenizer import Tokenizer, compiled

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# What transformers' classes assume where the files are silent. Those with `add_bos_token` frame a text by that
# setting and by `add_eos_token`, whatever tokenizer.json says.
_END_OF_TEXT = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True},
    "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"}
    | {"add_bos_token": True},
    "GPT2": _END_OF_TEXT,
    "GPTNeoX": _END_OF_TEXT | {"add_bos_token": False},
    "Qwen2": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
}


class FolderTokenizer(Tokenizer):
    """`definition` is the text of tokenizer.json, and `settings` are those of tokenizer_config.json."""

    def __init__(self, definition: str, settings: dict[str, Any], templates: dict[str, str], ends: set[int]) -> None:
        self._arguments = definition, settings, templates, ends
        defaults = CLASS_DEFAULTS.get(str(settings.get("tokenizer_class")).partition("Tokenizer")[0], {})
        settings = defaults | settings
        self.special, self.templates = _special_tokens(settings), templates
        tokenizer = tokenizers.Tokenizer.from_str(definition)
        tokenizer.add_tokens(_added_tokens(settings))
        self.library = compiled(tokenizer)
        self.stop_tokens = ends | set(self._role("eos_token"))
        self._frame = None
        if "add_bos_token" in defaults:
            self._frame = [self._role(role) if settings.get(f"add_{role}") else [] for role in ROLES[:2]]

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderTokenizer, self._arguments

    def _role(self, role: str) -> list[int]:
        """The token that has this role, if there is one."""
        token = self.library.token_to_id(self.special[role]) if role in self.special else None
        return [] if token is None else [token]

    def _encode(self, text: str, framed: bool) -> list[int]:
        ids = self.library.encode(text, add_special_tokens=framed and not self._frame).ids
        tokens = [int(token) for token in ids]
        return self._frame[0] + tokens + self._frame[1] if framed and self._frame else tokens


def read_tokenizer(folder: DecoderFolder) -> Tokenizer:
    if not (folder.path / "tokenizer.json").exists() and (folder.path / "source.spm").is_file():
        return _read_marian(folder)
    if (definition := folder.text("tokenizer.json")) is None:
        raise ModelError(f"{folder.path} has no tokenizer.json; copy it from the original model")
    settings = folder.read("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # an older folder, in which this file has the last word
        settings |= folder.read("special_tokens_map.json")
    templates = templates_of(folder, settings.pop("chat_template", None))
    try:
        return FolderTokenizer(definition, settings, templates, folder.stop_tokens)
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"{folder.path / 'tokenizer.json'}: {error}") from None


def _read_marian(folder: DecoderFolder) -> Tokenizer:
    if folder.read("tokenizer_config.json").get("separate_vocabs"):
        raise ModelError(f"{folder.path}: the setting separate_vocabs is not supported")
    try:
        return MarianTokenizer((folder.path / "source.spm").read_bytes(), folder.read("vocab.json"), folder.stop_tokens)
    except Exception as error:  # the libraries raise no narrower type
        raise ModelError(f"{folder.path}: source.spm and vocab.json cannot be read: {error!r}") from None


def templates_of(folder: DecoderFolder, configured: Any) -> dict[str, str]:
    """The chat templates by name. Files of their own go before those in the settings."""
    extra = sorted(folder.path.glob("additional_chat_templates/*.jinja"))
    names = {"default": "chat_template.jinja"} | {file.stem: f"{file.parent.name}/{file.name}" for file in extra}
    if found := {name: text for name, file in names.items() if (text := folder.text(file)) is not None}:
        return found
    configured = configured or folder.read("chat_template.json").get("chat_template")
    if isinstance(configured, list):
        configured = {each.get("name"): each.get("template") for each in configured if isinstance(each, dict)}
    elif not isinstance(configured, dict):
        configured = {"default": configured}
    return {name: text for name, text in configured.items() if isinstance(text, str)}


def _special_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """The tokens that a template can name. One that is null stays undefined, and so prints as nothing."""
    named = {role: settings.get(role) for role in ROLES}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    special: dict[str, Any] = {role: _content(token) for role, token in named.items() if token}
    if additional := settings.get("additional_special_tokens"):
        special["additional_special_tokens"] = [_content(token) for token in additional]
    return special


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _added_tokens(settings: dict[str, Any]) -> list[Any]:
    """The tokens that the settings add to those of tokenizer.json, in the order of their numbers."""
    entries = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0]))
    return [
        tokenizers.AddedToken(token["content"], **{flag: token[flag] for flag in FLAGS if flag in token})
        for _, token in entries
    ]
