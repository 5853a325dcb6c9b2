"""The command line: flags in, a record out.

Each command calls one library function and presents its record. It imports both itself, so that none waits for the
others' code to load.
"""

import functools
import gc
import logging
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from gptqkit import __version__
from gptqkit.converter.options import ACT_ORDER_MODES, DEFAULT_SHARD_SIZE
from gptqkit.converter.report_printing import run_and_print
from gptqkit.formats.dtypes import FLOATS
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.formats.zero_points import ZERO_RULES
from gptqkit.validators.arguments import ZERO_FORMATS
from gptqkit.validators.engines.registry import ENGINES
from gptqkit.validators.failures import cannot_run, could_not_run
from gptqkit.validators.findings import Report, to_findings
from gptqkit.validators.probe.records import DEFAULT_TIMEOUT, Thresholds
from gptqkit.validators.project_settings import find_settings
from gptqkit.validators.reports.document import Document
from gptqkit.validators.reports.formats import FORMATS, render
from gptqkit.validators.reports.words import printable

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

_PASSED = 0
_FAILED = 1
_COULD_NOT_RUN = 2
_INTERRUPTED = 128 + signal.SIGINT  # as a shell reports it

_ENGINE_HELP = f"One of {', '.join(ENGINES)}. With no version: the installed one, else the newest known."
_GPU_HELP = 'A card (a100-40gb, "Tesla T4"), an architecture (sm80, gfx942) or auto. Default: sm80.'


def _together(*flags: Decorator) -> Decorator:
    """Join flags in one decorator. The help lists them in this order."""

    def decorate(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def _number_flag(name: str, default: float, meaning: str) -> Decorator:
    return click.option(name, type=float, default=default, metavar="X", help=f"{meaning} Default: {default:g}.")


_reading_flags = _together(
    click.option("--zero-rule", type=click.Choice(ZERO_RULES), help="How to read all-ones v1 zero points."),
    click.option("--zero-format", type=click.Choice(ZERO_FORMATS), help="Read zero points so, whatever the label."),
    click.option("--ignore", multiple=True, metavar="RULE", help="Pass over a rule, or all with this prefix."),
)
_revision_flag = click.option("--revision", metavar="REV", help="The branch, tag or commit of a Hub source.")
_jobs_flag = click.option("--jobs", "-j", type=int, metavar="N", help="Threads. Default: the cores, up to 8.")
_strict_flag = click.option("--strict", is_flag=True, help="Fail on warnings too.")
_hardware_flags = _together(
    click.option("--gpu", metavar="G", help=_GPU_HELP),
    click.option("--tp", type=int, metavar="N", help="The tensor-parallel size. Default: 1."),
)
_expert_parallel_flag = click.option(
    "--expert-parallel", is_flag=True, help="Each rank holds whole experts, and not a slice of every one."
)
_dry_load_flags = _together(
    click.option("--engine-python", metavar="PATH", help="Ask the vLLM that this Python has. Default: gptqkit's own."),
    click.option("--no-dry-load", "dry_load", flag_value=False, default=True, help="Never run vLLM: use the tables."),
)
_target_flags = _together(
    click.option("--for", "engine", multiple=True, metavar="ENGINE[@VERSION]", help=f"{_ENGINE_HELP} Repeatable."),
    click.option("--gpu", multiple=True, metavar="G", help=f"{_GPU_HELP} Repeatable."),
    click.option("--tp", multiple=True, type=int, metavar="N", help="The tensor-parallel size. Repeatable."),
    _expert_parallel_flag,
    _dry_load_flags,
    click.option("--settings", metavar="FILE", help="Default: the nearest gptqkit.toml or [tool.gptqkit]."),
)
_requirement_flags = _together(_target_flags, _strict_flag)
# `run` finds this flag in the arguments itself, so that it works before a command's name or after it.
_debug_flag = click.option("--debug", is_flag=True, expose_value=False, help="Show a traceback on failure.")
_output_flags = _together(
    click.option("--format", "format_name", type=click.Choice(FORMATS), default="text", help="Default: text."),
    click.option("--output", "-o", metavar="FILE", help="Write the report here, and print the text form."),
    click.option("--quiet", "-q", is_flag=True, help="Show no progress bar."),
    _debug_flag,
)


@dataclass(frozen=True)
class Display:
    """What the output flags ask of a command while it runs."""

    progress: bool
    heat_maps: bool


def _prints(make_document: Callable[..., Document]) -> Command:
    """Give a command the output flags, print its document, and return its exit code."""

    @_output_flags
    @functools.wraps(make_document)
    def command(format_name: str, output: str | None, quiet: bool, **arguments: Any) -> int:
        display = Display(progress=not quiet, heat_maps=format_name == "html")
        if "settings" in arguments:
            arguments["settings"] = arguments["settings"] or find_settings(Path.cwd())
        record = run_and_print(functools.partial(make_document, display), arguments, format_name, output)
        if could_not_run(record.findings):
            return _COULD_NOT_RUN
        return _PASSED if record.ok else _FAILED

    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="gptqkit")
@_debug_flag
def gptqkit() -> None:
    """Validate GPTQ checkpoints, repack them, and prove that nothing changed.

    SRC is a folder, a weights file or a Hub id. The exit code is 0 for a pass, 1 for a fault, a difference or a
    refusal, and 2 if the command could not run.

    \b
      gptqkit demo
      gptqkit inspect ./model
      gptqkit validate ./model --for vllm --gpu a100 --tp 2
      gptqkit convert ./model ./fixed --for vllm
    """


@gptqkit.command("convert", short_help="Repack for a layout or an engine, then prove it equal.")
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST")
@click.option("--to", type=click.Choice(list(LAYOUTS)), metavar="LAYOUT", help=f"One of {', '.join(LAYOUTS)}.")
@_target_flags
@click.option("--act-order", type=click.Choice(ACT_ORDER_MODES), help="What to do where the engine refuses it.")
@click.option("--adapter", metavar="DIR", help="Carry this LoRA adapter through the rewrites, into DST.")
@click.option("--keep-channels", is_flag=True, help="Forbid the rewrites after which SRC's adapters no longer fit.")
@click.option("--rescale-from", metavar="PROBE.json", help="Cure the kernel overflow that a probe found.")
@click.option(
    "--dtype", type=click.Choice(list(FLOATS)), help="Cast the floats. Dense weights default to the config's."
)
@click.option("--max-shard-size", default=DEFAULT_SHARD_SIZE, metavar="SIZE", help=f"Default: {DEFAULT_SHARD_SIZE}.")
@click.option("--dry-run", is_flag=True, help="Show the plan and the output's size, and write nothing.")
@click.option("--overwrite", is_flag=True, help="Replace the checkpoint at DST, once the new one is proved.")
@_reading_flags
@_revision_flag
@_jobs_flag
@_prints
def convert_command(display: Display, /, **arguments: Any) -> Document:
    """Repack SRC into DST, read DST back, and prove the two equal.

    --for writes one ordinary checkpoint that each stock engine serves, on each GPU and at each TP size. --to writes
    the layout that you name. With neither, the targets are those of the project's settings.

    \b
      gptqkit convert ./model ./fixed --for vllm --gpu h100 --tp 4
      gptqkit convert ./model ./model-marlin --to marlin
    """
    from gptqkit.converter.convert import convert
    from gptqkit.converter.views import present_convert

    report = convert(**arguments, progress=display.progress)
    return present_convert(report)


@gptqkit.command("verify", short_help="Prove two checkpoints equal, in any layouts.")
@click.argument("a")
@click.argument("b")
@_strict_flag
@_reading_flags
@_revision_flag
@_jobs_flag
@_prints
def verify_command(display: Display, /, **arguments: Any) -> Document:
    """Prove that A and B hold the same model: every weight, tensor, setting and file.

    \b
      gptqkit verify ./model ./model-marlin
    """
    from gptqkit.validators.verify import verify
    from gptqkit.validators.views.verify import present_verify

    report = verify(**arguments, progress=display.progress)
    return present_verify(report)


@gptqkit.command("validate", short_help="Find faults, and say whether an engine will serve it.")
@click.argument("source", metavar="SRC...", nargs=-1, required=True)
@_requirement_flags
@click.option("--adapter", metavar="DIR", help="Check that this LoRA adapter fits SRC.")
@click.option("--baseline", metavar="OLD", help="Report what changed since this release: a folder, or HUB_ID[@REV].")
@click.option("--headers-only", is_flag=True, help="Read no tensor values, and download no weights.")
@click.option("--select", multiple=True, metavar="RULE", help="Report only this rule, or those with this prefix.")
@_reading_flags
@_revision_flag
@_jobs_flag
@_prints
def validate_command(display: Display, /, **arguments: Any) -> Document:
    """Check that each SRC is sound, and with --for, that an engine will read it correctly.

    \b
      gptqkit validate ./model
      gptqkit validate ./model --for vllm@0.29 --gpu mi300x --tp 4
    """
    from gptqkit.converter.advised import validate
    from gptqkit.validators.views.validate import present_validate

    report = validate(**arguments, statistics=display.heat_maps, progress=display.progress)
    return present_validate(report)


@gptqkit.command("inspect", short_help="Show what a checkpoint is, and where it runs.")
@click.argument("source", metavar="SRC")
@_hardware_flags
@_expert_parallel_flag
@_reading_flags
@_revision_flag
@_prints
def inspect_command(display: Display, /, **arguments: Any) -> Document:
    """Show SRC's producer, architecture and real settings, and each engine's verdict.

    \b
      gptqkit inspect ./model --gpu mi300x --tp 2
    """
    from gptqkit.converter.advised import inspect
    from gptqkit.validators.views.inspect import present_inspect

    report = inspect(**arguments, progress=display.progress)
    return present_inspect(report)


@gptqkit.command("probe", short_help="Run it on the CPU: is it the checkpoint or the engine?")
@click.argument("source", metavar="SRC")
@click.option("--prompt", multiple=True, metavar="TEXT", help="Use this in place of the bundled text. Repeatable.")
@click.option("--text-file", multiple=True, metavar="FILE", help="The same, from a UTF-8 file. Repeatable.")
@click.option("--length", multiple=True, type=int, metavar="N", help="Tokens. Repeatable. Default: 8, 50, 51, 1024.")
@click.option("--max-perplexity", type=float, metavar="X", help="Fail above this. Default: only a broken model fails.")
@click.option("--against", metavar="BASE", help="Compare weights and predictions with this model.")
@_number_flag("--max-error-ratio", Thresholds.max_error_ratio, "Fail a module at this many times its expected error.")
@_number_flag("--max-kl", Thresholds.max_kl, "Fail above this KL divergence from BASE, in nats a token.")
@_number_flag("--min-agreement", Thresholds.min_agreement, "Fail below this top-1 agreement with BASE, from 0 to 1.")
@click.option("--for", "engine", metavar="ENGINE[@VERSION]", help=f"Emulate its kernel. {_ENGINE_HELP}")
@_hardware_flags
@click.option("--endpoint", metavar="URL", help="Compare an OpenAI-compatible server. Key: $GPTQKIT_API_KEY.")
@click.option("--served-model", metavar="NAME", help="The model's name there. Default: the only one listed.")
@click.option("--server-tolerance", type=float, metavar="X", help="Fail above this gap, in nats. Default: up to 0.3.")
@_number_flag("--timeout", DEFAULT_TIMEOUT, "Seconds to wait for each reply.")
@_reading_flags
@_revision_flag
@_prints
def probe_command(display: Display, /, **arguments: Any) -> Document:
    """Run SRC on the CPU, one layer at a time, and say whether the checkpoint or the engine is at fault.

    \b
      gptqkit probe ./model --against my-org/my-model
      gptqkit probe ./model --for vllm@0.6.4 --gpu v100
      gptqkit probe ./model --endpoint http://127.0.0.1:8000/v1
    """
    from gptqkit.validators.probe.command import probe
    from gptqkit.validators.views.probe import present_probe

    report = probe(**arguments, progress=display.progress)
    return present_probe(report)


@gptqkit.command("upload", short_help="Validate, then push to the Hub.")
@click.argument("source", metavar="SRC")
@click.argument("repo_id")
@_requirement_flags
@click.option("--private", is_flag=True, help="Make the repository private, if it is new.")
@click.option("--create-pr", is_flag=True, help="Open a pull request in place of a commit to main.")
@click.option("--delete-stale", is_flag=True, help="Delete older files that would mix with these, in the same commit.")
@click.option("--dry-run", is_flag=True, help="Check and list the files, and contact nobody.")
@_reading_flags
@_jobs_flag
@_prints
def upload_command(display: Display, /, **arguments: Any) -> Document:
    """Validate the folder SRC, check it for publishing, push it on a pass, and compare the Hub's copy with it.

    \b
      gptqkit upload ./model my-org/my-model-GPTQ --for vllm --dry-run
    """
    from gptqkit.converter.upload import upload
    from gptqkit.converter.views import present_upload

    report = upload(**arguments, progress=display.progress)
    return present_upload(report)


@gptqkit.command("explain", short_help="Say what a rule checks, and what to do about it.")
@click.argument("rule", required=False)
@_prints
def explain_command(display: Display, /, rule: str | None) -> Document:
    """Explain RULE, or every rule.

    \b
      gptqkit explain zero-convention
    """
    from gptqkit.validators.explain import explain
    from gptqkit.validators.views.explain import present_explain

    return present_explain(explain(rule))


@gptqkit.command("demo", short_help="Try it on a small made-up checkpoint, offline.")
@_prints
def demo_command(display: Display, /) -> Document:
    """Make a small checkpoint, convert it to four layouts with proofs, then damage one and catch it."""
    from gptqkit.converter.demo import demo
    from gptqkit.converter.views import present_demo

    return present_demo(demo())


def run(arguments: list[str]) -> int:
    """Run one command line and return its exit code. Whatever goes wrong, --format json still prints one object."""
    if "--debug" in arguments:
        _show_logged_tracebacks()
    try:
        return int(gptqkit.main(arguments, "gptqkit", standalone_mode=False) or _PASSED)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return _COULD_NOT_RUN
    except click.Abort:
        interruption = CannotRunError("Interrupted.", "Run it again. A conversion goes on from its proved shards.")
        _print_failure(interruption, arguments)
        return _INTERRUPTED
    except click.ClickException as error:
        _print_failure(_usage_failure(error), arguments)
        return _COULD_NOT_RUN
    except Exception as error:
        if "--debug" in arguments:
            traceback.print_exception(error)
        _print_failure(error, arguments)
        return _COULD_NOT_RUN


def _usage_failure(error: click.ClickException) -> CannotRunError:
    """Click's complaint, with the help to read next."""
    command = "gptqkit"
    if isinstance(error, click.UsageError) and error.ctx:
        command = error.ctx.command_path
    return CannotRunError(error.format_message(), f"See `{command} --help`.")


def _show_logged_tracebacks() -> None:
    """A failure that a command reports as a finding logs its traceback. Print those too."""
    logger = logging.getLogger("gptqkit")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.StreamHandler())


def _print_failure(error: Exception, arguments: list[str]) -> None:
    """Say on stderr why the command could not run, and on stdout too if JSON is expected there."""
    fault = cannot_run(error)
    click.echo(f"gptqkit: {printable(fault.message)}\n  {printable(fault.fix or '')}", err=True)
    if _asks_for_json(arguments):
        record = Report(ok=False, findings=to_findings([fault]))
        click.echo(render(Document(record, sections=()), "json"), nl=False)


def _asks_for_json(arguments: list[str]) -> bool:
    """Read from the raw arguments, since parsing them may be what failed."""
    return "--format=json" in arguments or ("--format", "json") in pairwise(arguments)


def main() -> None:
    """Set up the process, run its command line, and exit."""
    # Being terminated then cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A name in a checkpoint may hold characters that the terminal's encoding lacks.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    exit_code = run(sys.argv[1:])
    gc.freeze()  # or the exit would spend a quarter of a second collecting Numba's objects
    sys.exit(exit_code)
