"""The one wrapper, which makes a function of values into a public operator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from inspect import Parameter
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

from numpy.typing import DTypeLike

from strop.ir import Expr, Quantization, Value
from strop.operators.registry import decomposition
from strop.operators.tape import is_recording
from strop.ops import eager
from strop.ops.meaning import OPERATORS, Operator, Style
from strop.ops.record import add_node
from strop.ops.tensors import FLOAT

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

OPTIONS = [
    Parameter("output_quantization", Parameter.KEYWORD_ONLY, default=None, annotation="Quantization | None"),
    Parameter("output_dtype", Parameter.KEYWORD_ONLY, default=None, annotation="DTypeLike | None"),
    Parameter("name", Parameter.KEYWORD_ONLY, default="", annotation="str"),
]


class Public(Protocol[P, R]):
    """An operator's own signature, or that with the options which every operator takes."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(
        self, *args: Any, output_quantization: Quantization, output_dtype: DTypeLike = ..., **kwargs: Any
    ) -> R: ...
    @overload
    def __call__(self, *args: Any, name: str, **kwargs: Any) -> R: ...


def operator(
    kinds: str = FLOAT, style: Style = "computes", elementwise: bool = False, name: str = "", doc: str = ""
) -> Callable[[Callable[P, R]], Public[P, R]]:
    """Define an operator on data of these `kinds`. `name` and `doc` are for a body that serves several."""

    def define(body: Callable[P, R]) -> Public[P, R]:
        if name:
            body.__name__, body.__qualname__, body.__doc__ = name, name, doc
        defined = Operator(body.__name__.rstrip("_"), body, kinds, style, elementwise)
        OPERATORS[defined.name] = defined
        decomposition(f"ops.{defined.name}")(defined.decompose)
        return cast(Public[P, R], _public(defined))

    return define


def _public(defined: Operator) -> Callable[..., Any]:
    own, tensors, variadic = defined.signature.parameters, list(defined.tensors), defined.variadic
    signature = defined.signature.replace(parameters=[*own.values(), *[o for o in OPTIONS if o.name not in own]])
    positional = [name for name, each in own.items() if each.kind != each.KEYWORD_ONLY]
    required, allowed = {name for name, each in own.items() if each.default is each.empty}, set(signature.parameters)

    @functools.wraps(defined.body)
    def call(*args: Any, **kwargs: Any) -> Any:
        attrs = dict(zip(positional, args), **kwargs)
        if len(attrs) != len(args) + len(kwargs) or not required <= attrs.keys() <= allowed:
            signature.bind(*args, **kwargs)  # too slow for every call, but it words the TypeError
        operands = list(attrs.pop(tensors[0])) if variadic else [attrs.pop(name, None) for name in tensors]
        if is_recording() and _is_symbolic([operands, list(attrs.values())]):
            return add_node(defined, operands, attrs)
        return eager.run(defined, operands, attrs)

    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


def _is_symbolic(item: Any) -> bool:
    return isinstance(item, Value | Expr) or (isinstance(item, list | tuple) and any(map(_is_symbolic, item)))
