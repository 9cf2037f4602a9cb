"""The application that serves one model, and the server that runs it."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from strop.generation import Decoder
from strop.server.completions import Completions
from strop.server.errors import ApiError, json_response
from strop.server.guards import Guard, Policy
from strop.server.scheduler import Scheduler
from strop.server.transcriptions import Transcriptions

SPARE_CONNECTIONS = 512  # idle ones, beyond those of the requests that the policy admits


class _Models:
    """The one model, which is listed by the first of its `names` and answers to any."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._entry = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "strop"}

    def check(self, name: str | None) -> None:
        if name and name not in self._names:
            message = f"the model {name!r:.100} is not served here, only {self._names[0]!r}"
            raise ApiError(404, message, "model", "model_not_found")

    async def list(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._entry]})

    async def describe(self, request: Request) -> Response:
        self.check(request.path_params["name"])
        return json_response(self._entry)


def application(model: Any, names: Sequence[str], policy: Policy) -> Starlette:
    """`model` is a `Decoder` or a `Transcriber`."""
    models, closing = _Models(names), contextlib.ExitStack()
    routes = [Route("/v1/models", models.list), Route("/v1/models/{name:path}", models.describe)]
    if isinstance(model, Decoder):
        scheduler = Scheduler(model.engine, policy.parallel, policy.cache_bytes)
        closing.callback(scheduler.close)
        completions = Completions(model, scheduler, names[0], models.check)
        routes.append(Route("/v1/completions", completions.complete, methods=["POST"]))
        routes.append(Route("/v1/chat/completions", completions.chat, methods=["POST"]))
    else:
        audio = Transcriptions(model, models.check)
        routes.append(Route("/v1/audio/transcriptions", audio.transcribe, methods=["POST"]))
        routes.append(Route("/v1/audio/translations", audio.translate, methods=["POST"]))

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        with closing:
            yield

    middleware = [Middleware(Guard, policy)]
    if policy.origins:
        middleware.insert(0, Middleware(CORSMiddleware, policy.origins, ["GET", "POST"], ["*"]))
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers={HTTPException: _refuse}, lifespan=lifespan
    )


async def _refuse(request: Request, error: Any) -> Response:
    """A client whose base URL is wrong, or that wants another kind of model, learns what there is."""
    offered = ", ".join(f"{min(route.methods)} {route.path_format}" for route in request.app.routes)
    message = f"{request.method} {request.scope['path']:.100} is not served here, only {offered}"
    return ApiError(error.status_code, message).response()


def listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # Otherwise each token would wait for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def server_for(app: Starlette, policy: Policy) -> uvicorn.Server:
    """A server that logs no request. Its `run` takes the sockets to serve."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        ws="none",
        proxy_headers=False,
        limit_concurrency=policy.parallel + policy.queue + SPARE_CONNECTIONS,
        timeout_graceful_shutdown=2,
    )
    return uvicorn.Server(config)
