"""One model's entries in the cache on disk: its summary, and a plan for each set of facts and each build."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from strop.errors import ModelError
from strop.ir.facts import Facts
from strop.runtime import warmed
from strop.runtime.options import Options
from strop.runtime.plan import Plan
from strop.runtime.source import Source
from strop.runtime.summary import Part, Summary
from strop.storage import cache
from strop.storage.memory import spilling

if TYPE_CHECKING:
    from strop.devices.protocol import Device


class PlanStore:
    """`key` names the model in the cache. It is `None` if the model cannot be cached: then nothing is found or kept."""

    def __init__(self, source: Source, options: Options, part: Part, custom_devices: bool) -> None:
        self.source, self.options = source, options
        cacheable = source.digest and not custom_devices and options.device == "native"
        self.key: Any = (source.digest, source.rewrites, part) if cacheable else None

    @property
    def keeps_weights(self) -> bool:
        """Whether packed weights go to files of the cache."""
        return self.key is not None

    def summary(self, summarize: Callable[[], Summary]) -> Summary:
        """The stored summary, or a new one. It comes first, since it completes the key."""
        source, summary = self.source, self._cached_summary(summarize)
        if self.key and (names := summary.files):
            self.key = (self.key, source.named(lambda: [source.folder.file(name).digest for name in names]))
            summary = self._cached_summary(summarize)
        if "files" in summary.metadata:
            summary.metadata |= source.folder.metadata()
        if not summary.metadata.get("cacheable", True):
            self.key = None
        return summary

    def find(self, facts: Facts) -> Plan | None:
        """The stored plan that suits this machine best."""
        if self.key is None:
            return None
        for build in warmed.suitable(self.key, self.options):
            if plan := cache.find((self.key, build, facts.key)):
                plan.use_threads(self.options.threads)
                return plan
        return None

    def store(self, facts: Facts, plan: Plan) -> None:
        if self.key and plan.cacheable:
            cache.store((self.key, warmed.Build.here(self.options), facts.key), plan)

    def warm(self, facts: Facts, compile: Callable[[Facts, Device], Plan]) -> None:
        """Inside `strop.warm`, store the plan for each of its builds."""
        if (warming := warmed.WARMING.get()) is None:
            return
        for build in (builds := warming.builds(self.options)):
            key = (self.key, build, facts.key)
            plan = self.key and (cache.find(key) or compile(facts, build.open_device()))
            if not plan or not plan.cacheable:
                return self.source.named(lambda: _refuse(False, facts))
            cache.store(key, plan)
            warming.plans.append(plan)
        warmed.record(self.key, builds)

    def check_may_compile(self, facts: Facts) -> None:
        if not self.options.compile and self.options.device == "native":
            self.source.named(lambda: _refuse(self.key is not None, facts))

    def spilling(self) -> AbstractContextManager[Any]:
        """A block in which the compiler may keep large constants in temporary files of the cache's folder."""
        if self.key is None:
            return nullcontext()
        return spilling(next(iter(cache.readable_folders()), None), self.source.nbytes * 4 // 5)

    def _cached_summary(self, summarize: Callable[[], Summary]) -> Summary:
        if self.key is None:
            return summarize()
        return cache.cached((self.key, "summary"), summarize, lambda each: each.metadata.get("cacheable", True))


def _refuse(cacheable: bool, facts: Facts) -> None:
    if not cacheable:
        raise ModelError("its code cannot be cached, as it is a Graph or has an operator or a device in Python")
    remedy = "`strop warm` with these inputs or shapes" if facts else "`strop warm`"
    raise ModelError(f"compile=False, but {cache.root()} has no code for this CPU and these options; run {remedy}")
