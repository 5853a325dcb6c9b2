"""Write the docs that come from the code: the rule list, the report's schema and the rescue table.

Tests fail while any of them is out of date. The table needs the conformance data.
"""

import dataclasses
import json
import os
import tempfile
import types
import typing
from pathlib import Path
from typing import Any

import gptqkit
from gptqkit.formats.rule import Topic
from gptqkit.validators.findings import SCHEMA_VERSION
from gptqkit.validators.rules.catalogue import RULES

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("GPTQKIT_SHARED", ROOT.parent / "shared"))
COMMANDS = ("convert", "verify", "validate", "inspect", "probe", "upload", "explain", "demo")
ENGINES = ("vllm@0.35.0", "lmdeploy@0.18.0", "exllamav2@0.3.2", "transformers@5.25")
NOTICE = "<!-- Written by scripts/generate_docs.py. -->"
# JSON has no NaN or infinity, so those are written as null.
_SIMPLE = {str: "string", int: "integer", bool: "boolean", float: ["number", "null"], type(None): "null"}


def rules_page() -> str:
    lines = [
        NOTICE,
        "# Rules",
        "",
        "An error means that weights are wrong, missing or mislabelled, and exits 1. A warning is something that only",
        "some engines mind; it fails under `--strict`. `--select`, `--ignore` and `explain` take a name or a prefix.",
    ]
    for topic in Topic:
        rules = [rule for rule in RULES.values() if rule.topic is topic]
        lines += ["", f"## {topic.value}", "", "| Rule | Severity | Meaning | Fix |", "|---|---|---|---|"]
        lines += [f"| `{rule.name}` | {rule.severity} | {rule.explanation} | {rule.fix} |" for rule in rules]
    return "\n".join(lines) + "\n"


def _schema_of(kind: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return {"anyOf": [_schema_of(option, definitions) for option in arguments]}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin is tuple:
        return {"type": "array", "items": _schema_of(arguments[0], definitions)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema_of(arguments[1], definitions)}
    if not dataclasses.is_dataclass(kind):
        return {"type": _SIMPLE[kind]}
    properties = {name: _schema_of(hint, definitions) for name, hint in typing.get_type_hints(kind).items()}
    definitions[kind.__name__] = {"type": "object", "required": list(properties), "properties": properties}
    return {"$ref": f"#/$defs/{kind.__name__}"}


def report_schema() -> str:
    definitions: dict[str, Any] = {}
    reports = [_schema_of(getattr(gptqkit, f"{command.title()}Report"), definitions) for command in COMMANDS]
    could_not_run = {"properties": {"findings": {"contains": {"properties": {"rule": {"const": "cannot-run"}}}}}}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "What a gptqkit command prints with --format json. Later releases may add keys.",
        **_schema_of(gptqkit.Report, definitions),
        "required": ["schema_version"],
        "properties": {"schema_version": {"const": SCHEMA_VERSION}},
        "anyOf": [*reports, could_not_run],
        "$defs": definitions,
    }
    return json.dumps(schema, indent=1) + "\n"


def _outcome(source: Path, engine: str, scratch: Path) -> str:
    report = gptqkit.convert(source, scratch / "output", engine=engine, overwrite=True)
    if report.choices:
        modes = [choice.act_order for choice in report.choices]
        proved = gptqkit.convert(source, scratch / "output", engine=engine, act_order=modes[0], overwrite=True)
        return f"`--act-order` {', '.join(modes)}" if proved.ok else "failed"
    if not report.ok:
        return "**no**: " + report.findings[0].message.rpartition(": ")[2].partition(" (")[0].rstrip(".")
    steps = dict.fromkeys(rewrite.kind for rewrite in report.rewrites)
    changes = [*([f"to {report.layout}"] if report.layout != report.source_layout else []), *steps]
    return "as it is" if report.already_served else ", ".join(changes)


def rescue_page() -> str:
    lines = [
        NOTICE,
        "# What `convert --for` makes of real checkpoints",
        "",
        "Each row is a small model written by a real quantizer. Each cell is a proved output for an A100 at TP 1, with",
        "its [rewrites](rewrites.md), or the limit that stops one.",
        "",
        f"| Checkpoint | {' | '.join(ENGINES)} |",
        "|---" * (len(ENGINES) + 1) + "|",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        for source in sorted((SHARED / "checkpoints").iterdir()):
            if gptqkit.validate(source).ok:
                lines.append(f"| {source.name} | {' | '.join(_outcome(source, x, Path(scratch)) for x in ENGINES)} |")
    return "\n".join(lines) + "\n"


PAGES = {"rules.md": rules_page, "schemas/report.schema.json": report_schema, "rescues.md": rescue_page}

if __name__ == "__main__":
    for name, content in PAGES.items():
        (ROOT / "docs" / name).write_text(content(), encoding="utf-8")
