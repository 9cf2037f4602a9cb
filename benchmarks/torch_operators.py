"""PyTorch's own operator tests (`op_db`) through `torch.compile(backend="strop")`, against eager mode.

A job is one operator in one type, with static or dynamic sizes; or its error inputs. An operator is native if Dynamo
captures all its float32 samples whole, and strop leaves nothing of them to PyTorch. Results, their strides and any
changes to the inputs must be those of eager mode. Exits 1 if a sample is wrong, or under 75% are native.
"""

from __future__ import annotations

import argparse
import json
import logging
import random
import signal
import sys
import traceback
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves

OPERATORS = {op.full_name: op for op in database.op_db}
TYPES = ("float32", "float64", "int64", "bool")
PATIENCE = 2  # seconds of processor time for a sample
PER_GRAPH = 8  # samples that share one compilation
# The relative error allowed, and the absolute one as a share of the largest element or of 1.
TOLERANCES = {torch.float32: (1e-4, 1e-5), torch.complex64: (1e-4, 1e-5), torch.float64: (1e-9, 1e-10)}
UNINITIALISED = ("empty", "new_empty", "resize_")
TIES = ("topk", "kthvalue", "mode", "median", "nanmedian")  # may give the position of any among equal elements
WORST_FIRST = ("wrong", "wrong without strop too", "not captured", "left to PyTorch", "native", "raises", "no samples")


class Job(NamedTuple):
    name: str
    dtype: str
    mode: str  # "static", "dynamic" or "errors"


class Outcome(NamedTuple):
    status: str
    detail: str = ""
    samples: int = 0


class Reports(logging.Handler):
    """What the backend logs while this is entered: the regions of each graph, and the operators left to PyTorch."""

    def __enter__(self):
        self.regions, self.left, self.messages = [], [], []
        logging.getLogger("strop").setLevel(logging.INFO)
        logging.getLogger("strop").addHandler(self)
        return self

    def __exit__(self, *error):
        logging.getLogger("strop").removeHandler(self)

    def emit(self, record):
        self.regions += [record.regions] if hasattr(record, "regions") else []
        self.left += getattr(record, "left", [])
        self.messages += [record.getMessage()] if getattr(record, "left", []) else []


def within(seconds, function):
    """The function's result, or `None` if PyTorch is still tracing after so much processor time.

    Its algebra of sizes can take many minutes. If strop is what takes so long, that is an error.
    """

    def interrupt(_, frame):
        modules = [each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame)]
        owner = next((name for name in modules if name.startswith(("strop", "torch"))), "")
        raise TimeoutError("strop is too slow") if owner.startswith("strop") else KeyboardInterrupt

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return function()
    except KeyboardInterrupt:  # which Dynamo lets through
        if signal.getitimer(signal.ITIMER_PROF)[0]:
            raise
        return None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def all_jobs():
    jobs = []
    for name, op in OPERATORS.items():
        types = [each for each in TYPES if getattr(torch, each) in op.supported_dtypes("cpu")]
        if not name.startswith("jiterator"):  # which needs CUDA, whatever types it lists
            jobs += [Job(name, each, mode) for each in types for mode in ("static", "dynamic")]
            jobs += [Job(name, "", "errors")] if op.error_inputs_func else []
    return jobs


def arguments_of(sample):
    return sample.input, tuple(sample.args), dict(sample.kwargs)


def samples_of(job):
    """Made afresh, and the same on every call."""
    torch.manual_seed(0), random.seed(0)
    return [arguments_of(each) for each in OPERATORS[job.name].sample_inputs("cpu", getattr(torch, job.dtype))]


def on_samples(op):
    """A view is also copied, so that a region has to follow it."""
    packet = getattr(torch.ops.aten, op.name, None)
    is_view = any(getattr(packet, each).is_view for each in getattr(packet, "overloads", list)())
    call = op.op

    def function(samples):
        results = [call(first, *args, **kwargs) for first, args, kwargs in samples]
        return results, [each.clone() for each in results if isinstance(each, torch.Tensor) and is_view]

    return function


def run(function, samples, backend=None, dynamic=False):
    """The results, and the inputs as they are afterwards."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        if backend:
            function = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
        return function(samples), samples


def compare(name, got, expected):
    (results, copies), inputs = got
    (wanted, wanted_copies), wanted_inputs = expected
    for result, want, (first, _, _) in zip(results, wanted, wanted_inputs, strict=True):
        if name.partition(".")[0] in TIES and isinstance(want, tuple) and first.unique().numel() < first.numel():
            result, want = result[0], want[0]
        assert_same(result, want, values=not name.startswith(UNINITIALISED))
    assert_same([copies, inputs], [wanted_copies, wanted_inputs], values=not name.startswith(UNINITIALISED))


def assert_same(got, expected, values):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert not isinstance(theirs, int | float) or ours == theirs or theirs != theirs, f"{ours} for {theirs}"
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{ours.shape} {ours.dtype} for {theirs.shape}"
        if theirs.layout == torch.strided and theirs.numel():
            strides = [[step for step, size in zip(x.stride(), x.shape) if size > 1] for x in (ours, theirs)]
            assert strides[0] == strides[1], f"strides {ours.stride()} for {theirs.stride()}"
        if values and theirs.layout == torch.strided and theirs.numel():
            rtol, atol = TOLERANCES.get(theirs.dtype, (None, None))
            if atol:
                atol *= max(1.0, float(theirs.abs().nan_to_num(0, 0, 0).max()))
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)


def attempt(job, chosen, backend):
    """What is wrong with these samples under a backend: an error, or `None`."""
    function, (ours, theirs) = on_samples(OPERATORS[job.name]), (samples_of(job) for _ in range(2))
    expected = run(function, [theirs[i] for i in chosen])
    try:
        compare(job.name, run(function, [ours[i] for i in chosen], backend, job.mode == "dynamic"), expected)
    except Exception as error:
        return getattr(error, "inner_exception", error)
    return None


def judge_samples(job, chosen):
    with Reports() as reports:
        error = attempt(job, chosen, "strop")
    if error is None:
        return Outcome("left to PyTorch" if reports.left else "native", "; ".join(reports.messages[:1]))
    detail = f"samples {chosen}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError):
        return Outcome("not captured", detail)
    if len(chosen) > 1:
        return worst([judge_samples(job, [i]) for i in chosen])
    # That backend traces as strop's does, and then runs PyTorch's own kernels.
    if (theirs := attempt(job, chosen, "aot_eager")) is not None and str(theirs)[:20] == str(error)[:20]:
        return Outcome("wrong without strop too" if isinstance(error, AssertionError) else "not captured", detail)
    return Outcome("wrong", detail)


def raises(function, samples, backend=None):
    try:
        torch.compiler.reset()
        with torch.no_grad():
            (torch.compile(function, backend=backend) if backend else function)(samples)
    except Exception:
        return True
    return False


def judge_errors(job, most, seed):
    op, outcomes = OPERATORS[job.name], []
    function, count = on_samples(op), len(list(op.error_inputs("cpu")))
    for i in share(count, most, seed):

        def sample(i=i):
            return [arguments_of(list(op.error_inputs("cpu"))[i].sample_input)]

        if not raises(function, sample()):
            continue
        if raises(function, sample(), "strop"):
            outcomes.append(Outcome("raises"))
        else:
            status = "wrong" if raises(function, sample(), "aot_eager") else "wrong without strop too"
            outcomes.append(Outcome(status, f"error input {i}: {list(op.error_inputs('cpu'))[i].error_regex}"))
    return worst(outcomes)._replace(samples=len(outcomes))


def share(count, most, seed):
    return sorted(random.Random(seed).sample(range(count), min(count, most or count)))


def worst(outcomes):
    return min(outcomes, key=lambda each: WORST_FIRST.index(each.status), default=Outcome("no samples"))


def judge(job, most=0, seed=0):
    """Try an operator's samples. With `most`, so many of its samples are drawn."""
    op = OPERATORS[job.name]
    # Random operators come wrapped in a function that sets the seed, which Dynamo cannot trace.
    database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    with warnings.catch_warnings(action="ignore"):
        if job.mode == "errors":
            return judge_errors(job, most, f"{seed} {job}")
        samples, function = samples_of(job), on_samples(op)
        chosen = [i for i in share(len(samples), most, f"{seed} {job}") if not raises(function, [samples[i]])]
        groups = [chosen[i : i + PER_GRAPH] for i in range(0, len(chosen), PER_GRAPH)]
        slow = Outcome("not captured", "PyTorch takes too long to trace it")
        outcomes = [within(PATIENCE * len(each) + 5, partial(judge_samples, job, each)) or slow for each in groups]
        return worst(outcomes)._replace(samples=len(chosen))


def summarize(outcomes):
    """Print the totals, and return whether they pass."""
    groups = {}
    for job, outcome in outcomes.items():
        groups.setdefault(f"{job.dtype} {job.mode}".strip(), []).append(outcome)
    for group, each in groups.items():
        counts = ", ".join(f"{count} {status}" for status, count in Counter(x.status for x in each).most_common())
        print(f"{group}: {len(each)} operators, {sum(x.samples for x in each)} samples: {counts}")
    floats = [outcome.status for job, outcome in outcomes.items() if job[1:] == ("float32", "static")]
    native = floats.count("native") / len(floats) if floats else 1
    wrong = sum(outcome.status == "wrong" for outcome in outcomes.values())
    print(f"{native:.1%} of the float32 operators are native, and {wrong} jobs are wrong.")
    return native >= 0.75 and not wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators, by default all")
    parser.add_argument("--types", nargs="+", default=TYPES, choices=TYPES)
    parser.add_argument("--modes", nargs="+", default=["static", "dynamic", "errors"])
    parser.add_argument("--samples", type=int, default=0, help="draw so many for each job; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", default="1/1", help="such as 2/4, for the second of every four jobs")
    parser.add_argument("--results", type=Path, help="a file to resume from and add to, which shards may share")
    options = parser.parse_args()
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    jobs = [job for job in all_jobs() if job.mode in options.modes and job.dtype in ("", *options.types)]
    jobs = [job for job in jobs if not options.names or job.name in options.names]
    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    outcomes = {Job(*job): Outcome(*outcome) for job, outcome in map(json.loads, lines)}
    shard, shards = map(int, options.shard.split("/"))
    for job in jobs[shard - 1 :: shards]:
        if job not in outcomes:
            outcomes[job] = outcome = judge(job, options.samples, options.seed)
            if outcome.status not in ("native", "raises"):
                print(*job, f"{outcome.status}: {outcome.detail}", flush=True)
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps([job, outcome]), file=file)
    sys.exit(not summarize({job: outcomes[job] for job in jobs if job in outcomes}))


if __name__ == "__main__":
    main()
