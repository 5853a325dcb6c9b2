"""The memory figures agree with the parameters and the cache that vLLM 0.35 built for the same models."""

from dataclasses import asdict

import pytest
from engines.memory_cases import Case, folder_of, pinned
from support import audit_of, shared_names

from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.memory.fit import memory_of
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import EngineOptions

PINNED = pinned()
# Of the conformance data, vLLM builds no model for these.
UNBUILT = [
    model
    for kind in ("families", "published")
    for name in shared_names(kind)
    if Case(model := f"{kind}/{name}") not in PINNED
]
TOLERANCE = 0.005
# vLLM may split the groups of experts, and keeps some routers in float32. The pinned rank is the last, not the fullest.
TOLERANCE_WITH_EXPERTS = 0.04


@pytest.fixture(scope="module")
def summary_of(shared, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("models")
    summaries = {}

    def summary(model):
        if model not in summaries:
            audit = audit_of(folder_of(model, scratch), headers_only=True)
            summaries[model] = ModelSummary(audit.model, audit.blueprint, headers_only=True)
        return summaries[model]

    return summary


def memory_at(summary, case):
    target = parse_target("vllm@0.35", "sm80", case.tp, EngineOptions(expert_parallel=case.expert_parallel))
    return memory_of(summary, target, can_split=lambda tp: True)


@pytest.mark.parametrize("case", PINNED, ids=lambda case: "-".join(map(str, case)))
def test_the_cache_is_vllms_and_the_weights_are_near(summary_of, case):
    summary = summary_of(case.model)
    ours = asdict(memory_at(summary, case))
    tolerance = TOLERANCE_WITH_EXPERTS if summary.model.config.text.has_experts else TOLERANCE
    expected = PINNED[case] | {"weight_bytes": pytest.approx(PINNED[case]["weight_bytes"], rel=tolerance)}
    assert {key: ours[key] for key in expected} == expected


@pytest.mark.parametrize("model", UNBUILT)
def test_the_other_real_models_have_a_known_cache_and_weigh_about_as_much_as_their_files(summary_of, model):
    summary = summary_of(model)
    memory = memory_at(summary, Case(model))
    assert memory.kv_bytes_per_token > 0
    # A file may also hold a tied head, and a g_idx that is in order.
    assert 0.7 * summary.model.weight_bytes < memory.weight_bytes <= summary.model.weight_bytes


# The layers, kv heads and head size that each model's makers give.
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("alfred-40B-1023-GPTQ", 60 * 2 * 8 * 64),
        ("Baichuan2-13B-Chat-GPTQ", 40 * 2 * 40 * 128),
        ("Qwen-7B-Chat-Int4", 32 * 2 * 32 * 128),
        ("Kimi-K2.5", 2 * (512 + 64)),  # cut to two layers
    ],
)
def test_the_cache_of_remote_code_follows_its_heads(summary_of, name, values):
    model = f"published/{name}"
    assert memory_at(summary_of(model), Case(model)).kv_bytes_per_token == 2 * values
