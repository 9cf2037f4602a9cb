"""strop's speed beside its peers', from NumPy inputs to NumPy outputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from strop.errors import InputError
from strop.runtime.model import load
from strop.tools.bench.timing import ROUNDS, race
from strop.tools.inputs import seeded_inputs
from strop.tools.peers import PEERS, Arrays, PeerError
from strop.tools.verify import Verdict, verify
from strop.tools.verify.precision import Loss

RIVALS = ("litert", "onnxruntime", "openvino")
FASTEST = "fastest peer"


@dataclass
class Result:
    """One model's timings.

    `seconds` a call by runtime, and why peers were `passed_over`. `agrees` is `None` if outputs went unchecked.
    """

    model: str
    threads: int
    seconds: dict[str, float]
    passed_over: dict[str, str]
    agrees: bool | None
    check: str
    loss: Loss | None = None  # to a reduced precision

    @property
    def ratios(self) -> dict[str, float]:
        """How many times as fast strop is as each peer, and as the fastest."""
        ratios = {name: seconds / self.seconds["strop"] for name, seconds in self.seconds.items() if name != "strop"}
        return ratios and ratios | {FASTEST: min(ratios.values())}

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ratios": self.ratios}


def bench(
    path: str | Path,
    inputs: Arrays | None = None,
    against: Sequence[str] = RIVALS,
    seconds: float = 1,
    rounds: int = ROUNDS,
    check: bool = True,
    **options: Any,
) -> Result:
    """Check the outputs as `verify` does, then time strop and each peer with the same inputs and thread count."""
    if unknown := [name for name in against if name not in RIVALS]:
        raise InputError(f"unknown peer {unknown[0]!r}: choose from {', '.join(RIVALS)}")
    path = Path(path)
    model = load(path, **options)
    inputs = seeded_inputs(model) if inputs is None else inputs
    verdict = _check(path, inputs, options) if check else None
    contestants, passed_over = {"strop": partial(model.run, *inputs)}, {}
    for name in against:
        try:
            run = PEERS[name].open(path, inputs, model.options.threads)
            PEERS[name].call(run, *inputs)
            contestants[name] = partial(run, *inputs)
        except PeerError as error:
            passed_over[name] = str(error)
    times = race(contestants, seconds, rounds)
    result = Result(str(path), model.options.threads, times, passed_over, None, "not checked")
    return replace(result, agrees=verdict.passed, check=verdict.message, loss=verdict.loss) if verdict else result


def mean_ratios(results: Iterable[Result]) -> dict[str, float]:
    """The geometric mean of each ratio, over the models that have it."""
    found: dict[str, list[float]] = {}
    for result in results:
        for name, ratio in result.ratios.items():
            found.setdefault(name, []).append(ratio)
    return {name: geometric_mean(ratios) for name, ratios in found.items()}


def _check(path: Path, inputs: Arrays, options: dict[str, Any]) -> Verdict:
    try:
        return verify(path, [inputs], **options)
    except PeerError:
        return verify(path, [inputs], "reference", **options)
