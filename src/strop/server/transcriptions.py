"""The endpoints for audio. Recordings take turns, and none reaches the disk."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response

from strop.server.errors import ApiError, json_response
from strop.server.fields import Fields
from strop.speech import Transcriber
from strop.speech.transcript import FORMATS, described


class _FormInMemory(MultiPartParser):
    spool_max_size = sys.maxsize  # the guard bounds the body


class Transcriptions:
    """`check_model` refuses a request that names another model."""

    def __init__(self, transcriber: Transcriber, check_model: Callable[[Any], None]) -> None:
        self._transcriber, self._check_model, self._turn = transcriber, check_model, asyncio.Lock()

    async def transcribe(self, request: Request) -> Response:
        return await self._answer(request, translate=False)

    async def translate(self, request: Request) -> Response:
        return await self._answer(request, translate=True)

    async def _answer(self, request: Request, translate: bool) -> Response:
        fields = await _read_form(request)
        self._check_model(fields.take("model", str))
        if not isinstance(upload := fields.require("file"), UploadFile):
            raise fields.error("file", "must be a file")
        format = fields.choice("response_format", "json", "verbose_json", *FORMATS)
        beams = fields.choice("beams", *map(str, range(1, 17)))
        options = {"language": fields.take("language", str), "prompt": fields.take("prompt", str), "beams": int(beams)}
        fields.choice("temperature", "0", "0.0")
        fields.choice("stream", "false")
        fields.choice("timestamp_granularities[]", "segment")
        fields.finish()

        def stop_if_left(done: float, total: float | None) -> None:
            if leaving.done():
                raise ClientDisconnect

        def respond() -> Response:
            result = self._transcriber.transcribe(upload.file, translate=translate, progress=stop_if_left, **options)
            if format in FORMATS:
                return PlainTextResponse("".join(FORMATS[format](result)))
            return json_response({"text": result.text} if format == "json" else described(result))

        leaving = asyncio.ensure_future(request.receive())  # the body has been read, so only that is to come
        turn = asyncio.ensure_future(self._turn.acquire())
        try:
            await asyncio.wait([leaving, turn], return_when=asyncio.FIRST_COMPLETED)
            stop_if_left(0, None)
            return await run_in_threadpool(respond)
        finally:
            leaving.cancel()
            if not turn.cancel():
                self._turn.release()


async def _read_form(request: Request) -> Fields:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "the body must be multipart/form-data, with the recording as its file")
    try:
        form = await _FormInMemory(request.headers, request.stream(), max_files=1, max_fields=32).parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(400, f"the form cannot be read: {error}") from None
    content: dict[str, Any] = {}
    for name, value in form.multi_items():  # a field that is repeated is a list, which no option accepts
        content[name] = [content[name], value] if name in content else value
    return Fields(content)
