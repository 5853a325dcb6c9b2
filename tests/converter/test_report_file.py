"""--output harms no input and no output, is checked before the work, and is written whole or not at all."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import damage as d
import pytest
from output_support import contents
from support import make_checkpoint, run_process

from gptqkit import cli
from gptqkit.validators.reports.formats import FORMATS


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working folder, with two checkpoints, other inputs, and links to some of them."""
    monkeypatch.chdir(tmp_path)
    d.ready_to_publish(make_checkpoint(tmp_path / "a"))
    make_checkpoint(tmp_path / "b")
    Path("gptqkit.toml").write_text("strict = false")
    Path("input.txt").write_text("strict = false")
    Path("a/labels.json").write_text("[1, 2]")
    Path("soft").symlink_to("a/config.json")
    Path("hard").hardlink_to("a/model.safetensors")
    Path("loop").symlink_to("loop")
    Path("blob").write_text("a b")
    Path("a/merges.txt").symlink_to("../blob")
    Path("templates").mkdir()
    Path("a/additional_chat_templates").symlink_to("../templates")
    Path("cache/models--org--name/snapshots/abc").mkdir(parents=True)


def run(line):
    return cli.run(line.split())


@pytest.mark.parametrize(
    "line",
    [
        "validate a -o a/model.safetensors",
        "validate b a -o a/README.md",
        "validate a -o a/labels.json",
        "validate a -o a/quantize_config.json",
        "validate a -o a/second.safetensors",
        "validate a -o b/../a/gptqkit.json",
        "validate a -o soft",
        "validate a -o hard",
        "validate a -o blob",
        "validate a -o templates/tools.jinja",
        "validate a -o gptqkit.toml",
        "validate a --settings input.txt -o input.txt",
        "validate a/model.safetensors -o a/config.json",
        "validate a -o cache/models--org--name/snapshots/abc/report.txt",
        "inspect a -o a/tokenizer.json",
        "verify a b -o a/config.json",
        "verify a b -o b/config.json",
        "probe a --against b -o b/model.safetensors",
        "probe a --text-file input.txt -o input.txt",
        "upload a org/name --dry-run -o a/README.md",
        "convert a out --to gptq --rescale-from input.txt -o input.txt",
        "convert a out --to gptq -o out",
        "convert a out --to gptq -o out/config.json",
        "convert a new/out --to gptq -o new",
        "convert a out --to gptq -o out/labels.json",
        "convert a out --to gptq -o out/labels.json/report.txt",
        "convert a out --to gptq -o out/model-00001-of-00002.safetensors",
        "convert b a --to gptq --overwrite -o a/labels.json",
        "convert b a --to gptq --overwrite -o hard",
        "convert a out --to gptq -o missing/report.txt",
        "convert a out --to gptq -o input.txt/report.txt",
        "convert a out --to gptq -o loop",
        "convert a out --to gptq -o b",
        "explain -o missing/report.txt",
    ],
)
def test_path_is_refused_before_the_work(line, tmp_path, monkeypatch, capsys):
    before = contents(tmp_path)
    # A checkpoint's files are read through this, so any work would end in an internal error.
    monkeypatch.delattr(os, "preadv")
    assert run(line) == 2
    assert "Internal error" not in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_unwritable_folder_is_refused_before_the_work(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "templates")  # root may write anywhere
    assert run("convert b out --to gptq -o templates/report.txt") == 2
    assert not Path("out").exists()


@pytest.mark.parametrize("format_name", FORMATS)
def test_report_in_the_source_folder_can_be_written_again(format_name, monkeypatch):
    monkeypatch.chdir("b")
    for _ in range(2):
        assert run(f"validate . --format {format_name} -o report.{format_name}") == 0
        assert Path(f"report.{format_name}").is_file()


@pytest.mark.parametrize(("name", "format_name"), [("report.json", "json"), ("reports/report.txt", "text")])
def test_report_in_the_output_can_be_written_again(name, format_name):
    line = f"convert b out --to gptq --format {format_name} -o out/{name}"
    assert run(line) == 0
    report = Path("out", name)
    first = report.read_text()
    assert run(line) == 2
    assert report.read_text() == first
    report.write_text("stale")
    assert run(f"{line} --overwrite") == 0
    assert report.read_text() != "stale"
    assert run("verify b out") == 0


def test_conversion_that_writes_no_output_writes_no_report_in_it(tmp_path, capsys):
    d.drop("model.norm")(Path("a"))
    for line, exit_code in (("convert a out --to gptq", 1), ("convert b out --to gptq --dry-run", 0)):
        assert run(f"{line} -o out/report.json") == exit_code
        assert "not written" in capsys.readouterr().err
        assert not Path("out").exists()

    assert run("convert b out --to gptq -o out/report.json") == 0
    before = contents(tmp_path)
    assert run("convert a out --to gptq --overwrite -o out/report.json") == 1
    assert contents(tmp_path) == before


def test_file_that_a_receipt_lists_is_part_of_the_checkpoint():
    Path("b/notes.txt").write_text("mine")
    assert run("convert b new/out --to gptq -o new/report.txt") == 0
    assert run("validate new/out -o new/out/notes.txt") == 2
    assert Path("new/out/notes.txt").read_text() == "mine"


def test_link_and_mode_of_an_old_report_are_kept():
    Path("old").touch(mode=0o600)
    Path("latest").symlink_to("old")
    assert run("validate b --format json -o latest") == 0
    assert json.loads(Path("old").read_text())["ok"]
    assert Path("old").stat().st_mode & 0o777 == 0o600


def test_full_disk_keeps_the_old_report_and_a_published_output_passes(tmp_path, monkeypatch, capsys):
    real_write = Path.write_bytes

    def write_half(path, data):
        if b"schema_version" not in data:
            return real_write(path, data)
        real_write(path, data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("report.json").write_text("old")
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert run("validate b --format json -o report.json") == 2
    assert contents(tmp_path) == before
    capsys.readouterr()

    assert run("convert b out --to gptq -q --format json -o report.json") == 0
    assert "No space" in capsys.readouterr().err
    assert Path("out/gptqkit.json").exists()


def test_pipe_and_redirected_stdout_get_the_report():
    arguments = ["explain", "shard-missing", "--format", "json", "-o", "/dev/stdout"]
    piped = run_process(*arguments).stdout
    with open("printed", "w") as file:
        subprocess.run([sys.executable, "-m", "gptqkit", *arguments], stdout=file, check=True)
    report, _ = json.JSONDecoder().raw_decode(piped)
    assert report["ok"]
    assert Path("printed").read_text() == piped


def test_named_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert run("validate b --format json -o pipe") == 0
        assert json.load(reader)["ok"]
