"""A layer's kernel and verdict in vLLM, on each side of the release in which a fact changed."""

from dataclasses import replace

import pytest
from support import DOWN, LLAMA, MIXTRAL, audit_of, make_checkpoint

from gptqkit.formats.dtypes import FLOAT16
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.reasons import Limit
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.gptq import GPTQ
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.objections import deciding, status_of
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.vllm.profile import Vllm

SERVED = "served"
REFUSED = "refused"
WRONG = "silently wrong"
USUAL = Spec(bits=4, inputs=768, outputs=256, group_size=128, scale_dtype=FLOAT16)
EXPERT_DOWN = "model.layers.0.mlp.experts.0.down_proj"
ASYMMETRIC = {"symmetric": False}
QWEN3_MOE = LLAMA | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
CONFIGS = {"llama": LLAMA, "mixtral": MIXTRAL, "moe": QWEN3_MOE}


@pytest.fixture(scope="module")
def summaries(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    audits = {name: audit_of(make_checkpoint(root / name, config)) for name, config in CONFIGS.items()}
    return {name: ModelSummary(audit.model, audit.blueprint) for name, audit in audits.items()}


def profile_of(summary, release, gpu, layout, tp=1, expert_parallel=False):
    target = replace(parse_target(f"vllm@{release}", gpu, tp), expert_parallel=expert_parallel)
    return Vllm(summary, target, layout)


@pytest.mark.parametrize(
    ("release", "gpu", "layout", "changes", "kernel", "status"),
    [
        ("0.6.1", "sm90", GPTQ, {}, Kernel.MARLIN, SERVED),
        ("0.6.2", "sm90", GPTQ, {}, Kernel.MACHETE, SERVED),
        ("0.9.1", "sm90", GPTQ, {"group_size": 64}, Kernel.MARLIN, SERVED),
        ("0.9.2", "sm90", GPTQ, {"group_size": 64}, Kernel.MACHETE, SERVED),
        ("0.9.2", "sm100", GPTQ, {}, Kernel.MACHETE, REFUSED),
        ("0.10.0", "sm100", GPTQ, {}, Kernel.MARLIN, SERVED),
        ("0.30", "sm86", GPTQ, {"bits": 8, "group_size": -1}, Kernel.ALLSPARK, SERVED),
        ("0.31", "sm86", GPTQ, {"bits": 8, "group_size": -1}, Kernel.MARLIN, SERVED),
        ("0.31", "sm90", GPTQ, {"group_size": 32}, Kernel.MARLIN, SERVED),
        ("0.32", "sm90", GPTQ, {"group_size": 32}, Kernel.HUMMING, SERVED),
        ("0.35", "sm80", GPTQ, {"inputs": 576}, Kernel.HUMMING, WRONG),
        ("0.23", "gfx942", GPTQ, {"act_order": True}, Kernel.CONCH, WRONG),
        ("0.24", "gfx942", GPTQ, {"act_order": True}, Kernel.EXLLAMA, SERVED),
        ("0.19", "gfx942", COMPRESSED_TENSORS, {}, Kernel.CONCH, SERVED),
        ("0.20", "gfx942", COMPRESSED_TENSORS, {}, Kernel.TRITON_W4A16, SERVED),
        ("0.11", "sm75", COMPRESSED_TENSORS, {}, Kernel.EXLLAMA, REFUSED),
        ("0.12", "sm75", COMPRESSED_TENSORS, {}, Kernel.EXLLAMA, SERVED),
        ("0.14", "sm75", COMPRESSED_TENSORS, {}, Kernel.MARLIN, SERVED),
        ("0.7.2", "sm80", AWQ, {"inputs": 576, "group_size": 64}, None, REFUSED),
        ("0.7.3", "sm80", AWQ, {"inputs": 576, "group_size": 64}, Kernel.AWQ, SERVED),
    ],
)
def test_linear_layer(summaries, release, gpu, layout, changes, kernel, status):
    profile = profile_of(summaries["llama"], release, gpu, layout)
    spec = USUAL._replace(**changes)
    assert profile.kernel(DOWN, spec) is kernel
    assert status_of(profile.check_layer(DOWN, spec)) == status


@pytest.mark.parametrize(
    ("layout", "changes", "status"),
    [
        (GPTQ, {"group_size": -1}, SERVED),
        (GPTQ, {"group_size": 128, "inputs": 128}, WRONG),
        (AWQ, {"group_size": -1}, WRONG),
        (COMPRESSED_TENSORS, {"group_size": -1}, SERVED),
    ],
)
def test_a_single_group_is_split_only_where_ranks_copy_its_scales(summaries, layout, changes, status):
    profile = profile_of(summaries["llama"], "0.35", "sm80", layout, tp=2)
    assert status_of(profile.check_layer(DOWN, USUAL._replace(**changes))) == status


@pytest.mark.parametrize(
    ("release", "gpu", "layout", "tp", "changes", "status", "limit"),
    [
        ("0.19", "sm80", GPTQ, 1, ASYMMETRIC, WRONG, Limit.ASYMMETRIC),
        ("0.22", "sm80", GPTQ, 1, ASYMMETRIC, REFUSED, Limit.ASYMMETRIC),
        ("0.10.0", "gfx942", GPTQ, 1, {}, REFUSED, Limit.OTHER),
        ("0.10.1", "gfx942", GPTQ, 1, {}, SERVED, None),
        ("0.29", "gfx942", GPTQ, 1, {"act_order": True}, WRONG, Limit.ACT_ORDER),
        ("0.7.3", "sm80", GPTQ, 1, {}, WRONG, Limit.GROUP_SIZE),
        ("0.8.0", "sm80", GPTQ, 1, {}, SERVED, None),
        ("0.35", "gfx942", GPTQ, 1, {"group_size": -1}, REFUSED, Limit.GROUP_SIZE),
        ("0.35", "sm80", GPTQ, 1, {"group_size": -1}, SERVED, None),
        ("0.35", "sm80", AWQ, 1, {"group_size": -1}, REFUSED, Limit.GROUP_SIZE),
        ("0.35", "sm80", AWQ, 4, ASYMMETRIC, SERVED, None),
        ("0.22", "sm80", COMPRESSED_TENSORS, 1, ASYMMETRIC, REFUSED, Limit.ASYMMETRIC),
        ("0.23", "sm80", COMPRESSED_TENSORS, 1, ASYMMETRIC, SERVED, None),
        ("0.28", "gfx942", COMPRESSED_TENSORS, 1, ASYMMETRIC, REFUSED, Limit.ASYMMETRIC),
        ("0.29", "gfx942", COMPRESSED_TENSORS, 1, ASYMMETRIC, SERVED, None),
        ("0.23", "sm80", COMPRESSED_TENSORS, 4, {}, WRONG, Limit.CUT_BY_RANKS),
        ("0.24", "sm80", COMPRESSED_TENSORS, 4, {}, REFUSED, Limit.CUT_BY_RANKS),
    ],
)
def test_experts(summaries, release, gpu, layout, tp, changes, status, limit):
    profile = profile_of(summaries["moe"], release, gpu, layout, tp)
    objections = list(profile.check_layer(EXPERT_DOWN, USUAL._replace(**changes)))
    assert status_of(objections) == status
    if limit:
        assert deciding(objections).limit is limit


def test_expert_parallelism_cuts_no_group(summaries):
    profile = profile_of(summaries["moe"], "0.35", "sm80", COMPRESSED_TENSORS, tp=4, expert_parallel=True)
    assert list(profile.check_layer(EXPERT_DOWN, USUAL)) == []


def test_a_series_and_its_first_release_do_not_share_their_facts(summaries):
    name = "model.layers.0.block_sparse_moe.experts.0.w2"
    spec = USUAL._replace(symmetric=False)
    series, first = (profile_of(summaries["mixtral"], release, "sm80", GPTQ, tp=4) for release in ("0.10", "0.10.0"))
    assert series.kernel(name, spec) is not Kernel.EXLLAMA
    assert first.kernel(name, spec) is Kernel.EXLLAMA


def test_old_mixtral_keeps_each_expert_whole_on_a_rank(summaries):
    profile = profile_of(summaries["mixtral"], "0.10.0", "sm80", GPTQ, tp=4)
    name = "model.layers.0.block_sparse_moe.experts.0.w2"
    spec = USUAL._replace(symmetric=False)
    assert profile.kernel(name, spec) is Kernel.EXLLAMA
    assert status_of(profile.check_layer(name, spec)) == SERVED
