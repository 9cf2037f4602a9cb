"""`strop verify`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from strop.cli import console
from strop.cli import options as o
from strop.cli.quantize import Data, MaxError
from strop.errors import InputError


def verify(
    paths: Annotated[list[Path], Argument(metavar="MODEL", help="Models, or .lst files of addeval(Name) lines.")],
    against: Annotated[
        str | None,
        Option(
            metavar="ORACLE",
            help="litert, micro, onnxruntime, reference, FILE.npz, or the float model that MODEL was quantised from. "
            "Default: the format's own runtime.",
        ),
    ] = None,
    calls: Annotated[int, Option(min=1, metavar="N", help="Consecutive calls to compare, with state kept.")] = 1,
    everything: Annotated[bool, Option("--all", help="Take a list's commented-out names too.")] = False,
    junit: Annotated[Path | None, o.destination(help="Write a JUnit XML report.")] = None,
    html: o.Html = None,
    inputs: o.Inputs = None,
    data: Data = None,
    max_error: MaxError = None,
    seed: o.Seed = 0,
    *,
    reader: o.Reader,
    options: o.LoadOptions,
    as_json: o.Json = False,
) -> None:
    """Compare strop with an oracle, or a quantised model with its original, and find the layer that departs."""
    from strop.cli.report import verify_page
    from strop.cli.report.junit import junit_report
    from strop.files import write_whole
    from strop.runtime.model import load
    from strop.tools.verify import Verdict, verify
    from strop.tools.verify.oracles import is_stored
    from strop.tools.verify.value_tests import read_list

    if against and Path(against).suffix and not is_stored(against):
        if len(paths) > 1 or junit or (data and inputs):
            raise InputError(
                "a float model is compared with one quantised model, on --data or --input, without --junit"
            )
        if not (data or inputs):
            warnings.warn("comparing on noise, which says little of a quantised model; give --data", stacklevel=1)
        samples = data or [tuple(reader.read_or_seed(load(against, device="reference"), inputs, seed))]
        _compare(paths[0], Path(against), samples, max_error, reader, options, html, as_json)
        return
    if data or max_error is not None:
        raise InputError("--data and --max-error go with --against FLOAT_MODEL")
    files = inputs or ([Path(str(against))] if is_stored(against) else None)

    def verify_model(path: Path) -> Verdict:
        model = load(path, **options)
        arrays = [reader.read_or_seed(model, files, seed + call) for call in range(calls)]
        return verify(path, arrays, against, all_layers=html is not None, **options)

    checks: list[tuple[Path, Callable[[], Verdict]]] = []
    for path in paths:
        if path.suffix.lower() in (".lst", ".txt"):
            checks += [(test.path, partial(test.run, **options)) for test in read_list(path, everything)]
        else:
            checks.append((path, partial(verify_model, path)))
    verdicts = []
    for path, check in console.track("Verifying", checks, len(checks)):
        try:
            verdict = check()
        except console.MISTAKES as error:
            verdict = Verdict(str(path), False, console.explain(error), unusable=True)
        verdicts.append(verdict)
        if not as_json:
            console.say(f"{verdict.status:5} {verdict.name}: {verdict.message}")
    passed = sum(verdict.passed for verdict in verdicts)
    if as_json:
        console.say_json({"passed": passed, "total": len(verdicts), "results": list(map(asdict, verdicts))})
    elif len(verdicts) > 1:
        console.say(f"{passed} of {len(verdicts)} passed")
    if junit:
        write_whole(junit, junit_report(verdicts))
    if html:
        write_whole(html, verify_page(verdicts))
    raise Exit(2 if any(verdict.unusable for verdict in verdicts) else int(passed < len(verdicts)))


def _compare(
    path: Path,
    original: Path,
    samples: Any,
    max_error: float | None,
    reader: o.Reader,
    options: o.LoadOptions,
    html: Path | None,
    as_json: bool,
) -> None:
    from strop.cli.report.losses import show_losses
    from strop.tools.quantize import compare

    report = compare(path, original, samples, reader, **options)
    show_losses(report, f"{path.name} against {original.name}", html, as_json)
    if max_error is not None and not report.error <= max_error:
        console.complain(f"error: the worst output's error is {report.error:.3g}, which is over {max_error:g}")
        raise Exit(1)
