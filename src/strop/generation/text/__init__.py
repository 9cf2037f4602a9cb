"""Between text and tokens: tokenizers, chat templates, and decoding as tokens come."""

from importlib.util import find_spec

from strop.errors import StropError

for _package in ("jinja2", "tokenizers"):
    if find_spec(_package) is None:
        raise StropError(f"text needs {_package}: install strop's `generate` extra, or `transcribe` for speech")


class Text:
    """The class that a `Decoder` pickled by version 0.1 names for its tokenizer; `generation.released` reads it."""
