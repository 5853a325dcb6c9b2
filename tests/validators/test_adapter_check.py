"""`validate --adapter`, and an adapter's folder where a model's belongs."""

import json

import numpy as np
import pytest
from family_cases.tiny import every_case
from lora import CONFIG, PREFIX, WEIGHTS, adapter_for, make_adapter
from mock_hub import running_hub
from support import DOWN, LLAMA, MIXTRAL, Q_PROJ, copy_of, edit_json, edit_tensors, load, make_checkpoint, rules

import gptqkit
from gptqkit.formats.faults import CannotRunError

SMALL = LLAMA | {"hidden_size": 128, "intermediate_size": 256}
FOLD = {"engine": "vllm@0.35", "dry_load": False, "act_order": "dense"}
A = f"{PREFIX}{DOWN}.lora_A.weight"
B = f"{PREFIX}{DOWN}.lora_B.weight"
EMBEDDING = "model.embed_tokens"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("source") / "model", SMALL | {"vocab_size": 96}, act_order=True)


@pytest.fixture(scope="module")
def adapter(model):
    return adapter_for(model, model.with_name("lora"))


@pytest.fixture(scope="module")
def folded(model, adapter):
    out = model.with_name("folded")
    assert gptqkit.convert(model, out, adapter=adapter, **FOLD).ok
    return out


def found(model, adapter, **options):
    """The rules of the errors and warnings."""
    report = gptqkit.validate(model, adapter=adapter, **options)
    return rules(report, "error") | rules(report, "warning")


SOUND = {
    "plain": {},
    "float32": {"dtype": np.float32},
    "rsLoRA": {"use_rslora": True},
    "DoRA": {"use_dora": True},
    "a bias on B": {"lora_bias": True},
    "ranks by pattern": {"r": 16, "rank_pattern": {".*_proj": 4}},
    "settings that are off": {"loftq_config": {}, "use_qalora": False, "qalora_group_size": 16, "novel": None},
    "an embedding": {
        "extra": {
            f"{EMBEDDING}.lora_embedding_A": np.ones((4, 96)),
            f"{EMBEDDING}.lora_embedding_B": np.ones((128, 4)),
            f"{EMBEDDING}.base_layer.weight": np.ones((96, 128)),
        }
    },
    "saved modules": {
        "modules_to_save": ["lm_head", "norm"],
        "extra": {"lm_head.weight": np.ones((96, 128)), "model.norm.weight": np.ones(128)},
    },
}
FAULTY = {
    "another rank": ({"r": 8}, "adapter-invalid"),
    "a rank of zero": ({"r": 0}, "adapter-invalid"),
    "a pattern that is no mapping": ({"alpha_pattern": [1]}, "adapter-invalid"),
    "a broken pattern": ({"rank_pattern": {"(": 4}}, "config-invalid"),
    "magnitudes without DoRA": ({"extra": {f"{DOWN}.lora_magnitude_vector": np.ones(128)}}, "adapter-invalid"),
    "a larger vocabulary": ({"extra": {"lm_head.weight": np.ones((100, 128))}}, "adapter-mismatch"),
    "an unknown tensor": ({"extra": {f"{Q_PROJ}.lora_E": np.ones(4)}}, "adapter-unchecked"),
    "an unknown setting": ({"novel": 1}, "adapter-unchecked"),
    "PiSSA": ({"init_lora_weights": "pissa"}, "adapter-unchecked"),
    "IA3": ({"peft_type": "IA3"}, "adapter-unchecked"),
    "a classifier": ({"task_type": "SEQ_CLS", "extra": {"score.weight": np.ones((2, 128))}}, "adapter-unchecked"),
}
DAMAGE = {
    "NaN": (lambda tensors: tensors[B].fill(np.nan), "adapter-invalid"),
    "B missing": (lambda tensors: tensors.pop(B), "adapter-invalid"),
    "ranks differ": (lambda tensors: tensors.update({B: tensors[B][:, :2]}), "adapter-invalid"),
    "integers": (lambda tensors: tensors.update({B: tensors[B].astype(np.int8)}), "adapter-invalid"),
    "no tensors": (lambda tensors: tensors.clear(), "adapter-invalid"),
    "other inputs": (lambda tensors: tensors.update({A: tensors[A][:, :128]}), "adapter-mismatch"),
    "other outputs": (lambda tensors: tensors.update({B: tensors[B][:64]}), "adapter-mismatch"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_adapter_passes(model, tmp_path, name):
    assert found(model, adapter_for(model, tmp_path / "lora", **SOUND[name])) == set()


@pytest.mark.parametrize("name", FAULTY)
def test_what_is_wrong_or_unknown_is_named(model, tmp_path, name):
    options, rule = FAULTY[name]
    assert found(model, adapter_for(model, tmp_path / "lora", **options)) == {rule}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_found(model, adapter, tmp_path, name):
    edit, rule = DAMAGE[name]
    damaged = copy_of(adapter, tmp_path / "lora")
    with edit_tensors(damaged) as tensors:
        edit(tensors)
    assert found(model, damaged) == {rule}


@pytest.mark.parametrize("module", ["model.layers.2.mlp.down_proj", "layers.0.mlp.down_proj", f"model.{DOWN}"])
def test_a_module_that_an_engine_would_skip_is_an_error(model, tmp_path, module):
    assert found(model, make_adapter(tmp_path / "lora", {module: (256, 128)})) == {"adapter-mismatch"}


@pytest.mark.parametrize("family", ["gpt_neox", "llava", "qwen2_vl", "llama4"])
def test_modules_are_found_under_the_names_that_transformers_gives_them(tmp_path, family):
    from tiny_models import dense_folder, loaded_model

    folder = dense_folder(next(case for case in every_case() if case.id == family))
    linears = [
        (name, module) for name, module in loaded_model(folder).named_modules() if hasattr(module, "in_features")
    ]
    adapter = make_adapter(tmp_path / "lora", {name: (each.in_features, each.out_features) for name, each in linears})
    assert not [rule for rule in rules(gptqkit.validate(folder, adapter=adapter)) if rule.startswith("adapter")]


def test_what_is_no_adapter_is_refused(model, adapter, tmp_path):
    assert found(model, model) == {"adapter-invalid"}
    cut = copy_of(adapter, tmp_path / "cut")
    (cut / WEIGHTS).write_bytes((adapter / WEIGHTS).read_bytes()[:-9])
    assert found(model, cut) == {"shard-corrupt"}
    with pytest.raises(CannotRunError):
        gptqkit.validate(model, adapter=tmp_path / "absent")


def test_a_pickled_adapter_is_read_and_carried_as_safetensors(model, adapter, folded, tmp_path):
    import torch

    pickled = copy_of(adapter, tmp_path / "lora")
    torch.save(
        {name: torch.from_numpy(values) for name, values in load(adapter).items()}, pickled / "adapter_model.bin"
    )
    (pickled / WEIGHTS).unlink()
    assert gptqkit.convert(model, tmp_path / "out", adapter=pickled, **FOLD).ok
    assert np.array_equal(load(tmp_path / "out" / "adapter")[A], load(folded / "adapter")[A])


def test_an_adapter_may_be_on_the_hub(adapter, folded, tmp_path):
    with running_hub(tmp_path / "cache") as hub:
        hub.repos["org/lora"] = {path.name: path.read_bytes() for path in adapter.iterdir()}
        code, report = hub.run("validate", folded, "--adapter", "org/lora", "--headers-only")
    assert (code, report["findings"][0]["rule"]) == (1, "adapter-stale")


def test_stacked_experts_are_checked(tmp_path):
    model = make_checkpoint(tmp_path / "model", MIXTRAL | {"intermediate_size": 488})
    block = "model.layers.0.mlp.experts"
    stacks = make_adapter(tmp_path / "lora", {f"{block}.base_layer": (256, 976), block: (488, 256)}, rank=12, r=4)
    assert found(model, stacks) == set()
    assert found(model, make_adapter(tmp_path / "other", {block: (384, 256)}, rank=12, r=4)) == {"adapter-mismatch"}
    assert gptqkit.convert(model, tmp_path / "out", **FOLD).ok
    assert "adapter-stale" in found(tmp_path / "out", stacks)


def test_vllm_s_limits_count_only_for_vllm(model, tmp_path):
    dora = adapter_for(model, tmp_path / "lora", use_dora=True)
    assert found(model, dora, engine="vllm@0.29", dry_load=False) == {"adapter-unserved"}
    assert "adapter-unserved" not in found(model, dora, engine="transformers@5.25")


# Against the receipt


def test_each_adapter_fits_its_own_model_only(model, adapter, folded):
    assert found(folded, folded / "adapter") == set()
    assert gptqkit.validate(model, adapter=adapter).checkpoints[0].adapter == str(adapter)
    assert found(folded, adapter) == {"adapter-stale"}
    assert found(model, folded / "adapter") == {"adapter-stale"}


def test_an_adapter_carried_into_another_order_does_not_fit(folded, tmp_path):
    other = make_checkpoint(tmp_path / "model", SMALL | {"vocab_size": 96}, act_order=True, seed=1)
    assert gptqkit.convert(other, tmp_path / "out", **FOLD).ok
    assert found(tmp_path / "out", folded / "adapter") == {"adapter-stale"}


def test_an_adapter_of_attention_alone_fits_both(model, folded, tmp_path):
    assert found(folded, adapter_for(model, tmp_path / "lora", only="self_attn")) == set()


@pytest.mark.parametrize(
    ("only", "fits"), [("0.mlp.up", False), ("0.mlp.down", False), ("0.mlp.gate", True), ("1.mlp", True)]
)
def test_a_rescale_concerns_only_the_modules_that_it_changed(model, tmp_path, only, fits):
    (tmp_path / "probe.json").write_text(json.dumps({"rescale": [{"module": DOWN, "group": 0, "exponent": 1}]}))
    assert gptqkit.convert(model, tmp_path / "out", to="gptq", rescale_from=tmp_path / "probe.json").ok
    assert gptqkit.validate(tmp_path / "out", adapter=adapter_for(model, tmp_path / "lora", only=only)).ok == fits


@pytest.mark.parametrize("older_receipt", [False, True])
def test_a_plain_repack_hands_the_history_on(adapter, folded, tmp_path, older_receipt):
    first = copy_of(folded, tmp_path / "first")
    if older_receipt:
        with edit_json(first / "gptqkit.json") as receipt:
            del receipt["channels"], receipt["adapter"]
    second = tmp_path / "second"
    assert "channels-moved" not in rules(gptqkit.convert(first, second, to="dense"))
    assert found(first, adapter) == found(second, adapter) == {"adapter-stale"}
    assert "adapter-misfit" not in rules(gptqkit.verify(first, second))
    if not older_receipt:
        assert found(second, second / "adapter") == set()


def test_a_malformed_history_is_no_pass(adapter, folded, tmp_path):
    edited = copy_of(folded, tmp_path / "edited")
    with edit_json(edited / "gptqkit.json") as receipt:
        receipt["channels"] = [{"kind": "shuffle"}]
    assert found(edited, adapter) == {"receipt-mismatch"}


def test_an_adapter_that_names_the_output_as_its_base_is_only_doubted(model, folded, tmp_path):
    trained_after = adapter_for(model, tmp_path / "lora", base_model_name_or_path=str(folded))
    assert found(folded, trained_after) == {"adapter-unchecked"}
    in_the_place_of_its_source = copy_of(folded, tmp_path / model.name)
    with edit_json(trained_after / CONFIG) as config:
        config["base_model_name_or_path"] = str(in_the_place_of_its_source)
    assert found(in_the_place_of_its_source, trained_after) == {"adapter-stale"}


# As the source

COMMANDS = {
    "validate": gptqkit.validate,
    "its weights file": lambda source: gptqkit.validate(source / WEIGHTS),
    "inspect": gptqkit.inspect,
    "convert": lambda source: gptqkit.convert(source, "out", to="gptq"),
    "verify": lambda source: gptqkit.verify(source, source),
    "probe": gptqkit.probe,
    "upload": lambda source: gptqkit.upload(source, "org/model", dry_run=True),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_an_adapter_given_as_the_source_is_called_one(adapter, name):
    assert rules(COMMANDS[name](adapter), "error") == {"adapter-as-source"}


def test_a_model_with_an_adapter_beside_it_is_a_model(model, adapter, tmp_path):
    both = copy_of(model, tmp_path / "both")
    for name in (CONFIG, WEIGHTS):
        (both / name).write_bytes((adapter / name).read_bytes())
    assert found(both, both) == set()
