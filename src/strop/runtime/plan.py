"""A plan: a model compiled under one set of facts, as programs with the steps that Python must take between them.

Take `w * Compress(x, x > 0)`, for the inputs `x[n]` and `w[m]`, which are the slots 0 and 1.

    stage    its program                     guards      afterwards
    0        compares and counts             n, m >= 1   the count is bound to a symbol, k
    1        gathers k elements, multiplies  k == m      its result is the output

If a call finds k = 1 and m = 7, the guard of stage 1 fails, and `Plan.run` answers that k = 1 must be pinned. The
dispatcher then runs the plan for that fact. Whatever a lowering assumes is a guard, made in `operators/tape.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from strop.devices.protocol import Program, State
from strop.errors import InputError, ModelError
from strop.ir import Expr, TensorType
from strop.ir.check import check_type
from strop.ir.dims import evaluate, symbols_of
from strop.ir.facts import Contents, Fact, Facts, Guard, Mode, size_facts
from strop.ir.formulas import Formulas
from strop.ir.inner import LOOP_CAPACITY, MISJUDGED, is_retry
from strop.ir.names import DataName

if TYPE_CHECKING:
    from strop.codegen.interface import Interface
    from strop.runtime.calls import Calls

Picker = Callable[[list[np.ndarray]], Sequence[np.ndarray]]
_CAPACITY = LOOP_CAPACITY.text


class Nothing(Program):
    """The program of a region that has no work."""

    cacheable = True

    def run(self, inputs: Sequence[np.ndarray], sizes: Mapping[str, int], state: State) -> list[np.ndarray]:
        return []


class MissingFacts(NamedTuple):
    """A plan's answer when it cannot go on: the facts to pin, with the values that they have in this call."""

    values: dict[Fact, Any]
    node: str  # the one that needs them
    origins: frozenset[Fact]  # the inputs' sizes and contents from which they follow
    from_data: bool  # whether a run found them, so that the same shapes and pinned inputs may need others


@dataclass
class Stage:
    """A program over numbered slots, valid where `guards` are non-negative.

    Afterwards, `binds` give names to the contents of slots, and `measures` to (slot, axis) sizes.
    """

    program: Program
    inputs: list[int]
    outputs: list[int]
    guards: dict[Expr, Guard] = field(default_factory=dict)
    binds: dict[DataName | Contents, int] = field(default_factory=dict)
    measures: dict[str, tuple[int, int]] = field(default_factory=dict)

    @cached_property
    def margins(self) -> Formulas:
        return Formulas(self.guards)

    @cached_property
    def pick_inputs(self) -> Picker:
        return _picker(self.inputs)

    def accepts(self, sizes: Mapping[str, int]) -> bool:
        return not self.guards or min(self.margins(sizes)) >= 0

    def read_sizes(self, slots: Sequence[np.ndarray], sizes: dict[str, int]) -> None:
        """Add to `sizes` those that the stage has found."""
        for name, (slot, axis) in self.measures.items():
            sizes[name] = slots[slot].shape[axis]
        for bound, slot in self.binds.items():
            if isinstance(bound, DataName):
                sizes[bound] = int(slots[slot])


@dataclass
class Plan:
    """The first slots are the model's inputs, and each stage's results follow.

    A plan with `needs` has no outputs: it only finds those facts, which `node` needs. The values of the sizes in
    `asked` may do in their place.
    """

    facts: Facts
    inputs: list[TensorType]
    stages: list[Stage]
    outputs: list[int]
    types: list[TensorType]  # of the outputs
    native: bool = True  # no step computes in Python
    stateful: bool = False
    needs: frozenset[Fact] = frozenset()
    asked: tuple[Expr, ...] = ()
    node: str = ""
    origins: Mapping[Fact, frozenset[Fact]] = field(default_factory=dict)  # of each name that a stage binds
    loop_capacity: int = 1 << 20  # bytes for each tensor of unbounded size; it stays as large as any call has needed

    @property
    def programs(self) -> list[Program]:
        """The stages' programs that have work."""
        return [stage.program for stage in self.stages if not isinstance(stage.program, Nothing)]

    @property
    def cacheable(self) -> bool:
        return all(program.cacheable for program in self.programs)

    @property
    def interfaces(self) -> list[Interface]:
        """The interfaces of the programs that are generated code."""
        return [program.interface for program in self.programs if program.interface]

    @cached_property
    def may_stop(self) -> bool:
        """Whether a call with sizes that the plan accepts may yet stop halfway, to be run again in another way."""
        return self.first_cut is not None or any(program.may_retry for program in self.programs)

    @cached_property
    def is_direct(self) -> bool:
        """Whether the plan is one program, which takes all the inputs and checks them itself."""
        first = self.stages[0]
        return len(self.stages) == 1 and first.program.checks_arguments and len(first.inputs) == len(self.inputs)

    @cached_property
    def first_cut(self) -> int | None:
        """The position of the first stage that follows one which finds sizes."""
        return next((i + 1 for i, stage in enumerate(self.stages) if stage.binds or stage.measures), None)

    @cached_property
    def opening(self) -> list[Stage]:
        """The stages before the first cut that have work."""
        return [stage for stage in self.stages[: self.first_cut] if not isinstance(stage.program, Nothing)]

    @cached_property
    def unchecked_inputs(self) -> Formulas:
        """For given sizes, the position and shape of each input that is pinned or that the first program ignores."""
        checked = {i for stage in self.opening[:1] if stage.program.checks_arguments for i in stage.inputs}
        checked -= self.pinned_inputs.keys()
        return Formulas((i, type.shape) for i, type in enumerate(self.inputs) if i not in checked)

    @cached_property
    def pick_outputs(self) -> Picker:
        return _picker(self.outputs)

    @cached_property
    def pinned_inputs(self) -> dict[int, np.ndarray]:
        return {position: array for position, array in self.facts.contents.items() if isinstance(position, int)}

    def use_threads(self, threads: int) -> None:
        for program in self.programs:
            program.use_threads(threads)

    def read_sizes(self, inputs: Sequence[np.ndarray]) -> dict[str, int]:
        """The value of each symbol, from the first axis that has it. Whatever runs the plan checks the other axes."""
        sizes = {_CAPACITY: self.loop_capacity}
        for name, position, axis in self._open_axes:
            sizes[name] = inputs[position].shape[axis]
        return sizes

    def accepts(self, sizes: Mapping[str, int]) -> bool:
        """Whether the plan is right for these sizes of the inputs."""
        return self.stages[0].accepts(sizes)

    def run(self, inputs: Sequence[np.ndarray], calls: Calls) -> list[np.ndarray] | MissingFacts:
        """The outputs, or the facts to pin before trying again. In that case the state is left as it was."""
        state = calls.state
        with state.lock if self.stateful else nullcontext():
            before = state.snapshot() if self.stateful else None
            while True:
                result = self._try(inputs, self.read_sizes(inputs), calls)
                if before is not None and not isinstance(result, list):
                    state.restore(before)
                if result is not None:
                    return result

    def run_from(
        self, start: int, slots: list[np.ndarray], sizes: dict[str, int], calls: Calls
    ) -> list[np.ndarray] | MissingFacts:
        """Run the stages from `start` on. `slots` and `sizes` have what is known before them, and get the rest."""
        for stage in self.stages[start:]:
            if not stage.accepts(sizes):
                return self._failed_guard(stage, sizes)
            slots += calls.run_stage(stage.program, stage.pick_inputs(slots), sizes)
            stage.read_sizes(slots, sizes)
        if self.needs:
            return self._needed(slots, sizes)
        return list(self.pick_outputs(slots))

    @cached_property
    def _open_axes(self) -> list[tuple[str, int, int]]:
        """Each symbol, with the first input and axis that have it."""
        places: dict[str, tuple[str, int, int]] = {}
        for position, type in enumerate(self.inputs):
            for axis, dim in enumerate(type.shape):
                if isinstance(dim, Expr):
                    places.setdefault(dim.text, (dim.text, position, axis))
        return list(places.values())

    def _try(
        self, inputs: Sequence[np.ndarray], sizes: dict[str, int], calls: Calls
    ) -> list[np.ndarray] | MissingFacts | None:
        """One run. `None` means that a loop ran out of memory, and will have more the next time."""
        try:
            return self.run_from(0, list(inputs), sizes, calls)
        except InputError as error:
            if not is_retry(error):
                raise
            if error.args[0] == MISJUDGED:
                return self._missing([{Mode.UNROLLED: True}], "", [Mode.UNROLLED])
        capacity = 4 * sizes[_CAPACITY]
        check_type(TensorType(np.uint8, [capacity]), "the memory for a tensor that a loop extends")
        self.loop_capacity = capacity
        return None

    def _failed_guard(self, stage: Stage, sizes: Mapping[str, int]) -> MissingFacts:
        """What to pin for the first guard that fails.

        As little as may do: that a size is 1 and broadcasts; else the symbols of a size of 0 or 1; else all of them.
        """
        dim, guard = next(item for item, margin in zip(stage.guards.items(), stage.margins(sizes)) if margin < 0)
        if guard.optional:
            return self._missing([{Mode.CAUTIOUS: True}], guard.node, dim.symbols)
        sides = {side: evaluate(side, sizes) for side in guard.sides if isinstance(side, Expr)}
        ones = [side for side, size in sides.items() if size == 1 and guard.broadcasts]
        small = [side for side, size in sides.items() if isinstance(size, int) and size <= 1]
        choices: list[dict[Any, int]] = [dict.fromkeys(size_facts(ones), 1)]
        choices += [{name: sizes[name] for name in sorted(symbols_of(dims))} for dims in (small, [dim])]
        return self._missing(choices, guard.node, dim.symbols)

    def _needed(self, slots: Sequence[np.ndarray], sizes: Mapping[str, int]) -> MissingFacts:
        """The facts that this plan was made to find."""
        values: dict[Fact, Any] = {}
        for fact in sorted(self.needs, key=str):
            if isinstance(fact, Contents):
                slot = fact.tensor if isinstance(fact.tensor, int) else self._bound_slots[fact]
                values[fact] = slots[slot].copy()
            elif isinstance(fact, str):
                values[fact] = sizes[fact]
        answers = dict(zip(size_facts(self.asked), self._answers(sizes)))
        return self._missing([answers, values], self.node, self.needs)

    @cached_property
    def _bound_slots(self) -> dict[DataName | Contents, int]:
        return {name: slot for stage in self.stages for name, slot in stage.binds.items()}

    @cached_property
    def _answers(self) -> Formulas:
        return Formulas(self.asked)

    def _missing(self, choices: Sequence[dict[Any, Any]], node: str, causes: Iterable[Fact]) -> MissingFacts:
        """The first of the choices that would pin something new."""
        values = next((values for values in choices if not all(fact in self.facts for fact in values)), None)
        if values is None:
            raise ModelError("their shapes do not suit the model")
        origins = frozenset(origin for cause in causes for origin in self.origins.get(cause, [cause]))
        from_data = any(cause in self.origins or isinstance(cause, DataName | Mode) for cause in causes)
        return MissingFacts(values, node, origins, from_data)


def _picker(places: list[int]) -> Picker:
    """A quick function from the slots to those at these places. `itemgetter` gives a sequence only for two or more."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
