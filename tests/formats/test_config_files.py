"""Configs as people save them, copies that disagree, and settings that only the weights files hold."""

import damage as d
import numpy as np
import pytest
from support import copy_of, make_checkpoint

import gptqkit
from gptqkit.formats.config_files import CONFIG_CONFLICT, completed, read_config
from gptqkit.formats.containers.weight_files import read_weights
from gptqkit.formats.sources.folder import open_folder


def with_quantization(change):
    def edit(folder):
        with d.edit_json(folder / "config.json") as config:
            config["quantization_config"] = change(config["quantization_config"])

    return edit


@pytest.mark.parametrize(
    "edit",
    [
        d.rewrite("config.json", lambda data: b"\xef\xbb\xbf" + data),
        d.rewrite("config.json", lambda data: data.replace(b", ", b",\r\n")),
        d.rewrite("config.json", lambda data: data.decode().encode("utf-16")),
        d.label(bits="4", group_size=128.0, sym="True", desc_act="false"),
        d.label(sym=1, desc_act=0, dynamic=None, quant_method="GPTQ", checkpoint_format=" GPTQ"),
        with_quantization(lambda settings: {key.upper(): value for key, value in settings.items()}),
        with_quantization(lambda settings: {"wbits": 4, "groupsize": 128, "act_order": False, "method": "gptq"}),
        d.config(hidden_size="256", num_hidden_layers=2.0, tie_word_embeddings="False"),
    ],
)
def test_config_as_people_save_it(tmp_path, edit):
    clean = make_checkpoint(tmp_path / "clean")
    edit(copy_of(clean, tmp_path / "model"))
    assert gptqkit.validate(tmp_path / "model").findings == ()
    for layout in ("gptq", "turbomind"):
        assert gptqkit.convert(tmp_path / "model", tmp_path / layout, to=layout).ok
        assert gptqkit.verify(clean, tmp_path / layout).ok


@pytest.mark.parametrize(
    ("symmetric", "changes", "cause", "config_only"),
    [
        (True, {"group_size": 64}, "group_size", True),
        (True, {"checkpoint_format": "gptq_v2"}, "format", True),
        (False, {"checkpoint_format": "gptq_v2"}, "format", False),
    ],
)
def test_copies_that_disagree(tmp_path, symmetric, changes, cause, config_only):
    folder = make_checkpoint(tmp_path / "model", sym=symmetric)
    d.label_in_own_file(True, **changes)(folder)
    (fault,) = read_config(open_folder(folder)).conflicts
    assert (fault.rule, fault.file) == (CONFIG_CONFLICT, "quantize_config.json")
    assert (fault.cause, fault.config_only) == (cause, config_only)
    assert {fault.data["key"]: fault.data["value"]} == changes


def test_setting_tensors_fill_in_what_no_config_gives(tmp_path):
    path = make_checkpoint(tmp_path / "model")
    with_quantization(lambda settings: {"bits": 4})(path)
    d.add("gptq_bits", np.array([8], np.int32))(path)
    d.add("gptq_groupsize", np.array([128], np.int32))(path)
    folder = open_folder(path)
    stated = read_config(folder).quantization
    weights = read_weights(folder, None, headers_only=False)

    assert completed(stated, weights, headers_only=False).settings == {"bits": 4, "group_size": 128}
    assert stated.settings == {"bits": 4}
    assert "gptq_bits" not in weights.tensors
