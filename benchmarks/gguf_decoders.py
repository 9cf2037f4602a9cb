"""strop and llama.cpp on the same GGUF files: tokens a second, peak memory and perplexity.

A case is a model and a form, as in `smollm2-Q4_0`. The model `1b` has Llama 3.2 1B's shape, with random weights.
"""

from __future__ import annotations

import argparse
import statistics
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from decoder_files import SMOLLM2
from support.catalog import models_folder
from support.measure import in_new_process, markdown, memory, selected, stopwatch

FORMS = ("Q4_0", "Q4_K_M", "Q8_0")
BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
COLUMNS = ("Prompt of 128", "Prompt of 512", "Decode", "Decode after 1,000", "8 callers")
CONTEXT, CALLERS = 1024 + 256, 8
TOKENS = np.random.default_rng(0).integers(100, 40_000, 1000).tolist()


def gguf_path(model: str, form: str) -> Path:
    if not (path := models_folder() / f"{model}-{form}.gguf").exists():
        in_new_process(_make, model, form, path)
    return path


def _make(model: str, form: str, path: Path) -> None:
    import transformers
    from support import gguf_files

    if form != "F16":
        gguf_files.quantize(gguf_path(model, "F16"), form, path)
        return
    if model == "1b":
        network = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**BILLION))
    else:
        network = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2)
    gguf_files.write_gguf(network, path.with_suffix(".part")).rename(path)


class Strop:
    """strop's decoder, with the interface of `gguf_files.LlamaCpp`."""

    def __init__(self, path: Path, threads: int, sequences: int = 1):
        from strop.generation.checkpoints import open_engine

        self.engine = open_engine(path, threads=threads)
        self.caches = [self.engine.cache() for _ in range(sequences)]

    def rewind(self, length: int) -> None:
        for cache in self.caches:
            cache.rewind(min(length, cache.length))

    def extend(self, rows) -> np.ndarray:
        return self.engine.run(list(zip(self.caches, rows)))


def llama_cpp(path: Path, threads: int, sequences: int = 1, flash: bool = False):
    from support.gguf_files import LlamaCpp

    return LlamaCpp(path, threads, CONTEXT if sequences == 1 else 256, sequences, flash)


MAKERS = {"strop": Strop, "llama.cpp": llama_cpp, "llama.cpp, flash attention": partial(llama_cpp, flash=True)}


def prompt_rate(runtime, length: int) -> float:
    runtime.rewind(0)
    return length / stopwatch(runtime.extend, [TOKENS[:length]])


def decode_rate(runtime, length: int, callers: int = 1, steps: int = 9) -> float:
    runtime.rewind(length)
    return callers / statistics.median(stopwatch(runtime.extend, [[token]] * callers) for token in TOKENS[:steps])


def best_rates(runtimes: dict, rate, rounds: int) -> list[float]:
    """The contestants take turns. Each waits until the last one's threads have stopped spinning."""

    def rested(runtime) -> float:
        time.sleep(0.05)
        return rate(runtime)

    return np.max([[rested(each) for each in runtimes.values()] for _ in range(rounds)], 0).tolist()


def speeds(path: Path, threads: int, rounds: int) -> list[list[float]]:
    """For each column, each contestant's tokens a second."""
    runtimes = {name: make(path, threads) for name, make in MAKERS.items()}
    columns = [best_rates(runtimes, partial(prompt_rate, length=128), rounds + 1)]
    columns.append(best_rates(runtimes, partial(prompt_rate, length=512), rounds))
    for runtime in runtimes.values():
        runtime.extend([TOKENS[512:]])
    late, early = (best_rates(runtimes, partial(decode_rate, length=length), rounds) for length in (1000, 128))
    runtimes = {name: make(path, threads, CALLERS) for name, make in MAKERS.items()}
    for runtime in runtimes.values():
        runtime.extend([TOKENS[i : i + 32] for i in range(CALLERS)])
    return [*columns, early, late, best_rates(runtimes, partial(decode_rate, length=32, callers=CALLERS), rounds)]


def peak(make, path: Path) -> int:
    prompt_rate(runtime := make(path, 1), 128)
    decode_rate(runtime, 128)
    return memory(peak=True)


def perplexities(path: Path) -> list[float]:
    """On Python's own help texts, token by token."""
    from scipy.special import log_softmax
    from tokenizers import Tokenizer

    text, results = Tokenizer.from_pretrained(SMOLLM2).encode(topics["execmodel"]).ids[:1000], []
    for runtime in (Strop(path, 1), llama_cpp(path, 1)):
        scores = [log_softmax(runtime.extend([[token]])[0])[wanted] for token, wanted in pairwise(text)]
        results.append(float(np.exp(-np.mean(scores))))
    return results


def report(name: str, path: Path, args: argparse.Namespace) -> None:
    from strop.runtime.peaks import memory_rate

    for threads in args.threads:
        columns = in_new_process(speeds, path, threads, args.rounds)
        rows = [[maker, *[f"{column[i]:,.1f}" for column in columns]] for i, maker in enumerate(MAKERS)]
        rows.append(["strop over the better", *[f"{ours / max(theirs):.2f}x" for ours, *theirs in columns]])
        print(markdown([f"{name}, {threads} thread(s)", *COLUMNS], rows))
        rate, bandwidth = columns[2][0] * path.stat().st_size, memory_rate(1 << 30, stores=False)
        print(f"\nDecoding reads {rate / 1e9:.0f} GB/s, and one core can read {bandwidth / 1e9:.0f}.", end=" ")
        print(f"8 callers get {columns[4][0] / columns[0][0]:.0%} of a prompt's rate.\n", flush=True)
    if not args.speed_only:
        ours, *theirs = (in_new_process(peak, make, path) / 1e6 for make in MAKERS.values())
        print(f"Peak memory, warm: strop {ours:,.0f} MB, llama.cpp {min(theirs):,.0f} MB.")
        if name.startswith("smollm2"):
            print("Perplexity: strop {:.3f}, llama.cpp {:.3f}.".format(*in_new_process(perplexities, path)))
        print(flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--speed-only", action="store_true")
    args = parser.parse_args()
    cases = {f"{model}-{form}": (model, form) for model in ("smollm2", "1b") for form in FORMS}
    for name, case in selected(args, cases).items():
        report(name, gguf_path(*case), args)
