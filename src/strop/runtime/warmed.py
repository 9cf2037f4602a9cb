"""Code that was compiled ahead of time, for several CPUs and numbers of threads, and the choice among it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strop.errors import InputError
from strop.runtime.options import Options
from strop.simd import host
from strop.storage import cache

if TYPE_CHECKING:
    from strop.devices.protocol import Device
    from strop.runtime.plan import Plan

THREADS = (1, 4, 16)
COMMON = {"x86_64": "avx2", "aarch64": "neon"}  # by architecture, a target that nearly every server has


@dataclass(frozen=True)
class Build:
    """What code was made for. `machine` tells the CPU that made it, which "host" is tuned to."""

    options: Options
    machine: Any
    instructions: str = field(default="", repr=False)  # the target that "host" stood for

    @staticmethod
    def here(options: Options) -> Build:
        return Build(options, host.host_key())

    def open_device(self) -> Device:
        """This CPU need not have the instructions, since the code is only stored."""
        from strop.devices.native import NativeDevice
        from strop.simd.targets import find_target

        return NativeDevice(
            find_target(self.options.target).on(host.code_triple()), self.options.threads, self.options.settings
        )


@dataclass
class Warming:
    targets: list[str]
    threads: list[int]
    plans: list[Plan] = field(default_factory=list)  # kept, so that later ones share their weights

    def builds(self, options: Options) -> list[Build]:
        from strop.simd.targets import find_target

        return [
            replace(Build.here(replace(options, target=target, threads=threads)), instructions=find_target(target).name)
            for target, threads in itertools.product(self.targets, self.threads)
        ]


WARMING: ContextVar[Warming | None] = ContextVar("warming", default=None)


@contextlib.contextmanager
def warm(targets: str | Iterable[str] = (), threads: int | Iterable[int] = ()) -> Iterator[Path]:
    """Store the code and weights of the models that this block loads or runs, where all users of this cache find them.

    targets: instruction sets of this architecture; by default this CPU's and a common one.
    threads: by default 1, 4 and 16. Each serves any number of cores.
    The block gets the folder.
    """
    from strop.devices.native.bridge import bridge_code
    from strop.simd.targets import find_target

    if cache.is_switched_off():
        raise InputError("there is no cache to warm, since STROP_NO_CACHE is set")
    targets = [targets] if isinstance(targets, str) else targets
    threads = [threads] if isinstance(threads, int) else threads
    family = host.architecture()
    names = list(targets) or (["host", COMMON[family]] if family in COMMON else ["host"])
    for name in names:
        if find_target(name).architecture != family or find_target(name).needs_helpers:
            raise InputError(f"{name!r} is not a target of {family}; warm a cache on the architecture that will use it")
    token = WARMING.set(Warming(names, [Options(count).threads for count in threads] or list(THREADS)))
    try:
        with cache.warming() as folder:
            bridge_code()
            yield folder
    finally:
        WARMING.reset(token)


def record(key: Any, model: str, builds: list[Build]) -> None:
    """Add to the list of the builds that were warmed for the plans under `key`."""
    known = cache.find(("builds", key), model) or ()
    cache.store(("builds", key), list(dict.fromkeys([*known, *builds])), model)


def suitable(key: Any, model: str, wanted: Options) -> Iterator[Build]:
    """The very build that is wanted, then those that were warmed and can serve here, best first."""
    yield Build.here(wanted)
    if not (builds := cache.find(("builds", key), model)):
        return
    from strop.simd.targets import TARGETS, find_target, runs_here

    here, ranks = Build.here(wanted).machine, {name: rank for rank, name in enumerate(TARGETS)}

    def serves(build: Build) -> bool:
        if replace(build.options, target=wanted.target, threads=wanted.threads) != wanted:
            return False
        target = find_target(build.instructions if build.instructions != "portable" else "host")
        return runs_here(target) and wanted.target in ("host", build.options.target)

    def rank(build: Build) -> tuple[Any, ...]:
        spare, tuned = build.options.threads - wanted.threads, build.options.target == "host"
        fit = (0 if build.machine == here else 2) if tuned else 1
        return ranks.get(build.instructions, len(ranks)), spare < 0, abs(spare), fit

    yield from sorted(filter(serves, builds), key=rank)
