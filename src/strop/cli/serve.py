"""`strop serve`."""

from __future__ import annotations

import contextlib
import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from strop.cli import console, language
from strop.errors import InputError


def serve(
    model: language.Model,
    *,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen; 0.0.0.0 is every network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="The port; 0 takes a free one.")] = 8000,
    name: Annotated[str | None, Option(metavar="TEXT", help="The model's name in requests. Default: its own.")] = None,
    key: Annotated[
        str | None, Option(metavar="TEXT", envvar="STROP_API_KEY", help="An API key that requests must bring.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose pages may call the server; repeat it.")
    ] = None,
    parallel: Annotated[int, Option(min=1, metavar="N", help="The most answers that share a pass.")] = 16,
    queue: Annotated[int, Option(min=0, metavar="N", help="The most requests that wait beyond those.")] = 64,
    max_body: Annotated[int, Option(min=1, metavar="MB", help="The largest request.")] = 25,
    max_cache: Annotated[int, Option(min=1, metavar="MB", help="Memory for answers in progress.")] = 8192,
    loading: language.ModelOptions,
) -> None:
    """Serve a language or speech model by OpenAI's protocol. No prompt is logged or stored."""
    from strop.server.app import application, listen, server_for
    from strop.server.guards import Policy

    if key == "":
        raise InputError("--key is empty; leave it out to serve with no key")
    with listen(host, port) as listener:  # first, so that a port in use is refused before the model compiles
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        origins = [origin.rstrip("/") for origin in allow_origin or ()]
        policy = Policy(key, origins, is_local, parallel, queue, max_body << 20, max_cache << 20)
        names = [name] if name else [Path(os.path.abspath(model)).name if os.path.exists(model) else model, model]
        app = application(_open(model, loading), names, policy)
        if not is_local and key is None:
            console.complain("warning: anyone who can reach this address can use the model; --key restricts that")
        console.complain(f"Serving {names[0]} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        with contextlib.suppress(KeyboardInterrupt):
            server_for(app, policy).run([listener])


def _open(model: str, loading: dict[str, Any]) -> Any:
    from strop.generation import Decoder
    from strop.generation.folder import is_speech_model
    from strop.generation.hub import locate
    from strop.speech import Transcriber

    if is_speech_model(path := locate(model)):
        return Transcriber(path, **loading)
    decoder = Decoder(path, **loading)
    decoder.generate([0, 0], max_tokens=2).text  # noqa: B018  # some exports compile at their first prompt and step
    return decoder
