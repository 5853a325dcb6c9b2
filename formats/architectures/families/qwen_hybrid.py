"""Qwen3-Next and Qwen3.5: most layers have linear attention, and the rest have full attention with a gate."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gptqkit.formats.architectures import drafts, parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.families import qwen
from gptqkit.formats.architectures.family import Family, Roles
from gptqkit.formats.architectures.wrapper import AS_TRANSFORMERS_5, unwrapped

# Where a config gives neither `layer_types` nor an interval, every fourth layer has full attention.
_FULL_ATTENTION_INTERVAL = 4
_BY_LINEAR_HEADS = "the linear attention's heads x head sizes"


@dataclass(frozen=True)
class _Hybrid:
    """What these families differ in."""

    fuses_inputs: bool  # linear attention has in_proj_qkvz and in_proj_ba, in place of four modules
    add_mlp: Callable[[Builder, str, int], None]  # given the MLP's name and the layer's number
    drafts_key: str

    def build(self, model: Builder) -> None:
        model = unwrapped(model, AS_TRANSFORMERS_5)
        parts.decoder(self._layer)(model)
        drafts.drafts_under_mtp(model, self.drafts_key, self._full_layer)

    def _layer(self, model: Builder, layer: str, number: int) -> None:
        if _has_full_attention(model, number):
            self._full_layer(model, layer, number)
            return
        parts.two_norms(model, layer)
        _linear_attention(model, f"{layer}.linear_attn", self.fuses_inputs)
        self.add_mlp(model, f"{layer}.mlp", number)

    def _full_layer(self, model: Builder, layer: str, number: int) -> None:
        parts.two_norms(model, layer)
        _gated_attention(model, f"{layer}.self_attn")
        self.add_mlp(model, f"{layer}.mlp", number)


def _has_full_attention(model: Builder, number: int) -> bool:
    kinds = model.config.layer_numbers("layer_types")
    if number < len(kinds):
        return bool(kinds[number] != "linear_attention")
    interval = max(model.config.size("full_attention_interval", _FULL_ATTENTION_INTERVAL), 1)
    return (number + 1) % interval == 0


def _gated_attention(model: Builder, block: str) -> None:
    """Qwen3's attention, whose q_proj also gives a gate for each head's output."""
    parts.attention_with_optional_bias(model, block)
    parts.head_norms(model, block)
    config = model.config
    if config.states("attn_output_gate") and not config.switch("attn_output_gate"):
        return
    queries = parts.heads_of(model).query_width
    queries_and_gates = Size(2 * queries.value, f"2 x {queries.source}")
    model.projection(f"{block}.q_proj", model.hidden, queries_and_gates, config.switch("attention_bias"))


def _linear_attention(model: Builder, block: str, fuses_inputs: bool) -> None:
    """A gated delta net. q, k and v pass through a convolution, z gates the output, and b and a steer each head."""
    config = model.config
    heads = config.size("linear_num_value_heads")
    head_size = config.size("linear_value_head_dim")
    values = heads * head_size
    keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
    convolved = 2 * keys + values
    if fuses_inputs:
        outputs = {"qkvz": convolved + values, "ba": 2 * heads}
    else:
        outputs = {"qkv": convolved, "z": values, "b": heads, "a": heads}
    for letters, width in outputs.items():
        model.projection(f"{block}.in_proj_{letters}", model.hidden, Size(width, _BY_LINEAR_HEADS))
    model.tensor(f"{block}.conv1d.weight", convolved, 1, config.size("linear_conv_kernel_dim"))
    model.tensor(f"{block}.dt_bias", heads)
    model.tensor(f"{block}.A_log", heads)
    model.norm(f"{block}.norm", head_size)
    model.projection(f"{block}.out_proj", Size(values, _BY_LINEAR_HEADS), model.hidden)


def _dense_mlp(model: Builder, block: str, number: int) -> None:
    parts.mlp(model, block)


def _experts(model: Builder, block: str, number: int) -> None:
    qwen.experts_with_a_shared_one(model, block)


def _experts_in_chosen_layers(model: Builder, block: str, number: int) -> None:
    if qwen.has_experts(model, number):
        qwen.experts_with_a_shared_one(model, block)
    else:
        parts.mlp(model, block)


_QWEN3_NEXT = _Hybrid(fuses_inputs=True, add_mlp=_experts_in_chosen_layers, drafts_key="num_nextn_predict_layers")
_QWEN3_5 = _Hybrid(fuses_inputs=False, add_mlp=_dense_mlp, drafts_key="mtp_num_hidden_layers")
_QWEN3_5_MOE = replace(_QWEN3_5, add_mlp=_experts)
# How ranks share in_proj_b and in_proj_a depends on the engine: see `roles.is_head_gate`.
_QWEN3_NEXT_ROLES = Roles(column_split=("in_proj_qkvz",), row_split=("linear_attn.out_proj",))
_QWEN3_5_ROLES = Roles(
    fused_into={
        **dict.fromkeys(("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"), "in_proj_qkvz"),
        **dict.fromkeys(("linear_attn.in_proj_b", "linear_attn.in_proj_a"), "in_proj_ba"),
    },
    column_split=("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    row_split=("linear_attn.out_proj",),
)
FAMILIES = (
    Family("qwen3_next", "Qwen3Next", _QWEN3_NEXT.build, roles=_QWEN3_NEXT_ROLES),
    Family("qwen3_5_text", "Qwen3_5", _QWEN3_5.build, roles=_QWEN3_5_ROLES),
    Family("qwen3_5_moe_text", "Qwen3_5Moe", _QWEN3_5_MOE.build, roles=_QWEN3_5_ROLES),
)
