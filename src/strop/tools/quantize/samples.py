"""Samples for a quantiser: from files, arrays or text, one at a time, with some held out."""

from __future__ import annotations

import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from strop.errors import InputError, StropError
from strop.quantizer.calibration import Sample
from strop.runtime.binding import Spec, arrange, check_shape
from strop.runtime.model import Model
from strop.terminal import track
from strop.tools.folders import input_files
from strop.tools.inputs import InputReader, pick, read_arrays
from strop.tools.quantize.text import text_samples

HOLD_OUT_EVERY, MOST_HELD = 6, 16
MOST_KEPT = 8
FEW = 16


def read_samples(
    model: Model, data: Any, reader: InputReader, folder: Path | None = None
) -> Generator[Sample, None, None]:
    """`data` is a folder, a file, arrays with a sample in each row, or an iterable of what `model.run` takes.

    `folder` is the model's, which has its tokenizer.
    """
    items = _items(model, data, folder)
    total = len(items) if isinstance(items, Sequence | np.ndarray) else None
    count = 0
    for count, item in enumerate(track("Reading samples", items, total), 1):
        name = str(item) if isinstance(item, str | os.PathLike) else f"sample {count}"
        try:
            yield from _samples_in(model, item, reader)
        except StropError as error:
            raise InputError(f"{name}: {str(error).removeprefix(f'{name}: ')}") from error
    if not count:
        raise InputError("there are no samples")


def _items(model: Model, data: Any, folder: Path | None) -> Iterable[Any]:
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if path.suffix.lower() in (".txt", ".md"):
            return text_samples(model, path, folder)
        if path.is_dir():
            return [path / name for name in input_files(path)]
        if path.suffix.lower() == ".npy":
            return _rows(model, [_mapped(path)])
        return _rows(model, _arrays_in(model, path)) if path.suffix.lower() == ".npz" else [path]
    if isinstance(data, Mapping):
        return _rows(model, pick(data, [spec.name for spec in model.inputs], "in", Path("data")))
    if isinstance(data, np.ndarray):
        return _rows(model, [data])
    if not isinstance(data, Iterable):
        raise InputError(f"data must be a path, an array or an iterable of samples, not {type(data).__name__}")
    return data


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (EOFError, ValueError) as error:
        raise InputError(f"{path}: cannot read its array: {error}") from error


def _arrays_in(model: Model, path: Path) -> list[np.ndarray]:
    return pick(read_arrays(path), [spec.name for spec in model.inputs], "in", path)


def _rows(model: Model, arrays: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The samples in arrays that stack them along a new first axis, or along the model's batch.

    Rows that do not fill a last batch are left out.
    """
    arrays = list(map(_as_array, arrays))
    lengths = {len(array) if array.ndim else 0 for array in arrays}
    if len(lengths) > 1 or any(array.ndim == 0 for array in arrays):
        return [tuple(arrays)]
    (length,) = lengths
    if any(array.ndim > len(spec.shape) and spec.ranked for array, spec in zip(arrays, model.inputs)):
        return list(zip(*arrays))
    first = model.inputs[0].shape[:1]
    batch = first[0] if first and isinstance(first[0], int) and first[0] else 1
    if 0 < length < batch or arrays[0].ndim == 1:
        return [tuple(arrays)]
    return [tuple(array[i : i + batch] for array in arrays) for i in range(0, length - batch + 1, batch)]


def _samples_in(model: Model, item: Any, reader: InputReader) -> Iterator[Sample]:
    specs = model.inputs
    if isinstance(item, str | os.PathLike):
        is_arrays = Path(item).suffix.lower() in (".npy", ".npz")
        item = tuple(_arrays_in(model, Path(item)) if is_arrays else reader.read(model, [Path(item)]))
    if isinstance(item, Mapping):
        item = tuple(arrange(specs, [item]))
    given = item if _has_each_input(item, specs) else (item,)
    if len(given) != len(specs):
        raise InputError(f"expected {len(specs)} input(s) {[spec.name for spec in specs]}, got {len(given)}")
    arrays = list(map(_with_batch, given, specs))
    is_batch = all(spec.shape[:1] == (1,) and array.ndim == len(spec.shape) for spec, array in zip(specs, arrays))
    for row in _rows(model, arrays) if is_batch else [arrays]:
        sample = arrange(specs, row)
        for spec, array in zip(specs, sample):
            check_shape(spec, array)
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise InputError(f"input {spec.name!r} has NaN or infinity")
        yield [np.array(array) for array in sample]  # an iterator may fill one buffer again and again


def _has_each_input(item: Any, specs: Sequence[Spec]) -> bool:
    """Whether it is a sequence of inputs. A list may also be the rows of the only input."""
    if not isinstance(item, list):
        return isinstance(item, tuple)
    shapes = {getattr(each, "shape", None) for each in item}  # a DataLoader gives [inputs, labels]
    return len(item) == len(specs) or len(shapes) > 1


def _as_array(given: Any) -> np.ndarray:
    try:
        return np.asarray(given)
    except (RuntimeError, TypeError, ValueError) as error:  # such as uneven lists, or a tensor that needs gradients
        raise InputError(f"cannot make an array of a {type(given).__name__}: {error}") from error


def _with_batch(given: Any, spec: Spec) -> np.ndarray:
    array = _as_array(given)
    return array[None] if spec.ranked and array.ndim == len(spec.shape) - 1 else array


@dataclass
class Counted:
    """Going through it counts the samples, and keeps the first few."""

    samples: Iterable[Sample]
    first: list[Sample] = field(default_factory=list)
    count: int = 0

    def __iter__(self) -> Iterator[Sample]:
        for sample in self.samples:
            self.count += 1
            if self.count <= MOST_KEPT:
                self.first.append(sample)
            yield sample


class Split:
    """Going through it gives the samples to calibrate on, and sets others aside in `held`."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self.held: list[Sample] = []
        self.used = Counted(self._holding_out(samples))

    def __iter__(self) -> Iterator[Sample]:
        varies = False
        for sample in self.used:
            varies = varies or not all(map(np.array_equal, sample, self.used.first[0]))
            yield sample
        if self.used.count > 1 and not varies:
            raise InputError("every sample is the same; give inputs like those that the model will meet")

    def _holding_out(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for number, sample in enumerate(samples, 1):
            # Gaps widen, so that the few that are held come from all over a sorted folder.
            if number % (HOLD_OUT_EVERY << len(self.held) // 4) == 0 and len(self.held) < MOST_HELD:
                self.held.append(sample)
            else:
                yield sample

    def warn_if_few(self) -> None:
        if self.used.count < FEW:
            judged = "" if self.held else ", and none was held out, so the errors shown are too small"
            problem = f"{self.used.count} sample(s) are too few to find the ranges well{judged}"
            warnings.warn(f"{problem}; give 32 or more", stacklevel=3)
