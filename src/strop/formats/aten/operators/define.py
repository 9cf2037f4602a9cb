"""How an ATen operator is written: as a function with the parameters of its schema.

PyTorch has worked out the type of each result, so a function need not promote types: it may ask for `dtype`, the
type in which to compute its first result, and what it returns is converted. It may also ask for the `node`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.arguments import Operand, map_leaves
from strop.ir import Expr, Node, Value
from strop.ir.dims import as_dim
from strop.operators import primitives as p
from strop.operators.numbers.halves import is_half, stored_as, unrounded
from strop.operators.numbers.narrow_types import convert
from strop.operators.primitives.effects import HUGE
from strop.operators.registry import DECOMPOSITIONS
from strop.operators.tracing import as_list

F = TypeVar("F", bound=Callable[..., Any])
FLOAT32 = np.dtype(np.float32)
# Keywords that say where and how a result is stored, which its declared type covers.
STORAGE = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad")


def define(function: F, names: str, *, exact: bool = False, sizes: bool = True) -> F:
    """Register `function` as the overloads in `names`, such as "sum sum.dim_IntList".

    Unless it is `exact`, it sees 16-bit floats as float32, and no complex numbers. With `sizes` it gets integer
    scalars as dimensions, and else as values.
    """

    def decompose(node: Node, *inputs: Value) -> list[Any]:
        if not exact and any(x.dtype.kind == "c" for x in (*inputs, *node.outputs)):
            raise ModelError("complex numbers are not supported")

        def argument(item: Any) -> Any:
            if not isinstance(item, Operand):
                return item
            x = inputs[item.index]
            return _scalar(x) if item.scalar and sizes else x if exact else unrounded(x)

        args, kwargs = map_leaves(argument, [node.attrs["args"], node.attrs["kwargs"]])
        kwargs = {name: each for name, each in kwargs.items() if name not in STORAGE}
        if "node" in _keywords(function):
            kwargs["node"] = node
        if "dtype" in _keywords(function):
            kwargs["dtype"] = FLOAT32 if is_half(node.output.dtype) and not exact else node.output.dtype
        results = as_list(function(*args, **kwargs))
        return [_as_declared(result, declared) for result, declared in zip(results, node.outputs, strict=True)]

    for name in names.split():
        DECOMPOSITIONS[f"aten.{name}" if "." in name else f"aten.{name}.default"] = decompose
    return function


def operator(names: str, *, exact: bool = False, sizes: bool = True) -> Callable[[F], F]:
    return lambda function: define(function, names, exact=exact, sizes=sizes)


def operand(x: Any, dtype: np.dtype) -> Value:
    """A tensor, a number or a dimension in this type. As in PyTorch, numbers wrap to fit a narrow integer."""
    if isinstance(x, Expr):
        x = p.constant(x, np.int64)
    if isinstance(x, complex):
        raise ModelError("complex numbers are not supported")
    x = x if isinstance(x, Value) else p.constant(x)
    if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 8:
        x = p.cast(x, np.int64)
    return stored_as(x, dtype) if x.dtype == FLOAT32 else convert(x, dtype)


def axis_of(x: Value, dim: int) -> int:
    """A tensor of rank 0 counts as having one axis."""
    return p.axis_of(dim, max(x.rank, 1))


def at_least_vector(x: Value) -> Value:
    return x if x.rank else x[None]


def per_axis(numbers: Any, count: int) -> list[Any]:
    """One number may stand for all the axes of an image."""
    numbers = numbers if isinstance(numbers, list | tuple) else [numbers]
    return [as_dim(each) for each in numbers] * (count if len(numbers) == 1 else 1)


def _scalar(x: Value) -> Any:
    if x.data is not None:
        return x.data.item()
    if x.dtype.kind != "i":
        return x
    if p.known(x) is None:
        p.check((x >= -HUGE) & (x <= HUGE), f"an integer argument is beyond {HUGE}")
    return p.static_dims(x)[0]


@cache
def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(each.name for each in parameters if each.kind == each.KEYWORD_ONLY)


def _as_declared(result: Value | None, declared: Value) -> Value:
    """A result that differs from what PyTorch declares is refused, since all that follows counts on that.

    `None` stands for one that serves only gradients.
    """
    if result is None:
        return p.full([dim if isinstance(dim, int) else 0 for dim in declared.shape], 0, declared.dtype)
    if declared.rank == 0 and result.shape == (1,):
        result = result[0]
    sizes = [(a, b) for a, b in zip(result.shape, declared.shape) if isinstance(a, int) and isinstance(b, int)]
    if result.rank != declared.rank or any(a != b for a, b in sizes):
        raise ModelError(f"gives {list(result.shape)} where PyTorch declares {list(declared.shape)}")
    return operand(result, declared.dtype)
