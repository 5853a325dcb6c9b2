"""What `convert` tells the user, where the words are the point."""

import errno
import os
import shutil

import damage
import pytest
from support import LLAMA, make_checkpoint

import gptqkit
from gptqkit.converter.staging import Staging


@pytest.fixture
def source(tmp_path):
    return make_checkpoint(tmp_path / "source")


@pytest.mark.parametrize("engine", ["vllm", "lmdeploy"])
def test_fix_for_act_order_spells_out_each_choice(tmp_path, engine):
    source = make_checkpoint(tmp_path / "source", act_order=True)
    report = gptqkit.convert(source, tmp_path / "out", engine=engine)
    assert report.choices
    for choice in report.choices:
        assert f"--act-order {choice.act_order}" in report.findings[0].fix


def test_fix_for_two_readings_names_the_flag(tmp_path):
    source = make_checkpoint(tmp_path / "source", sym=False, v2=True)
    damage.label(checkpoint_format="gptq")(source)
    report = gptqkit.convert(source, tmp_path / "out", to="gptq", zero_rule="plain")
    assert "--zero-format v2" in report.findings[0].fix


def test_padding_names_the_key_and_both_widths(tmp_path):
    source = make_checkpoint(tmp_path / "source", LLAMA | {"intermediate_size": 488})
    report = gptqkit.convert(source, tmp_path / "out", engine="vllm", dry_run=True)
    assert [rewrite.detail for rewrite in report.rewrites] == ["intermediate_size from 488 to 512"]


def test_full_disk_says_to_free_space(source, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(gptqkit.CannotRunError, match="Free some space"):
        gptqkit.convert(source, tmp_path / "out", to="marlin")


def test_too_little_space_says_how_much_is_free(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(gptqkit.CannotRunError, match="MB free"):
        gptqkit.convert(source, tmp_path / "out", to="marlin")


def test_second_run_is_told_of_the_first(source, tmp_path):
    with Staging(tmp_path / "out", overwrite=False), pytest.raises(gptqkit.CannotRunError, match="Another"):
        gptqkit.convert(source, tmp_path / "out", to="marlin")


@pytest.mark.parametrize("destination", ["source", "source/inside", "."])
def test_destination_that_touches_the_source_is_said_to_overlap(source, tmp_path, destination):
    with pytest.raises(gptqkit.CannotRunError, match="overlaps"):
        gptqkit.convert(source, tmp_path / destination, to="marlin", overwrite=True)
