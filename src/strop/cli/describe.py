"""The facts about a model that `strop inspect` shows."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from strop.errors import StropError
from strop.ir import Expr
from strop.ir.dims import is_static
from strop.passes.partition import Region
from strop.runtime.binding import Spec
from strop.runtime.model import load
from strop.tools.inputs import typical_shape
from strop.tools.peers import format_of


def describe_model(path: Path, graph: bool = False, partitions: bool = False, **options: Any) -> dict[str, Any]:
    """Plain data about a model under these options of `load`.

    Where inputs have open axes, the MACs and the arena are for the shapes in `sized_for`. Either may be `None`.
    """
    model = sized = load(path, **options)
    shapes = {spec.name: typical_shape(model, spec) for spec in model.inputs if not is_static(spec.shape)}
    if shapes:
        with suppress(StropError):  # the model may need other sizes than the typical ones
            sized = load(path, **options | {"shapes": options.get("shapes", {}) | shapes})
    known = sized.arena_bytes is not None
    facts = {
        "format": format_of(path),
        "file_bytes": path.stat().st_size,
        "inputs": list(map(_tensor, model.inputs)),
        "outputs": list(map(_tensor, model.outputs)),
        "labels": len(model.metadata.get("labels", ())),
        "normalization": model.metadata.get("normalization", {}),
        "operators": dict(Counter(node.op for node in model.graph.walk()).most_common()),
        "macs": sized.macs if known and not isinstance(sized.macs, Expr) else None,
        "arena_bytes": sized.arena_bytes,
        "sized_for": shapes if known else {},
        "native": model.native,
    }
    if graph:
        facts["graph"] = str(model.graph)
    if partitions:
        from strop.devices import OWN, registry

        device = options.get("device", "native")
        own, others = (device, None) if device in OWN else ("native", [device])
        regions = registry.regions(model.graph, registry.available(others), options.get("pin"), own)
        facts["partitions"] = list(map(_region, regions))
    return facts


def _region(region: Region) -> dict[str, Any]:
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
