"""A run of native operators, called with PyTorch's tensors."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from strop.compat.torch.weights import WeightSets
from strop.errors import InputError, ModelError
from strop.formats.aten import fx
from strop.formats.aten.builder import Builder, Declared, Tensor
from strop.ir import Graph, TensorType
from strop.runtime.model import Model, load
from strop.settings import Workload

PRODUCTS = ("aten.mm.default", "aten.addmm.default")


class Region:
    """Tensors cross in the order of their memory, so one that is channels-last, say, is not copied."""

    def __init__(
        self, module: torch.fx.GraphModule, weights: Sequence[int], freeze: bool, options: Mapping[str, Any]
    ) -> None:
        """`weights` are the positions of the parameters and buffers among the module's inputs."""
        self.module, self.failed = module, False
        inputs = module.graph.find_nodes(op="placeholder")
        self.options = {**options, "workload": Workload(typical=_example_sizes(inputs))}
        self.inputs = [fx.declare(node.name, node.meta["val"]) for node in inputs]
        self.input_orders = [_unusual_order(node.meta["val"]) for node in inputs]
        outputs = [node.meta["val"] for node in module.graph.output_node().args[0]]
        self.output_orders = [_unusual_order(each) for each in outputs]
        self.output_kinds = [_result_maker(each, order) for each, order in zip(outputs, self.output_orders)]
        self.sizes = _sizes_shown(inputs)
        compiled_in = [i for i in weights if _is_worth_compiling_in(inputs[i], freeze)]
        self.models = WeightSets(compiled_in, self._compile, freeze, options["threads"])

    def as_function(self) -> Callable[..., Any]:
        """A graph can call only what has a name."""

        def native_region(*arguments: Any) -> Any:
            return self.module(*arguments) if self.failed else self._run(arguments)

        return native_region

    def _run(self, arguments: Sequence[Any]) -> list[Any]:
        try:
            model, fed = self.models.find(arguments)
            results = model.run(*[self._as_array(arguments[i], self.input_orders[i]) for i in fed])
        except (InputError, ModelError) as error:
            problem = error
        else:
            return [make(result) for make, result in zip(self.output_kinds, results)]
        expected = self.module(*arguments)  # raises PyTorch's own error, if the inputs are at fault
        self.failed = True
        logging.getLogger("strop").warning("A region is left to PyTorch: %s", problem, extra={"left": ["a region"]})
        return list(expected)

    def _as_array(self, argument: Any, order: Sequence[int] | None) -> np.ndarray:
        if not isinstance(argument, torch.Tensor):
            return np.array(argument)
        return fx.to_array(argument if order is None else argument.permute(order))

    def _compile(self, constants: Mapping[int, np.ndarray]) -> tuple[Model, list[int]]:
        """A model with these inputs as constants, and the positions of those that it takes."""
        fed = [i for i in range(len(self.inputs)) if i not in constants and i not in self.sizes]
        return load(self._graph(constants, fed), **self.options), fed

    def _graph(self, constants: Mapping[int, np.ndarray], fed: Sequence[int]) -> Graph:
        builder = Builder(composites=False)
        operands = {i: builder.constant(self.inputs[i], array) for i, array in constants.items()}
        for i in fed:
            declared, order = self.inputs[i], self.input_orders[i]
            stored = builder.input(_permuted(declared, order))
            operands[i] = stored if order is None else _permute(builder, stored, np.argsort(order).tolist(), declared)
        for i, (owner, axis) in self.sizes.items():
            (operands[i],) = builder.call("aten.sym_size.int", [operands[owner], axis], {}, [self.inputs[i]])
        results = fx.body_of(self.module).build(builder, [operands[i] for i in range(len(operands))])
        for i, order in enumerate(self.output_orders):
            if order is not None:
                results[i] = _permute(builder, results[i], order, _permuted(results[i].declared, order))
        return builder.finish(results)


def _unusual_order(example: Any) -> list[int] | None:
    """The order of a tensor's axes in memory, unless it is the plain one."""
    order = fx.dense_order(example) if isinstance(example, torch.Tensor) else None
    return None if order is None or order == sorted(order) else order


def _permuted(declared: Declared, order: Sequence[int] | None) -> Declared:
    if order is None:
        return declared
    shape = [declared.type.shape[axis] for axis in order]
    return Declared(declared.name, TensorType(declared.type.dtype, shape))


def _permute(builder: Builder, tensor: Tensor, order: Sequence[int], result: Declared) -> Tensor:
    return builder.call("aten.permute.default", [tensor, order], {}, [result])[0]


def _result_maker(example: Any, order: Sequence[int] | None) -> Callable[[np.ndarray], Any]:
    if not isinstance(example, torch.Tensor):
        return np.ndarray.item
    if order is None:
        return fx.to_tensor
    back = np.argsort(order)
    return lambda array: fx.to_tensor(array.transpose(back))


def _sizes_shown(inputs: Sequence[torch.fx.Node]) -> dict[int, tuple[int, int]]:
    """Dynamo passes each size that varies as an argument. For each that a tensor has too: that input, and its axis."""
    examples = list(enumerate(node.meta["val"] for node in inputs))
    axes = {
        fx.size_name(size): (i, axis)
        for i, each in examples
        if isinstance(each, torch.Tensor)
        for axis, size in enumerate(each.shape)
    }
    sizes = {i: fx.size_name(each) for i, each in examples if isinstance(each, torch.SymInt)}
    return {i: axes[name] for i, name in sizes.items() if name in axes}


def _example_sizes(inputs: Sequence[torch.fx.Node]) -> dict[str, int]:
    """The kernels are tuned for the sizes that Dynamo traced with."""
    sizes = [size for node in inputs for size in getattr(node.meta["val"], "shape", ())]
    return {name: fx.example_size(size) for size in sizes if isinstance(name := fx.size_name(size), str)}


def _is_worth_compiling_in(node: torch.fx.Node, freeze: bool) -> bool:
    example = node.meta["val"]
    if not isinstance(example, torch.Tensor) or not all(isinstance(size, int) for size in example.shape):
        return False
    return freeze or (fx.dense_order(example) is not None and not _is_read_once(node))


def _is_read_once(weight: torch.fx.Node) -> bool:
    """Whether a call only looks rows up in it, or multiplies one row by it. Hashing would then be most of the work."""

    def reads_once(user: torch.fx.Node) -> bool:
        name = fx.name_of(user.target)
        if name == "aten.t.default":
            return all(_multiplies_one_row(each) for each in user.users)
        return name == "aten.embedding.default"

    return all(reads_once(user) for user in weight.users)


def _multiplies_one_row(node: torch.fx.Node) -> bool:
    return fx.name_of(node.target) in PRODUCTS and fx.size_name(node.meta["val"].shape[0]) == 1
