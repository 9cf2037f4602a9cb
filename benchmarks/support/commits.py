"""The source of another commit, to compare with the working tree."""

from __future__ import annotations

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def source_folder(commit: str | None, scratch: str) -> Path:
    """What to put on `PYTHONPATH` for that commit, which is unpacked in `scratch`. `None` is the working tree."""
    if commit is None:
        return ROOT / "src"
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    subprocess.run(["tar", "-xC", scratch], input=archive, check=True)
    return Path(scratch, "src")
