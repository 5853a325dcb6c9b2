"""The checks that need no blueprint, on remote-code models and on wrappers that are not listed."""

import damage as d
import numpy as np
import pytest
from support import LLAMA, MIXTRAL, copy_of, faults_of, make_checkpoint, read_json

UNKNOWN = d.config(model_type="novel", architectures=["Novel"], auto_map={})
MISSING = "missing-tensor"
MISMATCH = "config-tensor-mismatch"
LAYER = "model.layers.2"
EXPERTS = f"{LAYER}.block_sparse_moe.experts"
NORM = f"{LAYER}.input_layernorm.weight"
TOWER_LAYER = "vision_model.layers.2"
NO_OP = {"attention": {"no_op": True}, "ffn": {"no_op": True}}
WHOLE = {"attention": {"no_op": False}, "ffn": {"no_op": False}}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    make_checkpoint(root / "dense", LLAMA | {"num_hidden_layers": 4})
    make_checkpoint(root / "moe", MIXTRAL | {"num_hidden_layers": 4, "num_local_experts": 3, "intermediate_size": 128})
    return root


def objections(folder):
    return [(fault.rule.name, fault.tensor) for fault in faults_of(folder) if fault.rule.severity != "info"]


def edited(base, tmp_path, *edits):
    folder = copy_of(base, tmp_path / "model")
    d.together(*edits)(folder)
    return folder


@pytest.mark.parametrize(
    ("base", "edit", "rule", "tensor"),
    [
        ("dense", d.drop("model.layers.0."), MISSING, "model.layers.0"),
        ("dense", d.drop(f"{LAYER}."), MISSING, LAYER),
        ("dense", d.config(num_hidden_layers=None, n_layer=5), MISSING, "model.layers.4"),
        ("dense", d.together(d.config(num_hidden_layers=None), d.drop(f"{LAYER}.")), MISSING, LAYER),
        ("dense", d.config(num_hidden_layers=3), MISMATCH, "model.layers.3"),
        ("dense", d.drop(f"{LAYER}.mlp."), MISSING, f"{LAYER}.mlp"),
        ("dense", d.drop(f"{LAYER}.mlp.up_proj."), MISSING, f"{LAYER}.mlp.up_proj.weight"),
        ("dense", d.drop(f"{LAYER}.self_attn.v_proj."), MISSING, f"{LAYER}.self_attn.v_proj.weight"),
        ("dense", d.drop(NORM), MISSING, NORM),
        ("dense", d.replace(NORM, lambda norm: norm[1:]), MISMATCH, NORM),
        ("moe", d.drop(f"{EXPERTS}.1."), MISSING, f"{EXPERTS}.1"),
        ("moe", d.drop(f"{EXPERTS}.2."), MISSING, f"{EXPERTS}.2"),
        ("moe", d.drop(f"{EXPERTS}."), MISSING, EXPERTS),
        ("moe", d.drop(f"{EXPERTS}.0.w3."), MISSING, f"{EXPERTS}.0.w3.weight"),
    ],
)
def test_damage_to_an_unknown_model_is_reported_once(bases, tmp_path, base, edit, rule, tensor):
    found = objections(edited(bases / base, tmp_path, UNKNOWN, edit))
    assert [each for each in found if each[0] in (MISSING, MISMATCH, "layer-irregular")] == [(rule, tensor)]


def test_a_model_with_no_layers_is_reported(bases, tmp_path):
    assert (MISSING, "layers") in objections(edited(bases / "dense", tmp_path, UNKNOWN, d.drop("model.layers.")))


def test_a_wrong_hidden_size_is_reported(bases, tmp_path):
    faults = faults_of(edited(bases / "dense", tmp_path, UNKNOWN, d.config(hidden_size=128)))
    assert {fault.cause for fault in faults if fault.is_error} == {"hidden_size"}


@pytest.mark.parametrize(
    "edits",
    [
        (),
        (d.drop(f"{LAYER}."), d.config(block_configs=[WHOLE, WHOLE, NO_OP, WHOLE])),
        (
            d.drop(f"{LAYER}.self_attn."),
            d.drop(NORM),
            d.config(block_configs=[WHOLE, WHOLE, WHOLE | {"attention": {"no_op": True}}, WHOLE]),
        ),
        [d.drop(f"model.layers.{number}.self_attn.{kind}_proj.") for number in (1, 3) for kind in "kv"],
        (d.add("model.layers.0.pre_norm.weight", np.ones(256, np.float16)),),
        (d.config(num_hidden_layers=3, num_nextn_predict_layers=1),),
    ],
    ids=["whole", "an empty layer", "no attention", "shared keys and values", "an extra norm", "a draft layer"],
)
def test_layers_may_differ_by_design(bases, tmp_path, edits):
    assert objections(edited(bases / "dense", tmp_path, UNKNOWN, *edits)) == []


def wrap(folder):
    """Put the decoder inside a remote-code wrapper with a tower of three layers, as InternVL does."""
    decoder = read_json(folder / "config.json")
    outer = {"model_type": "novel_vl", "auto_map": {}, "quantization_config": decoder.pop("quantization_config")}
    d.write("config.json", outer | {"llm_config": decoder, "vision_config": {"num_hidden_layers": 3}})(folder)
    d.rename(("model.", "language_model.model."), ("lm_head", "language_model.lm_head"))(folder)
    for number in range(3):
        d.add(f"vision_model.layers.{number}.attn.qkv.weight", np.ones((24, 8), np.float16))(folder)


def test_an_unlisted_wrapper_says_what_was_not_checked(bases, tmp_path):
    (fault,) = faults_of(edited(bases / "dense", tmp_path, wrap))
    assert fault.data["checks"] == ("the tensors of the parts outside the text decoder",)


@pytest.mark.parametrize("name", ["language_model.model.norm.weight", f"language_model.{NORM}", TOWER_LAYER])
def test_an_unlisted_wrappers_decoder_and_tower_are_checked(bases, tmp_path, name):
    assert objections(edited(bases / "dense", tmp_path, wrap, d.drop(name))) == [(MISSING, name)]


def test_an_unlisted_wrappers_tokenizer_is_checked(bases, tmp_path):
    assert objections(edited(bases / "dense", tmp_path, wrap, d.tokenizer(128))) == [("tokenizer-mismatch", None)]


def test_a_decoder_that_its_wrapper_has_changed_is_not_held_to_the_blueprint(bases, tmp_path):
    assert objections(edited(bases / "dense", tmp_path, wrap, d.rename(("input_layernorm", "first_norm")))) == []
