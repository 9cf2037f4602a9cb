"""How the axes before a reshape correspond to those after it."""

from __future__ import annotations

from strop.ir.dims import Dim, Shape, estimate, exact_quotient, product


def axis_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """How a reshape splits and merges axes: runs of old and of new axes that hold the same elements.

    Axes of length 1 are in no run. `None` if the shapes cannot be matched.
    """
    left, right = ([axis for axis, dim in enumerate(shape) if dim != 1][::-1] for shape in (old, new))
    groups = []
    while left and right:
        olds, news = [left.pop()], [right.pop()]
        while (have := product(old[axis] for axis in olds)) != (want := product(new[axis] for axis in news)):
            if left and (not right or _is_smaller(have, want)):
                olds.append(left.pop())
            elif right:
                news.append(right.pop())
            else:
                return None
        groups.append((olds, news))
    return None if left or right else groups


def _is_smaller(a: Dim, b: Dim) -> bool:
    """By division if one divides the other, and else by a guess."""
    if exact_quotient(b, a) is not None:
        return True
    return exact_quotient(a, b) is None and estimate(a) < estimate(b)
