"""The blocks that most families are made of: a stack of layers, attention, MLPs and experts."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from gptqkit.formats import limits
from gptqkit.formats.architectures.blueprint import Mlp, Projection, Size
from gptqkit.formats.architectures.builder import Builder

# An MLP's modules, the down projection last.
GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj")


def decoder(add_layer: Callable[[Builder, str, int], None]) -> Callable[[Builder], None]:
    """A family's `build` for the usual frame: embed_tokens, layers, norm and lm_head.

    `add_layer` is given each layer's name and number.
    """

    def build(model: Builder) -> None:
        root = model.root("model.", "embed_tokens")
        model.norm(f"{root}norm")
        for layer, number in model.layers(f"{root}layers"):
            add_layer(model, layer, number)
        model.embedding_and_head(f"{root}embed_tokens", model.hidden)

    return build


def two_norms(model: Builder, layer: str) -> None:
    """The norms before attention and before the MLP."""
    model.norm(f"{layer}.input_layernorm")
    model.norm(f"{layer}.post_attention_layernorm")


class Heads(NamedTuple):
    """The counts of attention heads, and the size of one."""

    query: int
    kv: int
    size: int

    @property
    def query_width(self) -> Size:
        return Size(self.query * self.size, "num_attention_heads x head_dim")

    @property
    def kv_width(self) -> Size:
        return Size(self.kv * self.size, "num_key_value_heads x head_dim")

    @property
    def qkv_width(self) -> Size:
        return Size((self.query + 2 * self.kv) * self.size, "(num_attention_heads + 2 num_key_value_heads) x head_dim")


def heads_of(model: Builder) -> Heads:
    config = model.config
    query = config.size("num_attention_heads")
    size = config.size("head_dim", config.default("head_dim") or model.hidden.value // query)
    # Null means as many as the query heads, but an absent count is the family's own, as in Gemma 3 4B and Pixtral.
    unstated = None if config.states("num_key_value_heads") else config.default("num_key_value_heads")
    return Heads(query, config.size("num_key_value_heads", unstated or query), size)


def attention(
    model: Builder, block: str, qkv_bias: bool = False, output_bias: bool = False, output: str = "o_proj"
) -> None:
    """Attention with q, k and v apart."""
    heads = heads_of(model)
    model.projection(f"{block}.q_proj", model.hidden, heads.query_width, qkv_bias)
    model.projection(f"{block}.k_proj", model.hidden, heads.kv_width, qkv_bias)
    model.projection(f"{block}.v_proj", model.hidden, heads.kv_width, qkv_bias)
    model.projection(f"{block}.{output}", heads.query_width, model.hidden, output_bias)


def attention_with_optional_bias(model: Builder, block: str) -> None:
    """Attention whose four projections all have a bias if `attention_bias` is on."""
    bias = model.config.switch("attention_bias")
    attention(model, block, qkv_bias=bias, output_bias=bias)


def head_norms(model: Builder, block: str) -> None:
    """q_norm and k_norm, each shared by all heads."""
    size = heads_of(model).size
    model.norm(f"{block}.q_norm", size)
    model.norm(f"{block}.k_norm", size)


def mlp(
    model: Builder,
    block: str,
    width: Size | None = None,
    names: tuple[str, ...] = GATE_UP_DOWN,
    bias: bool = False,
    hidden: Size | None = None,
) -> None:
    """An MLP, by default gated and `intermediate_size` wide. With one feeder among `names`, it has no gate."""
    width = width or model.size("intermediate_size")
    hidden = hidden or model.hidden
    *feeders, down = [f"{block}.{name}" for name in names]
    for feeder in feeders:
        model.projection(feeder, hidden, width, bias)
    model.projection(down, width, hidden, bias)
    model.blueprint.mlps.append(Mlp(tuple(feeders), down, width.value, width.key, gated=len(feeders) == 2))


def fused_mlp(model: Builder, block: str) -> None:
    """A gated MLP whose gate_up_proj gives the gate's outputs, then the up projection's."""
    width = model.size("intermediate_size")
    feeder = f"{block}.gate_up_proj"
    down = f"{block}.down_proj"
    model.projection(feeder, model.hidden, Size(2 * width.value, width.source))
    model.projection(down, width, model.hidden)
    model.blueprint.mlps.append(Mlp((feeder,), down, width.value, width.key, copies=2))


def experts(model: Builder, block: str, count_key: str, width: Size, names: tuple[str, ...] = GATE_UP_DOWN) -> None:
    """A router named `gate`, and its experts."""
    outputs = model.size(count_key, limit=limits.EXPERTS)
    count = outputs.value
    hidden = model.hidden
    model.projection(f"{block}.gate", hidden, outputs)
    if f"{block}.experts.gate_up_proj" in model.stored:  # dense experts, stacked as transformers 5 holds them
        model.tensor(f"{block}.experts.gate_up_proj", count, 2 * width.value, hidden.value)
        model.tensor(f"{block}.experts.down_proj", count, hidden.value, width.value)
        return
    numbered_mlps(model, f"{block}.experts", count, width, names)


def numbered_mlps(model: Builder, block: str, count: int, width: Size, names: tuple[str, ...] = GATE_UP_DOWN) -> None:
    """MLPs of one width and without biases, numbered from 0.

    A model may have tens of thousands, so they share their records.
    """
    hidden = model.hidden
    feeder = Projection(hidden.value, width.value, False, hidden.source, width.source)
    down = Projection(width.value, hidden.value, False, width.source, hidden.source)
    mlps = _numbered(block, count, width, names)
    projections = model.blueprint.projections
    for mlp in mlps:
        for module in mlp.feeders:
            projections[module] = feeder
        projections[mlp.down] = down
    model.blueprint.mlps += mlps


@lru_cache(maxsize=256)
def _numbered(block: str, count: int, width: Size, names: tuple[str, ...]) -> tuple[Mlp, ...]:
    """The MLPs of one block. A conversion has several blueprints, which share these."""
    *feeder_names, down_name = names
    gated = len(feeder_names) == 2
    mlps = []
    for number in range(count):
        prefix = f"{block}.{number}."
        feeders = tuple([prefix + name for name in feeder_names])
        mlps.append(Mlp(feeders, prefix + down_name, width.value, width.key, gated))
    return tuple(mlps)
