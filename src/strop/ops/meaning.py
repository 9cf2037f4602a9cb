"""An operator of `strop.ops`, and its decomposition: what it does with float16, mixed and quantised operands."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, Literal, get_args, get_origin

import numpy as np

from strop.errors import ModelError
from strop.ir import Node, Quantization, Value
from strop.operators import primitives as p
from strop.operators.numbers.promotion import common_type, real
from strop.operators.numbers.quantized import quantize
from strop.operators.replay import substitute
from strop.operators.tape import current
from strop.operators.tracing import as_list
from strop.ops.tensors import ANY, Role

# computes: on real numbers, in float32 at least. Quantised operands give float32 unless told otherwise.
# bounded:  the same, but results lie in the range of the first operand, so they keep its quantisation.
# moves:    results are elements of the operands, so their type stays, and their bytes if they share a quantisation.
# raw:      the body takes operands as they are.
Style = Literal["computes", "bounded", "moves", "raw"]


@dataclass(frozen=True, eq=False)
class Operator:
    """One public operator.

    `body` is a function of values. Its annotations tell tensors, which are a node's inputs, from attributes.
    """

    name: str
    body: Callable[..., Any]
    kinds: str
    style: Style
    elementwise: bool

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.body)

    @cached_property
    def hints(self) -> dict[str, Any]:
        """The type of each parameter, and of the result."""
        return inspect.get_annotations(self.body, eval_str=True)

    @cached_property
    def tensors(self) -> dict[str, Role]:
        """The role of each tensor parameter."""
        return {name: roles[0] for name in self.signature.parameters if (roles := _roles(self.hints[name]))}

    @cached_property
    def variadic(self) -> bool:
        """Whether the one tensor parameter is a sequence."""
        return any(get_origin(self.hints[name]) is Sequence for name in self.tensors)

    def is_optional(self, name: str) -> bool:
        return type(None) in get_args(self.hints[name])

    @cached_property
    def stateful(self) -> bool:
        return "state" in self.signature.parameters

    @cached_property
    def pack(self) -> Callable[[list[Any]], Any]:
        """Results as the signature has them: a tuple, a list, or just one."""
        container: Any = get_origin(self.hints["return"])
        return container if container in (tuple, list) else itemgetter(0)

    def data(self, operands: Sequence[Any]) -> list[int]:
        """The positions of the operands that are data."""
        roles = [*self.tensors.values()] * (len(operands) if self.variadic else 1)
        return [i for i, x in enumerate(operands) if roles[i] is Role.DATA and x is not None]

    def decompose(self, node: Node, *inputs: Any) -> list[Value]:
        attrs = {name: substitute(attr, current().context.facts.sizes) for name, attr in node.attrs.items()}
        data = {i: inputs[i] for i in self.data(inputs)}
        numbers, narrow = self._prepared(data)
        operands = [numbers.get(i, x) for i, x in enumerate(inputs)]
        own = {name: attr for name, attr in attrs.items() if name in self.signature.parameters}
        results = as_list(self.body(**dict(zip(self.tensors, [operands] if self.variadic else operands)), **own))
        roles = _roles(self.hints["return"]) * len(results)  # one role may stand for a whole list
        values = list(data.values())
        wanted = attrs.get("output_quantization") or self._kept(values)
        if wanted is None and attrs.get("output_dtype"):
            raise ModelError("output_dtype is the type of a quantised result, so it needs output_quantization")
        dtype = attrs.get("output_dtype") or stored_type(values)
        if self.style == "moves" and (kept := self._kept(values)):
            results = [p.annotate(x, kept) if role is Role.DATA else x for x, role in zip(results, roles)]
        return [_deliver(x, wanted, dtype, narrow) if role is Role.DATA else x for x, role in zip(results, roles)]

    def _kept(self, data: Sequence[Value]) -> Quantization | None:
        """The quantisation that results inherit."""
        if self.style not in ("bounded", "moves") or not data or not data[0].quantization:
            return None
        shared = all((x.dtype, x.quantization) == (data[0].dtype, data[0].quantization) for x in data)
        return data[0].quantization if data[0].quantization.per_tensor and shared else None

    def _prepared(self, data: dict[int, Value]) -> tuple[dict[int, Value], bool]:
        """The data as the body takes them, and whether its float32 results go back to float16."""
        if not data or self.style == "raw" or (self.style == "moves" and self._kept(list(data.values()))):
            return data, False
        reals = {i: real(x) for i, x in data.items()}
        dtype = common_type(list(reals.values()))
        if self.kinds != ANY and dtype.kind not in self.kinds:
            raise ModelError(f"it does not take {'quantised tensors' if reals != data else dtype.name}")
        if self.style == "moves" or dtype != np.float16:
            return {i: p.cast(x, dtype) for i, x in reals.items()}, False
        return {i: p.cast(x, np.float32) for i, x in reals.items()}, True


def _roles(hint: Any) -> list[Role]:
    """The roles of the tensors in a type, such as `Tensor | None` or `tuple[Tensor, Indices]`."""
    return [hint] if isinstance(hint, Role) else [role for part in get_args(hint) for role in _roles(part)]


def stored_type(operands: Sequence[Value]) -> np.dtype:
    """The default type of a quantised result."""
    return next((x.dtype for x in operands if x.quantization), np.dtype(np.int8))


def _deliver(x: Value, quantization: Quantization | None, dtype: Any, narrow: bool) -> Value:
    if quantization is None:
        return p.cast(x, np.float16) if narrow and x.dtype == np.float32 else x
    return x if (x.quantization, x.dtype) == (quantization, dtype) else quantize(real(x), quantization, dtype)


OPERATORS: dict[str, Operator] = {}
