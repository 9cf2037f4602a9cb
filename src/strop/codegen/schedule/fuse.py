"""Which values reach memory. Every other value is computed in registers by the kernel that needs it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable

from strop.codegen.select.conversions import CONVERSIONS
from strop.ir import Graph, Node, Value
from strop.kernels.kernel import Kernel
from strop.kernels.loops.general import Loops
from strop.passes.layout import ALIASES
from strop.passes.rewrite import is_elementwise
from strop.simd.target import Target

COUNTERS = ("iota", "dims")  # views with no buffer
CHEAP = ("cast", "bitcast", "add", "sub", "mul", "as_float")
MOST_CHEAP = 4  # steps worth repeating in each user
MOST_FUSED = 160  # nodes in one kernel


def kernel_of(node: Node) -> Kernel | None:
    """The kernel of an anchor, which is a node that accumulates and has a step built around it; else `None`."""
    if node.op in ("reduce", "window"):
        return Loops(node.attrs["kind"])
    return node.attrs["kernel"] if node.op == "kernel" else None


def is_per_element(node: Node) -> bool:
    return is_elementwise(node) or node.op in ("gather", *CONVERSIONS)


def is_table(node: Node) -> bool:
    """Whether a gather maps bytes to bytes."""
    return node.inputs[0].shape == (256,) and node.output.dtype.itemsize == node.inputs[1].dtype.itemsize == 1


def fused_values(graph: Graph, target: Target) -> set[Value]:
    """The values that are never stored.

    A value fuses if one kernel alone uses it, once for each element. A kernel has at most one anchor.
    """
    stored = {value for node in graph.nodes for value in _read_from_memory(node, target)} | set(graph.outputs)
    fused = _fused(graph, stored)
    return _fused(graph, stored | _first_bytes(graph, fused)) if target.small_memory else fused


def _first_bytes(graph: Graph, fused: set[Value]) -> set[Value]:
    """The values at which sums that would be stored first become bytes, which are less to store."""
    wide, found = set[Value](), set[Value]()
    for node in graph.nodes:
        if kernel_of(node):
            if node.output not in fused and node.output.dtype.itemsize > 1:
                wide.add(node.output)
        elif is_per_element(node) and node.output in fused:
            follows_sum = any(value in wide and value.shape == node.output.shape for value in node.inputs)
            if follows_sum and node.output.dtype.name in ("int8", "uint8"):
                found.add(node.output)
            elif follows_sum:
                wide.add(node.output)
    return found


def _fused(graph: Graph, stored: set[Value]) -> set[Value]:
    """The values that fuse if those in `stored` may not, found from the outputs back."""
    cheap = _cheap_values(graph, stored)
    frames: dict[Value, set[Hashable]] = defaultdict(set)  # the index spaces in which each value is wanted
    repeated: set[Value] = set()  # values whose elements are each read more than once
    anchored: set[Hashable] = set()  # frames that have an anchor
    sizes: Counter[Hashable] = Counter()  # the nodes in each frame
    fused: set[Value] = set()
    for node in reversed(graph.nodes):
        kernel = kernel_of(node)
        if not (is_per_element(node) or kernel):
            continue
        value = node.output
        frame = next(iter(frames[value]), None)
        fits = len(frames[value]) == 1 and value not in repeated and sizes[frame] < MOST_FUSED
        if kernel:
            same_space = isinstance(frame, Value) and frame.shape == value.shape
            fits = fits and kernel.takes_tail and same_space and frame not in anchored
        if value not in stored and (fits or value in cheap):
            fused.add(value)
            sizes[frame] += 1
            if kernel:
                anchored.add(frame)
        else:
            frames[value] = {value}
        shared = is_per_element(node) and (node.op != "gather" or is_table(node))
        for operand in node.inputs:
            frames[operand] |= frames[value] if shared else {(node, *frames[value])}
            again = value in repeated and value in fused
            if again or node.op == "window" or (is_per_element(node) and operand.size != value.size):
                repeated.add(operand)
    return fused


def _read_from_memory(node: Node, target: Target) -> list[Value]:
    if node.op == "gather":  # a slow look-up needs whole vectors of bytes, which a tail seldom has
        return node.inputs if is_table(node) and not target.has_tables else node.inputs[:1]
    kernel = kernel_of(node)
    return [] if is_per_element(node) or (kernel and kernel.fuses_operand) else node.inputs


def _cheap_values(graph: Graph, stored: set[Value]) -> set[Value]:
    """Values a few simple steps away from memory or from bytes, which are less to store: a dequantised tensor."""
    depth: dict[Value, int] = {}
    for node in graph.nodes:
        varying = [value for value in node.inputs if value.data is None or value.size != 1]
        if node.op in CHEAP and len(varying) == 1 and node.output not in stored:
            (source,) = varying
            in_memory = source in stored or source.op in (None, *ALIASES, *COUNTERS)
            in_memory |= source.dtype.itemsize == 1 and source not in depth
            if in_memory or depth.get(source, MOST_CHEAP) < MOST_CHEAP:
                depth[node.output] = 1 if in_memory else depth[source] + 1
    return set(depth)
