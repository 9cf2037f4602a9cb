"""`strop bench` and `strop profile`."""

import json
import time
from functools import partial
from itertools import repeat
from timeit import Timer
from types import SimpleNamespace

import pytest
from commands import FLOAT, INT8, strop

from strop.tools.bench import timing
from strop.tools.bench.timing import race


def test_bench_gives_ratios_and_passes_over_peers():
    outcome = strop("bench", INT8, FLOAT, "--against", "litert,onnxruntime", "--seconds", 0, "--threads", 1, "--json")
    models = outcome.json["models"]
    assert outcome.status == 0 and [model["agrees"] for model in models] == [True, True]
    assert models[0]["passed_over"] == {"onnxruntime": "onnxruntime does not read tflite files"}
    a, b = (model["seconds"]["litert"] / model["seconds"]["strop"] for model in models)
    assert outcome.json["geometric_means"]["fastest peer"] == pytest.approx((a * b) ** 0.5)


def test_a_race_finds_the_median_call_of_the_best_turn(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now, process_time=lambda: 0, sleep=lambda seconds: None)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing, "Timer", partial(Timer, timer=clock.perf_counter))

    def taking(costs):
        def call():
            clock.now += next(costs)

        return call

    turns = [*[50, 4, 5, 6], *[1, 9, 3, 2]]  # the first call of a turn only warms up
    assert race({"slow": taking(iter(turns)), "quick": taking(repeat(2**-20))}, 0, 2) == {"slow": 3, "quick": 2**-20}


def test_a_race_waits_for_spinning_threads(monkeypatch):
    readings = iter([0, 1, 1, 2, 2, 2])  # busy for two pauses, then idle
    monkeypatch.setattr(time, "process_time", lambda: next(readings))
    unread = []
    race({"only": lambda: unread.extend(readings)}, 0, 1)
    assert unread == []


def test_profile_names_layers_and_writes_a_trace(tmp_path):
    report = strop("profile", INT8, "--json", "--trace", tmp_path / "trace.json", "--html", tmp_path / "page.html").json
    assert {"conv1", "conv2", "conv3"} <= {name for x in report["layers"] for name in (x["name"], *x["fused"])}
    assert sum(layer["share"] for layer in report["layers"]) == pytest.approx(1)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(1e6 * sum(x["seconds"] for x in report["layers"]))
    assert "conv2" in (tmp_path / "page.html").read_text()
    assert len(strop("profile", INT8, "--top", 2).out.splitlines()) == 4
