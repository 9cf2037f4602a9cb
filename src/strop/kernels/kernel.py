"""What a kernel is. One class owns a node's result type, its NumPy meaning, its views, and the code for its step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from strop.ir import Dim, Node, Shape, TensorType, Value
from strop.ir.dims import product
from strop.operators.registry import PRIMITIVES, Primitive, apply

if TYPE_CHECKING:
    from strop.kernels.cursor import Cursor
    from strop.kernels.step import Step, View
    from strop.simd.target import Target

Strides = Callable[[Shape], Sequence[Dim]]  # from strides over a tensor's axes to strides over a step's


class Builder(Protocol):
    """The step that a node is becoming. View 0 is the result's, and those that the kernel adds follow in order."""

    def start(self, kernel: Kernel, space: Sequence[Dim], inner: Sequence[Dim] = ()) -> None: ...

    def add(self, view: View, strides: Sequence[Dim]) -> None:
        """One more view, with a stride for each axis of the space and then for each inner axis."""

    def dense(self, value: Value, first: int = 0, slack: bool = False) -> View:
        """Where a value lies, or a copy if its axes from `first` on have gaps. With `slack`, a little past its end
        may be read."""

    def summand(self, value: Value, strides: Strides) -> None:
        """Give the step a term for an operand, with whatever elementwise work fuses into it."""


class Kernel:
    """Calling one records a `kernel` node. The last `fixed_axes` of its step's space mean something to it; others
    may merge or vanish."""

    fixed_axes = 0
    merges_inner = False
    splits = True  # whether parts of the space can run on their own
    overlaps = True  # whether two threads may do the same part, since it only writes its results
    takes_tail = True  # whether it stores through `Cursor.finish`, so that elementwise work after it can fuse
    fuses_operand = False  # whether it reads its operand through `Builder.summand`, not from memory
    weights_view = 0  # if given, the view that many results share, which bands and threads try to read once

    @property
    def rare_views(self) -> tuple[int, ...]:
        """Views of constants that only an unusual input makes it read."""
        return ()

    def __call__(self, *operands: Value, **attrs: Any) -> Value:
        """The attributes `macs` and `bound`, if given, are the work that it stands for and a limit on its results."""
        return apply("kernel", *operands, kernel=self, **attrs)

    def result_type(self, *operands: Any, **attrs: Any) -> TensorType:
        raise NotImplementedError

    def reference(self, *operands: Any, **attrs: Any) -> np.ndarray:
        """The result by NumPy, from the operands as the code reads them."""
        raise NotImplementedError

    def lay_out(self, step: Builder, node: Node) -> Strides:
        """Start the step and add its views. Returns how the result's axes lie in the space: `tuple`, if as they are."""
        raise NotImplementedError

    def generate(self, at: Cursor) -> None:
        raise NotImplementedError

    def describe(self, step: Step, target: Target) -> str:
        """A name that tells type, family and tile; a plain identifier."""
        return f"{step.views[0].dtype.name}_{type(self).__name__.lower()}"

    def cycles(self, step: Step, target: Target) -> float:
        """A rough cost, which decides whether threads are worth waking."""
        return step.estimate(product(step.extents))

    def is_scalable(self, step: Step, target: Target) -> bool:
        """Whether its vectors grow with the CPU's."""
        return False

    def granule(self, step: Step, axis: int) -> int:
        """Parts of this axis must start at multiples of this."""
        return 1

    def last_run(self, view: int) -> int:
        """How many neighbouring elements of a view count at its last index; more than one if a step takes a group."""
        return 1


def _method(name: str) -> Callable[..., Any]:
    def call(*operands: Any, kernel: Kernel, macs: Dim = 0, bound: float | None = None, **attrs: Any) -> Any:
        return getattr(kernel, name)(*operands, **attrs)

    return call


PRIMITIVES["kernel"] = Primitive("kernel", _method("result_type"), _method("reference"))
