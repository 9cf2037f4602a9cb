"""A measured profile as plain data, set against the machine's peaks."""

from __future__ import annotations

from dataclasses import asdict
from itertools import accumulate
from typing import Any

from strop.runtime.peaks import Peaks
from strop.runtime.profile import Layer, Profile

LAYER_FIELDS = ("name", "fused", "kernel", "seconds", "macs", "bytes", "integer", "region", "reads", "writes")


def describe_profile(name: str, profile: Profile, peaks: Peaks, threads: int = 1) -> dict[str, Any]:
    """A profile as plain data. `profile` is what `Model.profile` gives; `peaks` are one core's."""
    limits = {field: rate * threads for field, rate in vars(peaks).items()}
    total = sum(layer.seconds for layer in profile.layers)
    return {
        "model": name,
        "threads": threads,
        "seconds": profile.seconds,
        "arena_bytes": profile.arena_bytes,
        "peaks": limits,
        "layers": [_describe(layer, limits, total) for layer in profile.layers],
        "buffers": list(map(asdict, profile.buffers)),
    }


def chrome_trace(report: dict[str, Any]) -> dict[str, Any]:
    """The layers end to end in the Trace Event Format, with a track for each region."""
    starts = accumulate((layer["seconds"] for layer in report["layers"]), initial=0)
    events = [
        {"name": layer["name"], "cat": layer["kernel"], "ph": "X", "pid": 0, "tid": layer["region"], "args": layer}
        | {"ts": start * 1e6, "dur": layer["seconds"] * 1e6}
        for layer, start in zip(report["layers"], starts)
    ]
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _describe(layer: Layer, peaks: dict[str, float], total: float) -> dict[str, Any]:
    """One layer's row of the report.

    A layer's limit is whichever of arithmetic and memory traffic would take longer at the peak rate.
    """
    seconds = layer.seconds or 1e-9
    floors = {
        "compute": layer.macs / peaks["integer_macs" if layer.integer else "float_macs"],
        "memory": layer.bytes / peaks["bytes"],
    }
    limit = max(floors, key=floors.__getitem__)
    return {name: getattr(layer, name) for name in LAYER_FIELDS} | {
        "choices": list(map(asdict, layer.choices)),
        "share": layer.seconds / (total or 1),
        "macs_per_second": layer.macs / seconds,
        "limit": limit,
        "of_peak": floors[limit] / seconds,
    }
