"""A model's inputs, from users' files or from a seed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from strop.errors import InputError
from strop.ir import Expr, TensorType
from strop.ir.check import check_type
from strop.runtime.binding import Spec, arrange
from strop.runtime.model import Model
from strop.tools.audio import USUAL_RATE, read_audio
from strop.tools.images import Scaling, read_image

FREE_SIZE = 64  # of a seeded input, along an axis that the model leaves open


@dataclass(frozen=True)
class InputReader:
    """Reads files by their content. What is not given here comes from the model's metadata."""

    scaling: Scaling | None = None
    sample_rate: int | None = None

    def read(self, model: Model, files: Sequence[str | Path]) -> list[np.ndarray]:
        """The model's inputs, from one file for each or one `.npz` with them all."""
        paths = list(map(Path, files))
        names = [spec.name for spec in model.inputs]
        if len(paths) == 1 and _magic(paths[0]).startswith(b"PK"):
            return arrange(model.inputs, pick(read_arrays(paths[0]), names, "in", paths[0]))
        if len(paths) != len(names):
            raise InputError(f"the model takes {len(names)} input(s) {names}: give a file each, one .npz, or a folder")
        return arrange(model.inputs, [self._one(model, spec, path) for spec, path in zip(model.inputs, paths)])

    def read_or_seed(self, model: Model, paths: Sequence[Path] | None, seed: int = 0) -> list[np.ndarray]:
        return self.read(model, paths) if paths else seeded_inputs(model, seed)

    def _one(self, model: Model, spec: Spec, path: Path) -> np.ndarray:
        magic = _magic(path)
        if magic.startswith((b"\x93NUMPY", b"PK")):
            return pick(read_arrays(path), [spec.name], "in", path)[0]
        if magic.startswith(b"RIFF") and magic.endswith(b"WAVE"):
            return read_audio(path, spec, self.sample_rate or USUAL_RATE)
        return read_image(path, spec, self.scaling or _packed_scaling(model, spec))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a `.npz` file; that of a `.npy` file is called `arr_0`."""
    with path.open("rb") as file:
        try:
            loaded = np.load(file)
            if isinstance(loaded, np.ndarray):
                return {"arr_0": loaded}
            return {name: np.asarray(member) for name, member in loaded.items()}
        except Exception as error:  # from NumPy, zipfile, zlib or the header's parser
            raise InputError(f"{path}: cannot read its arrays: {error}") from error


def pick(arrays: Mapping[str, np.ndarray], names: Sequence[str], prefix: str, source: Path) -> list[np.ndarray]:
    """The arrays with these names, else those numbered `{prefix}0` or `arr_0` onwards, else the only one."""
    for keys in (names, *([f"{start}{i}" for i in range(len(names))] for start in (prefix, "arr_"))):
        if all(key in arrays for key in keys):
            return [arrays[key] for key in keys]
    if len(arrays) == len(names) == 1:
        return list(arrays.values())
    raise InputError(f"{source} holds {list(arrays)}; expected {list(names)}, or {prefix}0 onwards")


def read_lines(path: Path) -> list[str]:
    """The lines of a label or list file, stripped."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8"
        ) from error
    return [line.strip() for line in text.removesuffix("\n").split("\n")]


def seeded_inputs(model: Model, seed: int = 0) -> list[np.ndarray]:
    if names := [spec.name for spec in model.inputs if spec.container]:
        raise InputError(f"the inputs {names} are sequences or optionals, which can be given only from Python")
    rng = np.random.default_rng(seed)
    return [noise(spec.dtype, typical_shape(model, spec), rng) for spec in model.inputs]


def noise(dtype: np.dtype, shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Random data for an input.

    Floats from -1 to 1, narrow integers over their range, and 0 or 1 for wide ones: those are mostly indices.
    """
    if dtype.hasobject:
        return rng.integers(0, 2, shape).astype(str).astype(object)
    if is_quantized_type(dtype):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return (rng.integers(0, 2, shape) if dtype.kind in "iub" else rng.uniform(-1, 1, shape)).astype(dtype)


def typical_shape(model: Model, spec: Spec) -> list[int]:
    """The input's shape with open axes at the size that the file suggests, else 1 for the batch and `FREE_SIZE`."""
    if not spec.ranked:
        raise InputError(f"the model leaves the rank of input {spec.name!r} open: pass --shape")
    batches = {other.shape[0] for other in model.inputs if len(other.shape) > 1}
    shape = [
        model.graph.usual.get(str(dim), 1 if dim in batches else FREE_SIZE) if isinstance(dim, Expr) else dim
        for dim in spec.shape
    ]
    check_type(TensorType(spec.dtype, shape), f"input {spec.name!r}")
    return shape


def _magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(12)


def _packed_scaling(model: Model, spec: Spec) -> Scaling | None:
    """The model's own scaling. A uint8 input takes raw pixels, whatever real values they stand for."""
    packed = model.metadata.get("normalization", {}).get(spec.name)
    return Scaling(packed["mean"], packed["std"]) if packed and spec.dtype != np.uint8 else None


def is_quantized_type(dtype: np.dtype) -> bool:
    """Whether a type is one that quantised activations have."""
    return dtype.kind in "iu" and dtype.itemsize <= 2


def holds_arrays(array: np.ndarray) -> bool:
    """Whether an output is a sequence of tensors, or an optional that is not empty."""
    return array.dtype.hasobject and array.size > 0 and isinstance(array.flat[0], np.ndarray)


def without_objects(array: np.ndarray) -> np.ndarray:
    """Strings as NumPy's own, and maps as a row of values each."""
    if not array.dtype.hasobject:
        return array
    if array.size and isinstance(array.flat[0], dict):
        return np.array([list(row.values()) for row in array], np.float32)
    return array.astype(str)
