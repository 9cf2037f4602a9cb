"""The endpoints for completions and chat completions."""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from strop.errors import InputError
from strop.generation import Decoder, Generation
from strop.server.choices import ChatChoice, CompletionChoice, Update
from strop.server.errors import ApiError, json_response
from strop.server.fields import Fields
from strop.server.requests import TextRequest, read_chat, read_completion
from strop.server.scheduler import Job, Scheduler
from strop.server.tool_calls import writes_calls

PREPARING = 2  # requests that are parsed and tokenised at once, each of which may take many times its size
_Started = tuple[TextRequest, list[Generation]]


class Completions:
    """`check_model` refuses a request that names another model than `name`."""

    def __init__(self, decoder: Decoder, scheduler: Scheduler, name: str, check_model: Callable[[Any], None]) -> None:
        self._decoder, self._scheduler, self._name, self._check_model = decoder, scheduler, name, check_model
        self._preparing = asyncio.Semaphore(PREPARING)

    async def complete(self, request: Request) -> Response:
        wanted, answers = await self._prepare(request, read_completion)
        choices = [CompletionChoice(self._decoder.tokenizer) for _ in answers]
        return _Answering(self._scheduler, self._name, wanted, answers, choices)

    async def chat(self, request: Request) -> Response:
        wanted, answers = await self._prepare(request, read_chat)
        choices = [ChatChoice(self._decoder.tokenizer, bool(wanted.options["tools"])) for _ in answers]
        return _Answering(self._scheduler, self._name, wanted, answers, choices)

    async def _prepare(self, request: Request, read: Callable[[Fields], TextRequest]) -> _Started:
        body = b"".join([part async for part in request.stream()])  # `request.body` would keep it to the end
        async with self._preparing:
            return await run_in_threadpool(self._start, body, read)

    def _start(self, body: bytes, read: Callable[[Fields], TextRequest]) -> _Started:
        fields = Fields.parse(body)
        self._check_model(fields.take("model", str))
        wanted = read(fields)
        options, answers = wanted.options, []
        if options.get("tools") and not writes_calls(self._decoder.tokenizer):
            raise fields.error("tools", "is not supported for this model: its calls are not JSON in <tool_call> tags")
        try:
            for prompt in wanted.prompts:
                for i in range(wanted.count):
                    own = options if options["seed"] is None else {**options, "seed": options["seed"] + i}
                    answers.append(self._decoder.generate(prompt, **own))
        except InputError as error:
            raise _refusal(str(error), options, "messages" if read is read_chat else "prompt") from None
        return wanted, answers


def _refusal(message: str, options: dict[str, Any], prompt_field: str) -> ApiError:
    """The decoder's complaint about an option begins with that option's name. Any other is about the prompt."""
    subject = message.split()[0].rstrip(":")
    if subject in options:
        return ApiError(400, message, "response_format" if subject == "schema" else subject)
    return ApiError(400, message, prompt_field, "context_length_exceeded" if "context is" in message else None)


class _Answering(Response):
    """Runs a request's answers while its client stays, and sends them whole or as server-sent events."""

    def __init__(
        self, scheduler: Scheduler, model: str, wanted: TextRequest, answers: list[Generation], choices: Sequence[Any]
    ) -> None:
        self._scheduler, self._wanted, self._answers, self._choices = scheduler, wanted, answers, choices
        self._heading = {"id": f"{choices[0].ID}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._updates(receive)) as updates:
            if self._wanted.streams:
                await self._stream(updates, send)
                return
            ends = sorted([update async for update in updates], key=lambda update: update.choice)
        choices = [choice.whole(update) for choice, update in zip(self._choices, ends)]
        content = {**self._heading, "object": self._choices[0].WHOLE, "choices": choices, "usage": self._usage()}
        await json_response(content)(scope, receive, send)

    async def _stream(self, updates: AsyncIterator[Update], send: Send) -> None:
        async def event(*contents: Any, is_last: bool = False) -> None:
            lines = [f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in contents]
            await send({"type": "http.response.body", "body": "".join(lines).encode(), "more_body": not is_last})
            await asyncio.sleep(0)  # a backlog of updates must not keep the loop from seeing that the client has left

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        heading: dict[str, Any] = {**self._heading, "object": self._choices[0].CHUNK}
        try:
            async for update in updates:
                await event(*[heading | {"choices": [each]} for each in self._choices[update.choice].chunks(update)])
        except (ApiError, asyncio.CancelledError) as error:
            await event(ApiError.of(error).body, is_last=True)
            return
        if self._wanted.streams_usage:
            await event(heading | {"choices": [], "usage": self._usage()})
        await event("[DONE]", is_last=True)

    async def _updates(self, receive: Receive) -> AsyncGenerator[Update, None]:
        """The answers' updates, until all have ended. If it stops sooner, so do they."""
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Update | Exception]()

        def post(item: Update | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(queue.put_nowait, item)

        def cancel(_: Any = None) -> None:
            for job in jobs:
                self._scheduler.cancel(job)
            queue.put_nowait(ClientDisconnect())

        jobs = [Job(answer, _Reporter(i, answer, self._wanted, post)) for i, answer in enumerate(self._answers)]
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only the client's leaving is to come
        leaving.add_done_callback(cancel)
        try:
            for job in jobs:
                self._scheduler.submit(job)
            unfinished = len(jobs)
            while unfinished:
                if isinstance(update := await queue.get(), Exception):
                    raise update
                if update.reason:
                    unfinished -= 1
                yield update
        finally:
            leaving.cancel()
            cancel()

    def _usage(self) -> dict[str, Any]:
        firsts = self._answers[:: self._wanted.count]  # a prompt counts once, however many answers it has
        read = sum(len(answer.prompt_tokens) for answer in firsts)
        written = sum(len(answer.tokens) for answer in self._answers)
        details = {"cached_tokens": sum(answer.reused_tokens for answer in firsts)}
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return {**counts, "prompt_tokens_details": details}


class _Reporter:
    """Turns a job's reports into updates: one for each piece if the request streams, else one at the end."""

    def __init__(self, choice: int, answer: Generation, wanted: TextRequest, post: Callable[[Any], None]) -> None:
        self._choice, self._answer, self._wanted, self._post = choice, answer, wanted, post
        self._pieces: list[str] = []
        self._reported = 0  # log-probabilities

    def __call__(self, piece: str | Exception) -> None:
        if isinstance(piece, Exception):
            self._post(piece)
            return
        answer = self._answer
        self._pieces.append(piece)
        if answer.reason or (piece and self._wanted.streams):
            logprobs = None if self._wanted.options["logprobs"] is None else answer.logprobs[self._reported :]
            self._post(Update(self._choice, "".join(self._pieces), logprobs, answer.reason))
            self._pieces, self._reported = [], len(answer.logprobs)
