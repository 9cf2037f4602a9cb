"""Self-contained HTML reports. Data travels as JSON, and the scripts put it on the page only as text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any

from strop.tools.text import printable, to_json

if TYPE_CHECKING:
    from strop.tools.verify import Verdict


def profile_page(report: dict[str, Any], assembly: Sequence[str]) -> str:
    """The HTML page of a profile. `report` is from `describe_profile`, and `assembly` has each layer's kernel."""
    numbers = {text: i for i, text in enumerate(dict.fromkeys(assembly))}
    data = report | {"listings": list(numbers), "listing_of": [numbers[text] for text in assembly]}
    return _page(f"strop profile: {report['model']}", "profile.js", data)


def verify_page(verdicts: Sequence[Verdict]) -> str:
    return _page("strop verify", "verify.js", [asdict(verdict) | {"status": verdict.status} for verdict in verdicts])


def losses_page(title: str, report: dict[str, Any]) -> str:
    return _page(title, "losses.js", report)


def _page(title: str, script: str, data: Any) -> str:
    def asset(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    return Template(asset("page.html")).substitute(
        title=escape(printable(title)),
        style=asset("page.css"),
        data=to_json(data).replace("<", "\\u003c"),
        script=asset("charts.js") + asset(script),
    )
