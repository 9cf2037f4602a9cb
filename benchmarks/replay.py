"""Compare the IR that two commits generate for the benchmark models, to show that a refactoring changed no code."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import zlib
from collections import Counter
from pathlib import Path

from support.catalog import benchmarks
from support.commits import ROOT, source_folder

import strop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another; by default the working tree")
    parser.add_argument("--models", nargs="+", default=[""], help="parts of benchmark models' names")
    parser.add_argument("--target", default="host")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "replay", help="where the IR is kept")
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record:
        return record(Path(args.old), args.models, args.target)
    old, new = (recorded(commit, args) for commit in (args.old, args.new))
    changed = 0
    for name in (f"{model.name}.ll" for model in benchmarks(*args.models)):
        before, after = ((folder / name).read_text() for folder in (old, new))
        changed += before != after
        print(f"{name}: {'identical' if before == after else difference(before, after)}")
    sys.exit(f"{changed} differ; compare {old} with {new}" if changed else 0)


def recorded(commit: str | None, args: argparse.Namespace) -> Path:
    """The folder with that commit's IR. A commit's is made once, and the working tree's every time."""
    name = subprocess.check_output(["git", "rev-parse", "--short", commit], cwd=ROOT, text=True) if commit else "tree"
    folder = args.output / name.strip() / args.target
    folder.mkdir(parents=True, exist_ok=True)
    models = [each.name for each in benchmarks(*args.models) if not (commit and (folder / f"{each.name}.ll").exists())]
    with tempfile.TemporaryDirectory() as scratch:
        paths = {"PYTHONPATH": str(source_folder(commit, scratch)), "STROP_CACHE_DIR": scratch}
        command = [sys.executable, __file__, folder, "--record", "--target", args.target, "--models", *models]
        if models:
            subprocess.run(command, env=os.environ | paths, check=True)
    return folder


def record(folder: Path, names: list[str], target: str) -> None:
    """Each model's IR and a digest of its packed weights, caught on their way to LLVM, which is spared the work."""
    from strop.codegen import generate as module
    from strop.simd import Function

    generate, pack_weights, texts, digests = module.generate, module.pack_weights, [], []

    def digested(buffers, *options):
        digests.append(zlib.crc32(b"".join(buffer.data.tobytes() for buffer in buffers)))
        return pack_weights(buffers, *options)

    def caught(*args, **options):
        compiled, generated = options.pop("module", None), generate(*args, **options)
        texts.append(f"{generated.module}; weights {digests.pop()}\n")
        generated.module.definitions.clear()
        stub = Function(generated.module.target, "i32")
        stub.ret(stub.constant(0, "int32"))
        (compiled or generated.module).add(stub, args[3] if compiled else "entry", public=True)
        return generated

    module.generate, module.pack_weights = caught, digested
    for model in benchmarks(*names):
        texts.clear()
        strop.load(model.path, target=target, threads=2)
        (folder / f"{model.name}.ll").write_text("".join(texts))


def difference(before: str, after: str) -> str:
    old, new = (
        Counter(re.findall(r"call void @(?!llvm|task|spread|part|section)(\w+)_\d+\(", text))
        for text in (before, after)
    )
    changes = [
        f"{sign}{count} {name}" for sign, calls in (("-", old - new), ("+", new - old)) for name, count in calls.items()
    ]
    return ", ".join(changes) or "the same kernels, with other code or weights"


if __name__ == "__main__":
    main()
