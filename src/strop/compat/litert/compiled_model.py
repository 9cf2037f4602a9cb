"""`CompiledModel`, LiteRT's newer interface: signatures that run from buffers into buffers."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strop.compat.litert import fallback
from strop.compat.litert.buffers import TensorBuffer
from strop.compat.litert.details import numpy_type
from strop.compat.litert.interpreter import Interpreter, OpResolverType
from strop.compat.litert.options import Closing, CpuKernelMode, CpuOptions, Environment, HardwareAccelerator, Options
from strop.compat.litert.subgraph import Subgraph

UNNAMED = "<placeholder signature>"  # LiteRT's key for a file that has no signatures
HOST_MEMORY = 1


class Signature:
    """One way into a model. `sides` has the tensors' indices by name, for "inputs" and for "outputs"."""

    def __init__(self, key: str, subgraph: Subgraph, sides: Mapping[str, Any]) -> None:
        self.key, self.subgraph, self.sides = key, subgraph, sides
        self.types = {i: numpy_type(subgraph.tensors[i]) for i in (*subgraph.inputs, *subgraph.outputs)}
        self.shapes: dict[int, tuple[int, ...]] = {}

    def names(self) -> dict[str, list[str]]:
        return {side: list(self.sides[side]) for side in ("inputs", "outputs")}

    def index(self, side: str, which: str | int) -> int:
        known = self.sides[side] if isinstance(which, str) else dict(enumerate(self.sides[side].values()))
        if which not in known:
            raise RuntimeError(f"signature {self.key!r} has the {side} {list(self.sides[side])}, and no {which!r}")
        return known[which]

    def shape(self, index: int) -> tuple[int, ...]:
        subgraph = self.subgraph
        if subgraph.model is None or not self.shapes:
            subgraph.allocate()
            self.shapes = {i: tuple(subgraph.shape(i)) for i in self.types}
        return self.shapes[index]

    def details(self, side: str) -> dict[str, Any]:
        return {
            name: {"name": name, "index": i, "dtype": np.dtype(self.types[i]).name, "shape": list(self.shape(i))}
            for name, i in self.sides[side].items()
        }

    def requirements(self, side: str, position: int) -> dict[str, Any]:
        index = self.index(side, position)
        size = math.prod(self.shape(index)) * np.dtype(self.types[index]).itemsize
        return {"buffer_size": size, "supported_types": [HOST_MEMORY]}

    def buffer(self, side: str, which: str | int) -> TensorBuffer:
        index = self.index(side, which)
        return TensorBuffer(np.zeros(self.shape(index), self.types[index]))

    def run(self, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer]) -> None:
        given, wanted, subgraph = self._arrays("inputs", inputs), self._arrays("outputs", outputs), self.subgraph
        subgraph.run([given[i] for i in subgraph.inputs], [wanted.get(i) for i in subgraph.outputs])

    def _arrays(self, side: str, buffers: Sequence[TensorBuffer]) -> dict[int, np.ndarray]:
        indices = self.sides[side].values()
        if len(buffers) != len(indices):
            raise RuntimeError(f"signature {self.key!r} has {len(indices)} {side}, but got {len(buffers)} buffers")
        return {i: buffer.view(self.types[i], self.shape(i)) for i, buffer in zip(indices, buffers)}


class _OnlyOnStrop(Interpreter):
    """An interpreter that never hands itself over at load, since its `CompiledModel` does that."""

    def _fall_back(self, cause: Exception) -> None:
        raise cause


class CompiledModel(Closing):
    def __init__(self, file: Mapping[str, Any], accelerator: Any, environment: Any, options: Options | None) -> None:
        if options is not None and accelerator is not None:
            raise ValueError("give `options` or `hardware_accel`, but not both")
        options = options or Options(HardwareAccelerator.CPU if accelerator is None else accelerator)
        if not options.hardware_accelerators & HardwareAccelerator.CPU:
            raise RuntimeError("strop runs on the CPU: add HardwareAccelerator.CPU to the accelerators")
        cpu = options.cpu_options or CpuOptions()
        kernels = OpResolverType.BUILTIN_REF if cpu.kernel_mode == CpuKernelMode.REFERENCE else OpResolverType.AUTO
        self._environment = environment or Environment.create()
        try:
            opened = _OnlyOnStrop(**file, num_threads=max(cpu.num_threads, 1), experimental_op_resolver_type=kernels)
        except Exception as cause:
            self._fall_back(RuntimeError(str(cause)) if isinstance(cause, ValueError) else cause, file, cpu)
            return
        declared = opened._signatures or {UNNAMED: _whole(opened._main)}
        self._signatures = [Signature(key, opened._subgraphs[each["subgraph"]], each) for key, each in declared.items()]
        self._signatures[0].subgraph.allocate()

    def _fall_back(self, cause: Exception, file: Mapping[str, Any], cpu: CpuOptions) -> None:
        if not (module := fallback.original("compiled_model")):
            raise cause

        def open_theirs() -> Any:
            mode = None if cpu.kernel_mode is None else module.CpuKernelMode(cpu.kernel_mode)
            options = module.Options(cpu_options=module.CpuOptions(num_threads=cpu.num_threads, kernel_mode=mode))
            if "model_path" in file:
                return module.CompiledModel.from_file(os.fspath(file["model_path"]), options=options)
            return module.CompiledModel.from_buffer(file["model_content"], options=options)

        def convert(buffer: Any) -> Any:
            is_ours = isinstance(buffer, TensorBuffer)
            return module.TensorBuffer.create_from_host_memory(buffer.array) if is_ours else buffer

        def run_by_index(signature_index: int, input_buffers: Any, output_buffers: Any) -> None:
            theirs.run_by_index(signature_index, [*map(convert, input_buffers)], [*map(convert, output_buffers)])

        def run_by_name(signature_key: str, input_map: Any, output_map: Any) -> None:
            sides = [{name: convert(buffer) for name, buffer in side.items()} for side in (input_map, output_map)]
            theirs.run_by_name(signature_key, *sides)

        theirs = fallback.hand_over(self, cause, open_theirs)
        vars(self).update(run_by_index=run_by_index, run_by_name=run_by_name)

    @classmethod
    def from_file(
        cls,
        model_path: str | os.PathLike[str],
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
    ) -> CompiledModel:
        return cls({"model_path": model_path}, hardware_accel, environment, options)

    @classmethod
    def from_buffer(
        cls,
        model_data: bytes,
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
    ) -> CompiledModel:
        return cls({"model_content": model_data}, hardware_accel, environment, options)

    @property
    def environment(self) -> Environment:
        return self._environment

    def close(self) -> None:
        self._signatures = []

    def _signature(self, which: str | int) -> Signature:
        index = self.get_signature_index(which) if isinstance(which, str) else which
        if not 0 <= index < len(self._signatures):
            raise RuntimeError(f"the model has the signatures {list(self.get_signature_list())}, and no {which!r}")
        return self._signatures[index]

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {signature.key: signature.names() for signature in self._signatures}

    def get_signature_by_index(self, index: int) -> dict[str, Any]:
        return {"key": self._signature(index).key, **self._signature(index).names()}

    def get_num_signatures(self) -> int:
        return len(self._signatures)

    def get_signature_index(self, key: str) -> int:
        return next((i for i, signature in enumerate(self._signatures) if signature.key == key), -1)

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Any]:
        return self._signature(signature_key).details("inputs")

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Any]:
        return self._signature(signature_key).details("outputs")

    def get_input_buffer_requirements(self, input_index: int, signature_index: int = 0) -> dict[str, Any]:
        return self._signature(signature_index).requirements("inputs", input_index)

    def get_output_buffer_requirements(self, output_index: int, signature_index: int = 0) -> dict[str, Any]:
        return self._signature(signature_index).requirements("outputs", output_index)

    def is_fully_accelerated(self) -> bool:
        """Whether all of it is generated code."""
        return all(each.subgraph.model.native for each in self._signatures if each.subgraph.model)

    def is_non_cpu_fully_accelerated(self) -> bool:
        return False

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        return self._signature(signature_key).buffer("inputs", input_name)

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        return self._signature(signature_key).buffer("outputs", output_name)

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        signature = self._signature(signature_index)
        return [signature.buffer("inputs", name) for name in signature.sides["inputs"]]

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        signature = self._signature(signature_index)
        return [signature.buffer("outputs", name) for name in signature.sides["outputs"]]

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        signature = self._signature(signature_index)
        signature.subgraph.resize(signature.index("inputs", input_index), tuple(map(int, dims)), strict)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        names = self.get_signature_list().get(signature_key, {}).get("inputs", [])
        if input_name not in names:
            raise ValueError(f"the model has no signature {signature_key!r} with an input {input_name!r}")
        self.resize_input_tensor(names.index(input_name), dims, self.get_signature_index(signature_key), strict)

    def run_by_index(
        self, signature_index: int, input_buffers: Sequence[TensorBuffer], output_buffers: Sequence[TensorBuffer]
    ) -> None:
        self._signature(signature_index).run(input_buffers, output_buffers)

    def run_by_name(
        self, signature_key: str, input_map: Mapping[str, TensorBuffer], output_map: Mapping[str, TensorBuffer]
    ) -> None:
        signature = self._signature(signature_key)
        inputs, outputs = signature.names().values()
        if missing := [name for name in inputs if name not in input_map] + [n for n in outputs if n not in output_map]:
            raise RuntimeError(f"there is no buffer for {missing}")
        signature.run([input_map[name] for name in inputs], [output_map[name] for name in outputs])


def _whole(main: Subgraph) -> dict[str, Any]:
    """A signature of the main subgraph, by its tensors' names. Where those repeat, their indices tell them apart."""
    signature: dict[str, Any] = {"subgraph": 0}
    for side, indices in (("inputs", main.inputs), ("outputs", main.outputs)):
        names = [main.tensors[i]["name"] for i in indices]
        signature[side] = {name if names.count(name) == 1 else f"{name}:{i}": i for name, i in zip(names, indices)}
    return signature
