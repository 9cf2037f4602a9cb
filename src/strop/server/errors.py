"""Refusals, and their bodies in OpenAI's form."""

from __future__ import annotations

import asyncio
import json
import logging
import traceback
from typing import Any

from starlette.responses import Response

from strop.errors import InputError, StropError


class ApiError(StropError):
    """`param` is the request's field that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: BaseException) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, asyncio.CancelledError):
            return ApiError(503, "the server is stopping")
        if isinstance(error, StropError):
            return ApiError(400 if isinstance(error, InputError) else 500, str(error))
        # An exception's own words may quote a prompt, so only its kind and its place are logged.
        place = "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger("strop").error("%s in a request:\n%s", type(error).__name__, place)
        return ApiError(500, f"the server failed with {type(error).__name__}")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, {"Retry-After": "1"} if self.status == 429 else None)


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a request's own text, which an error may quote, need not be valid Unicode."""
    return Response(json.dumps(content), status, headers, "application/json")
