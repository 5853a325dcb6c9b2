"""Every output format, by the name that --format takes."""

from collections.abc import Callable

from gptqkit.validators.reports import github, html, json, junit, markdown, sarif, text
from gptqkit.validators.reports.document import Document

FORMATS: dict[str, Callable[[Document], str]] = {
    "text": text.render,
    "json": json.render,
    "sarif": sarif.render,
    "junit": junit.render,
    "github": github.render,
    "markdown": markdown.render,
    "html": html.render,
}
