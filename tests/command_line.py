"""Command lines that a newcomer would try, and a way to run them in this process."""

import io
import shlex
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import damage
import numpy as np
from support import Q_PROJ, make_checkpoint

from gptqkit import cli


class CommandLine(NamedTuple):
    """A command line, its exit code, and words of its text. Only tests/wording/ looks for the words."""

    line: str
    exit_code: int
    words: str


class Result(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def make_checkpoints():
    """Write the checkpoints that COMMAND_LINES name, in the current folder."""
    make_checkpoint(Path("sound"))
    make_checkpoint(Path("shuffled"), act_order=True)
    damage.assign(f"{Q_PROJ}.scales", (0, 0), np.nan)(make_checkpoint(Path("broken")))


def run_line(line):
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        exit_code = cli.run(shlex.split(line))
    return Result(exit_code, stdout.getvalue(), stderr.getvalue())


COMMAND_LINES = [
    CommandLine("convert sound out --to marlin", 0, "Proved equal: compared 14 modules (1,179,648 weights)"),
    CommandLine("convert sound out --for vllm --tp 2", 0, "vllm serve out --tensor-parallel-size 2"),
    CommandLine("convert sound out --to rocm --dry-run", 0, "nothing was written"),
    CommandLine("convert shuffled out --for vllm --act-order requantize", 0, "Lossy: 12 modules"),
    CommandLine("convert shuffled out --for vllm", 1, "--act-order dense"),
    CommandLine(
        "convert broken out --to marlin",
        1,
        "error[bad-scales] model.safetensors: model.layers.0.self_attn.q_proj.scales",
    ),
    CommandLine("convert sound broken --to marlin", 2, "broken exists"),
    CommandLine("convert sound out", 2, "--to and --for"),
    CommandLine("convert sound out --to gguf", 2, "marlin"),
    CommandLine("convert sound out --to marlin --max-shard-size big", 2, "not a size"),
    CommandLine("verify sound sound", 0, "Proved equal"),
    CommandLine("verify sound broken", 1, "first at [input, output] = [0, 0]"),
    CommandLine("validate sound --for vllm --for lmdeploy --tp 1 --tp 2", 0, "sound: passed"),
    CommandLine("validate sound broken", 1, "broken: failed (1 error)"),
    CommandLine("validate sound --for vllm@0.6.4 --gpu v100 --strict", 1, "warning[fp16-overflow]"),
    CommandLine("validate nowhere", 2, "does not exist"),
    CommandLine("validate sound --for tgi", 2, "no engine"),
    CommandLine("validate sound --for vllm --gpu tpu", 2, "unknown"),
    CommandLine("validate sound --no-such-flag", 2, "--help"),
    CommandLine("inspect shuffled", 0, "act-order"),
    CommandLine("upload sound org/model --dry-run", 1, "Nothing was uploaded"),
    CommandLine("explain zero-convention", 0, "fix:"),
    CommandLine("explain nonsense", 2, "no rule"),
    CommandLine("demo", 0, "The damage was caught"),
]
