"""The GitHub Action's one step: validate once, then write the annotations, the job summary and the SARIF file."""

import os
import sys
from pathlib import Path

import gptqkit
from gptqkit.validators.project_settings import find_settings
from gptqkit.validators.reports import ci
from gptqkit.validators.reports.words import printable


def given(name: str) -> str:
    return os.environ.get(f"INPUT_{name}", "").strip()


def words(name: str) -> list[str]:
    return given(name).replace(",", " ").split()


def main() -> int:
    try:
        if not all(size.isdecimal() for size in words("TP")):
            raise gptqkit.CannotRunError(f"`tp` is {given('TP')!r}.", "Give whole numbers.")
        report = gptqkit.validate(
            [line.strip() for line in given("CHECKPOINTS").splitlines() if line.strip()],
            engine=words("FOR"),
            gpu=words("GPU"),
            tp=[int(size) for size in words("TP")],
            ignore=words("IGNORE"),
            strict=given("STRICT").lower() == "true",
            headers_only=given("HEADERS_ONLY").lower() == "true",
            settings=find_settings(Path.cwd()),
        )
    except gptqkit.CannotRunError as error:
        print(f"::error title=cannot-run::{printable(error).replace('%', '%25')}")
        return 2
    print(ci.github(report), end="")
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a", encoding="utf-8") as file:
            file.write(ci.markdown(report))
    if given("SARIF"):
        Path(given("SARIF")).write_text(ci.sarif(report), encoding="utf-8")
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
