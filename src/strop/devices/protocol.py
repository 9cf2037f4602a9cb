"""What the runtime asks of a device."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from strop import system
from strop.codegen.interface import Interface, state_offsets
from strop.devices.entropy import first_value, new_seed
from strop.ir import Graph, Variable
from strop.ir.inner import Retry

Call = Callable[..., list[np.ndarray] | None]  # from arrays to the outputs, or to `None` if it declines them


class Snapshot(dict[Variable, np.ndarray]):
    """A copy of a stream's variables, with the seed of those that it has not met yet."""

    seed = 0


class State:
    """The variables of one stream. Generated code sees those that it uses as one block of memory."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed = new_seed() if seed is None else seed
        self.arrays: dict[Variable, np.ndarray] = {}
        self.lock = threading.RLock()  # calls on one stream take turns
        self.memory = np.empty(0, np.uint8)
        self._layout: tuple[Variable, ...] = ()
        _STREAMS.add(self)

    def array(self, variable: Variable) -> np.ndarray:
        if variable not in self.arrays or self.arrays[variable].shape != variable.initial.shape:
            self.arrays.pop(variable, None)  # or the key would stay, with an initial value of the old shape
            self.arrays[variable] = first_value(variable, self.seed).copy()
            self._layout, self.memory = (), np.empty(0, np.uint8)
        return self.arrays[variable]

    def block(self, variables: tuple[Variable, ...]) -> np.ndarray:
        """The variables side by side, as `state_offsets` places them; from now on they live there."""
        if not variables:
            return np.empty(0, np.uint8)
        current = [self.array(variable) for variable in variables]
        if variables != self._layout:
            *offsets, size = state_offsets(variables)
            self._layout, self.memory = variables, np.zeros(size, np.uint8)
            for variable, array, offset in zip(variables, current, offsets):
                self.arrays[variable] = np.ndarray(array.shape, array.dtype, self.memory, offset)
                self.arrays[variable][...] = array
        return self.memory

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot({variable: array.copy() for variable, array in self.arrays.items()})
        snapshot.seed = self.seed
        return snapshot

    def restore(self, snapshot: Mapping[Variable, np.ndarray]) -> None:
        """Set every variable to its value in `snapshot`, or else to its initial value."""
        if isinstance(snapshot, Snapshot):
            self.seed = snapshot.seed
        for variable in {**snapshot, **self.arrays}:
            self.array(variable)[...] = snapshot[variable] if variable in snapshot else first_value(variable, self.seed)


_STREAMS: weakref.WeakSet[State] = weakref.WeakSet()


def _renew_streams() -> None:
    """Give each stream of a forked child a new lock, since a thread that was left behind may have been in a call; and
    random numbers of its own."""
    for state in _STREAMS:
        state.lock, seed = threading.RLock(), new_seed()
        if seed != state.seed:
            state.seed = seed
            for variable in [variable for variable in state.arrays if variable.random]:
                state.arrays[variable][...] = first_value(variable, seed)


system.at_fork(after_in_child=_renew_streams)


class Program:
    """One compiled region. A subclass defines `run`, and declares what more it can do."""

    cacheable = False  # whether it can be pickled for the cache
    checks_arguments = False  # whether `bind` does all that it describes
    interface: Interface | None = None  # if it is generated code

    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        """New output arrays for contiguous inputs; `sizes` gives each symbol's value."""
        raise NotImplementedError

    def bind(
        self, sizes: Mapping[str, int], state: State, pinned: Mapping[int, np.ndarray] | None = None, into: bool = False
    ) -> Call:
        """`run` for these sizes, as a function of the inputs. The rest holds only if the program `checks_arguments`.

        The call declines inputs of other types or shapes, and those that differ from the `pinned` ones. With `into`, it
        also takes an array to write each output to, or `None` for a new one. It declines those that overlap another
        argument, but for an output that lies just where the input does that it updates in place.
        """
        return lambda *inputs: self.run(inputs, sizes, state)

    @property
    def may_retry(self) -> bool:
        """Whether a run may stop with a `Retry`."""
        return self.interface is not None and any(isinstance(problem, Retry) for problem in self.interface.problems)

    def use_threads(self, threads: int) -> None:
        """Run on so many threads from now on, if it can use any."""

    def memory(self) -> dict[Any, int]:
        """The bytes that the program keeps, by what holds them, which other programs may keep too."""
        return {}


class Device(Protocol):
    def compile(self, graph: Graph) -> Program:
        """A program for a graph of primitives with no `bind` or `host` node."""

    def compile_all(self, graphs: Sequence[Graph]) -> Sequence[Program]:
        """The programs of one plan's regions."""
        return [self.compile(graph) for graph in graphs]
