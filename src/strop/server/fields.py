"""A request's fields. Each is taken by the code that honours it, and whatever is left is refused by name."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from strop.server.errors import ApiError

KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


class Fields:
    """`path` names the object within the request. A field that is null counts as absent."""

    def __init__(self, content: Any, path: str = "") -> None:
        if not isinstance(content, Mapping):
            raise ApiError(400, f"{path or 'the body'} must be a JSON object", path or None)
        self._left = {name: value for name, value in content.items() if value is not None}
        self._prefix = f"{path}." if path else ""

    @staticmethod
    def parse(body: bytes) -> Fields:
        try:
            return Fields(json.loads(body))
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        """A field of any of these kinds, or of any kind at all if none is given."""
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if kinds and type(value) not in kinds and not (type(value) is int and float in kinds):
            raise self.error(name, f"must be {' or '.join(KINDS[kind] for kind in kinds)}")
        return value

    def require(self, name: str, *kinds: type) -> Any:
        if name not in self._left:
            raise self.error(name, "is required")
        return self.take(name, *kinds)

    def count(self, name: str, least: int, most: int | None = None, default: int | None = None) -> Any:
        value = self.take(name, int, default=default)
        if value is not None and not least <= value <= (most or value):
            raise self.error(name, f"must be from {least} to {most}" if most else f"must be at least {least}")
        return value

    def choice(self, name: str, *choices: Any) -> Any:
        """One of `choices`, of which the first is the default. With only one, the field is harmless only so."""
        if (value := self.take(name, default=choices[0])) not in choices:
            raise self.error(name, f"is supported only as {' or '.join(map(json.dumps, choices))}")
        return value

    def inner(self, name: str) -> Fields:
        return Fields(self.take(name, default={}), self._prefix + name)

    def finish(self) -> None:
        for name in self._left:
            raise self.error(name[:100], "is not supported", "unsupported_parameter")

    def error(self, name: str, problem: str, code: str | None = None) -> ApiError:
        return ApiError(400, f"{self._prefix}{name} {problem}", self._prefix + name, code)
