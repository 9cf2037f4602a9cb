"""What strop is verified against: another runtime, the reference device, or stored arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from strop.errors import InputError
from strop.ir import Graph, Value
from strop.runtime.model import load
from strop.tools.inputs import pick, read_arrays
from strop.tools.peers import PEERS, Arrays, Peer, PeerError, format_of
from strop.tools.verify.compare import Tensors
from strop.tools.verify.noise import shared_draws, unshared_draw


class Oracle(Protocol):
    name: str

    def results(self, calls: Sequence[Arrays], tensors: Sequence[Value] = ()) -> Iterator[Tensors]:
        """The outputs, and those of `tensors` that this oracle has, of consecutive calls from a fresh state."""

    def alternatives(self, calls: Sequence[Arrays]) -> list[list[Tensors]]:
        """The same outputs by each of the oracle's other code paths."""
        return []


@dataclass
class RuntimeOracle(Oracle):
    name: str
    peer: Peer
    path: Path
    graph: Graph
    options: dict[str, Any]

    def results(self, calls: Sequence[Arrays], tensors: Sequence[Value] = ()) -> Iterator[Tensors]:
        for variant in self.peer.variants[:-1]:  # the plainest path may lack an operator
            with suppress(PeerError):
                return self._start(variant, calls, tensors)
        return self._start(self.peer.variants[-1], calls, tensors)

    def alternatives(self, calls: Sequence[Arrays]) -> list[list[Tensors]]:
        found = []
        for variant in self.peer.variants[1:]:
            with suppress(PeerError):
                found.append(list(self._start(variant, calls, ())))
        return found

    def _start(self, variant: str, calls: Sequence[Arrays], tensors: Sequence[Value]) -> Iterator[Tensors]:
        if drawn := shared_draws(self.graph):
            draws = DeviceOracle("strop", self.graph, self.options).results(calls, drawn)
            calls = [[*inputs, *[found[value] for value in drawn]] for inputs, found in zip(calls, draws)]
        run = self.peer.open(self.path, calls[0], variant=variant, tensors=tensors, fed=drawn)
        values = [*self.graph.outputs, *tensors]
        results = (dict(zip(values, map(_as_array, self.peer.call(run, *inputs)))) for inputs in calls)
        return chain([next(results)], results)


@dataclass
class DeviceOracle(Oracle):
    """strop itself, under these options of `load`."""

    name: str
    graph: Graph
    options: dict[str, Any]

    def results(self, calls: Sequence[Arrays], tensors: Sequence[Value] = ()) -> Iterator[Tensors]:
        values = list(dict.fromkeys([*self.graph.outputs, *tensors]))
        model = load(self.graph.with_outputs(values), **self.options)
        return (dict(zip(values, model.run(*inputs))) for inputs in calls)


@dataclass
class StoredOracle(Oracle):
    """One call's outputs, by name or as `out0` onwards, and any inner tensors by name or index."""

    name: str
    graph: Graph

    def results(self, calls: Sequence[Arrays], tensors: Sequence[Value] = ()) -> Iterator[Tensors]:
        if len(calls) != 1:
            raise InputError(f"{self.name} holds the results of one call, not {len(calls)}")
        path, outputs = Path(self.name), self.graph.outputs
        stored = read_arrays(path)
        inner = {value: stored[key] for value in tensors for key in (value.name, str(value.index)) if key in stored}
        return iter([inner | dict(zip(outputs, pick(stored, [value.name for value in outputs], "out", path)))])


def _as_array(result: Any) -> np.ndarray:
    """A runtime's list, of maps or of tensors, is a vector of objects, as in strop."""
    return np.fromiter(result, object) if isinstance(result, list) else np.asarray(result)


def is_stored(against: str | None) -> bool:
    return against is not None and against.lower().endswith(".npz")


def open_oracle(against: str | None, path: Path, graph: Graph, options: dict[str, Any]) -> Oracle:
    """The oracle `against`; by default the format's own runtime, or the reference device if that cannot serve."""
    if (random := unshared_draw(graph)) and against in (None, *PEERS):
        if against:
            raise InputError(f"{against} cannot be given the random numbers of {random}; verify against reference")
        against = "reference"
    tflite = "micro" if options.get("rounding") == "micro" else "litert"
    against = against or {"tflite": tflite, "onnx": "onnxruntime"}.get(format_of(path), "reference")
    runtimes = [name for name, peer in PEERS.items() if peer.variants]
    if against == "reference":
        alone = {"device": "reference", "target": "host", "devices": (), "pin": None}  # no device judges itself
        return DeviceOracle("the reference device", graph, options | alone)
    if against in runtimes:
        return RuntimeOracle(against, PEERS[against], path, graph, options)
    if is_stored(against):
        return StoredOracle(against, graph)
    raise InputError(f"cannot verify against {against!r}: choose {', '.join(runtimes)}, reference or a .npz file")
