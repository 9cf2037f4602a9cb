"""The backend of `torch.compile(model, backend="strop")`, which PyTorch finds by its entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from strop.compat.torch.exporting import lift_attributes
from strop.compat.torch.region import Region
from strop.errors import InputError
from strop.runtime.options import Options
from strop.settings import Settings
from strop.simd.targets import find_target

OPTIONS = ("precision", "threads", "target")


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `strop.load`. The modes are Inductor's, and change nothing."""
    if unknown := set(options or ()) - set(OPTIONS):
        raise InputError(f"the options of strop's backend are {', '.join(OPTIONS)}, not {min(unknown)!r}")
    chosen: dict[str, Any] = {"threads": torch.get_num_threads(), **(options or {})}
    # A bad value is the caller's mistake, and no reason to leave the graph to PyTorch.
    Options(chosen["threads"], settings=Settings(chosen.get("precision", 32)))
    find_target(chosen.get("target", "host"))
    graph, held = lift_attributes(graph)
    return partial(Region(graph, [*held, *example_inputs], chosen).run, *held)
