"""Who may call the server, and how much they may send."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strop.server.errors import ApiError

BODY_SECONDS = 60  # for a whole body to arrive, and for a client to take more of an answer


@dataclass(frozen=True)
class Policy:
    """docs/serving.md has each of these as an option."""

    key: str | None = None
    origins: Sequence[str] = ()  # the sites whose pages may call
    is_local: bool = True  # whether it listens on the loopback address only
    parallel: int = 16  # answers that share a pass
    queue: int = 64  # requests beyond those
    body_bytes: int = 25 << 20
    cache_bytes: int = 8 << 30  # of keys and values, for the answers in progress


class Guard:
    """Refuses a request by its headers where it can, bounds its body, and turns any exception into an error body."""

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app, self._policy = app, policy
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        has_started = False

        async def send_noting(message: Message) -> None:
            nonlocal has_started
            has_started = True
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        self._requests += 1
        try:
            self._check(Headers(scope=scope))
            await self._app(scope, _BoundedBody(receive, self._policy.body_bytes), send_noting)
        except ClientDisconnect:
            pass
        except (Exception, asyncio.CancelledError) as error:
            refusal = ApiError.of(error)
            if not has_started:
                await refusal.response()(scope, receive, send)
        finally:
            self._requests -= 1

    def _check(self, headers: Headers) -> None:
        policy = self._policy
        origin, host = headers.get("origin"), headers.get("host", "localhost")
        is_from_page = origin is not None or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if is_from_page and origin not in policy.origins and "*" not in policy.origins:
            site = f"{origin or 'URL':.200}"
            raise ApiError(403, f"requests from web pages are refused; `--allow-origin {site}` admits a site")
        # A site can point its own name at 127.0.0.1, and so pass for this server in a browser. It cannot know a key.
        if policy.is_local and policy.key is None and not _is_this_machine(host):
            raise ApiError(403, "with no `--key`, this server answers only to localhost or a loopback address")
        if policy.key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), policy.key.encode()):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        if int(headers.get("content-length", 0)) > policy.body_bytes:
            raise _too_large(policy.body_bytes)
        if self._requests > policy.parallel + policy.queue:
            raise ApiError(429, "the server's queue is full; try again", code="rate_limit_exceeded")


class _BoundedBody:
    """An ASGI `receive` that refuses a body which is too large or too slow, whatever length it declared."""

    def __init__(self, receive: Receive, most: int) -> None:
        self._receive, self._most, self._size = receive, most, 0
        self._deadline: float | None = asyncio.get_running_loop().time() + BODY_SECONDS

    async def __call__(self) -> Message:
        try:
            async with asyncio.timeout_at(self._deadline):
                message = await self._receive()
        except TimeoutError:
            raise ApiError(408, f"the request's body did not arrive within {BODY_SECONDS} seconds") from None
        self._size += len(message.get("body", b""))
        if self._size > self._most:
            raise _too_large(self._most)
        if not message.get("more_body"):
            self._deadline = None
        return message


def _too_large(most: int) -> ApiError:
    return ApiError(413, f"the request's body is over the limit of {most} bytes", code="request_too_large")


def _is_this_machine(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return name.lower() == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
