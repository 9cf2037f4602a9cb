"""Running a model over a folder of inputs, here or on Ray Data."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from strop.cli.summaries import save_outputs, summarize
from strop.errors import InputError, StropError
from strop.runtime.model import Model, load
from strop.tools.folders import input_files
from strop.tools.images import ScalingError
from strop.tools.inputs import InputReader


@dataclass
class FolderJob:
    """A run of one model over a folder.

    Each file under `folder` is one input. Its outputs go to the same place under `output`, with `.npz` added.
    """

    model_path: Path
    folder: Path
    output: Path | None = None
    reader: InputReader = field(default_factory=InputReader)
    labels: Sequence[str] = ()
    top: int = 5
    options: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def model(self) -> Model:
        return load(self.model_path, **self.options)

    def files(self) -> list[str]:
        """The inputs' names, relative to the folder."""
        from PIL import Image

        if self.output and self.output.resolve() == self.folder.resolve():
            raise InputError("the results need a folder of their own, apart from the inputs")
        inputs, images = input_files(self.folder, self.output), Image.registered_extensions()
        if image := next((name for name in inputs if name.suffix.lower() in images), None):
            self._check_scaling(image)
        return sorted(map(str, inputs))

    def run(self, name: str) -> dict[str, Any]:
        """Run one file from a fresh state. The result has `file`, and either `outputs` from `summarize` or `error`."""
        model = self.model
        model.reset()
        try:
            outputs = model.run(*self.reader.read(model, [self.folder / name]))
        except (StropError, OSError) as error:
            return {"file": name, "error": str(error).removeprefix(f"{self.folder / name}: ")}
        if self.output:
            (self.output / name).parent.mkdir(parents=True, exist_ok=True)
            save_outputs(self.output / f"{name}.npz", model, outputs)
        return {"file": name, "outputs": summarize(model, outputs, self.labels, self.top)}

    def run_on_ray(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Results from a running cluster. Each worker compiles for its own CPU, and must see the same paths."""
        try:
            import ray.data
        except ImportError as error:
            raise InputError("Ray is not installed: install strop with its `ray` extra") from error
        threads = self.options.get("threads") or 1
        job = replace(
            self,
            model_path=self.model_path.resolve(),
            folder=self.folder.resolve(),
            output=self.output and self.output.resolve(),
            options=self.options | {"threads": threads},
        )
        try:
            ray.init("auto", ignore_reinit_error=True, logging_level=logging.ERROR, log_to_driver=False)
        except ConnectionError as error:
            raise InputError("no Ray cluster answers: set RAY_ADDRESS, or start one with `ray start --head`") from error
        ray.data.DataContext.get_current().enable_progress_bars = False
        rows = ray.data.from_items([{"name": os.fsencode(name)} for name in names])
        results = rows.map(_Worker, fn_constructor_args=[job], num_cpus=threads)
        return (json.loads(row["result"]) for row in results.iter_rows())

    def _check_scaling(self, image: Path) -> None:
        """Try one image, to stop at once for a scaling mistake that all would repeat. Other faults wait their turn."""
        try:
            self.reader.read(self.model, [self.folder / image])
        except ScalingError:
            raise
        except (StropError, OSError):
            pass


@dataclass
class _Worker:
    job: FolderJob

    def __call__(self, row: dict[str, bytes]) -> dict[str, str]:
        return {"result": json.dumps(self.job.run(os.fsdecode(row["name"])))}
