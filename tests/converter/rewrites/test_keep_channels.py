"""Channels move only where that buys something, never under --keep-channels, and never without a warning."""

import numpy as np
import pytest
from rewrite_cases import UP, only_downs_shuffled
from support import LLAMA, MIXTRAL, kinds, load, make_checkpoint, read_json, rules

import gptqkit
from gptqkit.formats.faults import CannotRunError

VLLM = {"engine": "vllm@0.35", "dry_load": False}
ONE_LAYER = LLAMA | {"num_hidden_layers": 1}
MOVES = {"fold", "pad", "rescale", "absorb"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    only_downs_shuffled(make_checkpoint(root / "downs", ONE_LAYER))
    make_checkpoint(root / "act-order", ONE_LAYER, act_order=True)
    make_checkpoint(root / "experts", MIXTRAL, act_order=True)
    make_checkpoint(root / "short group", ONE_LAYER | {"intermediate_size": 488})
    return root


POLICY = {
    "the engine minds act-order": ("downs", VLLM, {"fold"}),
    "the engine takes act-order": ("downs", VLLM | {"engine": "vllm@0.29"}, set()),
    "the layout takes act-order": ("downs", {"to": "marlin"}, set()),
    "the plugin on one GPU": ("act-order", VLLM | {"act_order": "plugin"}, set()),
    "the plugin across ranks": ("act-order", VLLM | {"act_order": "plugin", "tp": 2}, {"fold"}),
    "the plugin folds experts as it loads": ("experts", VLLM | {"act_order": "plugin", "tp": 2}, set()),
    "a fold keeps down packed": ("act-order", VLLM | {"act_order": "dense"}, {"fold"}),
    "a fold keeps down exact": ("act-order", VLLM | {"act_order": "requantize"}, {"fold"}),
    "a short group": ("short group", VLLM, {"pad"}),
}


@pytest.mark.parametrize("name", POLICY)
def test_channels_move_only_where_it_pays_and_then_with_a_warning(sources, tmp_path, name):
    source, request, expected = POLICY[name]
    report = gptqkit.convert(sources / source, tmp_path / "out", dry_run=True, **request)
    assert report.ok, report.findings
    assert kinds(report) & MOVES == expected
    assert ("channels-moved" in rules(report, "warning")) == bool(expected)


@pytest.mark.parametrize("flags", [{"act_order": "dense"}, {"act_order": "plugin", "tp": 2}])
def test_keep_channels_takes_a_way_that_moves_none(sources, tmp_path, flags):
    source, out = sources / "downs", tmp_path / "out"
    report = gptqkit.convert(source, out, keep_channels=True, **VLLM, **flags)
    assert report.ok, report.findings
    assert "channels-moved" not in rules(report)
    assert np.array_equal(load(out)[f"{UP}.scales"], load(source)[f"{UP}.scales"])
    assert read_json(out / "gptqkit.json")["channels"] == []


@pytest.mark.parametrize(("source", "request_"), [("downs", VLLM), ("downs", {"to": "awq"}), ("short group", VLLM)])
def test_keep_channels_refuses_where_only_a_move_would_do(sources, tmp_path, source, request_):
    assert gptqkit.convert(sources / source, tmp_path / "out", dry_run=True, **request_).ok
    assert not gptqkit.convert(sources / source, tmp_path / "out", keep_channels=True, **request_).ok
    assert not (tmp_path / "out").exists()


def test_keep_channels_does_not_go_with_a_rescale(sources, tmp_path):
    (tmp_path / "probe.json").write_text('{"rescale": []}')
    request = {"to": "gptq", "keep_channels": True, "rescale_from": tmp_path / "probe.json"}
    with pytest.raises(CannotRunError):
        gptqkit.convert(sources / "downs", tmp_path / "out", **request)
