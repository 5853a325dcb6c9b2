"""The modules that SGLang's model code cannot take packed, and the families in which it goes wrong."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.validators.engines.objections import Objection, refused, unknown, wrong
from gptqkit.validators.engines.profile import KEPT_DENSE, Profile
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD, ENGINE_DEFECT
from gptqkit.validators.engines.sglang.features import Features

_LATENT_LOADER = "deepseek_weight_loader.py"


def objection_to_packing(profile: Profile, features: Features, module: str) -> Objection | None:
    """Why this module must be dense, whatever its bits and groups. None if it may be packed."""
    leaf = roles.leaf(module)
    if roles.is_router(module) or leaf == "embed_tokens":
        return KEPT_DENSE
    if roles.is_head(module):
        return None if _takes_packed_head(profile, features) else KEPT_DENSE
    if leaf == "kv_b_proj":
        return _objection_to_kv_b_proj(profile, features)
    is_latent = profile.joins(module) and roles.fusion_of(roles.fused_name(module)) is roles.Fusion.LATENT_ATTENTION
    if is_latent and profile.layout.is_gptq and not features.joins_gptq_latents:
        reason = "SGLang joins GPTQ's q_a_proj and kv_a_proj_with_mqa along the wrong dimension"
        return refused(ENGINE_CANNOT_LOAD, reason, _LATENT_LOADER)
    if profile.model.model_type == "llama4" and leaf in ("q_proj", "k_proj") and "language_model" in module:
        reason = "SGLang permutes Llama 4's q and k for the rotary embedding only where they are dense"
        return wrong(ENGINE_DEFECT, reason, "mllama4.py")
    return None


def _takes_packed_head(profile: Profile, features: Features) -> bool:
    if profile.model.config.ties_embeddings or profile.layout is AWQ:
        return False
    return profile.layout.is_gptq or features.compressed_tensors_head


def _objection_to_kv_b_proj(profile: Profile, features: Features) -> Objection | None:
    """It unpacks this module on loading, to absorb it into the queries and the outputs."""
    if profile.layout.is_gptq:
        return refused(ENGINE_CANNOT_LOAD, "SGLang unpacks GPTQ's kv_b_proj as AWQ", _LATENT_LOADER)
    if profile.layout is COMPRESSED_TENSORS and not features.unpacks_compressed_kv_b_proj:
        return refused(ENGINE_CANNOT_LOAD, "SGLang needs a dense kv_b_proj, not a packed one", _LATENT_LOADER)
    return None


def check_experts(profile: Profile) -> Iterator[Objection]:
    """Judge how the packed experts are stored."""
    summary = profile.summary
    expert = next((linear.name for linear in summary.samples if roles.expert_of(linear.name)), None)
    if expert is None:
        return
    if profile.model.model_type == "llama4":
        yield unknown("gptqkit does not know whether SGLang finds Llama 4's packed experts", "mllama4.py", expert)
    elif roles.is_unstacked_expert(profile.model.decoder_type, expert):
        reason = "SGLang expects GPT-OSS's experts stacked, and leaves separate ones uninitialised"
        yield wrong(ENGINE_DEFECT, reason, "gpt_oss.py", expert)
    for name in summary.nonzero_biases():
        if roles.expert_of(name):
            yield wrong(ENGINE_DEFECT, "SGLang builds packed experts without their biases", "gptq_moe.py", name)
