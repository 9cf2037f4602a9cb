"""A model's own scalars, such as a learned gain or a tensor's scale, lie among its weights and not in its code.

So layers that differ only in those numbers share a kernel, as does the same model with new weights, and the code in
the cache does not give them away. Round numbers and a polynomial's coefficients belong to the formula, and stay.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from strop.kernels import terms
from strop.kernels.step import Step
from strop.kernels.terms import Term

ARITHMETIC = ("add", "sub", "mul", "div", "mul_add")


def learned_scalars(step: Step) -> list[Term]:
    """The constants in the step's arithmetic that are to be read from memory."""
    arithmetic = [term for term in step.terms() if term.op in ARITHMETIC and term.dtype == np.float32]
    operands = {arg: None for term in arithmetic for arg in term.args if arg.op == "constant"}
    for term in arithmetic:
        if term.op == "mul_add" and term.args[1].op == "mul_add":  # two steps of Horner's rule
            for arg in (*term.args, *term.args[1].args):
                operands.pop(arg, None)
    return [term for term in operands if not _is_round(term.detail)]


def reading_scalars(step: Step, scalars: list[Term], view: int) -> Step:
    """The step with each of the scalars read from its position in that view."""
    read = {term: replace(term, op="scalar", detail=(view, i)) for i, term in enumerate(scalars)}

    def rule(term: Term) -> Term:
        return replace(term, args=tuple(read.get(arg, arg) for arg in term.args)) if term.op in ARITHMETIC else term

    summand = step.summand and terms.rewritten(step.summand, rule)
    return replace(step, result=terms.rewritten(step.result, rule), summand=summand)


def _is_round(number: float) -> bool:
    """Whether it has at most three decimal digits, or is a power of two."""
    return not np.isfinite(number) or np.float32(f"{number:.3g}") == number or abs(np.frexp(number)[0]) == 0.5
