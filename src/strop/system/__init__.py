"""What the process asks of its operating system. Each system has a module with the same functions."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

if sys.platform == "win32":
    from strop.system import windows as _base
    from strop.system import windows as _own
elif sys.platform == "darwin":
    from strop.system import macos as _own
    from strop.system import posix as _base
else:
    from strop.system import linux as _own
    from strop.system import posix as _base

usable_cores, cache_sizes, arm_features = _own.usable_cores, _own.cache_sizes, _own.arm_features
CodePages, forbid_access, yield_function = _base.CodePages, _base.forbid_access, _base.yield_function
user_tag, make_private_folder = _base.user_tag, _base.make_private_folder
is_private, is_trusted = _base.is_private, _base.is_trusted


def at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def run_forked(function: Callable[[], object]) -> int | None:
    """Call `function` in a child that may crash, and give its exit status."""
    import multiprocessing

    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode
