"""ATen calls as a graph. Both readers, of files and of PyTorch's own graphs, drive one `Builder`.

An exported program may write to tensors in place, also through views. Here such a call makes a new value for the
tensor that owns the memory, and its views are taken again when they are next read.
"""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.arguments import Operand, Token, map_leaves
from strop.ir import Graph, Node, TensorType, Value
from strop.operators.registry import DECOMPOSITIONS

IN_PLACE = re.compile(r"aten\.(?:(\w*[^_])_|__i(\w+)__)\.(\w+)")
# These return their first operand's memory if they can, and else a copy.
VIEWS_IF_POSSIBLE = {"reshape", "reshape_as", "flatten", "ravel"}
SAME_IF_POSSIBLE = {
    *("contiguous", "to", "type_as", "resolve_conj", "resolve_neg"),
    *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"),
}
VIEWS = {
    *("alias", "detach", "lift_fresh", "view", "view_as", "_unsafe_view", "unflatten", "expand", "expand_as"),
    *("permute", "transpose", "t", "numpy_T", "mT", "squeeze", "unsqueeze", "diagonal", "unfold", "as_strided"),
    *("slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "view_as_real", "view_as_complex"),
    *("real", "imag", "broadcast_to", "atleast_1d", "atleast_2d", "atleast_3d"),
}
NEEDS_TORCH = "with PyTorch installed, strop can reduce them to operators that it has"


@dataclass(frozen=True)
class Declared:
    """What PyTorch says of a result. `strides` are numbers, or texts that stand for them."""

    name: str
    type: TensorType
    scalar: bool = False
    strides: tuple[Any, ...] = ()
    contiguous: bool = True


@dataclass(eq=False)
class Tensor:
    """One of the program's variables. A view has the `parent` that it was taken from."""

    declared: Declared
    value: Value
    parent: Tensor | None = None
    written: bool = False


@dataclass(frozen=True)
class Body:
    """A subgraph, as a function that adds its calls to a builder and returns its results."""

    build: Callable[[Builder, Sequence[Any]], list[Any]]


class Builder:
    def __init__(self, composites: bool = True) -> None:
        """With `composites`, PyTorch will reduce or run the operators that strop lacks."""
        self.nodes: list[Node] = []
        self.inputs: list[tuple[Tensor, Value]] = []
        self.composites = composites

    def input(self, declared: Declared) -> Tensor:
        tensor = Tensor(declared, Value(declared.type, declared.name))
        self.inputs.append((tensor, tensor.value))
        return tensor

    def constant(self, declared: Declared, data: np.ndarray) -> Tensor:
        return Tensor(declared, Value(TensorType(data.dtype, data.shape), declared.name, data))

    def call(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Declared]) -> list[Any]:
        """The results of an operator, such as "aten.add.Tensor", on arguments that may hold tensors."""
        if op.startswith("higher_order."):
            return self._call_bodies(op.removeprefix("higher_order."), args, results)
        if "out" in kwargs:
            raise ModelError(f"{op} has an `out` argument; export the program after `run_decompositions()`")
        functional = _functional(op)
        if (functional or op) == "aten.as_strided.default" and (args[0].parent or not args[0].declared.contiguous):
            raise ModelError("as_strided is supported only on a contiguous tensor that is not a view")
        if functional and not (results and isinstance(args[0], Tensor)):
            raise ModelError(f"{op} writes in place; export the program after `run_decompositions()`")
        chosen = functional if functional in DECOMPOSITIONS else op
        node = self._add(chosen, args, kwargs, results)
        tensors = [Tensor(declared, value) for declared, value in zip(results, node.outputs)]
        if self._is_view(functional or op, args, kwargs, results):
            for tensor in tensors:
                tensor.parent = args[0]
        elif op == "aten.einsum.default" and _only_rearranges(*args[:2]):
            tensors[0].parent = args[1][0]
        elif functional:
            self.write(args[0], node.output)
            return [args[0]]
        return tensors

    def read(self, tensor: Tensor) -> Value:
        """The tensor's present value."""
        if tensor.parent is not None and self._root(tensor).written:
            value = self.read(self._root(tensor))
            for view in self._views(tensor):
                assert view.value.producer
                if view.value.producer.inputs[0] is not value:
                    view.value = self._view_of(value, view)
                value = view.value
        return tensor.value

    def write(self, tensor: Tensor, value: Value) -> None:
        root, views = self._root(tensor), self._views(tensor)
        if views:
            places = self.emit("aten.strop.positions", [root.value], TensorType(np.int32, root.value.shape))
            for view in views:
                places = self._view_of(places, view)
            value = self.emit("aten.strop.write", [root.value, places, value], root.value.type)
        root.value, root.written = value, True

    def emit(self, op: str, inputs: Sequence[Value], type: TensorType) -> Value:
        """One of strop's own operators, on values."""
        attrs = {"args": [Operand(i) for i in range(len(inputs))], "kwargs": {}}
        self.nodes.append(Node(op, list(inputs), [Value(type)], attrs))
        return self.nodes[-1].output

    def finish(self, outputs: Sequence[Any]) -> Graph:
        if changed := [value.name for tensor, value in self.inputs if tensor.written]:
            raise ModelError(f"it changes its input {changed[0]!r} in place; have it work on a clone, and return that")
        values = [self._output(each) for each in outputs]
        graph = Graph([value for _, value in self.inputs], values, self.nodes)
        if any(node.op not in DECOMPOSITIONS and node.op.startswith("aten.") for node in graph.walk()):
            graph.metadata["remedies"] = [NEEDS_TORCH]
        return graph

    def _output(self, item: Any) -> Value:
        if isinstance(item, Tensor):
            return self.read(item)
        if not isinstance(item, bool | int | float):
            raise ModelError(f"it returns {item!r}, which is neither a tensor nor a number")
        return Value(TensorType(np.asarray(item).dtype, ()), data=np.asarray(item))

    def _add(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Declared]) -> Node:
        inputs: list[Value] = []

        def marked(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            inputs.append(self.read(item))
            return Operand(len(inputs) - 1, item.declared.scalar)

        attrs = {"args": map_leaves(marked, args), "kwargs": map_leaves(marked, dict(kwargs))}
        if op not in DECOMPOSITIONS and self._leaves_to_torch(op):
            op, attrs = "aten.composite", attrs | {"target": op}
        outputs = [Value(each.type, each.name) for each in results]
        self.nodes.append(Node(op, inputs, outputs, attrs, results[0].name if results else ""))
        return self.nodes[-1]

    def _leaves_to_torch(self, op: str) -> bool:
        if not self.composites or not op.startswith("aten.") or importlib.util.find_spec("torch") is None:
            return False
        from strop.formats.aten.composites import find_operator

        return find_operator(op) is not None

    def _is_view(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Declared]) -> bool:
        if not (args and results and isinstance(args[0], Tensor)):
            return False
        name, source, result = op.split(".")[1], args[0].declared, results[0]
        if name in VIEWS_IF_POSSIBLE:  # a copy is contiguous, and a view is only if its source is
            return source.contiguous or not result.contiguous
        if name in SAME_IF_POSSIBLE:
            flags = [each for each in args if isinstance(each, bool)]  # of `to`: non_blocking, then copy
            copies = name == "to" and (kwargs.get("copy") or any(flags[1:]))
            return not copies and (source.type.dtype, source.strides) == (result.type.dtype, result.strides)
        if name in VIEWS or op in DECOMPOSITIONS or not self._leaves_to_torch(op):
            return name in VIEWS
        from strop.formats.aten.composites import find_operator

        return bool(find_operator(op).is_view)

    def _root(self, tensor: Tensor) -> Tensor:
        while tensor.parent is not None:
            tensor = tensor.parent
        return tensor

    def _views(self, tensor: Tensor) -> list[Tensor]:
        """The steps from the tensor's root to it."""
        views = []
        while tensor.parent is not None:
            views.append(tensor)
            tensor = tensor.parent
        return views[::-1]

    def _view_of(self, source: Value, view: Tensor) -> Value:
        """The same view of another value."""
        old = view.value.producer
        assert old and view.parent
        if view.value.dtype != view.parent.value.dtype:
            raise ModelError(f"it writes to a tensor that {old} reads as another type")
        outputs = [Value(TensorType(source.dtype, each.shape)) for each in old.outputs]
        self.nodes.append(Node(old.op, [source, *old.inputs[1:]], outputs, old.attrs, old.name))
        return outputs[old.outputs.index(view.value)]

    def _call_bodies(self, name: str, args: Sequence[Any], results: Sequence[Declared]) -> list[Any]:
        match name, args:
            case "wrap_with_set_grad_enabled", [_, Body() as body, *operands]:
                return body.build(self, operands)
            case "wrap_with_autocast", [_, Token() | None, False, _, Body() as body, *operands]:
                return body.build(self, operands)
            case "cond", [Tensor() as condition, Body() as if_true, Body() as if_false, [*operands]]:
                return self._control("cond", [condition], operands, results, if_true=if_true, if_false=if_false)
            case "while_loop", [Body() as test, Body() as body, [*carried], [*fixed]]:
                return self._control("while_loop", [], [*carried, *fixed], results, test=test, body=body)
        raise ModelError(f"the higher-order operator {name} is not supported with these arguments")

    def _control(
        self, name: str, first: Sequence[Tensor], operands: Sequence[Any], results: Sequence[Declared], **bodies: Body
    ) -> list[Tensor]:
        operands = [each if isinstance(each, Tensor) else self._number(each) for each in operands]
        graphs = {}
        for role, body in bodies.items():
            inner = Builder(self.composites)
            graphs[role] = inner.finish(body.build(inner, [inner.input(each.declared) for each in operands]))
        inputs = [self.read(each) for each in (*first, *operands)]
        outputs = [Value(each.type, each.name) for each in results]
        self.nodes.append(Node(f"aten.{name}", inputs, outputs, graphs))
        return [Tensor(declared, value) for declared, value in zip(results, outputs)]

    def _number(self, number: Any) -> Tensor:
        value = self._output(number)
        return Tensor(Declared("", value.type, scalar=True), value)


def _only_rearranges(equation: str, operands: Sequence[Tensor]) -> bool:
    """Whether an einsum sums over nothing, and so gives a view."""
    given, arrow, kept = equation.replace(" ", "").partition("->")
    if not arrow:
        kept = "".join(index for index in given if index == "." or given.count(index) == 1)
    return len(operands) == 1 and set(given) == set(kept)


def _functional(op: str) -> str | None:
    """The operator that returns what this one writes to its first argument; `None` if it does not write."""
    if not (match := IN_PLACE.fullmatch(op)):
        return None
    return f"aten.{match[1] or f'__{match[2]}__'}.{match[3]}"
