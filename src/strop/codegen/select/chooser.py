"""The chooser. A family of kernels offers candidates for a node, each with a cost, and the cheapest is built."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from strop.errors import InputError
from strop.ir import Dim, Graph, Node, Value
from strop.ir.dims import estimate
from strop.passes.exactness import values_needing_exact_sums
from strop.passes.rewrite import Rule, rewrite
from strop.settings import Settings, Workload
from strop.simd.target import Target


class Candidate(NamedTuple):
    """`build` records the nodes. It gives `None` if a closer look, too slow to take for every offer, rules it out."""

    name: str
    cycles: float
    build: Callable[[], Value | None]


@dataclass(frozen=True)
class Choice:
    """The cycles of each candidate for a layer, cheapest first, without those that turned out not to suit it."""

    layer: str
    cycles: dict[str, float]
    chosen: str


@dataclass
class Uses:
    """What becomes of a graph's values. Each answer is found when a family first asks."""

    graph: Graph

    @cached_property
    def users(self) -> dict[Value, list[Node]]:
        return self.graph.users()

    @cached_property
    def needing_exact_sums(self) -> set[Value]:
        return values_needing_exact_sums(self.graph)


@dataclass(frozen=True)
class Site:
    """A node that a kernel might replace. Kernels are built on `inputs`, which are its operands in the new graph."""

    node: Node
    inputs: list[Value]
    uses: Uses
    target: Target
    settings: Settings
    workload: Workload

    @property
    def needs_exact_sum(self) -> bool:
        """Whether the float contract asks that the node's result be the plain sum."""
        return self.node.output in self.uses.needing_exact_sums

    def estimate(self, dim: Dim) -> int:
        return estimate(dim, self.workload.typical)


Offers = Callable[[Site], Iterable[Candidate]]


@dataclass
class Chooser:
    target: Target
    settings: Settings
    workload: Workload
    choices: list[Choice] = field(default_factory=list)

    def replace(self, graph: Graph, offers: Offers, otherwise: Rule | None = None) -> Graph:
        """Replace each node by the best of its offers. One that has none stays, or goes to the rule `otherwise`."""

        def make_rule(each: Graph) -> Rule:
            uses = Uses(each)

            def rule(node: Node, inputs: list[Value]) -> Value | None:
                site = Site(node, inputs, uses, self.target, self.settings, self.workload)
                result = self._choose(offers(site), node.name)
                return otherwise(node, inputs) if result is None and otherwise else result

            return rule

        return rewrite(graph, make_rule)

    def _choose(self, offered: Iterable[Candidate], layer: str) -> Value | None:
        """Forced candidates are tried first. Of two that cost the same, the earlier wins."""
        left = sorted((each for each in offered if not self.settings.skips(each.name)), key=lambda each: each.cycles)
        for candidate in sorted(left, key=lambda each: not self.settings.forces(each.name)):
            if (result := candidate.build()) is not None:
                self.choices.append(Choice(layer, {each.name: each.cycles for each in left}, candidate.name))
                return result
            left.remove(candidate)
        return None

    def none_left(self, node: Node) -> InputError:
        """The error for a node that cannot do without a kernel."""
        skipped = ", ".join(self.settings.skip)
        return InputError(f"with {skipped} skipped, no method is left for the layer {node.name!r}")
