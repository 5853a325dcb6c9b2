"""JSON: the command's whole record. docs/schemas/report.schema.json describes it."""

import json

from gptqkit.validators.reports.document import Document


def render(document: Document) -> str:
    """The record as one JSON object."""
    return json.dumps(document.record.to_json(), indent=2, allow_nan=False) + "\n"
