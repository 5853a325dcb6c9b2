"""Every output format, by name."""

import json
from collections.abc import Callable

from gptqkit.validators.findings import Report
from gptqkit.validators.reports import ci, html, text


def _json(report: Report) -> str:
    return json.dumps(report.to_json(), indent=2, allow_nan=False) + "\n"


FORMATS: dict[str, Callable[[Report], str]] = {
    "text": text.render,
    "json": _json,
    "sarif": ci.sarif,
    "junit": ci.junit,
    "github": ci.github,
    "markdown": ci.markdown,
    "html": html.render,
}
