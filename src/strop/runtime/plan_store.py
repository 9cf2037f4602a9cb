"""One model's entries in the cache on disk: its summary, and a plan for each set of facts and each build.

Both hold weights, so they are stored only for a model that was given as a path, with `cache=True`, or inside
`strop.warm`. Any other may read them, and stores only the kernels that its compilation makes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from strop.errors import ModelError
from strop.ir import Graph
from strop.ir.facts import Facts
from strop.runtime import warmed
from strop.runtime.options import Options
from strop.runtime.plan import Plan
from strop.runtime.source import Source
from strop.runtime.summary import Part, Summary
from strop.storage import cache, catalog
from strop.storage.memory import spilling

if TYPE_CHECKING:
    from strop.devices.protocol import Device


class PlanStore:
    """`summary` comes first, since it reads the files by which the cache knows the model."""

    def __init__(self, source: Source, options: Options, part: Part, custom_devices: bool) -> None:
        self.source, self.options, self._part = source, options, part
        self._is_native = not custom_devices and options.device == "native"
        self.key: Any = None  # names the model's plans; with `None`, none is found or stored
        self._was_asked = asked = options.cache or cache.is_warming()
        if options.cache is False:
            self.scope = cache.Scope(enabled=False)
        else:
            self.scope = cache.Scope(weights=asked or source.is_path, mingles=source.is_path and not asked)

    def summary(self, summarize: Callable[[], Summary]) -> Summary:
        """The stored summary, or a new one."""
        source = self.source
        with cache.within(self.scope):
            if isinstance(source.content, Graph):
                source.graph_digest = source.named(source.digest_graph) if self._may_have_graph() else None
            recipe = source.named(lambda: source.recipe)
            key = (recipe, self._part) if recipe and self._is_native else None
            found = self._find_summary(key) if key else None
            summary = found or summarize()
            model, stores = source.weights_digest(), cache.scope().weights and recipe is not None
            if summary.metadata.get("cacheable", True):
                self.key = key
            if stores and self.key and not found:
                if summary.files:
                    cache.store(("files", key), summary.files)
                cache.store(("summary", key), summary, model)
            if stores:
                cache.claim(model, [blob.digest for blob in source.blobs()], source.path if source.is_path else None)
        self.scope = replace(self.scope, model=model, weights=stores and self.key is not None)
        if "files" in summary.metadata:
            summary.metadata |= source.folder.metadata()
        return summary

    def find(self, facts: Facts) -> Plan | None:
        """The stored plan that suits this machine best."""
        if self.key is None:
            return None
        with cache.within(self.scope):
            for build in warmed.suitable(self.key, self.scope.model, self.options):
                if plan := cache.find((self.key, build, facts.key), self.scope.model):
                    plan.use_threads(self.options.threads)
                    return plan
        return None

    def store(self, facts: Facts, plan: Plan) -> None:
        if self.scope.weights and plan.cacheable and self._is_unchanged():
            with cache.within(self.scope):
                cache.store((self.key, warmed.Build.here(self.options), facts.key), plan, self.scope.model)

    def warm(self, facts: Facts, compile: Callable[[Facts, Device], Plan]) -> None:
        """Inside `strop.warm`, store the plan for each of its builds."""
        if (warming := warmed.WARMING.get()) is None or not self.scope.enabled:
            return
        if not (self._was_asked or self.source.is_path):  # it was given as bytes or an object before the block began
            return
        if self.key is None or not self._is_unchanged():
            self.source.named(_refuse_uncacheable)
        with cache.within(self.scope):
            for build in (builds := warming.builds(self.options)):
                key = (self.key, build, facts.key)
                plan = cache.find(key, self.scope.model) or compile(facts, build.open_device())
                if not plan.cacheable:
                    self.source.named(_refuse_uncacheable)
                cache.store(key, plan, self.scope.model)
                warming.plans.append(plan)
            warmed.record(self.key, self.scope.model, builds)

    def check_may_compile(self, facts: Facts) -> None:
        if not self.options.compile and self.options.device == "native":
            self.source.named(lambda: self._refuse(facts) if self.key else _refuse_uncacheable())

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """A block for the compiler's work. If weights may reach the disk, large constants go to temporary files."""
        with cache.within(self.scope):
            self.source.check_files()
            size = sum(blob.data.size for blob in self.source.blobs())
            folder = next(iter(cache.readable_folders()), None)
            with spilling(folder, size * 4 // 5) if size and cache.scope().weights else nullcontext():
                yield
            self.source.check_files()  # what was read from a file while it changed must not be stored

    def _may_have_graph(self) -> bool:
        """Whether the cache is to store a graph, or may have been warmed with it. Else its digest is wasted work."""
        is_warmed = any(folder.name == catalog.WARM for folder in cache.readable_folders())
        return self._is_native and (cache.scope().weights or is_warmed or not self.options.compile)

    def _find_summary(self, key: Any) -> Summary | None:
        source = self.source
        for name in source.names or cache.find(("files", key)) or ():
            source.named(partial(source.folder.file, name))
        return cache.find(("summary", key), source.weights_digest())

    def _is_unchanged(self) -> bool:
        """Whether a graph is still the one that `key` names. Its user may have written to its arrays."""
        recipe, _ = self.key
        return not isinstance(self.source.content, Graph) or self.source.digest_graph() == recipe

    def _refuse(self, facts: Facts) -> None:
        if not self.scope.enabled or cache.is_switched_off():
            raise ModelError("compile=False needs the cache, which cache=False or STROP_NO_CACHE has switched off")
        remedy = "`strop warm` with these inputs or shapes" if facts else "`strop warm`"
        raise ModelError(f"compile=False, but {cache.root()} has no code for this CPU and these options; run {remedy}")


def _refuse_uncacheable() -> None:
    raise ModelError("its code cannot be cached, as it has an operator or a device in Python, or its graph has changed")
