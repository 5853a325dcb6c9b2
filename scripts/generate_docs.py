"""Write the docs that come from the code: the rule list, the report's schema and the rescue table.

Tests fail while any of them is out of date. The table needs the conformance data.
"""

import dataclasses
import json
import os
import re
import tempfile
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gptqkit
from gptqkit.formats.faults import CANNOT_RUN
from gptqkit.formats.rule import Topic
from gptqkit.validators.explain import RuleDescription
from gptqkit.validators.findings import SCHEMA_VERSION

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

RULES_INTRODUCTION = """\
# Rules

Every finding that gptqkit reports belongs to a rule. This page says what each rule finds, why that matters and what to
do about it. The [glossary](glossary.md) explains the terms. `gptqkit explain zero-convention` prints one rule's
section, and `gptqkit explain` lists them all.

An **error** means that weights are wrong, missing or mislabelled, and the command exits 1. A **warning** is something
that only some engines or uses mind, and it fails only under `--strict`. **Info** is a note, and never fails.
`--select`, `--ignore` and `explain` take a rule's name, or a prefix such as `zero`.

The commands here name `./model` and `./fixed`. A real finding has your own paths, and a fix that is
[fitted to your checkpoint](engines.md#reading-a-fix).
"""
RESCUES_INTRODUCTION = """\
# What `convert --for` makes of real checkpoints

This page shows how much a checkpoint must change before an engine serves it. Each row is a small model written by a
real quantizer, and its name gives the producer, the family and the settings. Each was converted for four engines, on
an A100 at TP 1, and the output was proved.

A cell names the output's new layout, if it has one, and the [rewrites](rewrites.md#the-rewrites) that were made.
"As it is" means that the engine already serves the source. `--act-order` is followed by the
[choices](rewrites.md#real-act-order) that are offered, of which the first was made.
"""


def table_lines(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """A Markdown table whose cells are Markdown already."""
    lines = ["| " + " | ".join(header) + " |", "|---" * len(header) + "|"]
    lines += ["| " + " | ".join(row) + " |" for row in rows]
    return lines


def rules_page() -> str:
    """What `explain` says of every rule, in a section for each topic."""
    rules = gptqkit.explain().rules
    lines = [NOTICE, RULES_INTRODUCTION]
    lines += [f"- [{topic.value}](#{anchor_of(topic.value)})" for topic in Topic]
    for topic in Topic:
        lines += ["", f"## {topic.value}"]
        for rule in rules:
            if rule.topic == topic.value:
                lines += ["", rule_section(rule)]
    return "\n".join(lines) + "\n"


def rule_section(rule: RuleDescription) -> str:
    paragraphs = (
        f"### `{rule.name}`",
        f"**{rule.severity.capitalize()}.** {rule.explanation}",
        rule.why,
        f"*Example:* {rule.example}",
        f"*Fix:* {rule.fix}",
    )
    return "\n\n".join(paragraphs)


def anchor_of(heading: str) -> str:
    """The name by which GitHub links to a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


class SchemaBuilder:
    """Turns type annotations into JSON Schema, and keeps a definition of each record that it meets."""

    def __init__(self) -> None:
        self.definitions: dict[str, Any] = {}

    def schema_of(self, annotation: Any) -> dict[str, Any]:
        """The schema of the JSON that a value of this type is written as."""
        if annotation is Any:
            return {}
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
    refusals = []
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "output"
        for source in sorted((SHARED / "checkpoints").iterdir()):
            if not gptqkit.validate(source).ok:
                continue
            row = [source.name]
            for engine in ENGINES:
                report = gptqkit.convert(source, output, engine=engine, overwrite=True)
                if report.choices:
                    row.append(choices_cell(report, source, output, engine))
                elif report.ok:
                    row.append(changes_cell(report))
                else:
                    row.append("[**no**](#refusals)")
                    refusals.append(f"- `{source.name}`: {report.findings[0].message}")
            rows.append(row)
    lines = [
        NOTICE,
        RESCUES_INTRODUCTION,
        *table_lines(("Checkpoint", *ENGINES), rows),
        "",
        "## Refusals",
        "",
        "This is the first reason that `convert` gives for each refusal in the table.",
        "",
        *refusals,
    ]
    return "\n".join(lines) + "\n"


def choices_cell(report: gptqkit.ConvertReport, source: Path, output: Path, engine: str) -> str:
    """The ways round act-order that the report offers, once the first has been made."""
    modes = [choice.act_order for choice in report.choices]
    with_first_mode = gptqkit.convert(source, output, engine=engine, act_order=modes[0], overwrite=True)
    return f"`--act-order` {', '.join(modes)}" if with_first_mode.ok else "failed"


def changes_cell(report: gptqkit.ConvertReport) -> str:
    """What a conversion changed, in a few words."""
    if report.already_served:
        return "as it is"
    changes = []
    if report.layout != report.source_layout:
        changes.append(f"to {report.layout}")
    changes += dict.fromkeys(rewrite.kind for rewrite in report.rewrites)
    return ", ".join(changes)


PAGES = {"rules.md": rules_page, "schemas/report.schema.json": report_schema, "rescues.md": rescue_page}

if __name__ == "__main__":
    for name, make_page in PAGES.items():
        (ROOT / "docs" / name).write_text(make_page(), encoding="utf-8")
