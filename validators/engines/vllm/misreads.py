"""What vLLM's model code gets wrong in a checkpoint that loads without a word."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.reasons import Limit
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.validators.engines.objections import Objection, refused, wrong
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD, ENGINE_DEFECT
from gptqkit.validators.engines.tables import table_of
from gptqkit.validators.engines.towers import is_in_tower
from gptqkit.validators.engines.vllm.architecture import Architecture

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_LATENT_ATTENTION = ("q_a_proj", "kv_a_proj_with_mqa", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
# By decoder: the modules that vLLM's own code for it builds without a bias, whatever the config says.
# That holds in every release that has such code.
_BUILT_WITHOUT_BIAS = {
    "cohere": _ATTENTION,
    "cohere2": _ATTENTION,
    "deepseek_v2": (*_LATENT_ATTENTION, *_MLP),
    "deepseek_v3": _LATENT_ATTENTION,
    "gemma": _ATTENTION,
    "minicpm": _ATTENTION,
    "minicpm3": _LATENT_ATTENTION,
    "olmoe": _ATTENTION,
    "qwen3": ("o_proj",),
    "qwen3_moe": ("o_proj",),
    "qwen3_vl_text": ("o_proj",),
    "qwen3_vl_moe_text": ("o_proj",),
    "qwen3_next": _ATTENTION,
    "qwen3_5_text": _ATTENTION,
    "qwen3_5_moe_text": _ATTENTION,
}
# vLLM reorders these modules' outputs for its own form of the rotary embedding.
_LLAMA4_ROTARY = ("q_proj", "k_proj", "wq", "wk")
_MISTRAL_ROTARY = ("wq", "wk")  # the names of Mistral's own format
_READ_MISTRAL_FORMAT = ("llama", "mistral")


def check_misreads(profile: Profile) -> Iterator[Objection]:
    """Find where its own code builds another model than the config describes."""
    if not runs_on_transformers(profile):
        yield from _check_dropped_biases(profile)
        yield from _check_falcon_width(profile)


def _check_falcon_width(profile: Profile) -> Iterator[Objection]:
    config = profile.model.config.text
    if config.model_type != "falcon":
        return
    hidden = config.stated_size("hidden_size")
    width = config.stated_size("ffn_hidden_size")
    if not hidden or not width or width == 4 * hidden:
        return
    reason = f"vLLM builds Falcon's MLP 4 x hidden_size wide ({4 * hidden}), but ffn_hidden_size is {width}"
    if width > 4 * hidden:
        yield wrong(ENGINE_DEFECT, f"{reason}, so it drops the other channels", "falcon.py")
    else:
        yield refused(ENGINE_CANNOT_LOAD, reason, "falcon.py")


def _check_dropped_biases(profile: Profile) -> Iterator[Objection]:
    without_bias = _BUILT_WITHOUT_BIAS.get(profile.model.config.text.model_type)
    if not without_bias:
        return
    for name in profile.summary.nonzero_biases():
        if roles.leaf(name) in without_bias and not is_in_tower(name):
            yield wrong(ENGINE_DEFECT, f"vLLM drops the stored bias of {roles.leaf(name)}", "model code", name)


def runs_on_transformers(profile: Profile) -> bool:
    """Whether the release has handed this architecture over to transformers' code, so that none of its own runs."""
    release = table_of("vllm").nearest(profile.target.version)
    return bool(release.get("architectures", Architecture(profile.model, profile.target).name) == "transformers")


def objection_to_packing(profile: Profile, name: str) -> Objection | None:
    """What goes wrong where it rearranges a module as it loads it, in a way that suits only a dense weight."""
    decoder = profile.model.config.text.model_type
    if _is_llama4_rotary(profile, name) and not _permutes_packed_weight(profile):
        return _misses_permutation("llama4.py")
    if decoder in _READ_MISTRAL_FORMAT and roles.leaf(name) in _MISTRAL_ROTARY and not is_in_tower(name):
        return _misses_permutation("maybe_remap_mistral")
    if decoder == "bloom" and roles.leaf(name) == "query_key_value" and profile.target.since("0.26"):
        reason = "vLLM reorders Bloom's query_key_value in a way that suits only a dense weight"
        return refused(ENGINE_CANNOT_LOAD, reason, "bloom.py").unseen_by_load()
    return None


def check_permuted_zeros(profile: Profile, name: str, spec: Spec) -> Iterator[Objection]:
    """Find the zero points that stay in place while their codes and scales are permuted."""
    if not spec.symmetric and _is_llama4_rotary(profile, name) and _permutes_packed_weight(profile):
        reason = "vLLM permutes the codes and scales of q and k for the rotary embedding, but not their zero points"
        yield wrong(ENGINE_DEFECT, reason, "llama4.py", limit=Limit.ASYMMETRIC)


def _is_llama4_rotary(profile: Profile, name: str) -> bool:
    return (
        profile.model.config.text.model_type == "llama4_text"
        and roles.leaf(name) in _LLAMA4_ROTARY
        and not is_in_tower(name)
    )


def _permutes_packed_weight(profile: Profile) -> bool:
    """Whether Llama 4's loader knows the layout's tensors by name. It knows only `weight_packed` and `weight_scale`."""
    return profile.layout is COMPRESSED_TENSORS and profile.target.since("0.17")


def _misses_permutation(source: str) -> Objection:
    reason = "vLLM permutes dense q and k weights for the rotary embedding, but leaves packed ones unpermuted"
    return wrong(ENGINE_DEFECT, reason, source)
