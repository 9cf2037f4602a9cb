"""Users' own devices: finding them, and handing them regions of a graph as read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol

from strop.devices import ENTRY_POINTS, OWN
from strop.errors import InputError, ModelError
from strop.ir import Graph, NeedsFacts, Node, TensorType, Value
from strop.ir.dims import is_static, symbols_of
from strop.operators import primitives as p
from strop.operators.registry import decomposition
from strop.operators.replay import call, unknown_operators
from strop.operators.tape import Context, current, recording
from strop.passes.partition import Region, partition

STATE_OPERATORS = ("tflite.VAR_HANDLE", "tflite.READ_VARIABLE", "tflite.HASHTABLE")  # others name their variables


class CustomDevice(Protocol):
    """What a user's device must have.

    A node goes to the device of highest `priority` that takes it. strop's own has priority 0, and wins ties.
    """

    name: str
    priority: int

    def takes(self, node: Node) -> bool:
        """Whether it can run this node, which is as the file has it."""

    def compile(self, region: Graph) -> Callable[..., Any]:
        """A function from an array for each of the region's inputs to a list with one for each output."""


_registered: dict[str, CustomDevice] = {}


def register(device: CustomDevice) -> None:
    """Offer the device to every model loaded from now on, in place of any that has its name."""
    _registered[_checked(device).name] = device


def unregister(name: str) -> None:
    if _registered.pop(name, None) is None:
        raise InputError(f"no device called {name!r} is registered")


def available(devices: Iterable[CustomDevice | str] | None = None) -> list[CustomDevice]:
    """These devices, given as objects or by name; by default, all that are registered or installed."""
    chosen: list[Any] = list({**_entry_points(), **_registered} if devices is None else devices)
    return [_named(device) if isinstance(device, str) else _checked(device) for device in chosen]


def regions(
    graph: Graph, devices: Sequence[CustomDevice], pins: Mapping[str, str] | None = None, own: str = "native"
) -> list[Region]:
    """Where each node runs, and why. `own` is what strop's device is called. State always stays with it."""
    unknown = set(unknown_operators(graph))
    offers: list[tuple[int, str, Any]] = [(0, own, lambda node: unknown.isdisjoint(n.op for n in _within(node)))]
    offers += [(device.priority, device.name, partial(_takes, device)) for device in devices]
    ranked = {name: takes for _, name, takes in sorted(offers, key=lambda offer: -offer[0])}
    if len(ranked) != len(offers):
        raise InputError(f"two devices have the same name: {', '.join(device.name for device in devices)}")
    found = partition(
        graph, ranked, {key: own if name in OWN else name for key, name in (pins or {}).items()}, _has_state
    )
    for region in found:
        region.reasons.update({node: "keeps state" for node in region.graph.nodes if _has_state(node)})
    return found


def place(graph: Graph, devices: Sequence[CustomDevice], pins: Mapping[str, str] | None = None) -> Graph:
    """The graph with each region that a custom device takes compiled, and replaced by one node that calls it."""
    by_name = {device.name: device for device in devices}
    nodes: list[Node] = []
    for region in regions(graph, devices, pins):
        if region.device not in by_name:
            nodes += region.graph.nodes
        elif region.graph.outputs:
            run = by_name[region.device].compile(region.graph)
            node = Node("region", list(region.graph.inputs), [], {"region": region, "run": run}, region.device)
            node.outputs = region.graph.outputs  # set afterwards, so that the values keep their producers
            nodes.append(node)
    return replace(graph, nodes=nodes)


def _checked(device: Any) -> CustomDevice:
    if missing := [name for name in ("name", "priority", "takes", "compile") if not hasattr(device, name)]:
        raise InputError(f"{device!r} is not a device: it has no {', '.join(missing)}")
    if isinstance(device, type):
        raise InputError(f"{device.__name__} is a class; pass an instance of it")
    if device.name in OWN:
        raise InputError(f"{device.name!r} is the name of one of strop's own devices")
    return device


@cache
def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}


def _named(name: str) -> CustomDevice:
    if name in _registered:
        return _registered[name]
    if name not in _entry_points():
        raise InputError(f"no device is called {name!r}; there are {', '.join([*OWN, *_registered, *_entry_points()])}")
    return _opened(name)


@cache
def _opened(name: str) -> CustomDevice:
    return _checked(_entry_points()[name].load()())


def _within(node: Node) -> list[Node]:
    return [node, *[inner for graph in node.subgraphs for inner in graph.walk()]]


def _has_state(node: Node) -> bool:
    return any(
        n.attrs.get("variable") or n.attrs.get("variables") or n.op.startswith(STATE_OPERATORS) or not n.outputs
        for n in _within(node)
    )


def _takes(device: CustomDevice, node: Node) -> bool:
    return not _has_state(node) and device.takes(node)


@decomposition("region")
def _call_region(node: Node, *inputs: Value) -> list[Value]:
    known = symbols_of(dim for value in inputs for dim in value.shape)
    types = [
        TensorType(result.dtype, [dim if symbols_of([dim]) <= known else p.unknown_size() for dim in result.shape])
        for result in _rehearse(node.attrs["region"].graph, inputs, known)
    ]
    return p.host(node.attrs["run"], inputs, types)


def _rehearse(graph: Graph, inputs: Sequence[Value], known: set[str]) -> list[Value]:
    """The region's results on a scratch tape, for their types: by strop's meaning of each node, else as declared."""
    outer, unknown = current().context, set(unknown_operators(graph))
    values = dict(zip(graph.inputs, inputs))
    with recording(Context(outer.rounding, path=(*outer.path, -1))):
        for node in graph.nodes:
            operands = [value for value in dict.fromkeys(node.inputs) if value in values]
            results = None
            if unknown.isdisjoint(inner.op for inner in _within(node)):
                try:
                    results = call(Graph(operands, node.outputs, [node]), [values[value] for value in operands])
                except NeedsFacts as need:
                    if need.names <= known:  # the runtime can pin these sizes
                        raise
            values.update(zip(node.outputs, results or _declared(node, [(old, values[old]) for old in operands])))
    return [values[value] for value in graph.outputs]


def _declared(node: Node, operands: Sequence[tuple[Value, Value]]) -> list[Value]:
    """Values of the declared types. Only a run tells a size that varies."""
    for value in node.outputs:
        if not value.type.ranked:
            raise ModelError(f"{node}: the file must declare the type and rank of {value.name!r}")
    unchanged = all(new.shape == old.shape for old, new in operands if is_static(old.shape))
    return [
        Value(TensorType(x.dtype, [dim if unchanged and isinstance(dim, int) else p.unknown_size() for dim in x.shape]))
        for x in node.outputs
    ]
