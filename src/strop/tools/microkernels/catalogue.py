"""From what a user types to microkernels: names, the starts of names, and YAML lists."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from strop.errors import InputError
from strop.kernels.terms import F32
from strop.simd.targets import TARGETS, find_target
from strop.tools.microkernels.families import FAMILIES
from strop.tools.microkernels.kernel import REGISTER_GROUPS, Microkernel, plain_name


def find_kernels(*wanted: str | Path) -> list[Microkernel]:
    """The kernels that these names stand for.

    Each is a kernel's name, a family (`f32-rmax`), a family on one target (`f32-rmax-avx2`), or a YAML file.
    """
    return [Microkernel(name) for name in dict.fromkeys(name for each in wanted for name in _names(str(each)))]


def _names(text: str) -> Iterable[str]:
    if text.endswith((".yaml", ".yml")) or os.path.isfile(text):
        return _read(Path(text))
    match plain_name(text).split("_"):
        case ["f32", family, *targets] if family in FAMILIES and len(targets) < 2:
            return [name for target in targets or ["scalar", *TARGETS] for name in _variants(family, target)]
    return [text]


def _variants(family: str, target_name: str) -> Iterator[str]:
    target = find_target(target_name)
    for count in REGISTER_GROUPS:
        unroll = f"{count}v" if target.scalable else count * target.lanes(F32)
        name = f"f32-{family}-{target_name}-u{unroll}"
        yield name
        if FAMILIES[family].reduction:
            yield from (f"{name}-acc{each}" for each in REGISTER_GROUPS if 1 < each <= count)


def _read(path: Path) -> list[str]:
    try:
        import yaml
    except ImportError as error:
        raise InputError(f"reading {path} needs PyYAML: install strop with its `yaml` extra") from error
    try:
        entries = yaml.load(path.read_bytes(), yaml.BaseLoader)  # every scalar stays text
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML: {error}") from error
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{path} must be a list of entries such as '- name: f32-rmax-avx-u32-acc4'")
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
            raise InputError(f"{path}: entry {number} has no name")
    return [entry["name"] for entry in entries]
