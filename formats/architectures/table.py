"""The common model families, as data. Tests compare each with transformers' own model."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gptqkit.formats import limits
from gptqkit.formats.architectures.blueprint import Blueprint, Mlp, Projection
from gptqkit.formats.faults import LIMIT_EXCEEDED, unreadable

if TYPE_CHECKING:
    from gptqkit.formats.config import ModelConfig
    from gptqkit.formats.model import Model

_TWO_NORMS = ("input_layernorm", "post_attention_layernorm")
_FOUR_NORMS = (*_TWO_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")


@dataclass(frozen=True)
class Family:
    """A str in place of a bool names the config key that decides."""

    class_prefix: str
    attention: str = "standard"
    mlp: str = "gated"
    norms: tuple[str, ...] = _TWO_NORMS
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    head_norms: bool | str = False
    tied: bool = False
    head_dim: int | None = None


_BIASED = Family("", qkv_bias="attention_bias", output_bias="attention_bias")
_COHERE = replace(_BIASED, class_prefix="Cohere", norms=_TWO_NORMS[:1], head_norms="use_qk_norm", tied=True)
_GEMMA = replace(_BIASED, class_prefix="Gemma", tied=True, head_dim=256)
FAMILIES = {
    "llama": replace(_BIASED, class_prefix="Llama", mlp_bias="mlp_bias"),
    "mistral": Family("Mistral"),
    "mixtral": Family("Mixtral", mlp="mixtral"),
    "qwen2": Family("Qwen2", qkv_bias=True),
    "qwen2_moe": Family("Qwen2Moe", mlp="qwen_moe", qkv_bias="qkv_bias"),
    "qwen3": replace(_BIASED, class_prefix="Qwen3", head_norms=True, head_dim=128),
    "qwen3_moe": replace(_BIASED, class_prefix="Qwen3Moe", mlp="qwen_moe", head_norms=True),
    "cohere": _COHERE,
    "cohere2": replace(_COHERE, class_prefix="Cohere2", head_norms=False),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA, class_prefix="Gemma2", norms=_FOUR_NORMS),
    "gemma3_text": replace(_GEMMA, class_prefix="Gemma3", norms=_FOUR_NORMS, head_norms=True),
    "phi": Family("Phi", "phi", "phi", _TWO_NORMS[:1], qkv_bias=True, output_bias=True, mlp_bias=True),
    "phi3": Family("Phi3", "fused", "fused"),
    "deepseek_v2": replace(_BIASED, class_prefix="DeepseekV2", attention="latent", mlp="deepseek", mlp_bias="mlp_bias"),
    "deepseek_v3": replace(_BIASED, class_prefix="DeepseekV3", attention="latent", mlp="deepseek"),
    "opt": Family("OPT", tied=True),
    "gpt2": Family("GPT2", tied=True),
}
_ON_BY_DEFAULT = ("qkv_bias", "enable_bias", "do_layer_norm_before", "layer_norm_elementwise_affine")
_WITH_HEAD = ("ForCausalLM", "LMHeadModel")
_WITHOUT_HEAD = ("Model", "ForSequenceClassification", "ForTokenClassification")


def blueprint_of(model: "Model") -> Blueprint | None:
    """None for a family outside the table, or a config that leaves out its sizes."""
    names = {*model.linears, *model.unreadable, *(name.removesuffix(".weight") for name in model.tensors)}
    return build_blueprint(model.config, names)


def build_blueprint(config: "ModelConfig", names: Collection[str] = ()) -> Blueprint | None:
    """`names`, the checkpoint's modules, picks among a family's spellings."""
    family = FAMILIES.get(config.model_type)
    if family is None:
        return None
    named = None if config.architecture is None else config.architecture.lower()
    endings = {(family.class_prefix + ending).lower(): ending for ending in _WITH_HEAD + _WITHOUT_HEAD}
    if named is not None and named not in endings:
        return None  # custom code that borrows the family's model_type
    try:
        return _Builder(config, family, names).build(named is None or endings[named] in _WITH_HEAD)
    except LookupError:
        return None


class _Builder:
    def __init__(self, config: "ModelConfig", family: Family, names: Collection[str]) -> None:
        self.config, self.family, self.names = config, family, names
        self.plan = Blueprint()
        self.hidden = self.size("n_embd" if config.model_type == "gpt2" else "hidden_size")

    def size(self, key: str, default: int | None = None, limit: int = limits.DIMENSION) -> int:
        return self.config.size(key, default, limit)

    def on(self, switch: bool | str) -> bool:
        if isinstance(switch, bool):
            return switch
        return self.config.switch(switch, switch in _ON_BY_DEFAULT)

    def prefix(self, usual: str, inner: str) -> str:
        """Checkpoints of a bare model, and some old ones, leave the outer name off."""
        return "" if inner in self.names else usual

    def build(self, has_head: bool) -> Blueprint:
        plan, vocabulary = self.plan, self.size("vocab_size")
        body = {"opt": self.opt, "gpt2": self.gpt2}.get(self.config.model_type, self.decoder)
        width = body()
        plan.tensors[plan.embedding] = (vocabulary, width)
        plan.tied = self.config.switch("tie_word_embeddings", self.family.tied)
        if has_head:
            plan.projections["lm_head"] = Projection(
                width, vocabulary, self.family.attention == "phi", outputs_from="vocab_size"
            )
        else:
            plan.head = None
        return plan

    def layers(self, key: str) -> range:
        self.plan.layers = self.size(key, limit=limits.LAYERS)
        return range(self.plan.layers)

    def norm(self, name: str, *shape: int, bias: bool = False) -> None:
        for part in ("weight", "bias") if bias else ("weight",):
            self.plan.tensors[f"{name}.{part}"] = shape or (self.hidden,)

    def decoder(self) -> int:
        root, phi = self.prefix("model.", "embed_tokens"), self.family.attention == "phi"
        self.plan.embedding = f"{root}embed_tokens.weight"
        self.norm(root + ("final_layernorm" if phi else "norm"), bias=phi)
        for number in self.layers("num_hidden_layers"):
            layer = f"{root}layers.{number}"
            for name in self.family.norms:
                self.norm(f"{layer}.{name}", bias=phi)
            (self.latent_attention if self.family.attention == "latent" else self.attention)(f"{layer}.self_attn")
            self.feed_forward(layer, number)
            if len(self.plan.projections) > limits.TENSORS:
                raise unreadable(LIMIT_EXCEEDED, f"The config asks for over {limits.TENSORS:,} modules.", "config.json")
        return self.hidden

    def attention(self, block: str) -> None:
        family, add = self.family, self.plan.projections
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", heads)
        head_dim = self.size("head_dim", family.head_dim or self.hidden // heads)
        query, kv = "num_attention_heads x head_dim", "num_key_value_heads x head_dim"
        parts = {"q_proj": (heads, query), "k_proj": (kv_heads, kv), "v_proj": (kv_heads, kv)}
        if family.attention == "fused":
            parts = {"qkv_proj": (heads + 2 * kv_heads, "(num_attention_heads + 2 num_key_value_heads) x head_dim")}
        for name, (count, keys) in parts.items():
            add[f"{block}.{name}"] = Projection(
                self.hidden, count * head_dim, self.on(family.qkv_bias), outputs_from=keys
            )
        output = "dense" if family.attention == "phi" else "o_proj"
        add[f"{block}.{output}"] = Projection(heads * head_dim, self.hidden, self.on(family.output_bias), query)
        for name, count in (("q", heads), ("k", kv_heads)):
            if self.on(family.head_norms):
                self.norm(f"{block}.{name}_norm", *((count,) if family.head_norms == "use_qk_norm" else ()), head_dim)
            if family.attention == "phi" and self.on("qk_layernorm"):
                self.norm(f"{block}.{name}_layernorm", head_dim, bias=True)

    def latent_attention(self, block: str) -> None:
        add, bias = self.plan.projections, self.on(self.family.qkv_bias)
        heads, rope, plain = map(self.size, ("num_attention_heads", "qk_rope_head_dim", "qk_nope_head_dim"))
        value, kv_rank, keys = self.size("v_head_dim"), self.size("kv_lora_rank"), "num_attention_heads x head sizes"
        if not self.config.states("q_lora_rank"):
            raise KeyError("q_lora_rank")
        if self.size("q_lora_rank", 0):
            rank = self.size("q_lora_rank")
            add[f"{block}.q_a_proj"] = Projection(self.hidden, rank, bias, outputs_from="q_lora_rank")
            add[f"{block}.q_b_proj"] = Projection(rank, heads * (rope + plain), False, "q_lora_rank", keys)
            self.norm(f"{block}.q_a_layernorm", rank)
        else:
            add[f"{block}.q_proj"] = Projection(self.hidden, heads * (rope + plain), outputs_from=keys)
        add[f"{block}.kv_a_proj_with_mqa"] = Projection(
            self.hidden, kv_rank + rope, bias, outputs_from="kv_lora_rank + qk_rope_head_dim"
        )
        add[f"{block}.kv_b_proj"] = Projection(kv_rank, heads * (plain + value), False, "kv_lora_rank", keys)
        add[f"{block}.o_proj"] = Projection(heads * value, self.hidden, bias, keys)
        self.norm(f"{block}.kv_a_layernorm", kv_rank)

    def mlp(self, block: str, names: tuple[str, ...], key: str, width: int = 0, bias: bool = False) -> None:
        """`names` ends with the down projection. Give `width` where `key` alone does not."""
        size = width or self.size(key)
        *feeders, down = (f"{block}.{name}" for name in names)
        fused = names[0] == "gate_up_proj"
        for feeder in feeders:
            self.plan.projections[feeder] = Projection(self.hidden, size * (1 + fused), bias, outputs_from=key)
        self.plan.projections[down] = Projection(size, self.hidden, bias, key)
        self.plan.mlps.append(Mlp(tuple(feeders), down, size, None if width else key, fused or len(feeders) == 2))

    def experts(self, block: str, names: tuple[str, ...], count_key: str, width_key: str) -> None:
        count, width = self.size(count_key, limit=limits.EXPERTS), self.size(width_key)
        self.plan.projections[f"{block}.gate"] = Projection(self.hidden, count, outputs_from=count_key)
        if f"{block}.experts.gate_up_proj" in self.names:  # dense experts, stacked as transformers 5 holds them
            self.plan.tensors[f"{block}.experts.gate_up_proj"] = (count, 2 * width, self.hidden)
            self.plan.tensors[f"{block}.experts.down_proj"] = (count, self.hidden, width)
            return
        for number in range(count):
            self.mlp(f"{block}.experts.{number}", names, width_key)

    def feed_forward(self, layer: str, number: int) -> None:
        kind, block, bias = self.family.mlp, f"{layer}.mlp", self.on(self.family.mlp_bias)
        gated = ("gate_proj", "up_proj", "down_proj")
        if kind == "mixtral" and f"{block}.gate" in self.names:
            self.experts(block, gated, "num_local_experts", "intermediate_size")
        elif kind == "mixtral":
            self.experts(f"{layer}.block_sparse_moe", ("w1", "w3", "w2"), "num_local_experts", "intermediate_size")
        elif kind == "qwen_moe" and self.qwen_layer_is_sparse(number):
            self.experts(block, gated, "num_experts", "moe_intermediate_size")
            if self.config.model_type == "qwen2_moe":
                self.mlp(f"{block}.shared_expert", gated, "shared_expert_intermediate_size")
                self.plan.projections[f"{block}.shared_expert_gate"] = Projection(self.hidden, 1)
        elif kind == "deepseek" and self.deepseek_layer_is_sparse(number):
            self.experts(block, gated, "n_routed_experts", "moe_intermediate_size")
            if self.config.model_type == "deepseek_v3":
                self.plan.tensors[f"{block}.gate.e_score_correction_bias"] = (self.size("n_routed_experts"),)
            if shared := self.size("n_shared_experts", 0) * self.size("moe_intermediate_size"):
                self.mlp(f"{block}.shared_experts", gated, "n_shared_experts x moe_intermediate_size", shared, bias)
        elif kind == "phi":
            self.mlp(block, ("fc1", "fc2"), "intermediate_size", bias=bias)
        elif kind == "fused" and f"{block}.gate_proj" not in self.names:
            self.mlp(block, ("gate_up_proj", "down_proj"), "intermediate_size")
        else:
            self.mlp(block, gated, "intermediate_size", bias=bias)

    def qwen_layer_is_sparse(self, number: int) -> bool:
        dense = self.config.layer_numbers("mlp_only_layers")
        listed = isinstance(dense, list) and number in dense
        return not listed and (number + 1) % max(self.size("decoder_sparse_step", 1), 1) == 0

    def deepseek_layer_is_sparse(self, number: int) -> bool:
        first = self.size("first_k_dense_replace", 3 if self.config.model_type == "deepseek_v3" else 0)
        return number >= first and number % max(self.size("moe_layer_freq", 1), 1) == 0

    def opt(self) -> int:
        root, bias = self.prefix("model.", "decoder.embed_tokens") + "decoder", self.on("enable_bias")
        width, affine = self.size("word_embed_proj_dim", self.hidden), self.on("layer_norm_elementwise_affine")
        self.plan.embedding = f"{root}.embed_tokens.weight"
        self.plan.tensors[f"{root}.embed_positions.weight"] = (self.size("max_position_embeddings") + 2, self.hidden)
        if width != self.hidden:
            self.plan.projections[f"{root}.project_in"] = Projection(width, self.hidden, False, "word_embed_proj_dim")
            self.plan.projections[f"{root}.project_out"] = Projection(self.hidden, width)
        if affine and self.on("do_layer_norm_before") and not self.on("_remove_final_layer_norm"):
            self.norm(f"{root}.final_layer_norm", bias=True)
        for number in self.layers("num_hidden_layers"):
            layer = f"{root}.layers.{number}"
            for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
                self.plan.projections[f"{layer}.self_attn.{name}"] = Projection(self.hidden, self.hidden, bias)
            self.mlp(layer, ("fc1", "fc2"), "ffn_dim", bias=bias)
            for name in ("self_attn_layer_norm", "final_layer_norm") if affine else ():
                self.norm(f"{layer}.{name}", bias=True)
        return width

    def gpt2(self) -> int:
        root, hidden = self.prefix("transformer.", "wte"), self.hidden
        self.plan.embedding = f"{root}wte.weight"
        self.plan.tensors[f"{root}wpe.weight"] = (self.size("n_positions"), hidden)
        self.norm(f"{root}ln_f", bias=True)
        for number in self.layers("n_layer"):
            layer = f"{root}h.{number}"
            self.plan.projections[f"{layer}.attn.c_attn"] = Projection(hidden, 3 * hidden, True, "n_embd", "n_embd")
            self.plan.projections[f"{layer}.attn.c_proj"] = Projection(hidden, hidden, True, "n_embd", "n_embd")
            self.mlp(f"{layer}.mlp", ("c_fc", "c_proj"), "n_inner", self.size("n_inner", 4 * hidden), bias=True)
            self.norm(f"{layer}.ln_1", bias=True)
            self.norm(f"{layer}.ln_2", bias=True)
        return hidden
