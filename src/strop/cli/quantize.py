"""`strop quantize`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import strop
from strop.cli import console
from strop.cli import options as o

Data = Annotated[
    Path | None,
    Option(metavar="PATH", help="Samples: a folder of inputs, a .npy or .npz with one in each row, or a .txt file."),
]
MaxError = Annotated[
    float | None, Option(metavar="X", help="The error that each output may have, as a share of its size: 0.05, say.")
]


def quantize(
    path: o.ModelFile,
    output: Annotated[
        Path, o.destination("--output", "-o", help="A .tflite, .circle, .tosa or .mlir file, or .onnx from ONNX.")
    ],
    data: Data = None,
    io: Annotated[str, Option(metavar="float|int8", help="The type of the inputs and outputs.")] = "float",
    full_integer: Annotated[bool, Option("--full-integer", help="Keep no layer in float.")] = False,
    max_error: MaxError = None,
    weights: Annotated[
        int | None, Option(metavar="8|4", help="Quantise only the weights of matrix products, in blocks.")
    ] = None,
    shapes: o.Shapes = None,
    threads: o.Threads = None,
    html: o.Html = None,
    *,
    reader: o.Reader,
    as_json: o.Json = False,
) -> None:
    """Make an int8 model from a float one, and say what was lost."""
    from strop.cli.report.losses import show_losses

    options = o.load_options(shapes=shapes, threads=threads)
    options |= {"io": io, "full_integer": full_integer, "max_error": max_error, "weights": weights}
    try:
        report = strop.quantize(path, output, data, reader=reader, **options)
    except strop.AccuracyError as error:
        show_losses(error.report, f"No model from {path.name} meets --max-error", html, as_json)
        console.complain(f"error: {error}; nothing was written")
        raise Exit(1) from None
    show_losses(report, f"Wrote {output}", html, as_json)
