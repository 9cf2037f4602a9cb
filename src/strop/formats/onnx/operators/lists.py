"""How a sequence is held: as a Python list of tensors, or packed into tensors whose length a loop can change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeVar

import numpy as np

from strop.ir import UNKNOWN, Dim, Value
from strop.ir.inner import inner_symbols
from strop.operators import primitives as p
from strop.operators.tape import current
from strop.operators.tensors import shapes
from strop.operators.tensors.indexing import gather

T = TypeVar("T")


@dataclass(frozen=True)
class Form:
    """What the items of a sequence have in common. They may differ along one axis, whose size is then `None`."""

    dtype: np.dtype
    shape: tuple[Dim | None, ...]

    @classmethod
    def of(cls, item: Value) -> Form:
        return cls(item.dtype, tuple(None if inner_symbols([dim]) else dim for dim in item.shape)).joined(None)

    @property
    def ragged(self) -> int | None:
        return self.shape.index(None) if None in self.shape else None

    def joined(self, other: Form | None) -> Form:
        """The form of the items of both. Raises `NeedsCut` if no form suits the items of both."""
        other = other or self
        shape = tuple(a if a == b else None for a, b in zip(self.shape, other.shape))
        if (self.dtype, len(self.shape)) != (other.dtype, len(other.shape)) or shape.count(None) > 1:
            raise p.NeedsCut
        return Form(self.dtype, shape)


class TensorList(Value):
    def __init__(self, items: Iterable[Value]) -> None:
        super().__init__(UNKNOWN, "sequence")
        self._items = list(items)
        self.twin: Packed | None = None  # the same items, packed before a loop that may look them up

    @property
    def items(self) -> list[Value]:
        return self._items

    @property
    def length(self) -> Dim:
        return len(self._items)

    @property
    def form(self) -> Form | None:
        form = None
        for item in self._items:
            form = Form.of(item).joined(form)
        return form

    def packed(self, form: Form) -> Packed:
        if (axis := form.ragged) is None:
            empty = p.full((0, *form.shape), 0, form.dtype)
            return Packed(form, shapes.stack(self.items) if self.items else empty)
        empty = p.full([0 if dim is None else dim for dim in form.shape], 0, form.dtype)
        starts = list(accumulate((item.shape[axis] for item in self.items), initial=0))
        return Packed(form, p.concat(self.items or [empty], axis), p.constant(starts, np.int64))


class Packed(TensorList):
    """Items stacked in `whole`; or, if they are ragged, joined in it at `starts`, which ends with their total."""

    def __init__(self, form: Form, whole: Value, starts: Value | None = None) -> None:
        super().__init__(())
        self._form, self.whole, self.starts, self.twin = form, whole, starts, self

    @property
    def items(self) -> list[Value]:
        return [self.at(p.constant(i, np.int64)) for i in range(self.length)]

    @property
    def length(self) -> Dim:
        return self.whole.shape[0] if self.starts is None else self.starts.size - 1

    @property
    def form(self) -> Form:
        return self._form

    def packed(self, form: Form) -> Packed:
        if (axis := form.ragged) is None or self.starts is not None:
            return self
        return Packed(form, self.joined(axis), p.iota(self.length + 1, np.int64) * self.whole.shape[axis + 1])

    def at(self, position: Value) -> Value:
        position = p.reshape(position, ())
        if self.starts is None or (axis := self.form.ragged) is None:
            return gather(self.whole, position, negative=True)
        start, end = (gather(edges, position, negative=True) for edges in (self.starts[:-1], self.starts[1:]))
        first, size = p.static_dims(shapes.stack([start, end - start]))
        return shapes.slice_axis(self.whole, axis, first, size)

    def appended(self, item: Value) -> Packed:
        wide = self.packed(form := Form.of(item).joined(self.form))
        if wide.starts is None or (axis := form.ragged) is None:
            return Packed(form, p.concat([wide.whole, item[None]], 0))
        whole = p.concat([wide.whole, item], axis)
        return Packed(form, whole, p.concat([wide.starts, p.constant([whole.shape[axis]], np.int64)], 0))

    def stacked(self, axis: int) -> Value:
        if self.starts is None or (ragged := self.form.ragged) is None:
            return shapes.moveaxis(self.whole, 0, axis)
        shape, size = self.whole.shape, self.whole.shape[ragged] // self.length
        p.check(p.equal(self.starts[1:] - self.starts[:-1], size), "the items of a sequence differ in shape")
        split = p.reshape(self.whole, (*shape[:ragged], self.length, size, *shape[ragged + 1 :]))
        return shapes.moveaxis(split, ragged, axis)

    def joined(self, axis: int) -> Value:
        if (axis := p.axis_of(axis, len(self.form.shape))) == self.form.ragged:
            return self.whole
        shape = (stack := self.stacked(axis)).shape
        return p.reshape(stack, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


class _Reformed(Exception):
    """A sequence has turned out to need another form than the one tried."""


@dataclass
class Packing:
    """The forms in which a loop carries sequences, or a branch gives them, by their positions among its values."""

    forms: dict[int, Form | None] = field(default_factory=dict)

    def settle(self, record: Callable[[], T]) -> T:
        """Record until the forms hold. A sequence goes from empty to even to ragged, and never back."""
        context = current().context
        names, guards = context.names, context.guards
        while True:
            context.names, context.guards = names, dict(guards)
            try:
                return record()
            except _Reformed:
                continue

    def tensors(self, values: Sequence[Value]) -> list[Value]:
        before, tensors = dict(self.forms), []
        for i, value in enumerate(values):
            if isinstance(value, TensorList) and current().context.measures:
                own, form = value.form, self.forms.get(i)
                self.forms[i] = form = own.joined(form) if own else form
                packed = value.packed(form) if form else None
                tensors += [] if packed is None else [x for x in (packed.whole, packed.starts) if x is not None]
            elif value.type.ranked and i not in self.forms:
                tensors.append(value)
            else:
                raise p.NeedsCut
        if self.forms != before:
            raise _Reformed
        return tensors

    def values(self, tensors: Sequence[Value], count: int) -> list[Value]:
        """The `count` values that the first tensors stand for, and then the other tensors."""
        rest, values = iter(tensors), list[Value]()
        for i in range(count):
            if i not in self.forms:
                values.append(next(rest))
            elif (form := self.forms[i]) is None:
                values.append(TensorList([]))
            else:
                values.append(Packed(form, next(rest), None if form.ragged is None else next(rest)))
        return [*values, *rest]
