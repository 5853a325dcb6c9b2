"""The ungated MLP of the families whose activation AWQ scales."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder


def scalable_mlp(model: Builder, block: str, names: tuple[str, str], bias: bool, width: Size, hidden: Size) -> None:
    """An ungated MLP. If its activation has scales, they see the hidden channels, which must then stay as they are."""
    if f"{block}.act.scales" not in model.stored:
        parts.mlp(model, block, width, names, bias, hidden)
        return
    up, down = names
    model.projection(f"{block}.{up}", hidden, width, bias)
    model.projection(f"{block}.{down}", width, hidden, bias)
