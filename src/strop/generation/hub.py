"""Finds a model: on the disk, or on the Hugging Face hub, from which only the files that are needed are fetched.

A repository's code and its pickled weights are never among those.
"""

from __future__ import annotations

import fnmatch
import os
import posixpath
import re
from pathlib import Path

from strop.errors import ModelError, StropError
from strop.generation.checkpoints.files import CONFIG, DECODERS, ENCODER, INDEX, WEIGHTS, choose_gguf, json_object
from strop.generation.folder import USUAL_FILES, graphs_in

NAME = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<choice>[\w./-]+))?", re.ASCII)
SETTINGS = (
    "config.json", "generation_config.json", "genai_config.json", "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json",
    "additional_chat_templates/*.jinja", "model.safetensors.index.json",
)  # fmt: skip
MARIAN_TOKENIZER = ("source.spm", "vocab.json")


def locate(model: str | os.PathLike[str]) -> Path:
    """The folder or file of `model`: a path, or a name such as `owner/name`, `owner/name:Q8_0` or `owner/name:file`."""
    if os.path.exists(model):
        return Path(model)
    name = NAME.fullmatch(model) if isinstance(model, str) else None
    if name is None:
        raise ModelError(f"{model}: there is no such folder or file; a name on the hub has the form owner/name")
    if os.path.isdir(owner := name["owner"]):  # a mistyped path is not for the hub to see
        raise ModelError(f"{model}: there is no such folder or file, and the hub is not asked, as {owner} is a folder")
    try:
        from huggingface_hub import errors
    except ImportError:
        raise StropError(f"fetching {model} needs huggingface_hub: install strop's `generate` extra") from None
    try:
        return _fetch(name["repository"], name["choice"])
    except (errors.HfHubHTTPError, OSError, ValueError) as error:
        lines = " ".join(str(error).split("\n\n")[-1].splitlines())
        raise ModelError(f"{model}: there is no such folder, and fetching it from the hub failed: {lines}") from None


def _fetch(repository: str, choice: str | None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    files, commit = _listing(repository)

    def fetched(name: str) -> Path:
        known = try_to_load_from_cache(repository, name, revision=commit)  # which saves asking the hub about each file
        return Path(known if isinstance(known, str) else hf_hub_download(repository, name, local_files_only=not commit))

    def download(names: list[str]) -> Path:
        """Fetch these files, and give the folder that has them."""
        if not names:
            raise ModelError(f"{repository}: its index names no safetensors file")
        paths = [fetched(name) for name in names]
        return paths[0].parents[names[0].count("/")]

    settings = _settings(files)
    if not choice and CONFIG in files and (WEIGHTS in files or INDEX in files):
        folder = download(settings)
        weights = [WEIGHTS] if WEIGHTS in files else _shards(folder / INDEX)
        if not all((folder / name).exists() for name in weights):
            _check_architecture(repository, folder)
        download(weights)
        # An export that was once fetched into the same folder would go before the weights, unless those are named.
        return folder / weights[0] if graphs_in(folder) else folder
    if chosen := choose_gguf(files, choice):
        return download(chosen) / chosen[0]
    if graphs := _choose_onnx(files, choice):
        if place := posixpath.dirname(graphs[0]):  # onnxruntime-genai's variants each have their own settings
            settings += _settings(files, f"{place}/")
        folder = download(settings + [name for name in files if name.startswith(tuple(graphs))])  # with their weights
        return folder / graphs[0] if len(graphs) == 1 else folder
    if choices := [name for name in files if name.endswith((".gguf", ".onnx"))]:
        raise ModelError(f"{repository}: choose a file, as {repository}:FILE, from {', '.join(choices)}")
    if choice:
        raise ModelError(f"{repository} has no GGUF or ONNX file to choose by {choice!r}")
    raise ModelError(f"{repository} has no safetensors, GGUF or ONNX file; strop does not unpickle weights")


def _settings(files: list[str], place: str = "") -> list[str]:
    """The files of a model's settings and its tokenizer, in the repository's folder `place`."""
    patterns = [*SETTINGS, *MARIAN_TOKENIZER] if place + MARIAN_TOKENIZER[0] in files else SETTINGS
    return [name for pattern in patterns for name in fnmatch.filter(files, place + pattern)]


def _check_architecture(repository: str, folder: Path) -> None:
    """Refuse a model that strop cannot describe before its weights are fetched."""
    from strop.generation.checkpoints.reader import check_config

    try:
        check_config(json_object((folder / CONFIG).read_bytes(), CONFIG))
    except ModelError as error:
        raise ModelError(f"{repository}: {str(error).replace('--model MODEL', f'--model {repository}')}") from None


def _listing(repository: str) -> tuple[list[str], str | None]:
    """The files of a repository, and its commit. If the hub does not answer, those fetched before, and `None`."""
    from huggingface_hub import HfApi, errors, snapshot_download

    try:
        info = HfApi().model_info(repository, timeout=10)
        return [file.rfilename for file in info.siblings or ()], info.sha
    except Exception as error:  # the type of a failed connection depends on the library's version
        try:
            folder = Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))
        except errors.LocalEntryNotFoundError:
            raise OSError(str(error)) from None
        return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()], None


def _shards(index: Path) -> list[str]:
    """The files that an index names, and never a pickle."""
    shards = json_object(index.read_bytes(), INDEX).get("weight_map")
    names = map(str, shards.values()) if isinstance(shards, dict) else ()
    return sorted({name for name in names if name.endswith(".safetensors") and ".." not in name})


def _choose_onnx(files: list[str], choice: str | None) -> list[str]:
    """The graph that `choice` names; or the usual one, with its encoder if it has one; else nothing."""
    graphs = [name for name in files if name.endswith(".onnx") and choice in (None, name)]
    for place in ("", "onnx/"):
        decoders = [place + name for name in DECODERS if place + name in graphs]
        if decoders and place + ENCODER in graphs:
            return [place + ENCODER, decoders[0]]
        if usual := [place + name for name in USUAL_FILES if place + name in graphs]:
            return usual[:1]
    return graphs if len(graphs) == 1 else []
