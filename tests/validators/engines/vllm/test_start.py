"""What vLLM does before it reads a weight: the architecture, the method, the float type and the command."""

from dataclasses import replace

import damage as d
import pytest
from support import LLAMA, MIXTRAL, audit_of, make_checkpoint

from gptqkit.formats.dtypes import name_of
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.verdict import judge
from gptqkit.validators.engines.vllm.profile import Vllm

REMOTE = {"AutoConfig": "configuration_novel.NovelConfig", "AutoModel": "modeling_novel.NovelModel"}
OWN_ATTENTION = b"class NovelAttention(nn.Module): ...\n"
SHARED_ATTENTION = OWN_ATTENTION + b"attend = ALL_ATTENTION_FUNCTIONS[name]\n"
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}


def named(architecture, model_type, **more):
    return d.config(architectures=[architecture], model_type=model_type, **more)


def with_code(code):
    return d.together(named("NovelForCausalLM", "novel", auto_map=REMOTE), d.write("modeling_novel.py", code))


def profile_of(tmp_path, edit, version, gpu="a100", expert_parallel=False, **settings):
    folder = make_checkpoint(tmp_path / "model", **settings)
    edit(folder)
    target = replace(parse_target(f"vllm@{version}", gpu), expert_parallel=expert_parallel)
    return Vllm(ModelSummary(audit_of(folder).model, None), target)


def outcome(profile):
    """The status, and the rules of the findings."""
    verdict, faults = judge(profile.summary, profile.target)
    return verdict.status, {fault.rule.name for fault in faults}


SERVED = ("served", set())
UNKNOWN = ("unknown", {"engine-verdict-unknown"})
CANNOT_LOAD = ("refused", {"engine-cannot-load"})
TOO_OLD = ("refused", {"engine-too-old"})
ARCHITECTURES = {
    "exists nowhere": (named("MadeUpForCausalLM", "madeup"), "0.35", CANNOT_LOAD),
    "known code, unknown config": (named("LlamaForCausalLM", "madeup"), "0.35", CANNOT_LOAD),
    "known code, remote config": (named("LlamaForCausalLM", "madeup", auto_map=REMOTE), "0.35", SERVED),
    "none named": (d.config(architectures=None), "0.10.2", CANNOT_LOAD),
    "none named, so it embeds": (d.config(architectures=None), "0.35", CANNOT_LOAD),
    "the second of two": (d.config(architectures=["Novel", "LlamaForCausalLM"]), "0.35", SERVED),
    "misspelt, on the backend": (named("LLaMAForCausalLM", "llama"), "0.35", SERVED),
    "by its suffix": (named("Qwen3ForTextEncoding", "qwen3"), "0.35", SERVED),
    "before it came": (named("Qwen3ForCausalLM", "qwen3"), "0.7.3", TOO_OLD),
    "only in its transformers": (named("Qwen3ForCausalLM", "qwen3"), "0.8.3", UNKNOWN),
    "once it came": (named("Qwen3ForCausalLM", "qwen3"), "0.8.4", SERVED),
    "before it was dropped": (named("XverseForCausalLM", "xverse", auto_map=REMOTE), "0.23", SERVED),
    "dropped": (named("XverseForCausalLM", "xverse", auto_map=REMOTE), "0.24", CANNOT_LOAD),
    "a draft": (named("EagleLlamaForCausalLM", "llama"), "0.35", UNKNOWN),
    "code with its own attention": (with_code(OWN_ATTENTION), "0.35", CANNOT_LOAD),
    "code that may suit the backend": (with_code(SHARED_ATTENTION), "0.35", UNKNOWN),
    "before the backend": (with_code(SHARED_ATTENTION), "0.7.1", CANNOT_LOAD),
}


@pytest.mark.parametrize("case", ARCHITECTURES)
def test_the_architecture_is_resolved_by_release(tmp_path, case):
    edit, version, expected = ARCHITECTURES[case]
    assert outcome(profile_of(tmp_path, edit, version)) == expected


@pytest.mark.parametrize(
    ("label", "version", "gpu", "status"),
    [
        (AUTO_ROUND, "0.8.5", "a100", "refused"),
        (AUTO_ROUND, "0.9.1", "a100", "served"),
        (AUTO_ROUND, "0.35", "a100", "served"),
        (AUTO_ROUND, "0.27", "mi300x", "refused"),
        (AUTO_ROUND, "0.35", "mi300x", "served"),
        (AUTO_ROUND | {"quant_method": "intel/auto-round"}, "0.35", "a100", "refused"),
    ],
)
def test_the_method_must_be_one_that_the_release_has(tmp_path, label, version, gpu, status):
    assert outcome(profile_of(tmp_path, d.label(**label), version, gpu))[0] == status


@pytest.mark.parametrize(
    ("model_type", "stated", "sym", "version", "gpu", "float_type", "is_flagged"),
    [
        ("llama", "bfloat16", True, "0.35", "a100", "bfloat16", False),
        ("llama", "bfloat16", True, "0.35", "t4", "float16", False),
        ("llama", "bfloat16", True, "0.8.5", "t4", "float16", True),
        ("llama", "bfloat16", False, "0.19", "a100", "float16", True),
        ("llama", "float32", True, "0.8.5", "a100", "float16", False),
        ("llama", "float32", True, "0.35", "a100", "bfloat16", False),
        ("llama", None, True, "0.35", "a100", "float16", False),
        ("gemma2", "float16", True, "0.35", "a100", "bfloat16", False),
        ("gemma2", "bfloat16", False, "0.19", "a100", "bfloat16", False),
        ("gemma2", "bfloat16", True, "0.35", "t4", "float32", False),
    ],
)
def test_the_float_type_and_its_flag(tmp_path, model_type, stated, sym, version, gpu, float_type, is_flagged):
    profile = profile_of(tmp_path, d.config(model_type=model_type, dtype=stated), version, gpu, sym=sym)
    assert name_of(profile.float_type) == float_type
    assert ("--dtype" in profile.command("model")) == is_flagged


@pytest.mark.parametrize(("sym", "version", "gpu"), [(True, "0.35", "t4"), (False, "0.19", "a100")])
def test_a_family_without_float16_is_refused_where_nothing_else_is_left(tmp_path, sym, version, gpu):
    profile = profile_of(tmp_path, named("Gemma2ForCausalLM", "gemma2", dtype="bfloat16"), version, gpu, sym=sym)
    assert outcome(profile)[0] == "refused"


def tokenizer(name):
    settings = {"tokenizer_class": name, "auto_map": {"AutoTokenizer": [f"tokenization_novel.{name}", None]}}
    return d.write("tokenizer_config.json", settings)


@pytest.mark.parametrize(
    ("edit", "is_needed"),
    [
        (d.unchanged, False),
        (d.config(auto_map=REMOTE), False),
        (named("InternLM2ForCausalLM", "internlm2", auto_map=REMOTE), True),
        (named("ChatGLMModel", "chatglm", auto_map=REMOTE), False),
        (tokenizer("NovelTokenizer"), True),
        (tokenizer("LlamaTokenizerFast"), False),
    ],
)
def test_remote_code_is_trusted_only_where_it_is_needed(tmp_path, edit, is_needed):
    assert ("--trust-remote-code" in profile_of(tmp_path, edit, "0.35").command("model")) == is_needed


@pytest.mark.parametrize(
    ("config", "version", "expected"),
    [(MIXTRAL, "0.35", SERVED), (MIXTRAL, "0.7.3", TOO_OLD), (LLAMA, "0.35", CANNOT_LOAD)],
)
def test_expert_parallelism_needs_its_flag_and_experts(tmp_path, config, version, expected):
    profile = profile_of(tmp_path, d.unchanged, version, expert_parallel=True, config=config)
    status, rules = outcome(profile)
    assert status == expected[0]
    assert rules >= expected[1]
    assert "--enable-expert-parallel" in profile.command("model")
