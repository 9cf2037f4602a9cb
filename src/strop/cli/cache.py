"""`strop cache`."""

from __future__ import annotations

import os
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from strop.cli import console
from strop.cli import options as o
from strop.errors import InputError
from strop.tools.text import amount

if TYPE_CHECKING:
    from strop.storage.catalog import Holding

ID_SHOWN = 8  # characters


def cache(
    models: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL]...", help="A model's path, a folder of models, or an ID in the list. Default: all."),
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Delete them from the cache. Running models are unharmed.")] = False,
    warmed: Annotated[bool, Option("--warmed", help="With --clear, also delete what `strop warm` stored.")] = False,
    as_json: o.Json = False,
) -> None:
    """List the cache by model, size and last use, or clear it."""
    from strop.storage import cache as store
    from strop.storage import catalog

    def holdings() -> list[Holding]:
        return [holding for folder in store.folders() for holding in catalog.holdings(folder)]

    everything = holdings()
    chosen = sorted(_named(everything, models) if models else everything, key=lambda each: -each.last_use)
    if not clear:
        if as_json:
            console.say_json({"folder": str(store.root()), "entries": list(map(_facts, chosen))})
        else:
            _say_list(chosen)
            console.say(f"{store.root()} holds {amount(store.size(), 'B')}")
        return
    before, cleared = store.size(), [each for each in chosen if warmed or not each.is_warmed]
    if models:
        for holding in cleared:
            catalog.remove(holding.folder, holding.model)
    else:
        for folder in store.folders():  # one with no entries may still have notes of paths
            if warmed or folder.name != catalog.WARM:
                catalog.empty(folder)
    freed = max(before - store.size(), 0)
    if as_json:
        console.say_json({"folder": str(store.root()), "cleared": list(map(_facts, cleared)), "freed": freed})
    else:
        console.say(f"Freed {amount(freed, 'B')} in {store.root()}")
    if len(cleared) < len(chosen):
        console.complain("warning: what `strop warm` stored is still there; add --warmed to delete it")
    if {(each.folder, each.model) for each in cleared if each.model} & {(x.folder, x.model) for x in holdings()}:
        raise InputError("some files could not be deleted: they are another user's, or a running program has them open")


def _named(holdings: list[Holding], names: list[str]) -> list[Holding]:
    def matches(holding: Holding, name: str) -> bool:
        if len(name) >= ID_SHOWN and holding.model.startswith(name):
            return True
        ways = (os.path.abspath, os.path.realpath)
        return any(Path(way(path)).is_relative_to(way(name)) for path in holding.paths for way in ways)

    for name in names:
        if not name or not any(matches(holding, name) for holding in holdings):
            raise InputError(f"the cache has nothing of {name!r}; `strop cache` lists what it has")
    return [holding for holding in holdings if any(matches(holding, name) for name in names)]


def _facts(holding: Holding) -> dict[str, Any]:
    return {
        "id": holding.model or None,
        "paths": holding.paths,
        "bytes": holding.nbytes,
        "last_use": datetime.fromtimestamp(holding.last_use).astimezone().isoformat(timespec="seconds"),
        "warmed": holding.is_warmed,
    }


def _say_list(holdings: list[Holding]) -> None:
    rows = [["ID", "Size", "Last use", "Model"]]
    for holding in holdings:
        name = ", ".join(holding.paths) or ("(no path)" if holding.model else "(code that all models share)")
        if holding.is_warmed:
            name += " (warmed)"
        when = f"{datetime.fromtimestamp(holding.last_use):%Y-%m-%d %H:%M}"
        rows.append([holding.model[:ID_SHOWN], amount(holding.nbytes, "B"), when, name])
    if holdings:
        console.say_table(rows, "<>")
