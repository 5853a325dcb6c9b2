"""Print a command's report, or write it to the file that --output names. Only the command line uses this."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gptqkit.converter.report_file import CommandPaths, check_report_path, is_in_the_output, set_aside, write_report
from gptqkit.formats.faults import CannotRunError
from gptqkit.validators.findings import Report
from gptqkit.validators.reports.document import Document
from gptqkit.validators.reports.formats import render
from gptqkit.validators.reports.words import printable


def run_and_print(
    command: Callable[..., Document], arguments: dict[str, Any], format_name: str, output: str | None
) -> Report:
    """Run the command, print its document, and return its record. A bad `output` is refused before it runs."""
    paths = _paths_in(arguments)
    if output:
        check_report_path(Path(output), paths)
    if output and is_in_the_output(Path(output), paths):
        with set_aside(Path(output)):
            document = command(**arguments)
        _print_into_output(document, format_name, output, arguments)
    else:
        document = command(**arguments)
        _print_after(document, format_name, output, arguments)
    return document.record


def _paths_in(arguments: dict[str, Any]) -> CommandPaths:
    """The paths that a command's arguments name."""

    def given(*names: str) -> list[Path]:
        values: list[str | None] = []
        for name in names:
            value = arguments.get(name)
            values += value if isinstance(value, tuple) else [value]
        return [Path(value) for value in values if value]

    return CommandPaths(
        checkpoints=given("source", "a", "b", "against", "adapter", "baseline"),
        files=given("text_file", "rescale_from", "settings"),
        destinations=given("destination"),
    )


def _has_published(record: Report, arguments: dict[str, Any]) -> bool:
    """Whether the command has written DST or made a commit on the Hub."""
    if "destination" in arguments:
        return record.ok and not arguments["dry_run"]
    return record.to_json().get("commit") is not None


def _print_into_output(document: Document, format_name: str, output: str, arguments: dict[str, Any]) -> None:
    """Write the report inside DST, unless that would make a DST without a checkpoint, or change one of its files."""
    if not _has_published(document.record, arguments):
        reason = f"{output} lies in the output folder, which this run did not write."
    elif os.path.lexists(output):
        reason = f"{output} is a file of the output."  # a source on the Hub shows its files too late to refuse this
    else:
        _print_after(document, format_name, output, arguments)
        return
    click.echo(f"gptqkit: The report was not written: {printable(reason)}", err=True)
    _print_after(document, "text", None, arguments)


def _print_after(document: Document, format_name: str, output: str | None, arguments: dict[str, Any]) -> None:
    """Print the document. A failure raises, for exit code 2, only while it is true that nothing was done."""
    try:
        _print_document(document, format_name, output)
    except CannotRunError as failure:
        if not _has_published(document.record, arguments):
            raise
        click.echo(f"gptqkit: Done, but the report was not written: {printable(failure.message)}", err=True)


def _print_document(document: Document, format_name: str, output: str | None) -> None:
    """Print the document in the format, or write it so to the file `output` and print it as text."""
    rendered = render(document, format_name)
    if output:
        write_report(Path(output), rendered)
        rendered = render(document, "text")
    try:
        click.echo(rendered, nl=False)
    except BrokenPipeError:
        raise  # the reader has seen enough, and click ends quietly
    except OSError as error:
        raise CannotRunError(f"Standard output failed: {error.strerror}.", "Send it elsewhere.") from error
