"""One way from a product or a convolution to its kernel: each method offers candidates, and the cheapest wins."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module

from strop.codegen.contractions.problem import Candidate, Problem
from strop.codegen.select import conversions
from strop.errors import InputError
from strop.ir import Value

# Each is a module here with a function `candidates(problem)`. Of two that cost the same, the earlier wins.
METHODS = (
    "depthwise",
    "direct",
    "block-sparse",
    "along-depth",
    "widened",
    "excited",
    "winograd",
    "paired",
    "scaled",
)


@dataclass(frozen=True)
class Choice:
    """The cycles of each candidate for a layer, cheapest first, without those that turned out not to suit it."""

    layer: str
    cycles: dict[str, float]
    chosen: str


def offers(problem: Problem) -> dict[str, Candidate]:
    """By "method/variant", those that are forced first, and then the cheapest."""
    settings = problem.settings
    named = [
        (f"{method}/{candidate.variant}".rstrip("/"), candidate)
        for method in METHODS
        if not settings.skips(method)
        for candidate in import_module(f"{__name__}.{method.replace('-', '_')}").candidates(problem)
    ]
    named.sort(key=lambda pair: (not settings.forces(pair[0]), pair[1].cycles))
    return {name: candidate for name, candidate in named if not settings.skips(name)}


def choose(problem: Problem, layer: str) -> tuple[Value, Choice]:
    left = offers(problem)
    for name, candidate in list(left.items()):
        if (result := candidate.build()) is not None:
            ranked = sorted(left, key=lambda each: left[each].cycles)
            return result, Choice(layer, {each: left[each].cycles for each in ranked}, name)
        del left[name]
    raise InputError(f"with {', '.join(problem.settings.skip)} skipped, no method is left for the layer {layer!r}")
