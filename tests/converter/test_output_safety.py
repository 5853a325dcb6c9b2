"""Whatever happens during `convert`, the output appears whole or not at all, and the source is untouched."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import damage as d
import pytest
import safetensors
from support import load, make_checkpoint, read_json, rules

import gptqkit
from gptqkit.converter import pipeline, shards, staging

SMALL_SHARDS = {"to": "exllama", "max_shard_size": "200KB", "jobs": 1}
# Stops the process at the nth call of a function, as a kill or a Ctrl-C would.
SIGNALLED = """
import os, signal, sys
from gptqkit import cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
name, nth, number, *arguments = sys.argv[1:]
real, calls = getattr(os, name), []
def counted(*args, **options):
    calls.append(args)
    if len(calls) == int(nth):
        os.kill(os.getpid(), int(number))
    return real(*args, **options)
setattr(os, name, counted)
sys.argv[1:] = arguments
cli.main()
"""


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    folder = make_checkpoint(tmp_path / "source")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def signalled(source, call, nth, number, *flags):
    arguments = ["convert", source, source.with_name("out"), "--to", "exllama", "--max-shard-size", "200KB", "-j1"]
    command = [sys.executable, "-c", SIGNALLED, call, nth, int(number), *arguments, *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(("call", "nth", "reuses"), [("pwrite", 1, False), ("pwrite", 4, True), ("rename", 1, True)])
def test_killed_run_leaves_no_output_and_the_next_one_resumes(source, tmp_path, call, nth, reuses):
    assert signalled(source, call, nth, signal.SIGKILL).returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    report = gptqkit.convert(source, tmp_path / "out", **SMALL_SHARDS)
    assert (report.ok, bool(report.reused_shards), names(tmp_path)) == (True, reuses, ["out", "source"])
    assert gptqkit.convert(source, tmp_path / "fresh", **SMALL_SHARDS).ok
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run(source, tmp_path, number):
    done = signalled(source, "pwrite", 4, number)
    assert (done.returncode, "Traceback" in done.stderr, (tmp_path / "out").exists()) == (130, False, False)
    assert gptqkit.convert(source, tmp_path / "out", **SMALL_SHARDS).reused_shards


def test_leftovers_are_not_trusted(source, tmp_path):
    signalled(source, "rename", 1, signal.SIGKILL)
    first, *others = sorted(tmp_path.glob(".*/output/*.safetensors"))
    d.rewrite(first.name, lambda data: data[:-1] + bytes([data[-1] ^ 1]))(first.parent)
    assert gptqkit.convert(source, tmp_path / "out", **SMALL_SHARDS).reused_shards == len(others)
    assert gptqkit.verify(source, tmp_path / "out").ok


def test_leftovers_of_another_request_are_cleared(source, tmp_path):
    signalled(source, "rename", 1, signal.SIGKILL)
    assert gptqkit.convert(source, tmp_path / "out", to="marlin").reused_shards == 0
    assert gptqkit.validate(tmp_path / "out", strict=True).ok


def test_kill_between_the_two_renames_of_overwrite_loses_nothing(source, tmp_path):
    assert gptqkit.convert(source, tmp_path / "out", to="rocm").ok
    old = contents(tmp_path / "out")
    signalled(source, "rename", 2, signal.SIGKILL, "--overwrite")
    with pytest.raises(gptqkit.CannotRunError):
        gptqkit.convert(source, tmp_path / "out", to="marlin")
    assert contents(tmp_path / "out") == old


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_full_disk_keeps_the_old_output(source, tmp_path, monkeypatch, call):
    assert gptqkit.convert(source, tmp_path / "out", to="rocm").ok
    old = contents(tmp_path / "out")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(gptqkit.CannotRunError, match="Free some space"):
        patch.setattr(os, call, full)
        gptqkit.convert(source, tmp_path / "out", to="marlin", overwrite=True)
    assert (contents(tmp_path / "out"), names(tmp_path)) == (old, ["out", "source"])
    assert gptqkit.convert(source, tmp_path / "out", to="marlin", overwrite=True).ok
    assert read_json(tmp_path / "out" / "gptqkit.json")["layout"] == "marlin"


def test_free_space_is_checked_first(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(gptqkit.CannotRunError, match="MB free"):
        gptqkit.convert(source, tmp_path / "out", to="marlin")
    assert names(tmp_path) == ["source"]


def test_short_writes_are_finished(source, tmp_path, monkeypatch):
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: real(descriptor, data[:4097], offset))
    assert gptqkit.convert(source, tmp_path / "out", to="marlin").ok


def test_two_runs_cannot_share_a_destination(source, tmp_path):
    with staging.Staging(tmp_path / "out", overwrite=False), pytest.raises(gptqkit.CannotRunError, match="Another"):
        gptqkit.convert(source, tmp_path / "out", to="marlin")


def test_every_file_is_flushed_before_the_rename(source, tmp_path, monkeypatch):
    flushed, real = set(), os.fsync

    def noting(descriptor):
        if not (tmp_path / "out").exists():
            flushed.add(os.fstat(descriptor).st_ino)
        real(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    assert gptqkit.convert(source, tmp_path / "out", to="turbomind", max_shard_size="200KB").ok
    assert {path.stat().st_ino for path in (tmp_path / "out").rglob("*")} <= flushed


def test_source_that_changes_during_the_run(tmp_path, monkeypatch):
    folder, real = make_checkpoint(tmp_path / "source"), shards.Shard.create

    def meanwhile(self, root):
        d.rewrite(d.FILE, lambda data: data[:-1] + bytes([data[-1] ^ 1]))(folder)
        real(self, root)

    monkeypatch.setattr(pipeline.Shard, "create", meanwhile)
    assert rules(gptqkit.convert(folder, tmp_path / "out", to="marlin"), "error") == {"source-changed"}
    assert names(tmp_path) == ["source"]


@pytest.mark.parametrize("destination", ["source", "source/inside", "."])
def test_destination_may_not_touch_the_source(source, tmp_path, destination):
    with pytest.raises(gptqkit.CannotRunError, match="overlaps"):
        gptqkit.convert(source, tmp_path / destination, to="marlin", overwrite=True)


def test_shards_index_and_side_files(tmp_path):
    folder, out = make_checkpoint(tmp_path / "source"), tmp_path / "out"
    side_files = {"chat_template.jinja": b"{{ messages }}", "tokenizer.model": b"\x00\x01", "LICENSE": b"terms"}
    d.together(*(d.write(name, data) for name, data in side_files.items()))(folder)
    assert gptqkit.convert(folder, out, **SMALL_SHARDS).ok
    assert {name: (out / name).read_bytes() for name in side_files} == side_files
    weight_map = read_json(out / d.INDEX)["weight_map"]
    assert weight_map.keys() == load(out).keys()
    for name, file in weight_map.items():
        with safetensors.safe_open(out / file, "np") as shard:
            assert (name in shard.keys(), shard.metadata()) == (True, {"format": "pt"})  # noqa: SIM118
        assert (out / file).stat().st_size < 210_000
