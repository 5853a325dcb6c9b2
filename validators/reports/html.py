"""One HTML file that needs no network and runs no script. The page itself is report.html.jinja."""

import re

from gptqkit import __version__
from gptqkit.validators.reports.document import MEMORY_TITLE, VERDICT_HEADER, Document, memory_notes
from gptqkit.validators.reports.words import place, printable

_CODE_SPAN = re.compile("`([^`]+)`")


def render(document: Document) -> str:
    """A page with each section's verdicts, findings and heat maps."""
    import jinja2  # here, so that no other format waits for it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gptqkit.validators.reports", package_path="."),
        autoescape=True,
        finalize=_spell_out_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["place"] = place
    environment.filters["memory_notes"] = memory_notes
    environment.filters["split_at_code"] = _CODE_SPAN.split
    template = environment.get_template("report.html.jinja")
    return template.render(
        sections=document.sections, verdict_header=VERDICT_HEADER.cells, memory_title=MEMORY_TITLE, version=__version__
    )


def _spell_out_controls(value: object) -> object:
    """Make each value that the template prints safe from control characters, which escaping lets through."""
    is_markup = hasattr(value, "__html__")  # a macro's output, whose values have been through here already
    return value if is_markup else printable(value)
