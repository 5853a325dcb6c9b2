"""A run that is killed leaves no output, and the next one reuses only what was proved and is unchanged."""

import signal
import subprocess
import sys

import damage
import pytest
from output_support import SMALL_SHARDS, contents, names_in

import gptqkit

INTERRUPTED_EXIT_CODE = 130
# The command, which sends itself a signal at the nth call of one of os's functions.
SIGNALLED_COMMAND = """
import os, signal, sys
from gptqkit import cli

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
name, nth, number, *arguments = sys.argv[1:]
real = getattr(os, name)
calls = []

def counted(*args, **options):
    calls.append(args)
    if len(calls) == int(nth):
        os.kill(os.getpid(), int(number))
    return real(*args, **options)

setattr(os, name, counted)
sys.argv[1:] = arguments
cli.main()
"""


def convert_until(source, call, nth, number, *flags):
    """Convert as SMALL_SHARDS says, in a process that gets the signal `number` at its nth `call`."""
    arguments = ["convert", source, source.with_name("out"), "--to", "exllama", "--max-shard-size", "200KB", "-j1"]
    command = [sys.executable, "-c", SIGNALLED_COMMAND, call, nth, int(number), *arguments, *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(("call", "nth", "reuses"), [("pwrite", 1, False), ("pwrite", 4, True), ("rename", 1, True)])
def test_killed_run_leaves_no_output_and_the_next_one_resumes(source, tmp_path, call, nth, reuses):
    assert convert_until(source, call, nth, signal.SIGKILL).returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()

    report = gptqkit.convert(source, tmp_path / "out", **SMALL_SHARDS)
    assert report.ok
    assert bool(report.reused_shards) == reuses
    assert names_in(tmp_path) == ["out", "source"]
    assert gptqkit.convert(source, tmp_path / "fresh", **SMALL_SHARDS).ok
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run(source, tmp_path, number):
    done = convert_until(source, "pwrite", 4, number)
    assert done.returncode == INTERRUPTED_EXIT_CODE
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()
    assert gptqkit.convert(source, tmp_path / "out", **SMALL_SHARDS).reused_shards


def test_run_that_ignores_several_rules_resumes_too(source, tmp_path):
    convert_until(source, "rename", 1, signal.SIGKILL, "--ignore", "bad-,zero-")
    assert gptqkit.convert(source, tmp_path / "out", ignore=["zero-", "bad-"], **SMALL_SHARDS).reused_shards


def test_leftovers_are_not_trusted(source, tmp_path):
    convert_until(source, "rename", 1, signal.SIGKILL)
    first, *others = sorted(tmp_path.glob(".*/output/*.safetensors"))
    damage.rewrite(first.name, lambda data: data[:-1] + bytes([data[-1] ^ 1]))(first.parent)
    assert gptqkit.convert(source, tmp_path / "out", **SMALL_SHARDS).reused_shards == len(others)
    assert gptqkit.verify(source, tmp_path / "out").ok


def test_leftovers_of_another_request_are_cleared(source, tmp_path):
    convert_until(source, "rename", 1, signal.SIGKILL)
    assert gptqkit.convert(source, tmp_path / "out", to="marlin").reused_shards == 0
    assert gptqkit.validate(tmp_path / "out", strict=True).ok


def test_kill_between_the_two_renames_of_overwrite_loses_nothing(source, tmp_path):
    assert gptqkit.convert(source, tmp_path / "out", to="rocm").ok
    old = contents(tmp_path / "out")
    convert_until(source, "rename", 2, signal.SIGKILL, "--overwrite")
    with pytest.raises(gptqkit.CannotRunError):
        gptqkit.convert(source, tmp_path / "out", to="marlin")
    assert contents(tmp_path / "out") == old
