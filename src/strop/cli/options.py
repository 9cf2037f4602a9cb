"""The arguments and options that commands share. Annotations here are read at run time, so they are not postponed."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Option

from strop.errors import InputError
from strop.files import check_destination

if TYPE_CHECKING:
    from strop.tools.inputs import InputReader


def destination(*names: str, help: str) -> Any:
    """An option that names a file to write. A bad place is an error before the work starts."""

    def check(path: Path | None) -> Path | None:
        if path:
            check_destination(path)
        return path

    return Option(*names, metavar="FILE", help=help, callback=check)


ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A TFLite, Circle, ONNX or TOSA file.")]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="Threads to use. Default: every core available.")]
Rounding = Annotated[str | None, Option(metavar="fast|reference|micro", help="Integer rounding. Default: fast.")]
Precision = Annotated[
    int | None, Option(metavar="32|16|8", help="The bits in which large float products may be multiplied. Default: 32.")
]
Target = Annotated[
    str | None,
    Option(
        metavar="NAME", help="The instruction set, such as avx2, or neon and neondot for 64-bit Arm. Default: host."
    ),
]
Device = Annotated[
    str | None, Option(metavar="NAME", help="native (the default), reference, prepared, or a registered device.")
]
Shapes = Annotated[list[str] | None, Option("--shape", metavar="NAME=1,3,224,224", help="Fix an input's shape.")]
Pins = Annotated[
    list[str] | None,
    Option("--pin", metavar="NAME=DEVICE", help="Send a node, or every node of an operator, to a device."),
]
Force = Annotated[
    list[str] | None, Option(metavar="NAME", help="Use this method or candidate wherever it can be used.")
]
Skip = Annotated[list[str] | None, Option(metavar="NAME", help="Leave out this pass, method or candidate.")]
SkipPadding = Annotated[bool, Option("--skip-padding", help="Give zeros, for no work, at masked tokens.")]
NoCache = Annotated[bool, Option("--no-cache", help="Neither read nor write the cache.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Html = Annotated[Path | None, destination(help="Write a self-contained report.")]

Inputs = Annotated[
    list[Path] | None,
    Option("--input", "-i", metavar="FILE", help="A file for each input, or one .npz for all. Default: seeded noise."),
]
Seed = Annotated[int, Option(min=0, metavar="N", help="The seed for inputs that are not given.")]
Mean = Annotated[str | None, Option(metavar="X|R,G,B", help="Subtract this from an image's pixels (0 to 255).")]
Std = Annotated[str | None, Option(metavar="X|R,G,B", help="Then divide them by this.")]
SampleRate = Annotated[
    int | None, Option(min=1000, max=768000, metavar="HZ", help="Resample WAV files to this. Default: 16000.")
]


def load_options(
    threads: Threads = None,
    rounding: Rounding = None,
    precision: Precision = None,
    target: Target = None,
    device: Device = None,
    shapes: Shapes = None,
    pins: Pins = None,
    force: Force = None,
    skip: Skip = None,
    skip_padding: SkipPadding = False,
    no_cache: NoCache = False,
) -> dict[str, Any]:
    """The keyword arguments for `strop.load`, leaving out what the user did."""
    options = {"threads": threads, "rounding": rounding, "precision": precision, "target": target, "device": device}
    settings = {
        "force": force,
        "skip": skip,
        "skip_padding": skip_padding or None,
        "cache": False if no_cache else None,
    }
    tables = {"shapes": dict(map(parse_shape, shapes or ())), "pin": dict(map(_pin, pins or ()))}
    return {name: option for name, option in (options | settings | tables).items() if option not in (None, [], {})}


def input_reader(mean: Mean = None, std: Std = None, sample_rate: SampleRate = None) -> "InputReader":
    from strop.tools.images import Scaling
    from strop.tools.inputs import InputReader

    try:
        scaling = Scaling(*([float(number) for number in text.split(",")] for text in (mean or "0", std or "1")))
    except ValueError as error:
        raise InputError(f"--mean and --std take a number, or one for each channel, with commas: {error}") from error
    return InputReader(scaling if mean or std else None, sample_rate)


# Groups: a command's parameter of such a type stands for the function's options, and gets its result.
LoadOptions = Annotated[dict[str, Any], load_options]
Reader = Annotated["InputReader", input_reader]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as Typer needs it, with each group spelled out as options."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if any(map(inspect.isfunction, get_args(parameter.annotation))):
            groups[name] = get_args(parameter.annotation)[1]
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    def call(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{option: given.pop(option) for option in inspect.signature(group).parameters})
        command(**given)

    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    vars(call).update(__signature__=signature)
    call.__doc__ = command.__doc__
    return call


def parse_shape(text: str) -> tuple[str, list[int]]:
    name, equals, dims = text.rpartition("=")
    sizes = dims.strip("[]() ").replace("x", " ").replace(",", " ").split()
    if not equals or not all(size.isdecimal() and len(size) < 20 for size in sizes):
        raise InputError(f"--shape takes an input's name and its sizes, as in image=1,3,224,224; got {text!r}")
    return name, list(map(int, sizes))


def _pin(text: str) -> tuple[str, str]:
    name, _, device = text.rpartition("=")
    if not name or not device:
        raise InputError(f"--pin takes a node's name or an operator, and a device, as in conv1=reference; got {text!r}")
    return name, device
