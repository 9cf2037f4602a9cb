"""One subgraph as LiteRT presents it: numbered tensors, to be resized, allocated, set and read."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from strop.compat.litert import fallback
from strop.compat.litert.details import numpy_type, tensor_details
from strop.compat.litert.fallback import OriginalModel, Spare
from strop.errors import StropError
from strop.ir import Expr, Variable
from strop.ir.dims import is_static
from strop.ir.facts import Facts
from strop.runtime.model import Model

T = TypeVar("T")
Sizes = tuple[int, ...]
Open = Callable[[tuple[Sizes, ...]], Model]
REMEMBERING = ("ASSIGN_VARIABLE", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")


class Memory:
    """What a file keeps between runs, in any of its subgraphs."""

    def __init__(self, subgraphs: list[dict[str, Any]]) -> None:
        self.variable_tensors = any(tensor["is_variable"] for graph in subgraphs for tensor in graph["tensors"])
        operators = (op for graph in subgraphs for op, _, _ in graph["operators"])
        self.anything = self.variable_tensors or any(op.endswith(REMEMBERING) for op in operators)
        self.written = False  # whether a run or the user may have changed it


class _Loan:
    """The base of a view, and so alive for as long as any array made from that view."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.__array_interface__ = array, array.view(f"V{array.itemsize}").__array_interface__


class Subgraph:
    """A subgraph's tensors and its model.

    `arrays` holds the inputs and outputs by index, and is empty until `allocate`.
    An array that a run has used is never changed afterwards, so that inner tensors can be computed on request.
    """

    def __init__(
        self, index: int, declared: dict[str, Any], memory: Memory, open: Open, preserve: bool, spare: Spare
    ) -> None:
        """`open` gives the model, for any input shapes that its declaration does not allow."""
        self.index, self.declared, self.memory, self.open, self.preserve = index, declared, memory, open, preserve
        self.spare = spare
        self.tensors, self.inputs, self.outputs = (declared[key] for key in ("tensors", "inputs", "outputs"))
        self.computed = dict.fromkeys(i for _, _, outputs in declared["operators"] for i in outputs)
        self.shapes: dict[int, Sizes] = {i: self.tensors[i]["shape"] for i in self.inputs}
        self.arrays: dict[int, np.ndarray] = {}
        self.model: Any = None  # a `Model`, or an `OriginalModel` once strop has failed
        self.ran: list[np.ndarray] | None = None
        self.before: Model | None = None
        self.inner: dict[int, np.ndarray] = {}
        self.inferred: dict[int, Sizes] | None = None
        self.lent: list[weakref.ref[_Loan]] = []

    def lend(self, index: int) -> np.ndarray:
        """A view for the caller, who must drop it before the tensor moves."""
        array = self.view(index)
        if array.dtype.hasobject:
            return array.copy()
        loan = _Loan(array)
        self.lent.append(weakref.ref(loan, self.lent.remove))
        return np.asarray(loan).view(array.dtype)

    def check_unlent(self) -> None:
        if self.lent:
            raise RuntimeError(
                "An array from `tensor()` is still alive, and would go stale. Keep the function that `tensor` returns, "
                "not its result or a slice of that; or use `get_tensor`, which copies."
            )

    def checked(self, index: int, error: type[Exception] = ValueError) -> int:
        if not 0 <= operator.index(index) < len(self.tensors):
            raise error(f"Invalid tensor index {index} exceeds max tensor index {len(self.tensors)}")
        return int(index)

    def resize(self, index: int, shape: Sizes, strict: bool) -> None:
        if self.checked(index, RuntimeError) not in self.shapes:
            raise RuntimeError(f"Cannot resize tensor {index}: the inputs are {list(self.inputs)}")
        marks = self.tensors[index]["shape_signature"] or self.shapes[index]
        if strict and (len(marks) != len(shape) or any(mark not in (-1, size) for mark, size in zip(marks, shape))):
            raise RuntimeError(
                f"Cannot resize tensor {index} to {list(shape)}: strictly, only the -1s of {list(marks)} vary"
            )
        if min(shape, default=0) < 0:
            raise RuntimeError(f"Cannot resize tensor {index} to {list(shape)}: a size is negative")
        self.check_unlent()
        if shape != self.shapes[index]:
            self.shapes[index], self.model = shape, None
            self.arrays.clear()

    def allocate(self) -> None:
        if self.model is not None:
            return
        try:
            model = self._original() if self.spare.in_use else self.open(tuple(self.shapes.values()))
        except Exception as cause:
            model = self._after_failure(cause, self._original)
        if self.memory.variable_tensors:
            model.reset()
        self.model, self.ran, self.inferred = model, None, None
        self.arrays.update({i: np.zeros(self.shapes[i], self._dtype(i)) for i in self.inputs})

    def _dtype(self, index: int) -> Any:
        if isinstance(self.model, OriginalModel):
            return numpy_type(self.tensors[index])
        return self.model.inputs[self.inputs.index(index)].dtype

    def _original(self) -> OriginalModel:
        return self.spare.model(self.index, self.declared, self.shapes)

    def _after_failure(self, cause: Exception, retry: Callable[[], T]) -> T:
        """Call `retry` to go on with LiteRT, unless the model has state that LiteRT lacks. Else raise `cause`."""
        if fallback.is_allowed() and not isinstance(self.model, OriginalModel):
            if self.memory.written and not self.spare.in_use:
                cause.add_note("LiteRT cannot take over, since the model holds the state of earlier runs")
            else:
                try:
                    result = retry()
                except Exception as refusal:
                    cause.add_note(f"LiteRT fails too: {refusal}")
                else:
                    self.spare.take_over(cause)
                    return result
        if isinstance(cause, StropError):
            raise RuntimeError("; ".join([str(cause), *getattr(cause, "__notes__", ())])) from cause
        raise cause

    def run(self, inputs: list[np.ndarray], out: list[np.ndarray | None] | None = None) -> list[np.ndarray]:
        """The outputs of an allocated subgraph."""
        if self.memory.anything and self.spare.in_use and not isinstance(self.model, OriginalModel):
            self.model = self._original()
        try:
            results = self.model.run(*inputs, out=out)
        except Exception as cause:
            results = self._after_failure(cause, partial(self._run_original, inputs, out))
        self.memory.written = self.memory.anything
        return results

    def _run_original(self, inputs: list[np.ndarray], out: list[np.ndarray | None] | None) -> list[np.ndarray]:
        model = self._original()
        results = model.run(*inputs, out=out)
        self.model = model
        return results

    def invoke(self) -> None:
        model, arrays = self.model, self.arrays
        if model is None:
            raise RuntimeError("Invoke called on model that is not ready.")
        if self.lent:
            self.check_unlent()
        if self.preserve and isinstance(model, Model):
            self.before = model.copy()
        inputs = []
        for index in self.inputs:  # plain loops, which cost less than comprehensions on so few items
            inputs.append(arrays[index])
        results = self.run(inputs)
        for index in self.outputs:
            arrays[index] = results.pop(0)
        self.ran = inputs
        if self.inner:
            self.inner = {}

    def set(self, index: int, value: Any) -> None:
        index, array = self.checked(index), np.asarray(value)
        if self.model is None:
            raise ValueError("Cannot set tensor: Tensor is unallocated. Try calling allocate_tensors() first")
        variable = self.tensors[index]["is_variable"] and isinstance(self.model, Model)
        if not (index in self.inputs or index in self.outputs or variable):
            raise ValueError(f"Cannot set tensor {index}: only inputs, outputs and variables can be set")
        old = self.view(index)
        if array.dtype != old.dtype:
            raise ValueError(
                f"Cannot set tensor: Got value of type {array.dtype.name.upper()} but expected type "
                f"{old.dtype.name.upper()} for input {index}, name: {self.tensors[index]['name']}"
            )
        if array.shape != old.shape:
            raise ValueError(
                f"Cannot set tensor: Dimension mismatch. Got {list(array.shape)} but expected {list(old.shape)} "
                f"for input {index}."
            )
        old[...] = array

    def view(self, index: int) -> np.ndarray:
        """The tensor's present contents. Writing to an input or a variable reaches the next run."""
        index = self.checked(index)
        if index in self.arrays:
            if any(self.arrays[index] is used for used in self.ran or ()):
                self.arrays[index] = self.arrays[index].copy()
            return self.arrays[index]
        if isinstance(self.model, OriginalModel):
            return self.model.tensor(index)
        variable = self.tensors[index]["is_variable"]
        if not (variable or index in self.computed or index in self.inputs):
            return self._constant(index)
        if self.model is None:
            raise ValueError("Tensor data is null. Run allocate_tensors() first")
        if variable and index not in self.computed:
            self.memory.written = True
            return self.model.state.array(self._variable(index))
        if self.ran is None:
            return np.zeros(self.shape(index), numpy_type(self.tensors[index]))
        if self.memory.anything and not self.preserve:
            raise ValueError("Inner tensors of a model with state need experimental_preserve_all_tensors=True")
        if index not in self.inner:
            wanted = list(self.computed) if self.preserve else [index]
            results = (self.before or self.model).copy().run(*self.ran, tensors=wanted)
            self.inner.update(zip(wanted, results[len(self.outputs) :]))
        return self.inner[index]

    def _constant(self, index: int) -> np.ndarray:
        try:
            graph: Any = (self.model or self.open(tuple(self.shapes.values()))).graph
        except StropError as error:
            raise ValueError(str(error)) from error
        if graph.tensors[index].data is None:
            raise ValueError(f"Tensor data is null: nothing gives tensor {index} a value")
        return graph.tensors[index].data

    def _variable(self, index: int) -> Variable:
        from strop.formats.tflite.records import variable_name

        return Variable(variable_name(self.index, index), self._constant(index))

    def details(self, index: int) -> dict[str, Any]:
        return tensor_details(self.tensors[index], index, self.shape(index))

    def shape(self, index: int) -> Sizes:
        if index in self.shapes:
            return self.shapes[index]
        if index in self.arrays:
            return self.arrays[index].shape
        if isinstance(self.model, OriginalModel):
            return self.model.shape(index)
        known = self._output_shapes()
        if index not in known and self.model and any(self.shapes[i] != self.tensors[i]["shape"] for i in self.inputs):
            known = self.inferred = self._infer(self.model) if self.inferred is None else self.inferred
        return known.get(index, self.tensors[index]["shape"])

    def _output_shapes(self) -> dict[int, Any]:
        """The output shapes that the compiled model knows, if it was compiled for the present input shapes."""
        model = self.model
        if model is None or any(
            _usual(spec.shape, self.tensors[i]["shape"]) != self.shapes[i] for i, spec in zip(self.inputs, model.inputs)
        ):
            return {}
        return {i: spec.shape for i, spec in zip(self.outputs, model.outputs) if is_static(spec.shape)}

    def _infer(self, model: Model) -> dict[int, Any]:
        """The shape of every result for the present input shapes, where no run is needed to tell."""
        from strop.passes.decompose import decompose

        shapes = [self.shapes[i] for i in self.inputs]
        # Such a model runs a batch as single runs.
        batch = shapes[0][0] if model.metadata["fixed_batch"] and all(shapes) else 1
        facts = Facts(shapes={i: shape if batch == 1 else (1, *shape[1:]) for i, shape in enumerate(shapes)})
        values = [value for node in model.graph.nodes for value in node.outputs]
        try:
            results = decompose(model.graph.with_outputs(values), facts=facts).graph.outputs
        except StropError:
            return {}  # `invoke` will say what is wrong
        found = {old.index: new.shape for old, new in zip(values, results) if is_static(new.shape)}
        return {i: (batch, *shape[1:]) if shape[:1] == (1,) else shape for i, shape in found.items() if i is not None}


def _usual(shape: Any, declared: Sizes) -> Sizes:
    return tuple(declared[axis] if isinstance(dim, Expr) else dim for axis, dim in enumerate(shape))
