"""The proof can fail. Every receipt is removed first, so that no checksum gives the damage away."""

import numpy as np
import pytest
from support import (
    DOWN,
    MIXTRAL,
    Q_PROJ,
    QWEN2,
    copy_of,
    dequantize,
    edit_json,
    edit_tensors,
    load,
    make_checkpoint,
    rules,
    set_config,
)

import gptqkit
from gptqkit.formats.layouts import exllama

# Between them, these sources give each layout every kind of tensor that it has.
SOURCES = {
    **dict.fromkeys(
        ("marlin", "exllama", "rocm", "gptq", "gptq-v2", "compressed-tensors", "dense"),
        {"sym": False, "act_order": True, "group_size": 64},
    ),
    **dict.fromkeys(("rocm-rdna3", "rocm-hybrid"), {"act_order": True}),
    **dict.fromkeys(("awq", "turbomind"), {"sym": False}),
}
WEIGHTS = "triton_models/weights"
COMPARED = {"weights-differ", "g-idx-invalid", "packing-mismatch", "workspace-invalid", "tensor-unaccounted"}


def pair(tmp_path, layout, config=QWEN2, **settings):
    source = make_checkpoint(tmp_path / "source", config, **(settings or SOURCES[layout]))
    assert gptqkit.convert(source, tmp_path / "out", to=layout).ok
    (tmp_path / "out" / "gptqkit.json").unlink()
    assert gptqkit.verify(source, tmp_path / "out").ok
    return source, tmp_path / "out"


def stored(folder):
    if (folder / WEIGHTS).exists():
        return {x.name: np.fromfile(x, np.uint8) for x in (folder / WEIGHTS).iterdir() if x.suffix != ".yaml"}
    return load(folder)


def store(folder, changes):
    """None removes a tensor."""
    if (folder / WEIGHTS).exists():
        for name, values in changes.items():
            (folder / WEIGHTS / name).unlink() if values is None else values.tofile(folder / WEIGHTS / name)
        return
    with edit_tensors(folder) as tensors:
        for name, values in changes.items():
            tensors.pop(name) if values is None else tensors.update({name: values})


def one_of_each_kind(tensors):
    def kind(name):
        return name.rpartition(".")[2], "expert" in name, name.endswith("weight") and tensors[name].ndim

    return {kind(name): name for name in sorted(tensors)}.values()


@pytest.mark.parametrize("config", [QWEN2, MIXTRAL], ids=["dense", "experts"])
@pytest.mark.parametrize("layout", SOURCES)
def test_one_flipped_bit_in_any_kind_of_tensor(tmp_path, layout, config):
    source, out = pair(tmp_path, layout, config)
    tensors = stored(out)
    for name in one_of_each_kind(tensors):
        damaged = tensors[name].copy()
        damaged.reshape(-1).view(np.uint8)[damaged.nbytes // 16 * 8] ^= 1
        store(out, {name: damaged})
        assert rules(gptqkit.verify(source, out), "error") & COMPARED, name
        store(out, {name: tensors[name]})


@pytest.mark.parametrize("layout", SOURCES)
def test_dropped_tensor_of_any_kind(tmp_path, layout):
    source, out = pair(tmp_path, layout)
    tensors = stored(out)
    for name in one_of_each_kind(tensors):
        store(out, {name: None})
        assert not gptqkit.verify(source, out).ok, name
        store(out, {name: tensors[name]})


@pytest.mark.parametrize("layout", SOURCES)
def test_extra_tensor(tmp_path, layout):
    source, out = pair(tmp_path, layout)
    store(out, {"model.extra.weight": np.ones(4, np.float16)})
    assert rules(gptqkit.verify(source, out), "error") & {"tensor-unaccounted", "workspace-invalid"}


@pytest.mark.parametrize("layout", SOURCES)
def test_swapped_experts(tmp_path, layout):
    source, out = pair(tmp_path, layout, MIXTRAL)
    tensors = stored(out)
    other = {name: name.replace("experts.0.", "experts.2.") for name in tensors if "experts.0." in name}
    store(out, {a: tensors[b] for x, y in other.items() for a, b in ((x, y), (y, x))})
    report = gptqkit.verify(source, out)
    assert rules(report, "error") == {"weights-differ"}
    assert {mismatch.module.split(".")[-2] for mismatch in report.proof.mismatches} == {"0", "2"}


@pytest.mark.parametrize("layout", SOURCES)
def test_changed_setting(tmp_path, layout):
    source, out = pair(tmp_path, layout)
    changes = {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": True, "num_attention_heads": 2}
    for key, value in changes.items():
        changed = copy_of(out, tmp_path / key)
        set_config(changed, **{key: value})
        assert rules(gptqkit.verify(source, changed), "error") & {"setting-differs", "shard-corrupt"}, key


def test_changed_setting_in_the_workspaces_own_config(tmp_path):
    source, out = pair(tmp_path, "turbomind")
    path = out / WEIGHTS / "config.yaml"
    path.write_text(path.read_text().replace("rope_theta: 10000.0", "rope_theta: 500000.0"))
    assert rules(gptqkit.verify(source, out), "error") == {"workspace-invalid"}


def test_settings_in_another_spelling_are_the_same(tmp_path):
    source, out = pair(tmp_path, "gptq")
    with edit_json(out / "config.json") as config:
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
        config |= {"head_dim": 64, "use_cache": False, "transformers_version": "5.0.0"}
    assert gptqkit.verify(source, out).findings == ()


def test_setting_on_one_side_only_is_a_warning(tmp_path):
    source, out = pair(tmp_path, "gptq")
    set_config(out, novel_switch=3)
    report = gptqkit.verify(source, out)
    assert (report.ok, rules(report)) == (True, {"setting-one-sided"})


def test_mismatch_gives_module_place_values_and_count(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    other = copy_of(source, tmp_path / "other")
    with edit_tensors(other) as tensors:
        tensors[f"{Q_PROJ}.qweight"][2, 7] ^= 0x110
    (mismatch,) = gptqkit.verify(source, other).proof.mismatches
    left, right = (dequantize(load(side), Q_PROJ)[17, 7] for side in (source, other))
    assert (mismatch.module, mismatch.index, mismatch.count) == (Q_PROJ, (17, 7), 2)
    assert (mismatch.left, mismatch.right) == (left, right)


def test_pass_counts_what_it_compared(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    proof = gptqkit.convert(source, tmp_path / "out", to="marlin").proof
    assert (proof.modules, proof.weights, proof.tensors) == (14, 2 * 256 * (2 * 256 + 2 * 128 + 3 * 512), 7)


def test_equality_is_of_products_not_of_bytes(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    other = copy_of(source, tmp_path / "other")
    for folder, sign in ((source, 1), (other, -2)):
        with edit_tensors(folder) as tensors:
            tensors[f"{DOWN}.qweight"][:16, 0] = np.uint32(0x88888888).view(np.int32)
            tensors[f"{DOWN}.scales"][0, 0] *= sign
    assert gptqkit.verify(source, other).proof.verdict == "equal"


def test_tile_padding_is_checked(tmp_path):
    source, out = pair(tmp_path, "marlin", QWEN2 | {"intermediate_size": 96}, group_size=32)
    with edit_tensors(out) as tensors:
        tensors[f"{DOWN}.marlin_scales"][-1, 0] = 1
    assert "padding-not-zero" in rules(gptqkit.verify(source, out), "error")


def test_convert_proves_the_files_and_publishes_nothing_from_a_wrong_packer(tmp_path, monkeypatch):
    monkeypatch.setattr(exllama, "shuffle", lambda codes, bits: codes)
    report = gptqkit.convert(make_checkpoint(tmp_path / "source"), tmp_path / "out", to="exllama")
    assert (report.ok, rules(report, "error")) == (False, {"weights-differ"})
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_overflow_in_a_cast_is_refused(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    with edit_tensors(source) as tensors:
        tensors["model.norm.weight"] = np.full(256, 1e6, np.float32)
    assert rules(gptqkit.convert(source, tmp_path / "out", to="turbomind"), "error") == {"cast-overflow"}
