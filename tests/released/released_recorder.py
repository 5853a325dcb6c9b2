"""Record what the importable gptqkit offers, and what it does. Usage: released_recorder.py COMMANDS.json RECORDING.json

It runs on every released commit and on today's code, so it uses nothing internal.

The surface is a set of facts, each one short sentence. A later release may add facts, and must keep them all.
An outcome is a command line's exit code, and its JSON report if it printed one.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import runpy
import sys
import typing
from pathlib import Path

import click

import gptqkit
import gptqkit.cli

# Opening a file with this in its path stands for Ctrl-C.
INTERRUPTING = "interrupted"
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def python_facts():
    """The names in `__all__`, with their parameters, fields and attributes."""
    for name in gptqkit.__all__:
        yield f"name {name}"
        value = getattr(gptqkit, name)
        yield from parameter_facts(name, value)
        if inspect.isclass(value):
            yield from class_facts(name, value)
        else:
            yield from function_facts(name, value)
    for attribute in vars(gptqkit.CannotRunError("message", "fix")):
        yield f"attribute CannotRunError.{attribute}"


def parameter_facts(name, value):
    """How a function or a class may be called."""
    for position, parameter in enumerate(inspect.signature(value).parameters.values()):
        subject = f"parameter {name}({parameter.name})"
        yield f"{subject} is {parameter.kind.description}"
        if parameter.kind in POSITIONAL:
            yield f"{subject} is at position {position}"
        if parameter.default is not parameter.empty:
            yield f"{subject} defaults to {parameter.default!r}"


def function_facts(name, function):
    """What a function returns, and all that it requires: one more required parameter would break every caller."""
    parameters = inspect.signature(function).parameters.values()
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    yield f"function {name} requires only {required}"
    yield f"function {name} returns {typing.get_type_hints(function)['return'].__name__}"


def class_facts(path, kind):
    """A class's fields, public attributes and public bases, and those of every record that its fields hold.

    An inner record is named by the path to it, since the name of its class is internal.
    """
    for base in kind.__mro__[1:]:
        if base.__name__ in gptqkit.__all__ or base is Exception:
            yield f"class {path} is a {base.__name__}"
    for attribute in dir(kind):
        if not attribute.startswith("_"):
            yield f"attribute {path}.{attribute}"
    if not dataclasses.is_dataclass(kind):
        return
    hints = typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):
        yield f"field {path}.{field.name}"
        yield f"attribute {path}.{field.name}"
        for inner in records_in(hints[field.name]):
            yield from class_facts(f"{path}.{field.name}", inner)


def records_in(hint):
    """The dataclasses that a type hint names, as in `tuple[Finding, ...] | None`."""
    if dataclasses.is_dataclass(hint):
        yield hint
    for argument in typing.get_args(hint):
        yield from records_in(argument)


def command_line_facts():
    """Every command, with its arguments and flags."""
    group = next(value for value in vars(gptqkit.cli).values() if isinstance(value, click.Group))
    root = click.Context(group, **group.context_settings)
    yield from command_facts("gptqkit", root)
    for name in group.list_commands(root):
        yield from command_facts(name, click.Context(group.get_command(root, name), parent=root))


def command_facts(name, context):
    """One command's arguments and flags."""
    parameters = context.command.get_params(context)
    arguments = [parameter for parameter in parameters if isinstance(parameter, click.Argument)]
    yield f"command {name}"
    yield f"command {name} requires {sum(parameter.required for parameter in parameters)} values"
    for position, argument in enumerate(arguments):
        yield f"argument {position} of {name} has nargs {argument.nargs}"
    for option in parameters:
        if isinstance(option, click.Option):
            yield from flag_facts(name, option)


def flag_facts(command, option):
    """What each spelling of a flag takes."""
    default = option.to_info_dict()["default"]
    for spelling in option.opts + option.secondary_opts:
        subject = f"flag {command} {spelling}"
        yield subject
        if option.is_flag:
            yield f"{subject} takes no value"
            continue
        if isinstance(option.type, click.Choice):
            yield from (f"{subject} takes the choice {choice}" for choice in option.type.choices)
        else:
            yield f"{subject} takes {option.type.name}"
        if option.multiple:
            yield f"{subject} is repeatable"
        if default is not None:
            yield f"{subject} defaults to {default!r}"


def rule_facts():
    """Every rule's name and severity."""
    for rule in gptqkit.explain().to_json()["rules"]:
        yield f"rule {rule['name']}"
        yield f"rule {rule['name']} has severity {rule['severity']}"


def interrupt_on_open(event, arguments):
    """An audit hook that interrupts a command at a fixed point, where a signal would race with it."""
    if event == "open" and INTERRUPTING in str(arguments[0]):
        raise KeyboardInterrupt


def run_command(arguments):
    """Run `python -m gptqkit` in this process, which saves each command the seconds of starting up."""
    sys.argv = ["gptqkit", *arguments]
    printed = io.StringIO()
    outcome = {"exit_code": 0, "report": None}
    try:
        with contextlib.redirect_stdout(printed):
            runpy.run_module("gptqkit", run_name="__main__")
    except SystemExit as stop:
        outcome["exit_code"] = stop.code
    if printed.getvalue().startswith("{"):
        outcome["report"] = json.loads(printed.getvalue())
    return outcome


def main(commands_file, recording_file):
    commands = json.loads(Path(commands_file).read_text())
    surface = {*python_facts(), *command_line_facts(), *rule_facts()}
    sys.addaudithook(interrupt_on_open)
    outcomes = {name: run_command(arguments) for name, arguments in commands.items()}
    recording = {"package": str(Path(gptqkit.__file__).resolve().parent), "outcomes": outcomes}
    Path(recording_file).write_text(json.dumps(recording | {"surface": sorted(surface)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
