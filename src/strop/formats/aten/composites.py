"""Operators of an exported program that strop lacks. PyTorch reduces each to others, or else runs it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv

from strop.errors import InputError, ModelError
from strop.formats.aten import fx
from strop.formats.aten.arguments import Operand, Token, map_leaves
from strop.formats.aten.builder import Builder
from strop.ir import Expr, Graph, NeedsFacts, Node, TensorType, Value
from strop.ir.dims import symbols_of
from strop.operators import primitives as p
from strop.operators.registry import DECOMPOSITIONS
from strop.operators.replay import call, unknown_operators
from strop.operators.tape import assume_at_least
from strop.operators.tracing import as_list
from strop.passes.decompose import decompose

# Beside those that lead to PyTorch's core operators.
FURTHER = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _log_softmax_backward_data
    _native_batch_norm_legit _native_batch_norm_legit_functional _softmax_backward_data addmv as_strided_copy dist
    narrow_copy native_batch_norm new_empty_strided permute_copy unbind_copy
    special_ndtr tril_indices triu_indices upsample_bicubic2d view_copy
"""
UNPOOL = torch.ops.aten.max_unpool2d.default
SPACED = (torch.ops.aten.linspace, torch.ops.aten.logspace)
OUTSIDE_WORLD = ("from_file", "set_", "resize_", "resize_as_")  # these reach files, or memory that is not theirs


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's, for the operators that strop lacks. Random ones stay whole, to draw the numbers of eager mode."""
    further = get_decompositions([getattr(torch.ops.aten, name) for name in FURTHER.split()])
    table = {**core_aten_decompositions(), **further}
    table[UNPOOL] = partial(_in_layout_of_input, table[UNPOOL])
    table |= {op: partial(_if_floats, table[op]) for op in table if getattr(op, "overloadpacket", None) in SPACED}
    return {
        op: function
        for op, function in table.items()
        if fx.name_of(op) not in DECOMPOSITIONS and torch.Tag.nondeterministic_seeded not in op.tags
    }


def _in_layout_of_input(function: Callable[..., Any], x: torch.Tensor, *args: Any) -> torch.Tensor:
    """Eager mode keeps an image channels-last, where PyTorch's decomposition does not."""
    return function(x, *args).contiguous(memory_format=suggest_memory_format(x))


def _if_floats(function: Callable[..., Any], *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """Eager mode truncates the ends of an integer range first, where PyTorch's decomposition does not."""
    is_integer = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
    return NotImplemented if is_integer else function(*args, dtype=dtype, **kwargs)


def find_operator(name: str) -> Any:
    """The operator of that name if a file may use it: a public function of tensors. Else `None`."""
    _, packet, overload = [*name.split("."), "", ""][:3]
    private = packet.startswith("_") and not packet.endswith("__")
    if packet in OUTSIDE_WORLD or not torch._C._dispatch_has_kernel(
        f"aten::{packet}.{overload}".removesuffix(".default")
    ):
        return None
    op = getattr(getattr(torch.ops.aten, packet), overload)
    written = [each for each in op._schema.arguments[1:] if each.alias_info and each.alias_info.is_write]
    if written or "unsafe" in packet or (private and op not in decompositions()):
        return None
    return op


def lower(node: Node, inputs: Sequence[Value]) -> list[Value]:
    if (op := find_operator(node.attrs["target"])) is None:
        raise ModelError(f"unsupported operator {node.attrs['target']}")
    scalars: dict[int, Any] = {}

    def note_scalar(item: Any) -> None:
        if isinstance(item, Operand) and item.scalar:
            scalars[item.index] = p.static(inputs[item.index]).item()

    map_leaves(note_scalar, [node.attrs["args"], node.attrs["kwargs"]])
    function = partial(_apply, op, node, scalars)
    graph = _for_all_sizes(function, inputs)
    if graph is None:
        logging.getLogger("strop").info("%s runs in PyTorch", op)
        shapes = [[dim if isinstance(dim, int) else p.unknown_size() for dim in x.shape] for x in node.outputs]
        types = [TensorType(x.dtype, shape) for x, shape in zip(node.outputs, shapes)]
        return p.host(partial(_run, function), inputs, types)
    return call(graph, inputs)


def _apply(op: Any, node: Node, scalars: dict[int, Any], *tensors: torch.Tensor) -> list[Any]:
    def argument(item: Any) -> Any:
        if isinstance(item, Operand):
            return scalars.get(item.index, tensors[item.index])
        return getattr(torch, item.name) if isinstance(item, Token) else item

    args, kwargs = map_leaves(argument, [node.attrs["args"], node.attrs["kwargs"]])
    if op._schema.is_mutable:
        args[0] = args[0].clone()
    return as_list(op(*args, **kwargs))


def _run(function: Callable[..., list[Any]], *arrays: np.ndarray) -> list[np.ndarray]:
    try:
        results = function(*[fx.to_tensor(array.copy()) for array in arrays])
    except (IndexError, RuntimeError) as error:
        raise InputError(f"PyTorch refuses its operands: {error}") from error
    return [np.array(fx.to_array(torch.as_tensor(each)), order="C") for each in results]


def _for_all_sizes(function: Callable[..., Any], inputs: Sequence[Value]) -> Graph | None:
    """The function in strop's operators, if it can be.

    Where PyTorch's way of reducing it depends on a size, the model is compiled for each value that it meets.
    """
    varying = list(dict.fromkeys(dim for x in inputs for dim in x.shape if isinstance(dim, Expr)))
    sizes = ShapeEnv()
    symbols = {dim: _symbol(sizes, i) for i, dim in enumerate(varying)}
    try:
        graph = _reduced(function, inputs, sizes, symbols)
    except ModelError:
        if not varying:
            raise
    else:
        if graph is None or not (sizes.guards or sizes.replacements):
            for dim in varying if graph else ():
                assume_at_least(dim, 2, "PyTorch treats sizes of 0 and 1 apart")
            return graph
    raise NeedsFacts(symbols_of(varying))


def _symbol(sizes: ShapeEnv, number: int) -> Any:
    example = 64 + number
    symbol = sizes.create_symbol(example, ConstantSource(f"size{number}"), DimDynamic.DYNAMIC)
    return sizes.create_symintnode(symbol, hint=example)


def _reduced(
    function: Callable[..., Any], inputs: Sequence[Value], sizes: ShapeEnv, symbols: dict[Any, Any]
) -> Graph | None:
    try:
        with FakeTensorMode(shape_env=sizes):
            shapes = [[symbols.get(dim, dim) for dim in x.shape] for x in inputs]
            examples = [torch.empty(shape, dtype=getattr(torch, x.dtype.name)) for x, shape in zip(inputs, shapes)]
        with torch.no_grad(), enable_python_dispatcher():
            module = make_fx(lambda *tensors: function(*tensors), decompositions(), "symbolic")(*examples)
    except (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException):
        return None
    except Exception as error:  # PyTorch raises errors of every kind
        raise ModelError(f"PyTorch refuses it: {str(error).partition(chr(10))[0]}") from error
    builder = Builder(composites=False)
    try:
        operands = [builder.input(fx.declare(f"input{i}", each)) for i, each in enumerate(examples)]
        graph = builder.finish(fx.body_of(module).build(builder, operands))
        if unknown_operators(graph):
            return None
        decompose(graph)
    except ModelError:
        return None
    return graph
