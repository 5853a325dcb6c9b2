"""The cards that --gpu knows: each one's architecture, and the sizes in which it is sold."""

from typing import NamedTuple

# By architecture, each card as name:size. The name is the driver's, less its brand and spaces. The sizes are GiB.
_LISTED = {
    "sm60": "p100:12/16",
    "sm61": "p4:8 p40:24 gtx1060:3/6 gtx1070:8 gtx1070ti:8 gtx1080:8 gtx1080ti:11",
    "sm70": "v100:16/32 v100s:32 titanv:12/32",
    "sm75": """
        t4:16 t4g:16 titanrtx:24 quadrortx4000:8 quadrortx5000:16 quadrortx6000:24 quadrortx8000:48
        gtx1650:4 gtx1660:6 gtx1660super:6 gtx1660ti:6 rtx2060:6/12 rtx2060super:8 rtx2070:8 rtx2070super:8
        rtx2080:8 rtx2080super:8 rtx2080ti:11
    """,
    "sm80": "a100:40/80 a800:40/80 a30:24",
    "sm86": """
        a2:16 a10:24 a10g:24 a16:16 a40:48 rtxa2000:6/12 rtxa4000:16 rtxa4500:20 rtxa5000:24 rtxa5500:24
        rtxa6000:48 rtxa2000laptop:4/8 rtxa3000laptop:6/12 rtxa4000laptop:8 rtxa5000laptop:16 rtx3050:6/8
        rtx3060:8/12 rtx3060ti:8 rtx3070:8 rtx3070ti:8 rtx3080:10/12 rtx3080ti:12 rtx3090:24 rtx3090ti:24
        rtx3050laptop:4/6 rtx3050tilaptop:4 rtx3060laptop:6 rtx3070laptop:8 rtx3070tilaptop:8
        rtx3080laptop:8/16 rtx3080tilaptop:16
    """,
    "sm89": """
        l2:24 l4:24 l20:48 l40:48 l40s:48 rtx2000ada:16 rtx4000ada:20 rtx4500ada:24 rtx5000ada:32
        rtx5880ada:48 rtx6000ada:48 rtx2000adalaptop:8 rtx3500adalaptop:12 rtx4000adalaptop:12
        rtx5000adalaptop:16 rtx4060:8 rtx4060ti:8/16 rtx4070:12 rtx4070super:12 rtx4070ti:12
        rtx4070tisuper:16 rtx4080:16 rtx4080super:16 rtx4090:24 rtx4090d:24 rtx4050laptop:6 rtx4060laptop:8
        rtx4070laptop:8 rtx4080laptop:12 rtx4090laptop:16
    """,
    "sm90": "h100:80 h100nvl:94 h800:80 h800nvl:94 h200:141 h200nvl:141 h20:96/141 h203e:141 gh200:96/144",
    "sm100": "b100:192 b200:180 gb200:186",
    "sm103": "b300:270 gb300:279",
    "sm120": """
        rtxpro2000:16 rtxpro4000:24 rtxpro4500:32 rtxpro5000:48/72 rtxpro6000:96 rtx5050:8 rtx5060:8
        rtx5060ti:8/16 rtx5070:12 rtx5070ti:16 rtx5080:16 rtx5090:32 rtx5090d:24/32 rtx5050laptop:8
        rtx5060laptop:8 rtx5070laptop:8/12 rtx5070tilaptop:12 rtx5080laptop:16 rtx5090laptop:24
    """,
    "sm121": "gb10:128",
    "gfx906": "mi50:16/32 mi60:32",
    "gfx908": "mi100:32",
    # An MI250 is two devices, and a rank gets one of them.
    "gfx90a": "mi210:64 mi250:64 mi250x:64",
    "gfx942": "mi300:128/192 mi300a:128 mi300x:192 mi308x:192 mi325x:256",
    "gfx950": "mi350x:288 mi355x:288",
    "gfx1030": "rx6800:16 rx6800xt:16 rx6900xt:16 rx6950xt:16 w6800:32",
    "gfx1100": "rx7900gre:16 rx7900xt:20 rx7900xtx:24 w7800:32/48 w7900:48",
    "gfx1101": "rx7700xt:12 rx7800xt:16 w7700:16",
    "gfx1102": "rx7600:8 rx7600xt:16",
    "gfx1200": "rx9060xt:8/16",
    "gfx1201": "rx9070:16 rx9070gre:12 rx9070xt:16 r9700:32",
}
# As they are shipped, these cards set a sixteenth of their memory aside for error correction.
_ECC_BY_DEFAULT = ("t4", "t4g", "a2", "a10", "a10g", "a16", "a40", "l2", "l4", "l20", "l40", "l40s")


class Card(NamedTuple):
    """A model of card."""

    name: str
    architecture: str
    sizes: tuple[int, ...]  # in GiB, smallest first

    def memory(self, size: int) -> int:
        """The bytes that a program finds on the card of this size."""
        whole = size * 2**30
        return whole * 15 // 16 if self.name in _ECC_BY_DEFAULT and size in self.sizes else whole


def _card(entry: str, architecture: str) -> Card:
    name, sizes = entry.split(":")
    return Card(name, architecture, tuple(map(int, sizes.split("/"))))


_ALL = [_card(entry, architecture) for architecture, entries in _LISTED.items() for entry in entries.split()]
CARDS = {card.name: card for card in _ALL}
