"""Whatever happens during `convert`, the output appears whole or not at all, and the source is untouched."""

import errno
import os
import shutil

import damage
import numpy as np
import pytest
import safetensors
from output_support import SMALL_SHARDS, contents, names_in
from support import load, make_checkpoint, read_json, rules

import gptqkit
from gptqkit.converter.shards import Shard
from gptqkit.converter.staging import Staging


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_full_disk_keeps_the_old_output(source, tmp_path, monkeypatch, call):
    out = tmp_path / "out"
    assert gptqkit.convert(source, out, to="rocm").ok
    old = contents(out)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(gptqkit.CannotRunError) as raised:
        patch.setattr(os, call, full)
        gptqkit.convert(source, out, to="marlin", overwrite=True)
    assert raised.value.__cause__.errno == errno.ENOSPC
    assert contents(out) == old
    assert names_in(tmp_path) == ["out", "source"]

    assert gptqkit.convert(source, out, to="marlin", overwrite=True).ok
    assert read_json(out / "gptqkit.json")["layout"] == "marlin"


def test_free_space_is_checked_first(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(gptqkit.CannotRunError):
        gptqkit.convert(source, tmp_path / "out", to="marlin")
    assert names_in(tmp_path) == ["source"]


def test_short_writes_are_finished(source, tmp_path, monkeypatch):
    real_pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: real_pwrite(descriptor, data[:4097], offset))
    assert gptqkit.convert(source, tmp_path / "out", to="marlin").ok


def test_two_runs_cannot_share_a_destination(source, tmp_path):
    with Staging(tmp_path / "out", overwrite=False), pytest.raises(gptqkit.CannotRunError):
        gptqkit.convert(source, tmp_path / "out", to="marlin")
    assert gptqkit.convert(source, tmp_path / "out", to="marlin").ok


def test_every_file_is_flushed_before_the_rename(source, tmp_path, monkeypatch):
    out = tmp_path / "out"
    flushed = set()
    real_fsync = os.fsync

    def fsync(descriptor):
        if not out.exists():
            flushed.add(os.fstat(descriptor).st_ino)
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    assert gptqkit.convert(source, out, to="turbomind", max_shard_size="200KB").ok
    assert {path.stat().st_ino for path in out.rglob("*")} <= flushed


def test_source_that_changes_during_the_run(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path / "source")
    real_create = Shard.create

    def create(shard, root):
        damage.rewrite(damage.FILE, lambda data: data[:-1] + bytes([data[-1] ^ 1]))(folder)
        real_create(shard, root)

    monkeypatch.setattr(Shard, "create", create)
    assert rules(gptqkit.convert(folder, tmp_path / "out", to="marlin"), "error") == {"source-changed"}
    assert names_in(tmp_path) == ["source"]


@pytest.mark.parametrize("destination", ["source", "source/inside", "."])
def test_destination_may_not_touch_the_source(source, tmp_path, destination):
    with pytest.raises(gptqkit.CannotRunError):
        gptqkit.convert(source, tmp_path / destination, to="marlin", overwrite=True)


def test_index_lists_the_tensors_in_their_stored_order(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    odd_size = "model.layers.0.a_buffer"
    damage.add(odd_size, np.ones(3, np.float16))(source)
    out = tmp_path / "out"
    assert gptqkit.convert(source, out, **SMALL_SHARDS).ok

    stored = []
    for file in sorted(out.glob("*.safetensors")):
        with safetensors.safe_open(file, "np") as shard:
            stored += shard.offset_keys()
    assert odd_size in stored
    assert list(read_json(out / damage.INDEX)["weight_map"]) == stored


def test_shards_index_and_side_files(tmp_path):
    folder = make_checkpoint(tmp_path / "source")
    out = tmp_path / "out"
    side_files = {"chat_template.jinja": b"{{ messages }}", "tokenizer.model": b"\x00\x01", "LICENSE": b"terms"}
    for name, content in side_files.items():
        (folder / name).write_bytes(content)
    assert gptqkit.convert(folder, out, **SMALL_SHARDS).ok

    assert {name: (out / name).read_bytes() for name in side_files} == side_files
    weight_map = read_json(out / damage.INDEX)["weight_map"]
    assert weight_map.keys() == load(out).keys()
    for name, file in weight_map.items():
        with safetensors.safe_open(out / file, "np") as shard:
            assert name in set(shard.keys())
            assert shard.metadata() == {"format": "pt"}
        assert (out / file).stat().st_size < 210_000
