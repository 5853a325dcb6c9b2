"""Every output format, by the name that --format takes."""

from importlib import import_module

from gptqkit.validators.reports.document import Document

# Each is a module beside this one.
FORMATS = ("text", "json", "sarif", "junit", "github", "markdown", "html")


def render(document: Document, format_name: str) -> str:
    """The document in one format. Only that format's module is imported, which keeps the start short."""
    return str(import_module(f"gptqkit.validators.reports.{format_name}").render(document))
