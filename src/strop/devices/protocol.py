"""What the runtime asks of a device."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from strop import system
from strop.codegen.interface import state_offsets
from strop.ir import Graph, Variable


class State:
    """The variables of one stream. Generated code sees those that it uses as one block of memory."""

    def __init__(self) -> None:
        self.arrays: dict[Variable, np.ndarray] = {}
        self.lock = threading.RLock()  # calls on one stream take turns
        self.memory = np.empty(0, np.uint8)
        self._layout: tuple[Variable, ...] = ()
        _STREAMS.add(self)

    def array(self, variable: Variable) -> np.ndarray:
        if variable not in self.arrays or self.arrays[variable].shape != variable.initial.shape:
            self.arrays.pop(variable, None)  # or the key would stay, with an initial value of the old shape
            self.arrays[variable] = variable.initial.copy()
            self._layout, self.memory = (), np.empty(0, np.uint8)
        return self.arrays[variable]

    def block(self, variables: tuple[Variable, ...]) -> np.ndarray:
        """The variables side by side, as `state_offsets` places them; from now on they live there."""
        current = [self.array(variable) for variable in variables]
        if variables and variables != self._layout:
            *offsets, size = state_offsets(variables)
            self._layout, self.memory = variables, np.zeros(size, np.uint8)
            for variable, array, offset in zip(variables, current, offsets):
                self.arrays[variable] = np.ndarray(array.shape, array.dtype, self.memory, offset)
                self.arrays[variable][...] = array
        return self.memory

    def snapshot(self) -> dict[Variable, np.ndarray]:
        return {variable: array.copy() for variable, array in self.arrays.items()}

    def restore(self, snapshot: Mapping[Variable, np.ndarray]) -> None:
        """Set every variable to its value in `snapshot`, or else to its initial value."""
        for variable in {**snapshot, **self.arrays}:
            self.array(variable)[...] = snapshot.get(variable, variable.initial)


_STREAMS: weakref.WeakSet[State] = weakref.WeakSet()


def _unlock_streams() -> None:
    """A thread that a fork left behind may have been in a call."""
    for state in _STREAMS:
        state.lock = threading.RLock()


system.at_fork(after_in_child=_unlock_streams)


class Program(Protocol):
    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        """New output arrays for contiguous inputs; `sizes` gives each symbol's value."""


class Device(Protocol):
    def compile(self, graph: Graph) -> Program:
        """A program for a graph of primitives with no `bind` or `host` node."""
