"""What vLLM's ranks must be able to share besides the decoder's heads: a tower, and the experts of a block."""

from collections.abc import Iterator

from gptqkit.formats.containers.json_file import as_int
from gptqkit.validators.engines.objections import Objection, refused
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.rules import TP_MISALIGNED
from gptqkit.validators.engines.towers import is_in_tower
from gptqkit.validators.engines.vllm.layer import expert_count
from gptqkit.validators.engines.vllm.misreads import runs_on_transformers

_QWEN_TOWERS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
# The models whose vision tower it splits, with the key that counts the tower's heads. Gemma 4's is replicated.
_TOWER_HEAD_KEYS = {
    **dict.fromkeys(_QWEN_TOWERS, "num_heads"),
    **dict.fromkeys(("gemma3", "llama4", "llava", "llava_next", "mistral3", "paligemma"), "num_attention_heads"),
}
# The code of these decoders wants an expert for each rank, even where every expert is sliced.
_NEED_AN_EXPERT_A_RANK = ("qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text", "qwen3_next", "qwen3_5_moe_text")


def check_ranks(profile: Profile) -> Iterator[Objection]:
    """Require that the ranks can share the kv heads, the tower and the experts."""
    if profile.target.tp > 1:
        yield from _check_kv_heads(profile)
        yield from _check_tower(profile)
        yield from _check_expert_count(profile)


def _check_tower(profile: Profile) -> Iterator[Objection]:
    config = profile.model.config
    tp = profile.target.tp
    key = _TOWER_HEAD_KEYS.get(config.model_type)
    is_text_only = str(config.architecture).endswith("ForCausalLM")
    # Before 0.6.5, each rank ran all the heads of a CLIP or SigLIP tower where they did not divide.
    if key is None or is_text_only or not profile.target.since("0.6.5"):
        return
    heads = as_int(config.part("vision_config").effective.get(key))
    if heads and heads % tp:
        yield refused(TP_MISALIGNED, f"the vision tower's {heads} heads do not divide among {tp} ranks", "model code")
        return
    for name, width in _dense_tower_widths(profile):
        if width % tp:
            reason = f"the vision tower's {width} channels do not divide among {tp} ranks"
            yield refused(TP_MISALIGNED, reason, "linear.py", name)
            return


def _dense_tower_widths(profile: Profile) -> Iterator[tuple[str, int]]:
    """The tower's dense modules whose inputs are split, with those inputs. A packed one is judged as a layer."""
    blueprint = profile.summary.blueprint
    if blueprint is None:
        return
    for name in profile.summary.dense_modules:
        if is_in_tower(name) and name in blueprint.projections and profile.split_of(name) == "row":
            yield name, blueprint.projections[name].inputs


def _check_expert_count(profile: Profile) -> Iterator[Objection]:
    """Require an expert for each rank, where it needs one. Ranks may hold unequal numbers of them."""
    target = profile.target
    count = expert_count(profile)
    if not 0 < count < target.tp:
        return
    needs_one = profile.model.decoder_type in _NEED_AN_EXPERT_A_RANK and not runs_on_transformers(profile)
    if target.expert_parallel or needs_one:
        yield refused(TP_MISALIGNED, f"{count} experts are too few for {target.tp} ranks", "model code")


def _check_kv_heads(profile: Profile) -> Iterator[Objection]:
    """Refuse more ranks than kv heads in GPT-OSS, whose code divides them among the ranks and never repeats them."""
    kv_heads = profile.model.config.text.kv_heads
    tp = profile.target.tp
    if profile.model.decoder_type == "gpt_oss" and kv_heads and kv_heads < tp:
        yield refused(TP_MISALIGNED, f"{kv_heads} key-value heads do not divide among {tp} ranks", "gpt_oss.py")
