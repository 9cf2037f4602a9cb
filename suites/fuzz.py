"""Mutated model files, from `strop.load` to native execution: each must give a result or a `StropError`.

    python suites/fuzz.py --count 100000      # keeps each file that escapes in build/fuzz
    python suites/fuzz.py build/fuzz/17.onnx  # tries one again, with its traceback

Workers may use 2 GB of address space, and 10 s of processor time for a file.
"""

import argparse
import collections
import contextlib
import faulthandler
import functools
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
from fuzz_mutations import mutate

import strop
from strop import formats
from strop.ir.dims import evaluate
from strop.simd import llvm

MEMORY, SECONDS = 2 << 30, 10
STUCK = 300  # seconds by the clock, for a worker that waits without using the processor
PATIENCE = 2  # seconds, after which a model with a loop gets Ctrl-C: it may be endless and yet sound
LARGEST_INPUT = 1 << 22  # elements
BATCH = 10_000  # files for one worker
SOUND = ("ran", "repeated", "refused", "input refused", "interrupted")


def attempt(data, seen):
    """The outcome of one file. `seen` holds the graphs that have run already."""
    try:
        graph = formats.read(data)
        contents = [(v.quantization, v.data is None or v.data.tobytes()) for v in graph.values()]
        if (key := hash((str(graph), *contents))) in seen:
            return "repeated"
        seen.add(key)
        rng = np.random.default_rng(list(data[-64:]) + [len(data)])
        rounding = str(rng.choice(["fast", "fast", "reference", "micro"]))
        model = strop.load(data, threads=int(rng.choice([1, 2])), rounding=rounding)
    except strop.StropError as error:
        if isinstance(error.__cause__, RecursionError):  # no file here is deep enough to deserve it
            raise
        return "refused"
    outcome = "input refused"
    loops = any(word in node.op.lower() for node in graph.walk() for word in ("while", "loop"))
    for wild in (False, True):
        sizes = collections.defaultdict(lambda: int(rng.choice([1, 2, 3, 4, 8, 17, 0])))
        inputs = [random_input(spec, sizes, wild, rng) for spec in model.inputs]
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE * loops)
            with contextlib.suppress(strop.StropError):
                model.run(*inputs)
                outcome = "ran"
        except KeyboardInterrupt:
            return "interrupted"
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return outcome


def random_input(spec, sizes, wild, rng):
    """Small numbers, which pass most checks; or, if `wild`, any bits."""
    shape = [evaluate(dim, {name: sizes[name] for name in sorted(getattr(dim, "symbols", ()))}) for dim in spec.shape]
    count = np.prod(shape, dtype=float)
    if count > LARGEST_INPUT:
        return np.zeros(1, spec.dtype)
    if spec.dtype.hasobject:
        return np.array(rng.choice(["", "a", "a b", "1", "-2.5e9", "é\n"], shape), object)
    if wild and spec.dtype != bool:
        return np.frombuffer(rng.bytes(int(count) * spec.dtype.itemsize), spec.dtype).reshape(shape)
    return np.asarray(rng.uniform(0, 4, shape)).astype(spec.dtype)


def mutant(seeds, number):
    rng = random.Random(number)
    kind = list(seeds)[number % len(seeds)]
    return kind, mutate(kind, rng.choice(seeds[kind]), rng.choice(seeds[kind]), rng)


def confine():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGPROF, all_threads=False, chain=True)
    warnings.simplefilter("ignore")
    llvm.compile_object = functools.lru_cache(2048)(llvm.compile_object)  # many mutants differ only in weights


def work(seeds, numbers, pipe):
    confine()
    seen = set()
    for number in numbers:
        data = mutant(seeds, number)[1]
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        signal.alarm(STUCK)
        try:
            pipe.send(attempt(data, seen))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            pipe.send(f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {str(error)[:150]!r}")


def outcomes(seeds, first, end):
    """The outcome of each mutant in turn. A worker that dies is followed by another."""
    context = multiprocessing.get_context("spawn")
    while first < end:
        numbers = range(first, min(first + BATCH, end))
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=work, args=(seeds, numbers, theirs), daemon=True)
        worker.start()
        theirs.close()
        try:
            for _ in numbers:
                first += 1
                yield ours.recv()
        except EOFError:
            worker.join()
            yield "too slow" if worker.exitcode == -signal.SIGPROF else f"died with status {worker.exitcode}"
        worker.join()


def fuzz(seeds, first, count, folder):
    """Print each escape and a tally, and return whether there was none."""
    tally, start = collections.defaultdict(collections.Counter), time.monotonic()
    for number, outcome in enumerate(outcomes(seeds, first, first + count), first):
        kind = list(seeds)[number % len(seeds)]
        tally[kind][outcome if outcome in SOUND else "escaped"] += 1
        if outcome not in SOUND:
            folder.mkdir(parents=True, exist_ok=True)
            (path := folder / f"{number}.{kind}").write_bytes(mutant(seeds, number)[1])
            print(f"{path}: {outcome}", flush=True)
    for kind, counts in tally.items():
        print(f"{kind}, from {len(seeds[kind])} files:", ", ".join(f"{n} {name}" for name, n in counts.most_common()))
    print(f"{count} files in {time.monotonic() - start:.0f} s")
    return not any(counts["escaped"] for counts in tally.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="files to try as they are")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first mutant, which is its seed")
    parser.add_argument("--keep", type=Path, default=Path("build/fuzz"), help="the folder for files that escape")
    arguments = parser.parse_args()
    os.environ.update(STROP_CACHE_DIR=os.devnull, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if not arguments.files:
        sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
        from fuzz_seeds import gather

        seeds = gather(node_tests=arguments.count > 1000)
        sys.exit(not fuzz(seeds, arguments.first, arguments.count, arguments.keep))
    confine()
    for path in arguments.files:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        print(f"{path}: {attempt(path.read_bytes(), set())}")


if __name__ == "__main__":
    main()
