"""What fits a card: the longest context, and the warning about weights that are too large."""

import json

import pytest
from engines.memory_cases import folder_of
from support import LLAMA, MIXTRAL, edit_tensors, make_checkpoint, rules, set_config

import gptqkit
from gptqkit.validators.engines.memory.cache import Cache

RULE = "weights-do-not-fit"
GIB = 2**30
QWEN_72B = "Qwen2-72B-Instruct-GPTQ-Int4"
# 2 layers, each with a key and a value of 2 heads of 64 float16 numbers.
TINY_TOKEN = 2 * 2 * 2 * 64 * 2


@pytest.fixture(scope="module")
def published(shared, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("published")
    return lambda name: folder_of(f"published/{name}", scratch)


@pytest.fixture
def tiny(tmp_path):
    return make_checkpoint(tmp_path / "model")


def validated(folder, engine="vllm@0.35", **target):
    return gptqkit.validate(folder, engine=engine, headers_only=True, dry_load=False, **target)


def memory_in(report):
    return report.checkpoints[0].verdicts[0].memory


def test_weights_too_large_give_a_warning_and_a_tp_size_that_fits(published):
    report = validated(published(QWEN_72B), gpu="rtx4090")
    memory = memory_in(report)
    assert report.ok
    assert RULE in rules(report, "warning")
    assert (memory.fits, memory.max_context, memory.fits_at_tp) == (False, 0, 2)
    at_two = validated(published(QWEN_72B), gpu="rtx4090", tp=2)
    assert at_two.checkpoints[0].verdicts[0].status == "served"
    assert RULE not in rules(at_two)


def test_the_tp_size_is_one_that_the_model_can_be_split_at(published):
    # A third of the weights would fit, but 64 heads do not divide among 3 ranks.
    assert memory_in(validated(published(QWEN_72B), gpu="sm80-18gb")).fits_at_tp == 4


def test_no_tp_size_is_given_where_none_that_fits_can_split_the_model(published):
    # 28 heads go on at most 4 ranks.
    report = validated(published("Qwen2-7B-Instruct-GPTQ-Int4"), gpu="sm80-2gb")
    assert RULE in rules(report)
    assert memory_in(report).fits_at_tp is None


def test_an_engine_without_tensor_parallelism_is_given_no_tp_size(published):
    memory = memory_in(validated(published(QWEN_72B), engine="transformers", gpu="rtx4090"))
    assert (memory.fits, memory.fits_at_tp) == (False, None)


@pytest.mark.parametrize("gpu", [None, "sm80", "gfx942"])
def test_without_a_card_nothing_is_said_to_fit_or_not(published, gpu):
    report = validated(published("Command-R-Plus-GPTQ"), gpu=gpu)
    memory = memory_in(report)
    assert RULE not in rules(report)
    assert (memory.card, memory.fits, memory.max_context) == (None, None, None)
    assert memory.kv_bytes_per_token == 64 * 2 * 8 * 128 * 2


def test_a_card_of_several_sizes_is_taken_at_its_largest(published):
    assert RULE not in rules(validated(published(QWEN_72B), gpu="a100"))
    assert RULE in rules(validated(published(QWEN_72B), gpu="a100-40gb"))


def test_the_longest_context_fills_what_weights_and_overhead_leave(tiny):
    set_config(tiny, max_position_embeddings=10**9)
    memory = memory_in(validated(tiny, gpu="sm80-20gb"))
    assert (memory.card_bytes, memory.overhead_bytes) == (20 * GIB, 2 * GIB)
    assert memory.max_context == (18 * GIB - memory.weight_bytes) // TINY_TOKEN


def test_the_longest_context_is_never_more_than_the_models_own(tiny):
    assert memory_in(validated(tiny, gpu="h100")).max_context == LLAMA["max_position_embeddings"]


def test_sliding_layers_lengthen_the_context_only_in_an_engine_that_frees_them(published):
    gemma = published("gemma-3-27b-it-GPTQ-4b-128g")
    freed = memory_in(validated(gemma, gpu="rtx4090"))
    kept = memory_in(validated(gemma, engine="vllm@0.8", gpu="rtx4090"))
    room = freed.card_bytes - freed.overhead_bytes - freed.weight_bytes
    layer = 2 * 16 * 128 * 2
    assert kept.max_context == room // (62 * layer)
    assert freed.max_context == (room - 52 * layer * (1024 + 4096)) // (10 * layer)


@pytest.mark.parametrize(("room", "tokens"), [(99, 0), (150, 5), (200, 10), (230, 25)])
def test_state_comes_first_and_sliding_layers_stop_growing(room, tokens):
    cache = Cache(per_token=10, windowed_per_token=8, window=10, state=100)
    assert cache.longest_context(room, kept=10) == tokens


def test_the_cache_of_an_unknown_architecture_is_not_guessed(tiny):
    set_config(tiny, model_type="novel", architectures=["NovelForCausalLM"])
    memory = memory_in(validated(tiny, gpu="t4"))
    assert (memory.kv_bytes_per_token, memory.max_context, memory.fits) == (None, None, True)


def test_a_model_with_a_file_unread_has_no_figures(tiny):
    (file,) = tiny.glob("*.safetensors")
    (tiny / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"model.norm.weight": file.name, "other.weight": "absent.safetensors"}})
    )
    assert memory_in(validated(tiny, gpu="t4")) is None


def test_tensors_count_in_the_served_type_and_a_tied_head_not_at_all(tiny):
    before = memory_in(validated(tiny)).weight_bytes
    with edit_tensors(tiny) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].astype("f4")
    assert memory_in(validated(tiny)).weight_bytes == before
    set_config(tiny, tie_word_embeddings=True)
    assert memory_in(validated(tiny)).weight_bytes == before - 128 * 256 * 2


def test_with_experts_parallel_the_fullest_rank_counts(tmp_path):
    folder = make_checkpoint(tmp_path / "model", config=MIXTRAL)
    sliced = memory_in(validated(folder, tp=2)).weight_bytes
    whole = memory_in(validated(folder, tp=2, expert_parallel=True)).weight_bytes
    expert = 3 * (256 * 512 // 2 + 256 * 512 // 128 * 2.5)
    assert whole - sliced == (2 - 3 / 2) * expert


@pytest.mark.parametrize("setting", [{"num_attention_heads": 0}, {"sliding_window": "wide"}, {"seq_length": 10**400}])
def test_a_senseless_setting_ends_in_a_report(tiny, setting):
    set_config(tiny, **setting)
    assert json.dumps(validated(tiny, gpu="t4", tp=2).to_json(), allow_nan=False)


def test_every_command_gives_the_same_figures(tiny, tmp_path):
    target = {"engine": "vllm", "gpu": "t4", "dry_load": False}
    expected = gptqkit.validate(tiny, **target).to_json()["checkpoints"][0]["verdicts"][0]["memory"]
    assert expected["kv_bytes_per_token"] == TINY_TOKEN
    reports = [
        gptqkit.inspect(tiny, gpu="t4"),
        gptqkit.convert(tiny, tmp_path / "planned", dry_run=True, **target),
        gptqkit.convert(tiny, tmp_path / "written", **target),
        gptqkit.upload(tiny, "someone/model", dry_run=True, **target),
    ]
    assert [report.to_json()["verdicts"][0]["memory"] for report in reports] == [expected] * len(reports)


def test_convert_warns_and_still_writes(tiny, tmp_path):
    report = gptqkit.convert(tiny, tmp_path / "out", engine="vllm", gpu="sm80-1gb", dry_load=False)
    assert report.ok
    assert RULE in rules(report, "warning")
