"""`Model`: a loaded network and the state of one stream through it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from strop import limits, system
from strop.devices import OWN
from strop.devices.protocol import State
from strop.errors import InputError, ModelError
from strop.ir import Expr, Graph, TensorType
from strop.ir.dims import symbols_of
from strop.runtime.binding import Out, Spec, arrange, batch_of
from strop.runtime.bounded import BoundedTable
from strop.runtime.compiled import Compiled
from strop.runtime.declared import Declared
from strop.runtime.dispatch import Dispatcher
from strop.runtime.options import Options
from strop.runtime.placement import placement
from strop.runtime.plan import Plan
from strop.runtime.source import Source
from strop.runtime.summary import Part
from strop.settings import Settings, Workload

if TYPE_CHECKING:
    from strop.runtime.profile import Profile

_NO_TENSORS = ()  # told by identity, which is quicker than by comparison


class Model:
    """Made by `strop.load`. Many threads may call one model at once; if it has state, they take turns."""

    def __init__(self, compiled: Compiled, shapes: Mapping[str, Sequence[Any]], state: State | None = None) -> None:
        self._compiled, self._shapes = compiled, shapes
        summary = compiled.summary
        self.options, self.metadata = compiled.options, summary.metadata
        self.inputs = _reshaped(summary.inputs, shapes)
        # A batch through a model whose reshapes fix it at 1 is so many single runs.
        batch = batch_of(summary.inputs, [spec.shape for spec in self.inputs], summary.usual)
        if not self.metadata.get("fixed_batch"):
            batch = 1
        self._declared = declared = Declared(summary, summary.inputs if batch > 1 else self.inputs)
        self._plan = compiled.plan(declared.facts.pinning(declared.usual))
        declared.stateful = self._plan.stateful
        types = [spec.type for spec in summary.outputs] if self._plan.needs else self._plan.types
        self.outputs = [_output(spec, type, batch) for spec, type in zip(summary.outputs, types)]
        self._start(state or State())

    def _start(self, state: State) -> None:
        self.state = state
        self._dispatcher = Dispatcher(self._declared, self._compiled, state)
        self._entries: dict[str, Model] = {}
        self._parts: BoundedTable[Any, Model] = BoundedTable()  # for inner tensors

    def run(self, *inputs: Any, tensors: Sequence[str | int] = _NO_TENSORS, out: Out | None = None) -> list[np.ndarray]:
        """New output arrays, for positional inputs or one dict of them.

        `tensors` adds inner tensors, by their names or indices in the file. `out` has for each output an array to
        write it to, or `None`.
        """
        if tensors is not _NO_TENSORS:
            return self._run_with(inputs, tensors, out)
        try:
            if out is not None:
                return self._run_into(inputs, out)
            last_call = self._dispatcher.last_call
            outputs = last_call(*inputs)
            return self._dispatcher.run(inputs) if outputs is None else outputs
        except MemoryError as error:
            raise InputError(f"there is not enough memory for a call with these inputs: {error}") from error
        except (ModelError, ZeroDivisionError) as error:  # the model has loaded, so these inputs are the cause
            given = ", ".join(str(TensorType(x.dtype, x.shape)) for x in arrange(self._declared.inputs, inputs))
            raise InputError(f"with inputs {given}: {error}") from error

    def reset(self) -> None:
        """Return streaming state to how it began."""
        with self.state.lock:
            self.state.restore({})

    def copy(self) -> Model:
        """Another stream through the same code and weights, which goes on from the present state."""
        other = object.__new__(Model)
        vars(other).update(vars(self))
        other._start(State())
        other._dispatcher.follow(self._dispatcher)
        other.__setstate__(self._snapshot())
        return other

    def entry(self, signature: str) -> Model:
        """Another of the file's signatures. It shares this model's state."""
        if (part := self._entries.get(signature)) is None:
            part = self._entries[signature] = Model(self._compiled.with_part(entry=signature), {}, self.state)
        return part

    def profile(self, *inputs: Any) -> Profile:
        """The time of each fused layer on these inputs. The model's state is left as it was."""
        from strop.runtime.profile import measure_layers

        arrays = arrange(self._declared.inputs, inputs)
        return measure_layers(self.copy(), arrays, self._declared, self._compiled.compiler)

    def general_plan(self) -> Plan:
        """The plan for any sizes of the open axes, which is found or compiled now."""
        return self._compiled.plan(self._declared.facts)

    @property
    def plans(self) -> tuple[Plan, ...]:
        """The plans that are in memory, oldest first."""
        return tuple(self._compiled.plans.values())

    @property
    def graph(self) -> Graph:
        """The graph as read."""
        return self._compiled.compiler.graph

    @property
    def native(self) -> bool:
        """Whether no step of any plan so far computes in NumPy."""
        return self.options.device == "native" and all(plan.native for plan in self.plans)

    @property
    def stateful(self) -> bool:
        """Whether a call depends on the calls before it."""
        return self._plan.stateful

    @property
    def arena_bytes(self) -> int | None:
        """Working memory for one call; `None` if it depends on the inputs, or the device has no arena."""
        sizes = [interface.arena_bytes({}) for interface in self._plan.interfaces]
        return None if self._plan.needs or not sizes or symbols_of(sizes) else max(sizes)

    @property
    def macs(self) -> Any:
        """Multiply-accumulates in one call: a number, or an expression of the inputs' dimensions."""
        return sum(interface.macs for interface in self._plan.interfaces)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{s.name!r}: {s.type}" for s in specs) for specs in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs})>"

    def __copy__(self) -> Model:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Model:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        """The model travels, not its code: the receiver may have another CPU."""
        from strop.runtime import pickles

        return pickles.restore, (pickles.record(self._compiled, self._shapes, self._snapshot()),)

    def __setstate__(self, snapshot: Any) -> None:
        self.state.restore(snapshot)

    def _snapshot(self) -> Any:
        with self.state.lock:
            return self.state.snapshot()

    def _run_into(self, inputs: Sequence[Any], out: Out) -> list[np.ndarray]:
        """The code writes to `out` if it can: not to arrays with gaps, nor to ones that overlap what it still reads."""
        if isinstance(out, np.ndarray) or len(out) != len(self.outputs):
            raise InputError(f"out must list an array or None for each of {[spec.name for spec in self.outputs]}")
        return self._dispatcher.run(inputs, out)

    def _run_with(self, inputs: Sequence[Any], tensors: Sequence[str | int], out: Out | None) -> list[np.ndarray]:
        """Inner tensors come from a program of their own, so asking cannot change the outputs."""
        if isinstance(tensors, str) or not isinstance(tensors, Iterable):
            raise InputError(f"tensors must be a list of names or indices, not {tensors!r}")
        if not (wanted := tuple(tensors)):
            return self.run(*inputs, out=out)
        if (part := self._parts.get(wanted)) is None:
            part = Model(self._compiled.with_part(tensors=wanted), self._shapes)
            self._parts.put(wanted, part, limits.max_specializations)
        with self.state.lock:
            part.__setstate__(self._snapshot())
            inner = part.run(*inputs)
            return self.run(*inputs, out=out) + inner


def load(
    model: str | os.PathLike[str] | bytes | Graph | Source,
    *,
    threads: int | None = None,
    rounding: Literal["fast", "reference", "micro"] = "fast",
    target: str = "host",
    device: str = "native",
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    devices: Iterable[Any] | None = None,
    pin: Mapping[str, str] | None = None,
    compile: bool = True,
    cache: bool | None = None,
    precision: int = 32,
    skip_padding: bool = False,
    force: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    workload: Workload | None = None,
) -> Model:
    """Compile a TFLite, Circle, ONNX or TOSA model, given as a path, the file's bytes or a graph.

    threads: by default the cores that this process may use, on layers large enough to gain.
    rounding: "reference" and "micro" give the integers of LiteRT's reference kernels and of TensorFlow Lite Micro.
    target: an instruction set; one that this CPU lacks is emulated.
    device: "native", "reference" (NumPy), "prepared" (NumPy, after all passes), or the name of a custom device.
    shapes: by input name, shapes to compile for in place of those that the file declares.
    devices, pin: the custom devices to offer nodes to (by default all), and a device for some nodes or operators.
    compile: if false, code that the cache lacks is an error, here or in `run`. `strop warm` fills the cache.
    cache: true lets the cache keep the weights of a model given as bytes, as it does for a path; false keeps nothing.
    precision: 32, 16 or 8, the bits in which a float model's large products may be multiplied.
    skip_padding: outputs have zeros at the tokens that attention masks out, which then cost no work.
    force, skip: methods to use wherever they can be, and methods or passes to leave out, to track down a wrong result.
    workload: how the model will be called, for the choice of kernels; by default that is guessed from the graph.
    """
    if device not in OWN:
        devices, device = [device], "native"
    settings = Settings(precision, _names(force), _names(skip), workload or Workload(), skip_padding)
    if settings.force or settings.skip:  # here, since code from the cache never meets the chooser
        from strop.codegen.select.families import check_names

        check_names(settings)
    options = Options(
        system.usable_cores() if threads is None else threads, rounding, target, device, compile, settings, cache
    )
    return Model(Compiled(Source.open(model), options, Part(), placement(devices, pin)), shapes or {})


def _names(given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if given is not None and not all(isinstance(name, str) for name in names):
        raise InputError(f"force and skip take a name or a list of names, not {given!r}")
    return () if given is None else names


def _reload(*pickled: Any) -> Model:
    """The function that pickles of formats 1 and 2 name."""
    from strop.runtime import pickles

    return pickles.migrate(*pickled)


def _reshaped(specs: list[Spec], shapes: Mapping[str, Sequence[Any]]) -> list[Spec]:
    if unknown := set(shapes) - {spec.name for spec in specs}:
        raise InputError(f"shapes names {sorted(unknown)}, but the inputs are {[spec.name for spec in specs]}")
    result = list(specs)
    for i, spec in enumerate(specs):
        if spec.name in shapes:
            given = shapes[spec.name]
            if isinstance(given, str) or not isinstance(given, Iterable) or not all(map(_is_size, given)):
                raise InputError(f"the shape of {spec.name!r} must hold sizes or names of symbols, not {given!r}")
            new = replace(spec, shape=TensorType(spec.dtype, given).shape, ranked=True)
            result[i] = spec if (new.shape, True) == (spec.shape, spec.ranked) else new
    return result


def _is_size(dim: Any) -> bool:
    if isinstance(dim, int | np.integer):
        return bool(dim >= 0)
    return isinstance(dim, str | Expr) and str(dim).isidentifier()


def _output(spec: Spec, type: TensorType, batch: int) -> Spec:
    shape = (batch, *type.shape[1:]) if type.shape[:1] == (1,) else type.shape
    return Spec(spec.name, shape, type.dtype, spec.quantization or type.quantization, type.ranked)
