"""Choosing a device for each node, and merging nodes into regions that can run one after another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, pairwise

from strop.errors import InputError, ModelError
from strop.ir import Graph, Node, Value

Predicate = Callable[[Node], bool]


@dataclass
class Region:
    """Nodes that run together on one device. The graph shares its nodes and values with the whole one."""

    device: str
    graph: Graph
    reasons: dict[Node, str]


def partition(
    graph: Graph,
    devices: Mapping[str, Predicate],
    pins: Mapping[str, str] | None = None,
    is_stateful: Predicate = lambda node: False,
) -> list[Region]:
    """Regions in an order in which they can run. No two neighbours on one device could merge without a cycle.

    `devices` says which nodes each takes, best device first. `pins` maps node names and operators to devices.
    Stateful nodes keep their order.
    """
    pins = pins or {}
    _check_pins(graph, devices, pins)
    choices = [_choose(node, devices, pins) for node in graph.nodes]
    sources = _sources(graph.nodes, is_stateful)
    groups = _rounds([device for device, _ in choices], sources, list(devices))
    while _merge_neighbours(groups):
        pass
    members = [sorted(group.members) for group in groups]
    graphs = _cut(graph, [[graph.nodes[i] for i in group] for group in members])
    return [
        Region(group.device, part, {graph.nodes[i]: choices[i][1] for i in positions})
        for group, part, positions in zip(groups, graphs, members)
    ]


def _check_pins(graph: Graph, devices: Mapping[str, Predicate], pins: Mapping[str, str]) -> None:
    keys = {key for node in graph.nodes for key in _keys(node)}
    for key, device in pins.items():
        if device not in devices:
            raise InputError(f"cannot pin {key!r} to {device!r}: the devices are {', '.join(devices)}")
        if key not in keys:
            raise InputError(f"cannot pin {key!r}: the model has no node or operator of that name")


def _keys(node: Node) -> tuple[str, ...]:
    """The names by which a pin may call the node, most specific first."""
    return node.name, node.op, node.op.partition(".")[2]


def _choose(node: Node, devices: Mapping[str, Predicate], pins: Mapping[str, str]) -> tuple[str, str]:
    """The node's device, and the reason for it."""
    for key in _keys(node):
        if key and key in pins:
            if not devices[pins[key]](node):
                raise InputError(f"{node} is pinned to {pins[key]!r}, which does not take it")
            return pins[key], f"pinned by {'name' if key == node.name else 'operator'}"
    refused: list[str] = []
    for name, takes in devices.items():
        if takes(node):
            return name, f"not taken by {', '.join(refused)}" if refused else "taken by the first choice"
        refused.append(name)
    raise ModelError(f"{node} is not supported by any device ({', '.join(devices)})")


def _sources(nodes: Sequence[Node], is_stateful: Predicate) -> list[set[int]]:
    """For each node, the positions of the nodes that must run before it."""
    writers = {value: i for i, node in enumerate(nodes) for value in node.outputs}
    sources = [{writers[value] for value in node.inputs if value in writers} for node in nodes]
    stateful = [i for i, node in enumerate(nodes) if is_stateful(node)]
    for earlier, later in pairwise(stateful):
        sources[later].add(earlier)
    return sources


@dataclass(eq=False)
class _Group:
    device: str
    members: list[int]
    sources: set[_Group] = field(default_factory=set)


def _rounds(assigned: Sequence[str], sources: Sequence[set[int]], devices: Sequence[str]) -> list[_Group]:
    """The nodes in groups, each for one device.

    The devices take turns, each running every node that it can. This leaves few merges to look for.
    """
    users: list[list[int]] = [[] for _ in sources]
    ready: dict[str, list[int]] = {device: [] for device in devices}
    for i, before in enumerate(sources):
        for source in before:
            users[source].append(i)
        if not before:
            ready[assigned[i]].append(i)
    waiting = [len(before) for before in sources]
    homes: dict[int, _Group] = {}
    groups, turns = [], cycle(devices)
    while len(homes) < len(sources):
        device = next(turns)
        group = _Group(device, ready[device])
        for i in group.members:  # grows as nodes become ready
            homes[i] = group
            group.sources.update(homes[source] for source in sources[i] if homes[source] is not group)
            for user in users[i]:
                waiting[user] -= 1
                if not waiting[user]:
                    ready[assigned[user]].append(user)
        ready[device] = []
        if group.members:
            groups.append(group)
    return groups


def _merge_neighbours(groups: list[_Group]) -> bool:
    """Merge pairs on one device that only a direct edge joins, keeping `groups` in order. True if any were."""
    bits = {group: 1 << i for i, group in enumerate(groups)}
    ancestors: dict[_Group, int] = {}
    pairs = []
    for group in groups:
        distant = direct = 0
        for source in group.sources:
            distant, direct = distant | ancestors[source], direct | bits[source]
        ancestors[group] = distant | direct
        near = [source for source in group.sources if source.device == group.device and not distant & bits[source]]
        pairs += [(source, group) for source in sorted(near, key=bits.__getitem__)]
    return sum(_merge(groups, first, second) for first, second in pairs if first.members and second.members) > 0


def _merge(groups: list[_Group], first: _Group, second: _Group) -> bool:
    """Move `second` into `first`, unless earlier merges have made another path between them."""
    start, stop = groups.index(first), groups.index(second)
    before, after = [], {first: None}
    for group in groups[start + 1 : stop]:
        if any(source in after for source in group.sources):
            after[group] = None
        else:
            before.append(group)
    if any(source in after and source is not first for source in second.sources):
        return False
    for group in groups[stop + 1 :]:
        if second in group.sources:
            group.sources = group.sources - {second} | {first}
    first.sources |= second.sources - {first}
    first.members, second.members = first.members + second.members, []
    groups[start : stop + 1] = [*before, *after]
    return True


def _cut(graph: Graph, parts: Sequence[list[Node]]) -> list[Graph]:
    """Each list of nodes as a graph whose inputs and outputs are the tensors that cross its border."""
    inputs: list[list[Value]] = []
    for nodes in parts:
        own = {value for node in nodes for value in node.outputs}
        used = dict.fromkeys(value for node in nodes for value in node.inputs if value is not None)
        inputs.append([value for value in used if value.data is None and value not in own])
    crossing = {value for values in inputs for value in values}.union(graph.outputs)
    return [
        Graph(values, [value for node in nodes for value in node.outputs if value in crossing], nodes, f"region{i}")
        for i, (values, nodes) in enumerate(zip(inputs, parts))
    ]
