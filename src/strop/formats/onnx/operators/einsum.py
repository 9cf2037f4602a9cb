"""Einsum, as matrix products of the operands from left to right."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from strop.errors import ModelError
from strop.formats.onnx.operators.define import operator
from strop.ir import Dim, Value
from strop.ir.dims import product
from strop.operators import primitives as p
from strop.operators.tape import assume_equal
from strop.operators.tensors import shapes

TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Labelled(NamedTuple):
    value: Value
    labels: list[str]

    def ordered(self, labels: Iterable[str]) -> Value:
        return p.transpose(self.value, [self.labels.index(label) for label in labels])

    def keeping(self, needed: set[str]) -> Labelled:
        """This factor summed over every axis but these."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return Labelled(p.reduce(self.value, "sum", axes, False), [label for label in self.labels if label in needed])


@operator
def Einsum(*operands: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(left.split(","), operands, strict=True)]
    seen = [label for term in terms for label in term]
    if not arrow:
        right = "..." + "".join(sorted(label for label in seen if label.isalpha() and seen.count(label) == 1))
    unnamed = len({label for label in seen if label.isdigit()})
    named = len(right.replace("...", ""))
    wanted = _labels(right, named + unnamed if "..." in right else named)
    factors = [_diagonal(x, term) for x, term in zip(operands, terms)]
    result = factors[0]
    for i, factor in enumerate(factors[1:], 2):
        result = _multiply(result, factor, set(wanted).union(*terms[i:]))
    return result.keeping(set(wanted)).ordered(wanted)


def _labels(term: str, rank: int) -> list[str]:
    """A label for each axis. Those of an ellipsis are numbered from the right, as they broadcast."""
    match = TERM.fullmatch(term)
    spare = rank - len(term.replace("...", ""))
    if not match or spare < 0 or (spare and not match[2]):
        raise ModelError(f"{term!r} does not label {rank} axes")
    return [*match[1], *map(str, range(spare)[::-1]), *match[3]]


def _diagonal(x: Value, labels: list[str]) -> Labelled:
    for label in labels:
        if labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            size = assume_equal(x.shape[first], x.shape[second], f"the axes {label!r} of {x.type} differ")
            moved = shapes.moveaxis(shapes.moveaxis(x, second, -1), first, -1)
            flat = p.reshape(moved, (*moved.shape[:-2], size * size))
            rest = [each for axis, each in enumerate(labels) if axis not in (first, second)]
            return _diagonal(p.take(flat, p.iota(size) * (size + 1), -1), [*rest, label])
    return Labelled(x, labels)


def _multiply(a: Labelled, b: Labelled, needed: set[str]) -> Labelled:
    a, b = a.keeping(needed | set(b.labels)), b.keeping(needed | set(a.labels))
    sizes: dict[str, Dim] = {}
    for label, dim in zip(a.labels + b.labels, a.value.shape + b.value.shape):
        (sizes[label],) = p.broadcast_shapes((sizes.get(label, 1),), (dim,))
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))

    def matrices(x: Labelled, *groups: Sequence[str]) -> Value:
        labels = [label for group in groups for label in group]
        whole = p.broadcast_to(x.ordered(labels), [sizes[label] for label in labels])
        return p.reshape(whole, [product(sizes[label] for label in group) for group in groups])

    result = matrices(a, batch, rows, summed) @ matrices(b, batch, summed, columns)
    return Labelled(p.reshape(result, [sizes[label] for label in batch + rows + columns]), batch + rows + columns)
