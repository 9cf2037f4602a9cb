"""Exported decoders in tokens a second, beside ONNX Runtime and onnxruntime-genai.

A case's name is its part (session, generate or memory), its model and its form, as in `session-smollm2-nbits`.
"""

from __future__ import annotations

import argparse
import statistics
import time
from functools import partial

import numpy as np
from decoder_files import SMOLLM2, decoder_folder
from support import decoder_runtimes as runtimes
from support.catalog import models_folder
from support.measure import in_new_process, markdown, memory, selected, stopwatch

COLUMNS = ("Prompt of 128", "Decode", "Decode after 1,000")
FORMS = ("genai", "nbits", "int8", "float")
SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12}
SIZES |= {"vocab_size": 49152, "max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
FAMILIES = {
    "qwen2": {"num_key_value_heads": 2},
    "phi3": {"original_max_position_embeddings": 2048},
    "gemma": {"num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 128},
}


def source(model: str) -> str:
    """A name on the hub, or a folder with one of the families at about SmolLM2's size, with random weights."""
    if model not in FAMILIES:
        return {"smollm2": SMOLLM2, "gpt2": "openai-community/gpt2"}[model]
    if not ((folder := models_folder() / model) / "tokenizer.json").exists():
        import transformers as t

        t.set_seed(0)
        config = t.AutoConfig.for_model(model, **SIZES | FAMILIES[model])
        t.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        t.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return str(folder)


def contestants(part: str, model: str, form: str) -> dict:
    """Functions of the number of threads, strop's first."""
    folder = decoder_folder(form, source(model))
    if part == "session":
        makers = {"strop": runtimes.strop_session, "ONNX Runtime": runtimes.onnxruntime_session}
    elif form == "genai":
        makers = {"strop": runtimes.StropGenerate, "onnxruntime-genai": runtimes.GenAI}
    else:
        makers = {"strop": runtimes.StropGenerate, "ONNX Runtime": runtimes.onnxruntime_session}
    return {name: partial(make, folder) for name, make in makers.items()}


def sentence(model: str, form: str) -> list[int]:
    """Tokens that a prompt repeats, so that every runtime of a trained model should go on alike."""
    from strop.generation.folder import DecoderFolder
    from strop.generation.text.from_folder import read_tokenizer

    text = " The keeper climbed the stairs every evening, lit the lamp, and watched the ships go by until dawn."
    return read_tokenizer(DecoderFolder(decoder_folder(form, source(model)))).encode(text, framed=False)


def turn(runtime, words: list[int], length: int, steps: int) -> tuple[float, float, list[int]]:
    """Tokens a second for the prompt and for the steps after it, and the tokens."""
    time.sleep(0.25)  # the last contestant's threads spin for a while
    first, seconds, tokens = stopwatch(runtime.start, np.resize(words, length).tolist()), [], []
    for _ in range(steps):
        tokens.append(runtime.token)
        seconds.append(stopwatch(runtime.step))
    return length / first, 1 / statistics.median(seconds), tokens


def speeds(makers: dict, words: list[int], threads: int, rounds: int) -> dict[str, tuple[list[float], list[int]]]:
    """The best of each column, with the contestants taking turns."""
    opened = {name: make(threads) for name, make in makers.items()}
    short = [{name: turn(each, words, 128, 24) for name, each in opened.items()} for _ in range(rounds + 1)]
    long = [{name: turn(each, words, 1000, 24) for name, each in opened.items()} for _ in range((rounds + 1) // 2)]
    picks = [(short, 0), (short, 1), (long, 1)]
    return {name: ([max(r[name][i] for r in runs) for runs, i in picks], short[0][name][2]) for name in opened}


def weight_bytes(model: str, form: str) -> int:
    """What one step must read: every constant but the tables that it looks rows up in."""
    from strop.runtime.source import Source

    nodes = Source.open(decoder_folder(form, source(model)) / "model.onnx").read().nodes
    reading = [node for node in nodes if not node.op.endswith(("Gather", "GatherBlockQuantized", "Attention"))]
    return sum(
        x.data.nbytes for x in {x for node in reading for x in node.inputs if x is not None} if x.data is not None
    )


def peak(make) -> int:
    turn(make(1), [1000, 2000, 3000], 128, 24)
    return memory(peak=True)


def report_speeds(case: tuple[str, str, str], threads: int, rounds: int) -> None:
    from strop.runtime.peaks import memory_rate

    results = in_new_process(speeds, contestants(*case), sentence(*case[1:]), threads, rounds)
    (ours, our_tokens), *peers = results.values()
    rows = [
        [name, *[f"{x:,.0f}" for x in found], f"{np.mean(np.equal(tokens, our_tokens)):.0%}"]
        for name, (found, tokens) in results.items()
    ]
    rows.append(["strop over the best", *[f"{x / max(p[0][i] for p in peers):.2f}x" for i, x in enumerate(ours)], ""])
    print(markdown([f"{'-'.join(case)}, {threads} thread(s)", *COLUMNS, "Same tokens"], rows))
    rate, bandwidth = ours[1] * in_new_process(weight_bytes, *case[1:]), memory_rate(256 << 20, stores=False)
    print(
        f"\nDecoding reads {rate / 1e9:.0f} GB/s of weights: {rate / bandwidth:.0%} of one core's bandwidth.\n",
        flush=True,
    )


def report_memory(model: str, form: str) -> None:
    makers = {
        f"{name} {part}": make
        for part in ("generate", "session")
        for name, make in contestants(part, model, form).items()
    }
    for name in ("strop generate", "strop session"):
        in_new_process(peak, makers[name])  # fills the cache
    rows = [[name, f"{in_new_process(peak, make) / 1e6:,.0f}"] for name, make in makers.items()]
    print(markdown([f"memory-{model}-{form}", "Peak MB, warm"], rows), end="\n\n", flush=True)


CASES = [(part, "smollm2", form) for part in ("session", "generate", "memory") for form in FORMS]
CASES += [(part, "gpt2", "nbits") for part in ("session", "generate")]
CASES += [(part, family, "genai") for family in FAMILIES for part in ("session", "generate")]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for case in selected(args, {"-".join(case): case for case in CASES}).values():
        if case[0] == "memory":
            report_memory(*case[1:])
        else:
            for count in args.threads:
                report_speeds(case, count, args.rounds)
