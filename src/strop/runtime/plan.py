"""A plan: a model compiled under one set of facts, as programs with the steps that Python must take between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from strop.ir import Expr, TensorType
from strop.ir.dims import evaluate, symbols_of

if TYPE_CHECKING:
    from strop.codegen.interface import Interface
    from strop.devices.protocol import Program, State


class Nothing:
    """The program of a region that has no work."""

    cacheable = True

    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        return []


@dataclass
class Stage:
    """A program over numbered slots, valid where `guards` are non-negative.

    Afterwards, `binds` give names to the contents of slots, and `measures` to (slot, axis) sizes.
    """

    program: Program
    inputs: list[int]
    outputs: list[int]
    guards: list[Expr] = field(default_factory=list)
    binds: dict[str, int] = field(default_factory=dict)
    measures: dict[str, tuple[int, int]] = field(default_factory=dict)


@dataclass
class Plan:
    """The first slots are the model's inputs. A plan with `needs` has no outputs: it only finds those facts."""

    stages: list[Stage]
    outputs: list[int]
    types: list[TensorType]
    needs: frozenset[str] = frozenset()
    native: bool = True  # no step computes in Python
    stateful: bool = False

    @property
    def cacheable(self) -> bool:
        return all(getattr(stage.program, "cacheable", False) for stage in self.stages)

    @property
    def interfaces(self) -> list[Interface]:
        """Those of the regions that are generated code."""
        return [stage.program.interface for stage in self.stages if hasattr(stage.program, "interface")]

    def run(self, inputs: Sequence[np.ndarray], found: dict[str, Any], state: State) -> list[np.ndarray] | set[str]:
        """The outputs, or the names of the facts to pin before trying again. What it learns goes into `found`."""
        slots = dict(enumerate(inputs))
        for stage in self.stages:
            if broken := [guard for guard in stage.guards if evaluate(guard, found) < 0]:
                return symbols_of(broken)
            slots.update(zip(stage.outputs, stage.program.run([slots[i] for i in stage.inputs], found, state)))
            found.update({name: slots[i].shape[axis] for name, (i, axis) in stage.measures.items()})
            found.update({name: _fact(slots[i]) for name, i in stage.binds.items()})
        return set(self.needs) or [slots[i] for i in self.outputs]


def _fact(array: np.ndarray) -> Any:
    return int(array) if array.shape == () and array.dtype == np.int64 else array
