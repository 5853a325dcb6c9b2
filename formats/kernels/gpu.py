"""A GPU, known by its architecture."""

import re
from typing import NamedTuple

from gptqkit.formats.faults import CannotRunError

DEFAULT_GPU = "sm80"
_CARDS = {
    "sm60": ("p100",),
    "sm61": ("p40", "gtx1080"),
    "sm70": ("v100",),
    "sm75": ("t4", "rtx2080", "rtx2080ti"),
    "sm80": ("a100", "a800", "a30"),
    "sm86": ("a10", "a10g", "a40", "a6000", "rtxa6000", "rtx3060", "rtx3080", "rtx3090"),
    "sm89": ("l4", "l20", "l40", "l40s", "rtx4070", "rtx4080", "rtx4090"),
    "sm90": ("h100", "h200", "h800", "h20", "gh200"),
    "sm100": ("b100", "b200", "gb200"),
    "sm120": ("rtx5080", "rtx5090"),
    "gfx906": ("mi50", "mi60"),
    "gfx908": ("mi100",),
    "gfx90a": ("mi210", "mi250", "mi250x"),
    "gfx942": ("mi300", "mi300a", "mi300x", "mi325x"),
    "gfx950": ("mi350x", "mi355x"),
    "gfx1100": ("rx7900xt", "rx7900xtx", "w7900"),
    "gfx1101": ("rx7800xt",),
    "gfx1201": ("rx9070", "rx9070xt", "r9700"),
}
_BY_CARD = {card: architecture for architecture, cards in _CARDS.items() for card in cards}
_ARCHITECTURE = r"sm(?:[5-9]|1[0-9])\d|gfx(?:9\d[\da]|1\d{3})"


class Gpu(NamedTuple):
    """An architecture, such as sm80 or gfx942."""

    name: str

    @property
    def rocm(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, as 80 for 8.0. It is 0 on ROCm."""
        if self.rocm:
            return 0
        return int(self.name.removeprefix("sm"))


def parse_gpu(text: str | None) -> Gpu:
    """Read an architecture or the name of a card."""
    name = re.sub(r"[\s_.-]", "", (text or DEFAULT_GPU).lower())
    # People leave out the brand: "4090", "7900xtx".
    for card in (name, f"rtx{name}", f"rx{name}"):
        if card in _BY_CARD:
            return Gpu(_BY_CARD[card])
    if not re.fullmatch(_ARCHITECTURE, name):
        raise CannotRunError(
            f"--gpu {text!r} is unknown.", "Give an architecture (sm80, gfx942) or a card (a100, mi300x)."
        )
    return Gpu(name)
