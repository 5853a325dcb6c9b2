"""`validate --baseline`: what counts as a loss, as a mere change, and as no change at all."""

import json

import damage as d
import numpy as np
import pytest
from command_line import run_line
from support import DOWN, LLAMA, Q_PROJ, copy_of, edit_json, make_checkpoint, rules

import gptqkit

TEMPLATE = "{% for message in messages %}\n{{ message.content }}{% endfor %}"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION = "generation_config.json"
JINJA = "chat_template.jinja"
PROCESSOR = "preprocessor_config.json"
VLLM = "vllm@0.35"
ONE_LAYER = LLAMA | {"num_hidden_layers": 1}


def stated(name, **changes):
    """Change a JSON file's settings. None removes one."""

    def edit(folder):
        with edit_json(folder / name) as content:
            content.update(changes)
            for key in [key for key, value in changes.items() if value is None]:
                del content[key]

    return edit


def tokens(added, vocabulary=None):
    entries = [{"id": number, "content": text, "special": True, "lstrip": False} for text, number in added.items()]
    return d.write("tokenizer.json", {"model": {"vocab": vocabulary or {"a": 0, "z": 1}}, "added_tokens": entries})


with_side_files = d.together(
    tokens({"</s>": 2, "<end>": 7}),
    d.write(TOKENIZER_CONFIG, {"chat_template": TEMPLATE, "eos_token": "</s>", "model_max_length": 2048}),
    d.write(GENERATION, {"eos_token_id": [2, 7], "do_sample": True, "temperature": 0.6}),
    d.write(PROCESSOR, {"size": 224}),
    d.write("README.md", d.CARD),
    d.write("LICENSE", b"Use it."),
    d.write("quantize.log", b"done"),
)


def release(path, config=ONE_LAYER, **settings):
    folder = make_checkpoint(path, config, **settings)
    with_side_files(folder)
    return folder


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return release(tmp_path_factory.mktemp("releases") / "old")


@pytest.fixture
def new(old, tmp_path):
    return copy_of(old, tmp_path / "new")


def changes(report):
    return {(change.aspect, change.subject): change.effect for change in report.checkpoints[0].baseline.changes}


def baseline_rules(report):
    return {name for name in rules(report) if name.startswith("baseline")}


NO_CHANGE = {
    "a copy": d.unchanged,
    "other values": d.assign(f"{DOWN}.scales", (0, 0), 0.02),
    "a default spelled out": d.config(attention_bias=False, head_dim=64, rope_scaling=None),
    "a default left out": stated("config.json", hidden_act=None, rope_theta=None),
    "rope in its newer form": stated(
        "config.json", rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 10000.0}
    ),
    "the older name of dtype": stated("config.json", dtype=None, torch_dtype="float16"),
    "bookkeeping": d.together(d.config(transformers_version="5.1.0"), stated(GENERATION, transformers_version="5.1.0")),
    "a generation default spelled out": stated(GENERATION, top_p=1.0, num_beams=1),
    "stop tokens in another order": stated(GENERATION, eos_token_id=[7, 2]),
    "JSON indented": d.rewrite(PROCESSOR, lambda data: json.dumps(json.loads(data), indent=2).encode()),
    "a hidden file": d.write(".DS_Store", b""),
}


@pytest.mark.parametrize("edit", NO_CHANGE.values(), ids=NO_CHANGE)
def test_same_model_has_no_change(old, new, edit):
    edit(new)
    report = gptqkit.validate(new, baseline=old, engine=VLLM)
    assert (report.ok, changes(report), report.checkpoints[0].baseline.not_compared) == (True, {}, ())


HARMLESS = {
    "resharding": d.sharded,
    "a template in its own file": d.together(
        stated(TOKENIZER_CONFIG, chat_template=None), d.write(JINJA, f"{TEMPLATE}\n".encode())
    ),
    "a label in its own file too": d.label_in_own_file(keep=True),
    "a log removed": d.remove("quantize.log"),
}


@pytest.mark.parametrize("edit", HARMLESS.values(), ids=HARMLESS)
def test_harmless_difference_raises_no_alarm_in_either_direction(old, new, edit):
    edit(new)
    for report in (gptqkit.validate(new, baseline=old, strict=True), gptqkit.validate(old, baseline=new, strict=True)):
        assert report.ok
        assert {aspect for aspect, _ in changes(report)} <= {"files", "weights"}


LOSSES = {
    ("settings", "max_position_embeddings"): d.config(max_position_embeddings=1024),
    ("tokenizer", "tokenizer"): d.remove("tokenizer.json"),
    ("tokenizer", "tokens gone"): tokens({"</s>": 2}),
    ("tokenizer", "token ids"): tokens({"</s>": 2, "<end>": 7}, {"a": 1, "z": 0}),
    ("tokenizer", "eos_token"): stated(TOKENIZER_CONFIG, eos_token="<end>"),
    ("tokenizer", "model_max_length"): stated(TOKENIZER_CONFIG, model_max_length=512),
    ("chat template", "default"): stated(TOKENIZER_CONFIG, chat_template=None),
    ("generation defaults", "eos_token_id"): stated(GENERATION, eos_token_id=2),
    ("generation defaults", "temperature"): stated(GENERATION, temperature=None),
    ("files", GENERATION): d.remove(GENERATION),
    ("files", PROCESSOR): d.remove(PROCESSOR),
    ("files", "LICENSE"): d.remove("LICENSE"),
}


@pytest.mark.parametrize("what", LOSSES, ids=" ".join)
def test_loss_is_a_warning(old, new, what):
    LOSSES[what](new)
    report = gptqkit.validate(new, baseline=old)
    assert (report.ok, changes(report)[what]) == (True, "loss")
    assert "baseline-loss" in rules(report, "warning")


CHANGES = {
    ("settings", "max_position_embeddings"): d.config(max_position_embeddings=4096),
    ("settings", "rms_norm_eps"): d.config(rms_norm_eps=1e-5),
    ("settings", "dtype"): d.config(dtype="bfloat16"),
    ("tokenizer", "tokens added"): tokens({"</s>": 2, "<end>": 7, "<tool>": 8}),
    ("chat template", "default"): stated(TOKENIZER_CONFIG, chat_template=f"{TEMPLATE} Answer:"),
    ("generation defaults", "eos_token_id"): stated(GENERATION, eos_token_id=[1, 2, 7]),
    ("generation defaults", "temperature"): stated(GENERATION, temperature=0.7),
    ("files", "size"): d.write(PROCESSOR, {"size": 336}),
    ("files", "README.md"): d.write("README.md", d.CARD + b"More."),
    ("files", "NOTICE"): d.write("NOTICE", b"Note."),
}


@pytest.mark.parametrize("what", CHANGES, ids=" ".join)
def test_change_without_a_loss_is_reported_once(old, new, what):
    CHANGES[what](new)
    report = gptqkit.validate(new, baseline=old)
    assert (changes(report), baseline_rules(report)) == ({what: "neutral"}, {"baseline-changed"})


def test_loss_fails_only_under_strict_and_can_be_ignored(old, new):
    d.remove("LICENSE")(new)
    line = f"validate {new} --baseline {old}"
    flags = ("", "--strict", "--strict --ignore baseline-loss")
    assert [run_line(f"{line} {flag}").exit_code for flag in flags] == [0, 1, 0]


def test_dropped_rope_scaling_is_a_loss(old, new):
    d.config(rope_scaling={"rope_type": "linear", "factor": 4.0})(new)
    assert "baseline-loss" in rules(gptqkit.validate(old, baseline=new))
    assert "baseline-loss" not in rules(gptqkit.validate(new, baseline=old))


def test_scheme_and_size_are_given_with_both_values(old, tmp_path):
    wide = release(tmp_path / "wide", bits=8, group_size=64)
    comparison = gptqkit.validate(old, baseline=wide).to_json()["checkpoints"][0]["baseline"]
    found = {change["subject"]: (change["effect"], change["old"], change["new"]) for change in comparison["changes"]}
    sizes = [(folder / d.FILE).stat().st_size for folder in (wide, old)]
    assert found == {"bits": ("loss", 8, 4), "group size": ("neutral", 64, 128), "size": ("neutral", *sizes)}


def test_fewer_layers_are_a_loss(old, tmp_path):
    found = changes(gptqkit.validate(old, baseline=release(tmp_path / "deep", LLAMA)))
    assert (found["settings", "num_hidden_layers"], found["weights", "modules gone"]) == ("loss", "loss")


def test_dropped_draft_layer_is_a_loss(shared, tmp_path):
    whole = shared / "families" / "gptqmodel-qwen3_5-mtp"
    without = copy_of(whole, tmp_path / "without")
    d.drop("mtp.")(without)
    assert "loss" in {
        effect
        for (aspect, _), effect in changes(gptqkit.validate(without, baseline=whole)).items()
        if aspect == "weights"
    }


def verdict_changes(report):
    found = report.checkpoints[0].baseline.changes
    return [(change.effect, change.old, change.new) for change in found if change.aspect == "verdicts"]


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    return release(tmp_path_factory.mktemp("releases") / "shuffled", act_order=True)


def test_only_the_target_that_stops_serving_is_an_error(old, shuffled):
    report = gptqkit.validate(shuffled, baseline=old, engine=["vllm@0.29", VLLM], select=["baseline"])
    assert (report.ok, rules(report, "error")) == (False, {"baseline-stops-serving"})
    assert verdict_changes(report) == [("stops serving", "served", "refused")]


def test_projects_targets_are_compared(old, shuffled, tmp_path):
    settings = tmp_path / "gptqkit.toml"
    settings.write_text(f'targets = [{{ engine = "{VLLM}", tp = 2 }}]')
    assert "baseline-stops-serving" in rules(gptqkit.validate(shuffled, baseline=old, settings=settings))


def test_engine_that_nobody_named_gives_only_a_warning(old, shuffled):
    report = gptqkit.validate(shuffled, baseline=old)
    assert (report.ok, verdict_changes(report)) == (True, [("loss", "served", "refused")])


def test_target_that_never_served_or_begins_to_is_no_loss(old, shuffled):
    assert verdict_changes(gptqkit.validate(shuffled, baseline=shuffled, engine=VLLM)) == []
    assert verdict_changes(gptqkit.validate(old, baseline=shuffled, engine=VLLM)) == [("neutral", "refused", "served")]


def test_damaged_values_stop_a_target_only_if_the_last_release_was_sound(old, new):
    d.assign(f"{Q_PROJ}.scales", (0, 0), np.nan)(new)
    assert "baseline-stops-serving" in rules(gptqkit.validate(new, baseline=old, engine=VLLM))
    assert verdict_changes(gptqkit.validate(new, baseline=new, engine=VLLM)) == []


def test_broken_baseline_is_compared_as_far_as_it_goes(old, new):
    d.together(d.rewrite(d.FILE, lambda data: data[:20]), d.write("NOTICE", b"Note."))(new)
    report = gptqkit.validate(old, baseline=new)
    assert (report.ok, changes(report)) == (True, {("files", "NOTICE"): "loss"})
    assert "check-skipped" in rules(report)


def test_broken_checkpoint_never_passes_the_comparison(old, new):
    d.rewrite(d.FILE, lambda data: data[:20])(new)
    assert not gptqkit.validate(new, baseline=old, engine=VLLM, select=["baseline"]).ok


@pytest.mark.parametrize("baseline", ["absent", "."])
def test_baseline_without_a_checkpoint_hides_no_result(old, baseline):
    done = run_line(f"validate {old} --baseline {baseline} --format json")
    results = json.loads(done.stdout)["checkpoints"]
    assert (done.exit_code, [(result["source"], result["ok"]) for result in results]) == (
        2,
        [(str(old), True), (baseline, False)],
    )


def test_each_checkpoint_is_compared(old, new):
    d.remove("LICENSE")(new)
    report = gptqkit.validate([old, new], baseline=old)
    assert [len(result.baseline.changes) for result in report.checkpoints] == [0, 1]


def test_heap_of_new_files_is_one_finding(old, new):
    for number in range(20):
        d.write(f"plot-{number}.png", b"")(new)
    report = gptqkit.validate(new, baseline=old)
    assert (len(changes(report)), [finding.count for finding in report.findings]) == (20, [20])


@pytest.mark.parametrize("layout", ["gptq", "awq", "compressed-tensors", "marlin", "dense"])
def test_conversion_loses_nothing(old, tmp_path, layout):
    assert gptqkit.convert(old, tmp_path / "out", to=layout).ok
    found = changes(gptqkit.validate(tmp_path / "out", baseline=old))
    assert {effect for (aspect, _), effect in found.items() if aspect != "verdicts"} <= {"neutral"}


def test_stacked_experts_are_not_lost(shared, tmp_path):
    apart = shared / "families" / "gptqmodel-gpt_oss"
    assert gptqkit.convert(apart, tmp_path / "stacked", to="dense").ok
    assert changes(gptqkit.validate(tmp_path / "stacked", baseline=apart))["weights", "modules gone"] == "neutral"
