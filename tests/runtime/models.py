"""Small models for the runtime's tests, and ways to watch what the runtime does."""

import gc
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import strop
from strop.formats import tflite
from strop.ir import Variable
from strop.operators import primitives as p
from strop.simd.split import SplitModule
from strop.storage import blobs

both_devices = pytest.mark.parametrize("device", ["native", "reference"])


def whole_numbers(*shape, seed=0):
    """Floats whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(np.float32)


WEIGHTS = whole_numbers(128, 128)


def dense(rows=256):
    """A file with enough work for several threads: `x @ WEIGHTS`."""
    return tflite.write(strop.trace(lambda x: x @ WEIGHTS, ((rows, 128), np.float32)))


def counter(size=4):
    """A graph that gives the sum of its inputs so far."""

    def add(x):
        total = Variable("total", np.zeros(x.shape, np.float32))
        p.write_state(total, p.read_state(total) + x)
        return p.read_state(total)

    return strop.trace(add, ((size,), np.float32))


def load(function, *specs, **options):
    return strop.load(strop.trace(function, *specs), **options)


def empty_cache(folder, monkeypatch):
    """A cache in this folder, where models of 64 kB count as large and are mapped."""
    monkeypatch.setenv("STROP_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr(blobs, "MAPPED", 1 << 16)
    gc.collect()
    return folder / "cache"


def count_compilations(monkeypatch):
    """A list that gains an item whenever code is generated for a model."""
    runs, flush = [], SplitModule.flush
    monkeypatch.setattr(SplitModule, "flush", lambda module: runs.append(module) or flush(module))
    return runs


def python(script, *arguments, status=0):
    """What a script prints in a process of its own, where `np`, `strop`, `os` and `sys` are imported."""
    tests = Path(__file__).parents[1]
    start = f"import os, sys, numpy as np, strop; sys.path += {[str(tests), str(tests / 'support')]!r}\n"
    command = [sys.executable, "-c", start + textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == status, done.stderr
    return done.stdout.strip()
