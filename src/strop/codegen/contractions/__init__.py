"""One way from a product or a convolution to its kernel: each method offers candidates, and the cheapest wins."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from strop.codegen import conversions
from strop.codegen.contractions import block_sparse, depthwise, direct, excited, few_channels, paired, scaled, winograd
from strop.codegen.contractions.problem import Candidate, Problem
from strop.errors import InputError
from strop.ir import Value

# Of two candidates that cost the same, the earlier wins.
METHODS: dict[str, Callable[[Problem], Iterable[Candidate]]] = {
    "depthwise": depthwise.candidates,
    "direct": direct.candidates,
    "block-sparse": block_sparse.candidates,
    "along-depth": few_channels.along_depth,
    "widened": few_channels.widened,
    "excited": excited.candidates,
    "winograd": winograd.candidates,
    "paired": paired.candidates,
    "scaled": scaled.candidates,
}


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
        for method, candidates in METHODS.items()
        if not settings.skips(method)
        for candidate in candidates(problem)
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
