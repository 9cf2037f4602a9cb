"""One MiniLM export at several lengths, alone and on the two POSIX threads of examples/c/pool.c."""

from __future__ import annotations

import ctypes
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from support.catalog import big_model
from support.measure import arguments, markdown, timed

import strop
from strop.storage.memory import aligned_bytes
from strop.tools.text import duration

POOL = Path(__file__).parents[1] / "examples/c/pool.c"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")

if __name__ == "__main__":
    args, rows = arguments(__doc__), []
    with tempfile.TemporaryDirectory() as folder:
        shapes, built = dict.fromkeys(INPUTS, (1, "tokens")), Path(folder, "pool.so")
        export = strop.compile(big_model("minilm_f32"), Path(folder, "m.so"), shapes=shapes, threads=2)
        subprocess.run([sys.executable, "-m", "ziglang", "cc", "-O2", "-shared", POOL, "-o", built], check=True)
        model, threads = ctypes.CDLL(export.code), ctypes.CDLL(built)
    model.m_arena_bytes.restype, threads.pool_start.restype = ctypes.c_int64, ctypes.c_void_p
    pool = ctypes.c_void_p(threads.pool_start(2))
    for tokens in (16, 64, 256):
        sizes, ids = np.array([tokens]), np.random.default_rng(0).integers(1000, 20000, tokens)
        arena = aligned_bytes(model.m_arena_bytes(sizes.ctypes))
        arrays = [x.ctypes for x in (sizes, arena, ids, ids * 0 + 1, ids * 0, np.zeros((tokens, 384), np.float32))]
        both = partial(model.m_run_parallel, threads.pool_for, pool, *arrays)
        one, two = timed(args, {"one": partial(model.m_run, *arrays), "two": both})
        rows.append([tokens, duration(one), duration(two), f"{one / two:.2f}x"])
    threads.pool_stop(pool)
    print(markdown(["Tokens", "One thread", "Two threads", "Speed-up"], rows))
