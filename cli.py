"""The command line: flags in, records printed."""

import functools
import gc
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gptqkit import __version__
from gptqkit.converter import summaries  # noqa: F401 (summaries registers the text of its reports)
from gptqkit.converter.convert import convert
from gptqkit.converter.demo import demo
from gptqkit.converter.plan import ACT_ORDER_MODES
from gptqkit.converter.shards import DEFAULT_SHARD_SIZE
from gptqkit.converter.tuning import tune_for_streaming
from gptqkit.converter.upload import upload
from gptqkit.formats.dtypes import FLOATS
from gptqkit.formats.faults import CANNOT_RUN, CannotRunError, Fault
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.formats.zero_points import ZERO_RULES
from gptqkit.validators.arguments import ZERO_FORMATS, system_errors
from gptqkit.validators.engines.verdict import PROFILES
from gptqkit.validators.explain import explain
from gptqkit.validators.findings import Report, to_findings
from gptqkit.validators.inspect import inspect
from gptqkit.validators.probe.command import DEFAULT_TIMEOUT, probe
from gptqkit.validators.probe.records import Thresholds
from gptqkit.validators.project_settings import find_settings
from gptqkit.validators.reports.formats import FORMATS
from gptqkit.validators.reports.words import printable
from gptqkit.validators.validate import validate
from gptqkit.validators.verify import verify

Command = Callable[..., Any]
_ENGINE_HELP = f"One of {', '.join(PROFILES)}. With no version: the installed one, else the newest known."
_GPU_HELP = "An architecture (sm80, gfx942) or a card (a100, mi300x). Default: sm80."


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


reading = options(
    click.option("--zero-rule", type=click.Choice(ZERO_RULES), help="How to read all-ones v1 zero points."),
    click.option("--zero-format", type=click.Choice(ZERO_FORMATS), help="Read zero points so, whatever the label."),
    click.option("--ignore", multiple=True, metavar="RULE", help="Pass over a rule, or all with this prefix."),
)
revision = click.option("--revision", metavar="REV", help="The branch, tag or commit of a Hub source.")
jobs = click.option("--jobs", "-j", type=int, metavar="N", help="Threads. Default: the cores, up to 8.")
one_setting = options(
    click.option("--gpu", metavar="G", help=_GPU_HELP),
    click.option("--tp", type=int, metavar="N", help="The tensor-parallel size. Default: 1."),
)
gate = options(
    click.option("--for", "engine", multiple=True, metavar="ENGINE[@VERSION]", help=f"{_ENGINE_HELP} Repeatable."),
    click.option("--gpu", multiple=True, metavar="G", help=f"{_GPU_HELP} Repeatable."),
    click.option("--tp", multiple=True, type=int, metavar="N", help="The tensor-parallel size. Repeatable."),
    click.option("--strict", is_flag=True, help="Fail on warnings too."),
    click.option("--settings", metavar="FILE", help="Default: the nearest gptqkit.toml or [tool.gptqkit]."),
)


def prints_report(run: Callable[..., Report]) -> Command:
    """Add the output flags to a command, print its report, and give its exit code."""

    @click.option("--format", "style", type=click.Choice(list(FORMATS)), default="text", help="Default: text.")
    @click.option("--output", "-o", metavar="FILE", help="Write the report here, and print the text form.")
    @click.option("--quiet", "-q", is_flag=True, help="Show no progress bar.")
    @click.option("--debug", is_flag=True, help="Show a traceback on failure.")
    @functools.wraps(run)
    def command(style: str, output: str | None, quiet: bool, debug: bool, **arguments: Any) -> int:
        report = run(Display(style, not quiet), **arguments)
        if output:
            with system_errors():
                Path(output).write_text(FORMATS[style](report), encoding="utf-8")
        click.echo(FORMATS["text" if output else style](report), nl=False)
        return 0 if report.ok else 1

    return command


class Display:
    def __init__(self, style: str, progress: bool) -> None:
        self.progress = progress
        self.statistics = style == "html"


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="gptqkit")
@click.option("--debug", is_flag=True, help="Show a traceback on failure.")
def gptqkit(debug: bool) -> None:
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
@click.option("--for", "engine", metavar="ENGINE[@VERSION]", help=_ENGINE_HELP)
@one_setting
@click.option("--act-order", type=click.Choice(ACT_ORDER_MODES), help="What to do where the engine refuses it.")
@click.option("--rescale-from", metavar="PROBE.json", help="Cure the kernel overflow that a probe found.")
@click.option(
    "--dtype", type=click.Choice(list(FLOATS)), help="Cast the floats. Dense weights default to the config's."
)
@click.option("--max-shard-size", default=DEFAULT_SHARD_SIZE, metavar="SIZE", help=f"Default: {DEFAULT_SHARD_SIZE}.")
@click.option("--dry-run", is_flag=True, help="Show the plan and the output's size, and write nothing.")
@click.option("--overwrite", is_flag=True, help="Replace DST, once the new output is proved.")
@options(reading, revision, jobs, prints_report)
def convert_command(display: Display, /, **arguments: Any) -> Report:
    """Repack SRC into DST, read DST back, and prove the two equal.

    --for writes an ordinary checkpoint that a stock engine serves. --to writes the layout that you name.

    \b
      gptqkit convert ./model ./fixed --for vllm --gpu h100 --tp 4
      gptqkit convert ./model ./model-marlin --to marlin
    """
    return convert(**arguments, progress=display.progress)


@gptqkit.command("verify", short_help="Prove two checkpoints equal, in any layouts.")
@click.argument("a")
@click.argument("b")
@options(reading, revision, jobs, prints_report)
def verify_command(display: Display, /, **arguments: Any) -> Report:
    """Prove that A and B hold the same model: every weight, tensor and setting.

    \b
      gptqkit verify ./model ./model-marlin
    """
    return verify(**arguments, progress=display.progress)


@gptqkit.command("validate", short_help="Find faults, and say whether an engine will serve it.")
@click.argument("source", metavar="SRC...", nargs=-1, required=True)
@gate
@click.option("--headers-only", is_flag=True, help="Read no tensor values, and download no weights.")
@click.option("--select", multiple=True, metavar="RULE", help="Report only this rule, or those with this prefix.")
@options(reading, revision, jobs, prints_report)
def validate_command(display: Display, /, settings: str | None, **arguments: Any) -> Report:
    """Check that each SRC is sound, and with --for, that an engine will read it correctly.

    \b
      gptqkit validate ./model
      gptqkit validate ./model --for vllm@0.29 --gpu mi300x --tp 4
    """
    project = settings or find_settings(Path.cwd())
    return validate(**arguments, settings=project, statistics=display.statistics, progress=display.progress)


@gptqkit.command("inspect", short_help="Show what a checkpoint is, and where it runs.")
@click.argument("source", metavar="SRC")
@options(one_setting, reading, revision, prints_report)
def inspect_command(display: Display, /, **arguments: Any) -> Report:
    """Show SRC's producer, architecture and real settings, and each engine's verdict.

    \b
      gptqkit inspect ./model --gpu mi300x --tp 2
    """
    return inspect(**arguments, progress=display.progress)


def number(flag: str, default: float, text: str) -> Callable[[Command], Command]:
    return click.option(flag, type=float, default=default, metavar="X", help=f"{text} Default: {default:g}.")


@gptqkit.command("probe", short_help="Run it on the CPU: is it the checkpoint or the engine?")
@click.argument("source", metavar="SRC")
@click.option("--prompt", multiple=True, metavar="TEXT", help="Use this in place of the bundled text. Repeatable.")
@click.option("--text-file", multiple=True, metavar="FILE", help="The same, from a UTF-8 file. Repeatable.")
@click.option("--length", multiple=True, type=int, metavar="N", help="Tokens. Repeatable. Default: 8, 50, 51, 1024.")
@click.option("--max-perplexity", type=float, metavar="X", help="Fail above this. Default: only a broken model fails.")
@click.option("--against", metavar="BASE", help="Compare weights and predictions with this model.")
@number("--max-error-ratio", Thresholds.max_error_ratio, "Fail a module at this many times its expected error.")
@number("--max-kl", Thresholds.max_kl, "Fail above this KL divergence from BASE, in nats a token.")
@number("--min-agreement", Thresholds.min_agreement, "Fail below this top-1 agreement with BASE, from 0 to 1.")
@click.option("--for", "engine", metavar="ENGINE[@VERSION]", help=f"Emulate its kernel. {_ENGINE_HELP}")
@one_setting
@click.option("--endpoint", metavar="URL", help="Compare an OpenAI-compatible server. Key: $GPTQKIT_API_KEY.")
@click.option("--served-model", metavar="NAME", help="The model's name there. Default: the only one listed.")
@click.option("--server-tolerance", type=float, metavar="X", help="Fail above this gap, in nats. Default: up to 0.3.")
@number("--timeout", DEFAULT_TIMEOUT, "Seconds to wait for each reply.")
@options(reading, revision, prints_report)
def probe_command(display: Display, /, **arguments: Any) -> Report:
    """Run SRC on the CPU, one layer at a time, and say whether the checkpoint or the engine is at fault.

    \b
      gptqkit probe ./model --against my-org/my-model
      gptqkit probe ./model --for vllm@0.6.4 --gpu v100
      gptqkit probe ./model --endpoint http://127.0.0.1:8000/v1
    """
    return probe(**arguments, progress=display.progress)


@gptqkit.command("upload", short_help="Validate, then push to the Hub.")
@click.argument("source", metavar="SRC")
@click.argument("repo_id")
@gate
@click.option("--private", is_flag=True, help="Make the repository private, if it is new.")
@click.option("--create-pr", is_flag=True, help="Open a pull request in place of a commit to main.")
@click.option("--dry-run", is_flag=True, help="Check and list the files, and contact nobody.")
@options(reading, jobs, prints_report)
def upload_command(display: Display, /, settings: str | None, **arguments: Any) -> Report:
    """Validate the folder SRC, check it for publishing, push it on a pass, and compare the Hub's copy with it.

    \b
      gptqkit upload ./model my-org/my-model-GPTQ --for vllm --dry-run
    """
    return upload(**arguments, settings=settings or find_settings(Path.cwd()), progress=display.progress)


@gptqkit.command("explain", short_help="Say what a rule checks, and what to do about it.")
@click.argument("rule", required=False)
@prints_report
def explain_command(display: Display, /, rule: str | None) -> Report:
    """Explain RULE, or every rule.

    \b
      gptqkit explain zero-convention
    """
    return explain(rule)


@gptqkit.command("demo", short_help="Try it on a small made-up checkpoint, offline.")
@prints_report
def demo_command(display: Display, /) -> Report:
    """Make a small checkpoint, convert it to four layouts with proofs, then damage one and catch it."""
    return demo()


def run(arguments: list[str]) -> int:
    """The exit code. Whatever goes wrong, --format json still prints one object."""
    try:
        return int(gptqkit.main(arguments, "gptqkit", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.Abort:
        failure, code = (
            CannotRunError("Interrupted.", "Run it again. A conversion goes on from its proved shards."),
            130,
        )
    except click.ClickException as error:
        path = error.ctx.command_path if isinstance(error, click.UsageError) and error.ctx else "gptqkit"
        failure, code = CannotRunError(error.format_message(), f"See `{path} --help`."), 2
    except Exception as error:
        if "--debug" in arguments:
            sys.excepthook(type(error), error, error.__traceback__)
        bug = CannotRunError(f"Internal error: {error!r}.", "Please report it, with the output of --debug.")
        failure, code = error if isinstance(error, CannotRunError) else bug, 2
    click.echo(f"gptqkit: {printable(failure.message)}\n  {printable(failure.fix)}", err=True)
    if "--format=json" in arguments or ("--format", "json") in zip(arguments, arguments[1:], strict=False):
        findings = to_findings([Fault(CANNOT_RUN, failure.message, failure.file, fix=failure.fix)])
        click.echo(FORMATS["json"](Report(ok=False, findings=findings)), nl=False)
    return code


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] in (["convert"], ["verify"], ["validate"]):
        tune_for_streaming()
    code = run(sys.argv[1:])
    gc.freeze()  # or the exit would spend a quarter of a second collecting Numba's objects
    sys.exit(code)
