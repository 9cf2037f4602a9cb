"""Movement as addressing: the view that a reshape, transpose, slice or broadcast makes of another."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from strop.ir import Dim, Node, Shape, Value
from strop.ir.dims import product
from strop.ir.reshapes import axis_groups
from strop.kernels.step import Buffer, View, dense_strides
from strop.kernels.terms import carrier


def dense_view(buffer: Buffer, value: Value, offset: Dim = 0) -> View:
    return View(buffer, carrier(value.dtype), offset, dense_strides(value.shape))


def is_dense(view: View, shape: Shape, first: int = 0) -> bool:
    """Whether the axes from `first` on lie in memory without gaps."""
    pairs = zip(shape[first:], view.strides[first:], dense_strides(shape)[first:])
    return view.buffer is not None and all(dim == 1 or stride == dense for dim, stride, dense in pairs)


def broadcast_strides(strides: Shape, shape: Shape, rank: int) -> Shape:
    return (0,) * (rank - len(shape)) + tuple(0 if dim == 1 else stride for dim, stride in zip(shape, strides))


def shifted(view: View, starts: Sequence[Dim]) -> View:
    for axis, start in enumerate(starts):
        view = view.moved(axis, start)
    return view


def reshaped(view: View, old: Shape, new: Shape) -> View | None:
    """`None` if axes would merge across a gap."""
    if is_dense(view, old):
        return view.with_strides(dense_strides(new))
    groups = axis_groups(old, new)
    strides: list[Dim] = [0] * len(new)
    for olds, news in groups or ():
        if any(view.strides[outer] != view.strides[inner] * old[inner] for outer, inner in pairwise(olds)):
            return None
        for i, axis in enumerate(news):
            strides[axis] = view.strides[olds[-1]] * product(new[later] for later in news[i + 1 :])
    return None if groups is None else view.with_strides(strides)


def aliased(node: Node, view: View) -> View | None:
    """The view of a movement node's result, given that of its operand."""
    source, result = node.inputs[0].shape, node.output.shape
    match node.op:
        case "transpose":
            return view.with_strides([view.strides[axis] for axis in node.attrs["order"]])
        case "broadcast_to":
            return view.with_strides(broadcast_strides(view.strides, source, len(result)))
        case "slice":
            strides = [stride * step for stride, step in zip(view.strides, node.attrs["steps"])]
            return shifted(view, node.attrs["starts"]).with_strides(strides)
    return reshaped(view, source, result)


def unaliased(node: Node, view: View) -> View | None:
    """Where the operand of a reshape or transpose must lie for the result to lie at `view`."""
    if node.op == "reshape":
        return reshaped(view, node.output.shape, node.inputs[0].shape)
    order = node.attrs["order"]
    return view.with_strides([view.strides[order.index(axis)] for axis in range(len(order))])


def windows(image_strides: Shape, strides: Sequence[int], dilations: Sequence[int]) -> Shape:
    """Strides over (image, row, column, channel, tap row, tap column)."""
    image, row, column, channel = image_strides
    return image, row * strides[0], column * strides[1], channel, row * dilations[0], column * dilations[1]
