"""Write the docs that come from the code: the rule list, the report's schema and the rescue table.

Tests fail while any of them is out of date. The table needs the conformance data.
"""

import dataclasses
import json
import os
import tempfile
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gptqkit
from gptqkit.formats.faults import CANNOT_RUN
from gptqkit.formats.rule import Topic
from gptqkit.validators.findings import SCHEMA_VERSION
from gptqkit.validators.rules.catalogue import RULES

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("GPTQKIT_SHARED", ROOT.parent / "shared"))
NOTICE = "<!-- Written by scripts/generate_docs.py. -->"

REPORTS = (
    gptqkit.ConvertReport,
    gptqkit.VerifyReport,
    gptqkit.ValidateReport,
    gptqkit.InspectReport,
    gptqkit.ProbeReport,
    gptqkit.UploadReport,
    gptqkit.ExplainReport,
    gptqkit.DemoReport,
)
JSON_TYPES = {
    str: "string",
    int: "integer",
    bool: "boolean",
    float: ["number", "null"],  # JSON has no NaN or infinity, so those are written as null
    types.NoneType: "null",
}
ENGINES = ("vllm@0.35.0", "lmdeploy@0.18.0", "exllamav2@0.3.2", "transformers@5.25")


def table_lines(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """A Markdown table whose cells are Markdown already."""
    lines = ["| " + " | ".join(header) + " |", "|---" * len(header) + "|"]
    lines += ["| " + " | ".join(row) + " |" for row in rows]
    return lines


def rules_page() -> str:
    """Every rule, in a table for each topic."""
    lines = [
        NOTICE,
        "# Rules",
        "",
        "An error means that weights are wrong, missing or mislabelled, and exits 1. A warning is something that only",
        "some engines mind; it fails under `--strict`. `--select`, `--ignore` and `explain` take a name or a prefix.",
    ]
    for topic in Topic:
        rules = [rule for rule in RULES.values() if rule.topic is topic]
        rows = [(f"`{rule.name}`", rule.severity, rule.explanation, rule.fix) for rule in rules]
        lines += ["", f"## {topic.value}", ""]
        lines += table_lines(("Rule", "Severity", "Meaning", "Fix"), rows)
    return "\n".join(lines) + "\n"


class SchemaBuilder:
    """Turns type annotations into JSON Schema, and keeps a definition of each record that it meets."""

    def __init__(self) -> None:
        self.definitions: dict[str, Any] = {}

    def schema_of(self, annotation: Any) -> dict[str, Any]:
        """The schema of the JSON that a value of this type is written as."""
        origin = typing.get_origin(annotation)
        arguments = typing.get_args(annotation)
        if origin in (typing.Union, types.UnionType):
            return {"anyOf": [self.schema_of(option) for option in arguments]}
        if origin is typing.Literal:
            return {"enum": list(arguments)}
        if origin is tuple:
            item_type, *_ = arguments
            return {"type": "array", "items": self.schema_of(item_type)}
        if origin is dict:
            _, value_type = arguments
            return {"type": "object", "additionalProperties": self.schema_of(value_type)}
        if dataclasses.is_dataclass(annotation):
            return self._define(annotation)
        return {"type": JSON_TYPES[annotation]}

    def _define(self, record: Any) -> dict[str, Any]:
        """Keep the record's definition, and return a reference to it."""
        properties = {name: self.schema_of(hint) for name, hint in typing.get_type_hints(record).items()}
        self.definitions[record.__name__] = {"type": "object", "required": list(properties), "properties": properties}
        return {"$ref": f"#/$defs/{record.__name__}"}


def report_schema() -> str:
    """The JSON Schema of any command's report, and of the report that it could not run."""
    builder = SchemaBuilder()
    commands = [builder.schema_of(report) for report in REPORTS]
    cannot_run_finding = {"properties": {"rule": {"const": CANNOT_RUN.name}}}
    could_not_run = {"properties": {"findings": {"contains": cannot_run_finding}}}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "What a gptqkit command prints with --format json. Later releases may add keys.",
        **builder.schema_of(gptqkit.Report),
        "required": ["schema_version"],
        "properties": {"schema_version": {"const": SCHEMA_VERSION}},
        "anyOf": [*commands, could_not_run],
        "$defs": builder.definitions,
    }
    return json.dumps(schema, indent=1) + "\n"


def rescue_page() -> str:
    """Convert each sound conformance checkpoint for each engine, and tabulate what it took."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "output"
        for source in sorted((SHARED / "checkpoints").iterdir()):
            if gptqkit.validate(source).ok:
                cells = [rescue_cell(source, output, engine) for engine in ENGINES]
                rows.append([source.name, *cells])
    lines = [
        NOTICE,
        "# What `convert --for` makes of real checkpoints",
        "",
        "Each row is a small model written by a real quantizer. Each cell is a proved output for an A100 at TP 1, with",
        "its [rewrites](rewrites.md), or the limit that stops one.",
        "",
        *table_lines(("Checkpoint", *ENGINES), rows),
    ]
    return "\n".join(lines) + "\n"


def rescue_cell(source: Path, output: Path, engine: str) -> str:
    """Convert one checkpoint for one engine, and say in a few words how it went."""
    report = gptqkit.convert(source, output, engine=engine, overwrite=True)
    if report.choices:
        modes = [choice.act_order for choice in report.choices]
        with_first_mode = gptqkit.convert(source, output, engine=engine, act_order=modes[0], overwrite=True)
        return f"`--act-order` {', '.join(modes)}" if with_first_mode.ok else "failed"
    if not report.ok:
        return f"**no**: {limit_in(report.findings[0])}"
    if report.already_served:
        return "as it is"
    changes = []
    if report.layout != report.source_layout:
        changes.append(f"to {report.layout}")
    changes += dict.fromkeys(rewrite.kind for rewrite in report.rewrites)
    return ", ".join(changes)


def limit_in(refusal: gptqkit.Finding) -> str:
    """The engine's limit, from a message of the form "Context: the limit (details)." A finding has no field for it."""
    _, _, last_clause = refusal.message.rpartition(": ")
    limit, _, _ = last_clause.partition(" (")
    return limit.rstrip(".")


PAGES = {"rules.md": rules_page, "schemas/report.schema.json": report_schema, "rescues.md": rescue_page}

if __name__ == "__main__":
    for name, make_page in PAGES.items():
        (ROOT / "docs" / name).write_text(make_page(), encoding="utf-8")
