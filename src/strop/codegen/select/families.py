"""The families of kernels, and the names that `force` and `skip` take.

A family is a module with two members:

    select(graph, chooser)    gives the graph with the family's kernels in it, by calling `chooser.replace`
    NAMES                     the names of all the candidates that it may offer, as "method" or "method/variant"

In a name, `PRODUCT` stands for any target's multiply-accumulate, such as `float32` or `uint8x4`.
"""

from __future__ import annotations

from collections.abc import Iterable

from strop.codegen.select import (
    attention,
    block_weights,
    linear_attention,
    masked_tokens,
    paged_attention,
    products,
    sorting,
    trees,
)
from strop.errors import InputError
from strop.passes import PASSES
from strop.passes.selection import SELECT_EARLY
from strop.settings import RENAMED, Settings
from strop.simd.targets import product_names

# These match several nodes, which the passes would move apart.
BEFORE_PASSES = [masked_tokens, block_weights, paged_attention, linear_attention, attention]
AFTER_PASSES = [trees, sorting, products]


def candidate_names() -> list[str]:
    return [name for family in (*BEFORE_PASSES, *AFTER_PASSES) for name in family.NAMES]


def method_names() -> list[str]:
    return list(dict.fromkeys(name.partition("/")[0] for name in candidate_names()))


def check_names(settings: Settings) -> None:
    """Refuse a name that would match nothing in any model, on any target."""
    names = [*candidate_names(), "bands"]
    for name in settings.force:
        _check_name(name, "force", names)
    for name in settings.skip:
        _check_name(name, "skip", [*PASSES, SELECT_EARLY, *names])


def _check_name(name: str, option: str, names: list[str]) -> None:
    spelled_out = [each.replace("PRODUCT", product) for each in names for product in product_names()]
    if any(f"{each}/".startswith(f"{name}/") for each in spelled_out):
        return
    method = name.partition("/")[0]
    if method in RENAMED:
        raise InputError(f"the method {method!r} is now called {RENAMED[method]!r}")
    if variants := [each for each in names if each.partition("/")[0] == method]:
        raise InputError(f"{method} has no candidate called {name!r}; it has {_listed(variants)}")
    kinds = "method" if option == "force" else "pass or method"
    raise InputError(f"no {kinds} is called {name!r}; there are {_listed(each.partition('/')[0] for each in names)}")


def _listed(names: Iterable[str]) -> str:
    text = ", ".join(dict.fromkeys(names))
    return f"{text}, where PRODUCT is one of {', '.join(product_names())}" if "PRODUCT" in text else text
