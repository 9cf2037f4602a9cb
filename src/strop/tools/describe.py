"""The facts about a model that `strop inspect` shows."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from strop.devices import registry
from strop.ir import Expr
from strop.runtime.binding import Spec
from strop.runtime.model import load
from strop.tools.peers import format_of


def describe_model(path: Path, graph: bool = False, partitions: bool = False, **options: Any) -> dict[str, Any]:
    """Plain data about a model under these options of `load`."""
    model = load(path, **options)
    facts = {
        "format": format_of(path),
        "file_bytes": path.stat().st_size,
        "inputs": list(map(_tensor, model.inputs)),
        "outputs": list(map(_tensor, model.outputs)),
        "operators": dict(Counter(node.op for node in model.graph.walk()).most_common()),
        "macs": model.macs,
        "arena_bytes": model.arena_bytes,
        "native": model.native,
    }
    if graph:
        facts["graph"] = str(model.graph)
    if partitions:
        facts["partitions"] = list(
            map(_region, registry.regions(model.graph, registry.available(), options.get("pin", {})))
        )
    return facts


def _region(region: Any) -> dict[str, Any]:
    return {
        "device": region.device,
        "inputs": [value.name for value in region.graph.inputs],
        "outputs": [value.name for value in region.graph.outputs],
        "nodes": [{"name": node.name, "op": node.op, "reason": region.reasons[node]} for node in region.graph.nodes],
    }


def _tensor(spec: Spec) -> dict[str, Any]:
    shape = [str(dim) if isinstance(dim, Expr) else dim for dim in spec.shape] if spec.ranked else None
    tensor: dict[str, Any] = {"name": spec.name, "dtype": spec.dtype.name, "shape": shape}
    if quantization := spec.quantization:
        tensor |= {"scale": quantization.scale.ravel().tolist(), "zero_point": quantization.zero_point.ravel().tolist()}
    return tensor
