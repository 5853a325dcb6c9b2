"""`convert --adapter`, judged by what an adapted MLP computes in plain NumPy."""

import json
import shlex

import damage
import numpy as np
import pytest
from lora import CONFIG, PREFIX, WEIGHTS, adapted_module, adapter_for, make_adapter, mlp_outputs, packed_sizes
from rewrite_cases import GATE, GATE_UP, MOE, UP, only_downs_shuffled, split_gate_up
from support import BFLOAT16, DOWN, LLAMA, MIXTRAL, PHI3, copy_of, kinds, load, make_checkpoint, read_json, rules, save
from test_absorb import BY_CHANNEL, BY_GROUP, SIZES, gptq, with_scales  # noqa: F401 (a fixture)
from test_absorb import DOWN as NEOX_DOWN
from test_absorb import LAYER as NEOX_LAYER

import gptqkit
from gptqkit.converter.adapters import carry, tensors
from gptqkit.converter.rewrites.moves import Rearrangement, Scaling
from gptqkit.formats.containers.tensor_file import TensorFile
from gptqkit.formats.faults import CannotRunError

VLLM = {"engine": "vllm@0.35", "dry_load": False}
SMALL = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256}
EXPERT = f"{MOE}.experts.1"


def shuffled(path, config=LLAMA, **sizes):
    source = make_checkpoint(path, config | SMALL | sizes)
    only_downs_shuffled(source)
    return source


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A conversion for vLLM folds it."""
    return shuffled(tmp_path_factory.mktemp("source") / "model", mlp_bias=True)


def rescaling(tmp_path, down=DOWN):
    entries = [{"module": down, "group": 0, "exponent": 2}, {"module": down, "group": 1, "exponent": -1}]
    (tmp_path / "probe.json").write_text(json.dumps({"rescale": entries}))
    return {"rescale_from": tmp_path / "probe.json"}


def carried(source, out, adapter, **request):
    report = gptqkit.convert(source, out, adapter=adapter, **(request or VLLM))
    assert report.ok, report.findings
    assert gptqkit.validate(out, adapter=out / "adapter").ok
    return report


def assert_same_mlp(source, adapter, out, feeders=(GATE, UP), down=DOWN):
    expected = mlp_outputs(source, adapter, feeders, down)
    np.testing.assert_allclose(mlp_outputs(out, out / "adapter", feeders, down), expected, rtol=1e-9, atol=1e-9)
    return expected


MLPS = {
    "apart": (LLAMA | {"mlp_bias": True}, (GATE, UP), DOWN),
    "fused": (PHI3, (GATE_UP,), DOWN),
    "expert": (MIXTRAL, (f"{EXPERT}.w1", f"{EXPERT}.w3"), f"{EXPERT}.w2"),
}


@pytest.mark.parametrize("name", MLPS)
def test_an_adapter_follows_a_rescale_and_a_fold_together(tmp_path, name):
    config, feeders, down = MLPS[name]
    source = shuffled(tmp_path / "model", config, intermediate_size=384)
    adapter = adapter_for(source, tmp_path / "lora", lora_bias=True)
    out = tmp_path / "out"
    report = carried(source, out, adapter, **VLLM, **rescaling(tmp_path, down))
    assert kinds(report) >= {"rescale", "fold"}
    expected = assert_same_mlp(source, adapter, out, feeders, down)
    assert not np.allclose(mlp_outputs(out, adapter, feeders, down), expected, atol=0.1)
    assert report.adapter.proof.verdict == "equal"


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"dtype": BFLOAT16}], ids=["LoRA", "DoRA", "bfloat16"])
@pytest.mark.parametrize("name", MLPS)
def test_an_adapter_follows_a_padding(tmp_path, name, settings):
    config, feeders, down = MLPS[name]
    source = make_checkpoint(tmp_path / "model", config | SMALL | {"intermediate_size": 232})
    adapter = adapter_for(source, tmp_path / "lora", **settings)
    report = carried(source, tmp_path / "out", adapter)
    assert "pad" in kinds(report)
    assert_same_mlp(source, adapter, tmp_path / "out", feeders, down)
    assert "adapter-stale" in rules(gptqkit.validate(tmp_path / "out", adapter=adapter), "error")


def test_modules_and_biases_that_are_saved_whole_follow_too(source, tmp_path):
    random = np.random.default_rng(0)
    extra = {
        f"{GATE}.weight": random.normal(0, 0.05, (256, 128)),
        f"{DOWN}.weight": random.normal(0, 0.05, (128, 256)),
        f"{UP}.base_layer.bias": random.normal(size=256),
    }
    adapter = adapter_for(source, tmp_path / "lora", only="up_proj", extra=extra, modules_to_save=["gate_proj"])
    report = carried(source, tmp_path / "out", adapter, **VLLM, **rescaling(tmp_path))
    assert_same_mlp(source, adapter, tmp_path / "out")
    assert "adapter-unserved" in rules(report, "warning")


@pytest.mark.parametrize(
    ("scales", "layout", "verdict"), [(BY_GROUP, "gptq", "equal"), (BY_CHANNEL, "dense", "equal after one rounding")]
)
def test_an_adapter_follows_absorbed_activation_scales(gptq, tmp_path, scales, layout, verdict):  # noqa: F811
    source = with_scales(gptq, "awq", scales)
    adapter = make_adapter(tmp_path / "lora", {f"{NEOX_LAYER}.{name}": size for name, size in SIZES.items()})
    out = tmp_path / "out"
    report = carried(source, out, adapter, to=layout, dtype="float32" if layout == "dense" else None)
    assert (report.adapter.changed, report.adapter.proof.verdict) == (1, verdict)
    activations = np.random.default_rng(0).normal(size=(3, 256))
    expected = adapted_module(gptq, adapter)(NEOX_DOWN, activations / scales.astype(float))
    np.testing.assert_allclose(adapted_module(out, out / "adapter")(NEOX_DOWN, activations), expected, atol=1e-5)
    assert rules(gptqkit.validate(out, adapter=adapter), "error") == {"adapter-stale"}


def test_an_adapter_follows_the_renaming_of_experts(tmp_path):
    source = shuffled(tmp_path / "model", MIXTRAL)
    standard = copy_of(source, tmp_path / "standard")
    damage.GPTQMODEL_NAMES(source)
    adapter = adapter_for(source, tmp_path / "lora", alpha_pattern={"experts.1.down_proj": 3})
    out = tmp_path / "out"
    assert carried(source, out, adapter).adapter.renamed == 9
    config = read_json(out / "adapter" / CONFIG)
    assert set(config["target_modules"]) == packed_sizes(standard).keys()
    assert [key.replace("\\", "") for key in config["alpha_pattern"]] == [f"{EXPERT}.w2"]
    old = "model.layers.0.mlp.experts.0"
    expected = mlp_outputs(source, adapter, (f"{old}.gate_proj", f"{old}.up_proj"), f"{old}.down_proj")
    new = f"{MOE}.experts.0"
    np.testing.assert_allclose(mlp_outputs(out, out / "adapter", (f"{new}.w1", f"{new}.w3"), f"{new}.w2"), expected)


def stacked_adapter(path, width, turned=False):
    """As PEFT saves one for stacked experts. Its older releases give A the outputs, and B the inputs."""
    block = "model.layers.0.mlp.experts"
    sizes = {f"{block}.base_layer": (128, 2 * width), block: (width, 128)}
    return make_adapter(path, {name: size[::-1] if turned else size for name, size in sizes.items()}, rank=12, r=4)


def as_one_expert(adapter, path, turned):
    """The adapter of EXPERT alone, cut out of the stacks."""
    stacks = load(adapter / WEIGHTS)
    own = {}
    for stack, modules in (("experts.base_layer", ("w1", "w3")), ("experts", ("w2",))):
        a = stacks[f"{PREFIX}model.layers.0.mlp.{stack}.lora_A.weight"].reshape(3, 4, -1)[1]
        b = stacks[f"{PREFIX}model.layers.0.mlp.{stack}.lora_B.weight"].reshape(-1, 4, 3)[:, :, 1]
        a, b = (b.T, a.T) if turned else (a, b)
        for module, rows in zip(modules, np.split(b, len(modules)), strict=True):
            own |= {f"{EXPERT}.{module}.lora_A.weight": a, f"{EXPERT}.{module}.lora_B.weight": rows}
    return make_adapter(path, {}, extra=own, dtype=np.float32)


@pytest.mark.parametrize(("turned", "shuffle"), [(False, True), (True, True), (False, False)])
def test_each_of_the_stacked_experts_follows_its_own_moves(tmp_path, turned, shuffle):
    _, feeders, down = MLPS["expert"]
    width = 256 if shuffle else 232
    source = make_checkpoint(tmp_path / "model", MIXTRAL | SMALL | {"intermediate_size": width})
    if shuffle:
        only_downs_shuffled(source)
    adapter, out = stacked_adapter(tmp_path / "lora", width, turned), tmp_path / "out"
    assert carried(source, out, adapter, **VLLM, **rescaling(tmp_path, down)).adapter.changed == 2
    expected = mlp_outputs(source, as_one_expert(adapter, tmp_path / "before", turned), feeders, down)
    found = mlp_outputs(out, as_one_expert(out / "adapter", tmp_path / "after", turned), feeders, down)
    np.testing.assert_allclose(found, expected)


def test_stacked_experts_in_another_order_stop_the_conversion(tmp_path, monkeypatch):
    source = shuffled(tmp_path / "model", MIXTRAL)
    follow = carry.followed_stack
    monkeypatch.setattr(carry, "followed_stack", lambda entry, site, moves: follow(entry, site, moves[::-1]))
    report = gptqkit.convert(source, tmp_path / "out", adapter=stacked_adapter(tmp_path / "lora", 256), **VLLM)
    assert rules(report, "error") == {"adapter-differs"}


def test_square_stacks_are_never_guessed_at(tmp_path):
    source = shuffled(tmp_path / "model", MIXTRAL, hidden_size=256)
    adapter = make_adapter(tmp_path / "lora", {"model.layers.0.mlp.experts": (256, 256)}, rank=12, r=4)
    assert rules(gptqkit.convert(source, tmp_path / "out", adapter=adapter, **VLLM), "error") == {"adapter-uncarried"}


def test_a_fused_adapter_fits_a_checkpoint_that_keeps_gate_and_up_apart(tmp_path):
    fused = shuffled(tmp_path / "fused", PHI3)
    adapter = adapter_for(fused, tmp_path / "lora")
    source = copy_of(fused, tmp_path / "model")
    damage.tensors(split_gate_up)(source)
    assert kinds(carried(source, tmp_path / "out", adapter)) >= {"fold", "rename"}
    assert_same_mlp(fused, adapter, tmp_path / "out", (GATE_UP,))


def test_a_carried_adapter_is_carried_on_through_a_second_conversion(source, tmp_path):
    adapter = adapter_for(source, tmp_path / "lora")
    first, second = tmp_path / "first", tmp_path / "second"
    carried(source, first, adapter)
    report = carried(first, second, first / "adapter", to="gptq", **rescaling(tmp_path))
    assert rules(report) == {"channels-moved"}
    assert_same_mlp(source, adapter, second)
    assert gptqkit.verify(first, second, strict=True).proof.verdict == "equal"
    assert rules(gptqkit.validate(second, adapter=first / "adapter"), "error") == {"adapter-stale"}
    assert rules(gptqkit.convert(first, tmp_path / "third", to="gptq", adapter=adapter), "error") == {"adapter-stale"}


def test_the_output_with_its_adapter_suits_every_other_command(source, tmp_path):
    source = copy_of(source, tmp_path / "model")
    damage.ready_to_publish(source)
    adapter = adapter_for(source, tmp_path / "lora", base_model_name_or_path="org/base")
    out = tmp_path / "out"
    carried(source, out, adapter)
    report = carried(source, out, adapter, overwrite=True, **VLLM)
    receipt = read_json(out / "gptqkit.json")
    assert receipt["adapter"]["compared"] == report.to_json()["adapter"]["proof"]
    assert {f"adapter/{CONFIG}", f"adapter/{WEIGHTS}"} <= receipt["files"].keys()
    assert read_json(out / "adapter" / CONFIG)["base_model_name_or_path"] == "out"
    assert gptqkit.validate(out, strict=True).ok
    assert gptqkit.verify(source, out, strict=True).proof.verdict == "equal"
    uploaded = gptqkit.upload(out, "org/model", strict=True, dry_run=True)
    assert uploaded.ok, uploaded.findings
    assert f"adapter/{WEIGHTS}" in {file.name for file in uploaded.files}

    weights = out / "adapter" / WEIGHTS
    weights.write_bytes(weights.read_bytes()[:-1] + b"\1")
    assert "receipt-mismatch" in rules(gptqkit.verify(source, out), "error")


@pytest.mark.parametrize(("rank", "flags"), [(16, []), (24, ["--max-lora-rank", "32"])])
def test_a_dry_run_gives_the_command_and_the_size(source, tmp_path, rank, flags):
    adapter = adapter_for(source, tmp_path / "my lora", rank=rank)
    out = tmp_path / "the out"
    planned = gptqkit.convert(source, out, adapter=adapter, dry_run=True, **VLLM)
    serve = ["vllm", "serve", str(out), "--enable-lora", "--lora-modules", f"my-lora={out}/adapter"]
    assert shlex.split(planned.command) == serve + flags
    assert planned.adapter.proof is None
    assert not out.exists()
    assert carried(source, out, adapter).output_bytes == planned.output_bytes


def test_the_adapter_is_never_in_the_way_of_the_output(source, tmp_path):
    out = tmp_path / "out"
    carried(source, out, adapter_for(source, tmp_path / "lora"))
    for adapter, destination in ((out / "adapter", out), (tmp_path / "lora", tmp_path / "lora" / "out")):
        with pytest.raises(CannotRunError):
            gptqkit.convert(source, destination, adapter=adapter, overwrite=True, **VLLM)


UNCARRIED = {
    "DoRA through a rescale": {"use_dora": True},
    "an unknown tensor": {"extra": {f"{DOWN}.lora_E": np.ones(4)}},
    "an unknown setting": {"novel_switch": True},
    "another method": {"peft_type": "IA3"},
}


@pytest.mark.parametrize("name", UNCARRIED)
def test_what_cannot_follow_is_refused(source, tmp_path, name):
    adapter = adapter_for(source, tmp_path / "lora", **UNCARRIED[name])
    report = gptqkit.convert(source, tmp_path / "out", adapter=adapter, **VLLM, **rescaling(tmp_path))
    assert rules(report, "error") == {"adapter-uncarried"}
    assert not (tmp_path / "out").exists()
    assert carried(source, tmp_path / "out", adapter, to="gptq").adapter.changed == 0


def test_an_adapter_that_does_not_fit_the_source_is_refused_whatever_is_ignored(source, tmp_path):
    adapter = make_adapter(tmp_path / "lora", {DOWN: (512, 128)})
    report = gptqkit.convert(source, tmp_path / "out", adapter=adapter, ignore=["adapter-mismatch"], **VLLM)
    assert rules(report, "error") == {"adapter-mismatch"}


def backwards(move):
    if isinstance(move, Scaling):
        return move
    return Rearrangement(move.kind, move.down, move.width, lambda: np.argsort(move.channels()))


def inverted(move):
    return move._replace(factors=1 / move.factors) if isinstance(move, Scaling) else move


def with_moves(change):
    return carry, "moves_of", lambda site, moves: [change(move) for move in tensors.moves_of(site, moves)]


def skipping(ending):
    def followed(entry, *rest):
        return entry.tensor if entry.name.endswith(ending) else tensors.followed(entry, *rest)

    return carry, "followed", followed


def writing(change):
    return carry, "TensorFile", lambda name, held, metadata: TensorFile(name, change(held), metadata)


def with_k_and_v_swapped(held):
    k, v = (f"{PREFIX}model.layers.0.self_attn.{name}_proj.lora_B.weight" for name in "kv")
    return held | {k: held[v], v: held[k]}


MISTAKES = {
    "the inverse order": with_moves(backwards),
    "the inverse factors": with_moves(inverted),
    "gate left alone": skipping("gate_proj.lora_B.weight"),
    "down left alone": skipping("down_proj.lora_A.weight"),
    "a bias left alone": skipping("up_proj.lora_B.bias"),
    "gate rescaled too": (carry, "moves_of", lambda site, moves: list(moves)),
    "a tensor dropped": writing(lambda held: dict(list(held.items())[1:])),
    "two tensors swapped": writing(with_k_and_v_swapped),
    "another alpha": (carry, "renamed_settings", lambda adapter, _: adapter.settings.stated | {"alpha_pattern": {}}),
    "rsLoRA lost": (carry, "renamed_settings", lambda adapter, _: adapter.settings.stated | {"use_rslora": False}),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_planted_mistake_stops_the_conversion(source, tmp_path, monkeypatch, name):
    adapter = adapter_for(source, tmp_path / "lora", lora_bias=True, use_rslora=True, alpha_pattern={"q_proj": 3})
    monkeypatch.setattr(*MISTAKES[name])
    report = gptqkit.convert(source, tmp_path / "out", adapter=adapter, **VLLM, **rescaling(tmp_path))
    assert rules(report, "error") == {"adapter-differs"}
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("use_dora", [False, True])
def test_padding_that_is_not_silent_stops_the_conversion(tmp_path, monkeypatch, use_dora):
    source = make_checkpoint(tmp_path / "model", LLAMA | SMALL | {"intermediate_size": 232})
    adapter = adapter_for(source, tmp_path / "lora", use_dora=use_dora)
    monkeypatch.setattr(carry, "followed", lambda *given: tensors.followed(*given[:3], not use_dora))
    assert rules(gptqkit.convert(source, tmp_path / "out", adapter=adapter, **VLLM), "error") == {"adapter-differs"}


def test_verify_holds_a_carried_adapter_to_the_one_in_the_source(source, tmp_path):
    source = copy_of(source, tmp_path / "model")
    adapter = adapter_for(source, source / "adapter")
    assert rules(carried(source, tmp_path / "out", adapter), "warning") == {"channels-moved"}
    assert gptqkit.verify(source, tmp_path / "out", strict=True).proof.verdict == "equal"
    changed = load(adapter)
    changed[f"{PREFIX}{UP}.lora_B.weight"][0] += 1
    save(changed, adapter / WEIGHTS)
    assert rules(gptqkit.verify(source, tmp_path / "out"), "error") == {"adapter-differs"}
