"""The wait for the first token of a turn, after 1,300 tokens of history, beside onnxruntime-genai on the same export.

strop is given the whole conversation, as a chat program would send it. onnxruntime-genai is given only the new turn.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from decoder_files import SMOLLM2, decoder_folder
from support.decoder_runtimes import GenAI
from support.measure import arguments, markdown, stopwatch

import strop

HISTORY, TURN = 1300, 24


def turns(count: int) -> tuple[list[int], list[list[int]]]:
    rng = np.random.default_rng(0)
    return rng.integers(100, 40_000, HISTORY).tolist(), rng.integers(100, 40_000, (count, TURN)).tolist()


def strop_wait(decoder, history: list[int], turn: list[int]) -> float:
    return stopwatch(lambda: decoder.generate(history + turn, max_tokens=1).text)


def genai_wait(runtime: GenAI, history: list[int], turn: list[int]) -> float:
    runtime.generator.rewind_to(len(history))
    return stopwatch(runtime.generator.append_tokens, turn) + stopwatch(runtime.step)


def row(threads: int, rounds: int) -> list[str]:
    (history, news), folder = turns(rounds), decoder_folder("genai")
    decoders = [strop.Decoder(folder, threads=threads), strop.Decoder(SMOLLM2, bits=4, threads=threads)]
    for decoder in decoders:
        strop_wait(decoder, history, [])
    (peer := GenAI(folder, threads)).start(history)
    waits = [*[partial(strop_wait, decoder) for decoder in decoders], partial(genai_wait, peer)]
    best = np.min([[wait(history, turn) for wait in waits] for turn in news], 0)
    return [str(threads), *[f"{seconds * 1e3:.1f}" for seconds in best]]


if __name__ == "__main__":
    rounds = 1 if arguments(__doc__).quick else 7
    heads = ["Threads", "strop, the export, ms", "strop, by name with bits=4, ms", "onnxruntime-genai, ms"]
    print(markdown(heads, [row(threads, rounds) for threads in (1, 2)]))
