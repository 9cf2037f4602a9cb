"""Opens a `Decoder` that version 0.1 pickled."""

from __future__ import annotations

from typing import Any

from strop.generation.exported import ExportedEngine
from strop.generation.opening import OpenModel
from strop.generation.rules import GenerationConfig
from strop.generation.text.from_folder import templates_of
from strop.generation.text.tokenizer import Tokenizer


class _ReleasedTokenizer(Tokenizer):
    """Made of the old `Text`'s attributes. That read its template from the folder only when it first needed it."""

    def __init__(self, text: Any) -> None:
        self.library, self.stop_tokens = text.tokenizer, text.stop_tokens - {None}
        self.special = {role: token for role, token in text.special.items() if isinstance(token, str)}
        template = getattr(text, "template", None)
        settings = text.settings.get("chat_template")
        self.templates = {"default": template} if template else templates_of(text.folder, settings)

    def _encode(self, text: str, framed: bool) -> list[int]:
        return [int(token) for token in self.library.encode(text, add_special_tokens=framed).ids]


def migrate(state: dict[str, Any]) -> OpenModel:
    engine = ExportedEngine(state["model"], state["context_length"])
    return OpenModel(engine, _ReleasedTokenizer(state["_text"]), GenerationConfig())
