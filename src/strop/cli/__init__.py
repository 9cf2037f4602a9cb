"""The `strop` command. Each subcommand is the function of that name in the module of that name.

The modules import what they need inside that function, so that `--help` answers at once.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import strop
from strop.cli import console, options

COMMANDS = (
    "run",
    "generate",
    "chat",
    "serve",
    "transcribe",
    "inspect",
    "bench",
    "profile",
    "verify",
    "quantize",
    "compile",
    "warm",
    "cache",
    "opt",
    "kernels",
    "info",
)


def _show_version(asked: bool) -> None:
    if asked:
        console.say(f"strop {strop.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Compile and run TFLite, Circle, ONNX and TOSA models.

    The exit status is 0 if all is well, 1 for a failed check, and 2 for bad usage or input.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    # Rich's help pages and tracebacks take longer to import than everything else here.
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in COMMANDS:
        command = getattr(importlib.import_module(f"strop.cli.{name}"), name)
        app.command(name)(options.with_groups(command))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where: console.complain(f"warning: {message}")
        try:
            app(arguments, prog_name="strop")
        except console.MISTAKES as error:
            for line in f"error: {console.explain(error)}".split("\n"):
                console.complain(line)
            sys.exit(2)
