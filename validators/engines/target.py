"""An engine at a version, on a GPU, at a tensor-parallel size."""

import re
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gptqkit.formats.faults import CannotRunError

Version: TypeAlias = tuple[int, ...]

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


class Gpu(NamedTuple):
    name: str  # the architecture

    @property
    def rocm(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        """0 on ROCm."""
        return 0 if self.rocm else int(self.name[2:])


def parse_gpu(text: str | None) -> Gpu:
    name = re.sub(r"[\s_.-]", "", (text or DEFAULT_GPU).lower())
    name = _BY_CARD.get(name) or _BY_CARD.get(f"rtx{name}") or _BY_CARD.get(f"rx{name}") or name
    if not re.fullmatch(r"sm(?:[5-9]|1[0-9])\d|gfx(?:9\d[\da]|1\d{3})", name):
        raise CannotRunError(
            f"--gpu {text!r} is unknown.", "Give an architecture (sm80, gfx942) or a card (a100, mi300x)."
        )
    return Gpu(name)


def parse_version(text: str) -> Version:
    match = re.match(r"v?(\d{1,6}(?:\.\d{1,6}){0,2})(?:$|[.+a-z-])", text)
    if not match:
        raise CannotRunError(f"{text!r} is not a version.", "Give one such as vllm@0.29 or lmdeploy@0.7.3.")
    return tuple(map(int, match[1].split(".")))


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


@dataclass(frozen=True)
class Target:
    engine: str
    version: Version
    version_from: str  # "named", "installed" or "newest known"
    gpu: Gpu
    tp: int

    def since(self, *version: int) -> bool:
        """A version given without its last number stands for the latest of that series."""
        return (*self.version, 999, 999)[:3] >= version

    def __str__(self) -> str:
        return f"{self.engine} {dotted(self.version)}"
