"""Other instructions for the same sum, which `Loops` uses if it is given a strategy. Models are compiled with none.

- "bitselect" picks a leaky ReLU's side by the sign bit, so -0.0 is multiplied by the slope too.
- "minmax" adds a leaky ReLU's two sides, cut apart by an integer minimum and maximum, so -0.0 gives 0.0.
  In a reduction it is the minimum or maximum that keeps a NaN, as with no strategy.
- "pminmax" reduces by comparing and selecting, which passes over a NaN and keeps the earlier of two zeros.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from strop.kernels import terms
from strop.kernels.instructions import COMBINE
from strop.kernels.step import Step
from strop.kernels.terms import F32, I32, Term
from strop.simd import Vec, select

LEAKY = ("bitselect", "minmax")
EXTREMES = ("minmax", "pminmax")


def combiner(kind: str, strategy: str) -> Callable[[Vec, Vec], Vec]:
    if strategy == "pminmax" and kind in ("min", "max"):
        return lambda total, x: select(x < total if kind == "min" else total < x, x, total)
    return COMBINE[kind]


def rewritten(step: Step, strategy: str) -> Step:
    """The step with each leaky ReLU of its result in the strategy's form."""
    if strategy not in LEAKY:
        return step
    return replace(step, result=terms.rewritten(step.result, lambda term: _leaky(term, strategy)))


# where(x < 0, x * slope, x) -> where(bits(x) < 0, x * slope, x), or max(bits(x), 0) + min(bits(x), 0) * slope
def _leaky(term: Term, strategy: str) -> Term:
    match term:
        case Term(op="where", args=(Term(op="less", args=(x, Term(op="constant", detail=0))), scaled, kept)) if (
            kept is x and x.dtype == F32 and scaled.op == "mul" and scaled.args[0] is x
        ):
            bits, zero = terms.elementwise("bitcast", [x], F32, I32), terms.constant(0, I32)
            if strategy == "bitselect":
                return replace(term, args=(terms.make("less", bits, zero), scaled, x))
            high, low = (
                terms.elementwise("bitcast", [terms.make(op, bits, zero)], I32, F32) for op in ("maximum", "minimum")
            )
            return terms.make("add", high, terms.make("mul", low, scaled.args[1]))
    return term
