"""How strop behaves in a long-lived process: shared threads, idle CPU use, and memory over many calls and loads."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from support.catalog import benchmarks
from support.measure import arguments, markdown, memory, stopwatch, timed

import strop


def caller(name: str, **options: Any) -> Callable[[], object]:
    benchmark = benchmarks(name)[0]
    model = strop.load(benchmark.path, **options)
    return partial(model.run, *benchmark.inputs(model.inputs))


def growth(step: Callable[[], object], count: int) -> str:
    """The memory gained over `count` steps, once a tenth as many have warmed the allocator."""
    sizes = []
    for steps in (count // 10 + 1, count):
        for _ in range(steps):
            step()
        gc.collect()
        sizes.append(memory())
    return f"{(sizes[1] - sizes[0]) / 1e6:+.2f} MB"


def from_threads(call: Callable[[], object], threads: int, count: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda _: call(), range(count)))


if __name__ == "__main__":
    args = arguments(__doc__)
    calls, loads, requests, pause = (100, 2, 8, 0.1) if args.quick else (1_000_000, 500, 2000, 3)
    names = (
        ["tiny_vww", "tiny_resnet8", "tiny_kws_int8"] if args.quick else ["mobilenet_v2_224_int8", "hand", "movenet"]
    )
    models = {name: caller(name) for name in names}
    *apart, in_turn = timed(args, models | {"in turn": lambda: [call() for call in models.values()]}, 2)
    before = time.process_time()
    time.sleep(pause)
    idle = (time.process_time() - before) / pause
    serial, parallel = (stopwatch(from_threads, caller(names[0], threads=1), n, requests) for n in (1, 8))
    rows = [
        ["Three threaded models in turn, over the sum of their separate times", f"{in_turn / sum(apart):.2f}x"],
        ["CPU use when idle, straight after a threaded call", f"{idle:.2%}"],
        ["Throughput of eight callers on one single-threaded model, over one caller's", f"{serial / parallel:.2f}x"],
        [f"Memory over {calls:,} calls", growth(caller("microwakeword"), calls)],
        [f"Memory over {loads} loads and drops", growth(partial(strop.load, benchmarks("tiny_vww")[0].path), loads)],
    ]
    print(markdown(["Measure", "Result"], rows))
