"""The GitHub Action's one step: validate once, then write the annotations, the job summary and the SARIF file."""

import os
import sys
from pathlib import Path

import gptqkit
from gptqkit.converter.report_file import CommandPaths, check_report_path, write_report
from gptqkit.validators.failures import could_not_run
from gptqkit.validators.project_settings import find_settings
from gptqkit.validators.reports import github, markdown, sarif
from gptqkit.validators.views.validate import present_validate


def text_input(name: str) -> str:
    """One of the inputs that action.yml passes in the environment."""
    return os.environ.get(f"INPUT_{name}", "").strip()


def list_input(name: str) -> list[str]:
    """An input whose items are separated by commas or spaces."""
    return text_input(name).replace(",", " ").split()


def boolean_input(name: str) -> bool:
    return text_input(name).lower() == "true"


def checkpoints() -> list[str]:
    """The checkpoints, which come one on each line because a path may hold commas and spaces."""
    lines = [line.strip() for line in text_input("CHECKPOINTS").splitlines()]
    return [line for line in lines if line]


def tp_sizes() -> list[int]:
    """The tensor-parallel sizes. Raises CannotRunError for one that is no number."""
    sizes = list_input("TP")
    if not all(size.isdecimal() for size in sizes):
        raise gptqkit.CannotRunError(f"`tp` is {text_input('TP')!r}.", "Give whole numbers.")
    return [int(size) for size in sizes]


def settings_file() -> Path | None:
    """The file that the input names, or else the nearest one."""
    named = text_input("SETTINGS")
    return Path(named) if named else find_settings(Path.cwd())


def validate_inputs() -> gptqkit.ValidateReport:
    """Validate as the inputs and the repository's own settings ask."""
    return gptqkit.validate(
        checkpoints(),
        engine=list_input("FOR"),
        gpu=list_input("GPU"),
        tp=tp_sizes(),
        select=list_input("SELECT"),
        ignore=list_input("IGNORE"),
        strict=boolean_input("STRICT"),
        expert_parallel=boolean_input("EXPERT_PARALLEL"),
        engine_python=text_input("ENGINE_PYTHON") or None,
        dry_load=not boolean_input("NO_DRY_LOAD"),
        adapter=text_input("ADAPTER") or None,
        baseline=text_input("BASELINE") or None,
        headers_only=boolean_input("HEADERS_ONLY"),
        revision=text_input("REVISION") or None,
        zero_rule=text_input("ZERO_RULE") or None,
        zero_format=text_input("ZERO_FORMAT") or None,
        settings=settings_file(),
    )


def run_step() -> int:
    """Validate and write the reports. Returns 0 for a pass, 2 if some checkpoint could not be checked, and else 1."""
    sarif_path = text_input("SARIF")
    if sarif_path:
        settings = settings_file()
        read = [*checkpoints(), text_input("ADAPTER"), text_input("BASELINE")]
        inputs = CommandPaths([Path(name) for name in read if name], files=[settings] if settings else [])
        check_report_path(Path(sarif_path), inputs)
    report = validate_inputs()
    document = present_validate(report)
    print(github.render(document), end="")
    if summary_path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary_path, "a", encoding="utf-8") as summary:
            summary.write(markdown.render(document))
    if sarif_path:
        write_report(Path(sarif_path), sarif.render(document))
    if could_not_run(report.findings):
        return 2
    return 0 if report.ok else 1


def main() -> int:
    """Run the step, and return the exit code that `gptqkit validate` would."""
    try:
        return run_step()
    except gptqkit.CannotRunError as error:
        print(f"::error title=cannot-run::{github.escape_message(str(error))}")
        return 2


if __name__ == "__main__":
    sys.exit(main())
