"""The zoo's PyTorch architectures through `torch.compile(backend="strop")`, each at six sizes beside eager mode.

Exits 1 unless all agree, and nine in ten are one native region for each of Dynamo's graphs. Dynamo can take many
minutes over a graph with open sizes, before any backend sees it. That model is compiled for each size instead.
"""

from __future__ import annotations

import logging
import sys
import time
import warnings
from typing import NamedTuple

import torch
from support.measure import arguments, markdown, markdown_row, selected
from torch.utils._pytree import tree_leaves
from torch_operators import Reports, within
from zoo_models import SIZES, torch_export, torch_models, transformers_models

from strop.tools.verify.compare import difference

CALLS = 6
PATIENCE = 45  # seconds of processor time for open sizes
NAMES = [*torch_models.MODELS, *transformers_models.MODELS]


class Outcome(NamedTuple):
    problem: str  # empty if all the results agree
    left: str  # the operators that ran in PyTorch
    graphs: int


def accepted(model) -> list:
    """The first inputs that eager mode takes, with its results."""
    calls = []
    for size in SIZES:
        inputs = model.inputs(*size)
        try:
            calls.append((inputs, model(*inputs)))
        except (RuntimeError, ValueError):
            continue
    return calls[:CALLS]


def disagreement(model, dynamic: bool | None) -> str:
    compiled, calls = torch.compile(model, backend="strop", dynamic=dynamic), accepted(model)
    for i, (inputs, wanted) in enumerate(calls):
        for ours, theirs in zip(tree_leaves(compiled(*inputs)), tree_leaves(wanted), strict=True):
            if not (found := difference("result", ours.numpy(), theirs.numpy())).passed:
                return f"call {i + 1}: {found}"
    return "" if len(calls) == CALLS else f"eager mode takes only {len(calls)} of the sizes"


def judge(name: str, dynamic: bool | None = None) -> Outcome:
    torch.compiler.reset()
    with torch.no_grad(), Reports() as reports, torch._dynamo.config.patch(recompile_limit=64):
        try:
            problem = disagreement(torch_export.build(name), dynamic)
        except Exception as error:  # Dynamo has errors of its own
            problem = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    assert reports.left or max(reports.regions, default=0) <= 1
    return Outcome(problem, ", ".join(sorted(set(reports.left))), len(reports.regions))


def judge_in_time(name: str) -> tuple[Outcome, str]:
    """The outcome, and which kind of sizes it is for."""
    outcome = within(PATIENCE, lambda: judge(name))
    return (outcome, "open") if outcome else (judge(name, dynamic=False), "fixed")


def main() -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.ERROR)
    print(markdown(["Architecture", "Result", "Sizes", "Graphs", "Left to PyTorch", "Seconds"], []))
    outcomes = []
    for name in selected(arguments(__doc__), dict.fromkeys(NAMES)):
        start = time.process_time()
        each, sizes = judge_in_time(name)
        outcomes.append(each)
        cells = [name, each.problem or "agrees", sizes, each.graphs, each.left, round(time.process_time() - start)]
        print(markdown_row(cells), flush=True)
    agreeing, whole = (
        sum(not each.problem for each in outcomes),
        sum(each.graphs and not each.left for each in outcomes),
    )
    print(f"\nOf {len(outcomes)} architectures, {agreeing} agree, and {whole} are one native region for each graph.")
    sys.exit(agreeing < len(outcomes) or whole < 0.9 * len(outcomes))


if __name__ == "__main__":
    main()
