"""PyTorch's own graphs of ATen calls, as a builder's. Only this module and `composites` import PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import sympy
import torch
from torch.amp import autocast_mode

from strop.errors import ModelError
from strop.formats.aten.arguments import Token, dtype_named, map_leaves
from strop.formats.aten.builder import Body, Builder, Declared
from strop.formats.aten.signature import Input, Signature, build_program
from strop.ir import Graph, TensorType

SCALARS = {torch.SymBool: bool, bool: bool, torch.SymInt: np.int64, int: np.int64, torch.SymFloat: float, float: float}
LARGE = 1 << 10  # a size that stands for any symbol, where only the order of strides matters


def read_exported(program: torch.export.ExportedProgram) -> Graph:
    """The graph of an `ExportedProgram`, with copies of its weights."""
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    inputs = []
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor | torch.SymInt):
            sizes = example.shape if isinstance(example, torch.Tensor) else [example]
            texts = [size if isinstance(size, int) else sympy.srepr(size.node.expr) for size in sizes]
            data = None if spec.target is None else np.array(to_array(stored[spec.target].cpu()), order="C")
            inputs.append(Input(declare(node.name, example), texts, data, spec.target))
        elif spec.kind.name == "USER_INPUT":
            inputs.append(example)
        else:
            raise ModelError(f"its input {node.name!r} is not a tensor")
    ranges = {
        str(name): tuple(int(end) if end.is_Integer else None for end in (span.lower, span.upper))
        for name, span in program.range_constraints.items()
    }
    writes = [None if spec.kind.name == "USER_OUTPUT" else str(spec.target) for spec in signature.output_specs]
    guards = getattr(program, "_guards_code", [])
    return build_program(Signature(inputs, writes, ranges, guards), body_of(program.graph_module))


def body_of(module: torch.fx.GraphModule) -> Body:
    return Body(partial(_build, module))


def _build(module: torch.fx.GraphModule, builder: Builder, operands: Sequence[Any]) -> list[Any]:
    found = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in module.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            found[node] = add_node(builder, module, node, found)
    results = torch.fx.node.map_arg(module.graph.output_node().args[0], found.__getitem__)
    return list(results) if isinstance(results, list | tuple) else [results]


def add_node(builder: Builder, module: torch.fx.GraphModule, node: torch.fx.Node, found: dict[Any, Any]) -> Any:
    """The node's result in the builder. `found` has those of earlier nodes."""
    if node.op == "get_attr":
        held = operator.attrgetter(node.target)(module)
        if isinstance(held, torch.fx.GraphModule):
            return body_of(held)
        return builder.constant(declare(node.name, held), np.array(to_array(held), order="C"))
    args, kwargs = map_leaves(partial(_argument, found), [node.args, node.kwargs])
    if node.target is operator.getitem:
        return args[0][args[1]]
    if node.target is autocast_mode._exit_autocast or (node.target is autocast_mode._enter_autocast and not args[2]):
        return None  # of a block that turns autocast off
    example = node.meta.get("val")
    if isinstance(example, list | tuple):
        results = [declare(f"{node.name}_{i}", each) for i, each in enumerate(example)]
        return builder.call(name_of(node.target), args, kwargs, results)
    results = builder.call(name_of(node.target), args, kwargs, [] if example is None else [declare(node.name, example)])
    return results[0] if results else None


def name_of(target: Any) -> str:
    """The name of a node's operator here: "aten.add.Tensor", or "aten.scalar.add" for a function of numbers."""
    if isinstance(target, torch._ops.OpOverload):
        return f"aten.{target}" if target.namespace == "prims" else str(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return f"aten.scalar.{target.__name__}"


def _argument(found: dict[Any, Any], item: Any) -> Any:
    if isinstance(item, torch.fx.Node):
        return found[item]
    if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
        return Token(str(item).removeprefix("torch."))
    if isinstance(item, torch.device):
        return "cpu"
    if item is not None and not isinstance(item, bool | int | float | complex | str):
        raise ModelError(f"an argument of type {type(item).__name__} is not supported")
    return item


def declare(name: str, example: Any) -> Declared:
    """From the fake tensor or the symbol that PyTorch traced with. Each distinct size is a symbol of its own."""
    if type(example) in SCALARS:
        return Declared(name, TensorType(SCALARS[type(example)], ()), scalar=True)
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided or example.is_nested:
        raise ModelError(f"{name} is not a dense tensor")
    shape = [size_name(size) for size in example.shape]
    tensor_type = TensorType(dtype_named(str(example.dtype).removeprefix("torch.")), shape)
    strides = tuple(map(size_name, example.stride()))
    return Declared(name, tensor_type, False, strides, dense_order(example) == list(range(example.ndim)))


def size_name(size: Any) -> int | str:
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_Integer else str(expression) if expression.is_Symbol else f"({expression})"


def dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The axes from the outermost in memory, if the elements fill it without gaps. Adds no guard on a size."""
    shape, strides = ([example_size(size) for size in sizes] for sizes in (tensor.shape, tensor.stride()))
    plain = list(range(len(shape)))
    if 0 in shape:
        return plain
    order, filled = sorted(plain, key=lambda axis: (-strides[axis], -shape[axis])), 1
    wide = [axis for axis in order if shape[axis] != 1]
    for axis in reversed(wide):
        if strides[axis] != filled:
            return None
        filled *= shape[axis]
    return plain if wide == sorted(wide) else order


def fills_storage(tensor: torch.Tensor) -> bool:
    """Whether a tensor's elements are all that its storage holds."""
    own = example_size(tensor.numel()) * tensor.element_size()
    return dense_order(tensor) is not None and own == example_size(tensor.untyped_storage().nbytes())


def example_size(size: Any) -> int:
    """A size in the call that PyTorch traced."""
    if isinstance(size, int):
        return size
    if size.node.has_hint():
        return int(size.node.hint)
    expression = size.node.expr
    hinted = expression.xreplace(size.node.shape_env.backed_var_to_val)
    return int(hinted.xreplace(dict.fromkeys(hinted.free_symbols, sympy.Integer(LARGE))))


class _Memory:
    """A tensor's memory as NumPy's array interface, which also keeps the tensor alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        size = tensor.element_size()
        strides = None if tensor.is_contiguous() else tuple([stride * size for stride in tensor.stride()])
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": strides,
        }


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's own memory. Not by `Tensor.numpy`, after which it could never be resized."""
    if tensor.dtype not in _NUMPY_TYPES:
        _NUMPY_TYPES[tensor.dtype] = dtype_named(str(tensor.dtype).removeprefix("torch."))
    if tensor.numel() == 0:
        return np.empty(tuple(tensor.shape), _NUMPY_TYPES[tensor.dtype])
    if not tensor.is_cpu or tensor.untyped_storage().nbytes() == 0:
        raise ModelError("a tensor has no memory on the CPU")
    return np.asarray(_Memory(tensor.resolve_conj().resolve_neg())).view(_NUMPY_TYPES[tensor.dtype])


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """The array's own memory."""
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))


_NUMPY_TYPES: dict[torch.dtype, np.dtype] = {}
