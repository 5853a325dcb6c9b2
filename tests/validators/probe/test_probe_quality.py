"""What the reference run says of a checkpoint on its own."""

import numpy as np
import pytest
from probe_support import DOWN, UP, finding, fresh_model, multiply, probed, save_dense, scramble
from support import edit_tensors, load, rules, set_config

from gptqkit import probe


def test_a_sound_model_passes_at_the_default_lengths_in_both_languages(sound):
    run = probed(sound)
    report = run.report
    assert run.is_sound
    assert report.ok
    assert report.findings == ()
    expected = [(length, text) for length in (8, 50, 51, 1024) for text in ("english", "chinese")]
    assert [(result.tokens, result.text) for result in report.prompts] == expected
    assert all(result.first_non_finite is None and result.repetition < 0.6 for result in report.prompts)


def test_lengths_stay_within_the_models_limit(patient):
    set_config(patient, max_position_embeddings=50)
    assert {result.tokens for result in probe(patient).prompts} == {8, 50}


def test_the_bundled_text_fills_any_length(patient):
    set_config(patient, max_position_embeddings=4096)
    assert [result.tokens for result in probe(patient, length=3000).prompts] == [3000, 3000]


def test_given_texts_replace_the_bundled_ones(sound, tokenizer, tmp_path):
    story = "The people who live there have learned to plan their work around it. " * 2
    (tmp_path / "story.txt").write_text(story)
    report = probe(sound, prompt="The moon has no light", text_file=tmp_path / "story.txt")
    lengths = {(result.text.rpartition("/")[2], result.tokens) for result in report.prompts}
    assert {("prompt 1", len(tokenizer.encode("The moon has no light"))), ("story.txt", 8)} <= lengths
    assert {name for name, _ in lengths} == {"prompt 1", "story.txt"}


def test_short_prompts_do_not_vouch_for_a_model(sound):
    run = probed(sound, length=8)
    report = run.report
    assert report.ok
    assert rules(report) == {"check-skipped"}
    assert not run.is_sound


def test_scrambled_weights_fail_on_perplexity(patient):
    scramble(patient, "lm_head.weight", axis=0)
    run = probed(patient, length=[8, 50])
    assert not run.report.ok
    assert rules(run.report, "error") == {"probe-perplexity"}
    assert run.fault("probe-perplexity").data["lengths"] == [50]
    assert probe(patient, length=50, ignore=["probe-perplexity"]).ok


def test_a_trained_model_with_flat_logits_is_broken_not_untrained(patient):
    multiply(patient, {"model.norm.weight": 0.01})
    assert rules(probe(patient, length=50)) == {"probe-perplexity"}


@pytest.mark.parametrize("tied", [False, True])
def test_random_weights_are_only_a_warning(tied, tokenizer, tmp_path):
    random = save_dense(fresh_model("llama", tie_word_embeddings=tied), tokenizer, tmp_path / "random")
    report = probe(random, length=[8, 50])
    assert report.ok
    assert rules(report) == {"probe-untrained"}


def test_max_perplexity_decides(sound):
    worst = max(result.perplexity for result in probe(sound, length=50).prompts)
    assert probe(sound, length=50, max_perplexity=worst * 1.01).ok
    assert rules(probe(sound, length=50, max_perplexity=worst * 0.99), "error") == {"probe-perplexity"}


def test_one_token_on_repeat(patient):
    with edit_tensors(patient) as tensors:
        tensors["model.embed_tokens.weight"] += 30 * tensors["lm_head.weight"][7]
    run = probed(patient, length=50)
    report = run.report
    assert run.fault("probe-repetition").cause == "one token"
    assert run.fault("probe-repetition").data["lengths"] == [50]
    assert min(result.repetition for result in report.prompts) >= 0.9


def test_the_first_module_with_nan_or_inf_is_named(base, tokenizer, tmp_path):
    with edit_tensors(save_dense(fresh_model("llama"), tokenizer, tmp_path / "model")) as tensors:
        tensors |= {name: values.astype(np.float32) for name, values in load(base).items()}
        for name in (UP, DOWN):
            tensors[f"{name}.weight"] *= np.float32(1e25)  # each is finite, and their product is not
    report = probe(tmp_path / "model", length=[8, 50])
    assert finding(report, "probe-non-finite").tensor == DOWN
    assert {(result.first_non_finite, result.perplexity) for result in report.prompts} == {(DOWN, None)}
    assert not report.ok


def test_activations_beyond_float16(patient):
    multiply(patient, {f"{UP}.scales": 2**11, f"{DOWN}.scales": 2**-6, "model.layers.1.mlp.gate_proj.scales": 2**8})
    report = probe(patient, length=50)
    assert finding(report, "activation-range").tensor == DOWN
    assert max(result.peak_activation for result in report.prompts) > 65504


def test_a_static_fault_is_reported_without_a_run(patient):
    with edit_tensors(patient) as tensors:
        del tensors["model.norm.weight"]
    report = probe(patient, ignore=["missing-tensor"])
    assert not report.ok
    assert rules(report) == {"missing-tensor"}
    assert report.prompts == ()


def test_without_a_tokenizer_it_runs_on_random_ids_and_judges_no_quality(patient):
    for file in patient.glob("tokenizer*"):
        file.unlink()
    run = probed(patient, length=50)
    report = run.report
    assert report.ok
    assert rules(report) == {"check-skipped"}
    assert report.prompts[0].text == "random ids"
    assert not run.is_sound
