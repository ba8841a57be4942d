"""Assembles the page as one HTML file that loads nothing from elsewhere."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from roost.dashboard._run import Run
from roost.dashboard._view import Zoom, view_of

_BUCKETS_IN_A_REPORT = 2000  # A report cannot fetch more detail when the reader zooms in.


def live_page() -> bytes:
    return _page(None)


def report_of(runs: Sequence[Run]) -> bytes:
    for run in runs:
        run.catch_up()
    return _page([view_of(run, Zoom(_BUCKETS_IN_A_REPORT)) for run in runs])


def as_json(value: Any) -> str:
    """Escapes each `<`, so that nothing in the JSON can end the element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _page(views: list[dict[str, Any]] | None) -> bytes:
    own = "\n".join(map(_asset, ("format.js", "charts.js", "sections.js", "page.js")))
    scripts = [get_plotlyjs(), own]
    # If markup from a log ever got through unescaped, it could neither run nor load anything.
    policy = (
        f"default-src 'none'; script-src {' '.join(map(_hash_of, scripts))}; "
        "style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    page = Template(_asset("page.html")).substitute(
        policy=policy + ("; connect-src 'self'" if views is None else ""),
        style=_asset("page.css"),
        views=as_json(views),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
    )
    return page.encode()


def _asset(name: str) -> str:
    return (resources.files("roost.dashboard") / "assets" / name).read_text("utf-8")


def _hash_of(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
