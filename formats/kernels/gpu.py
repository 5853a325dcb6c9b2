"""A GPU, known by its architecture and, where a card is named, by its memory."""

import difflib
import re
from typing import NamedTuple

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.kernels.cards import CARDS, Card
from gptqkit.formats.kernels.drivers import Device, devices

DEFAULT_GPU = "sm80"
_ARCHITECTURE = r"sm(?:[5-9]|1[0-9])\d|gfx(?:9\d[\da]|1\d{3})"
_SIZE = r"\b([1-9]\d{0,3}) ?gi?b\b|\b(144)g\b"
# What drivers print around a card's name: its brand, its socket and its kind of memory.
_BRANDING = (
    r"\b(?:nvidia|tesla|geforce|amd|instinct|radeon(?: ai)?(?: pro)?|tm|graphics|gpu|generation|blackwell|edition"
    r"|workstation|server|(?:with )?max q(?: design)?|dual slot|sff|sxm\d?(?: ac)?|pcie|dgxs|oam|vf|hbm\d?e?|mig \dg)\b"
)
_HOST_MEMORY = {"gh200": (120, 240, 480)}  # the size in this driver's name is the CPU's, beside the smaller GPU
_WAYS_TO_NAME = "a card (a100-40gb, rtx4090, mi300x), an architecture (sm80, gfx942) or auto"


class Gpu(NamedTuple):
    """An architecture, such as sm80 or gfx942, and the card if one is known."""

    name: str
    card: str | None = None  # as --gpu takes it
    memory: int | None = None  # in bytes
    size_assumed: bool = False  # the card is sold in several sizes, and `memory` is the largest

    @property
    def flag(self) -> str:
        """The shell-safe word that --gpu takes to mean this GPU."""
        return self.card or self.name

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
    """Read an architecture or a card's name, either with a size such as 40GB. `auto` asks this machine's driver."""
    name, size = _name_and_size(text or DEFAULT_GPU)
    if name == "auto":
        return _installed_gpu()
    if card := _card_named(name):
        return _of_card(card, size)
    if re.fullmatch(_ARCHITECTURE, name):
        return _of_architecture(name, size)
    nearest = _nearest_cards(name)
    fix = f"Did you mean {' or '.join(nearest)}? Otherwise give" if nearest else "Give"
    raise CannotRunError(f"--gpu {text!r} is unknown.", f"{fix} {_WAYS_TO_NAME}.")


def _name_and_size(text: str) -> tuple[str, int | None]:
    """The name as the table of cards spells it, and the size in GiB if the text gives one."""
    # A driver that cannot tell two cards apart prints both: "MI250X/MI250".
    words = re.sub(r"[\s_.()-]+", " ", text.lower().partition("/")[0])
    # The last size is that of a MIG slice.
    sizes = [int("".join(groups)) for groups in re.findall(_SIZE, words)]
    name = re.sub(_BRANDING, "", re.sub(_SIZE, "", words)).replace(" ", "")
    return name, sizes[-1] if sizes else None


def _card_named(name: str) -> Card | None:
    # People leave out the series: "4090", "7900xtx".
    return CARDS.get(name) or CARDS.get(f"rtx{name}") or CARDS.get(f"rx{name}")


def _of_card(card: Card, size: int | None) -> Gpu:
    if size in _HOST_MEMORY.get(card.name, ()):
        size = card.sizes[0]
    if size is None or card.sizes == (size,):
        return Gpu(card.architecture, card.name, card.memory(card.sizes[-1]), size_assumed=len(card.sizes) > 1)
    return Gpu(card.architecture, f"{card.name}-{size}gb", card.memory(size))


def _of_architecture(name: str, size: int | None) -> Gpu:
    return Gpu(name, f"{name}-{size}gb", size * 2**30) if size else Gpu(name)


def _nearest_cards(name: str) -> list[str]:
    """The known cards whose names are most like this one."""
    spelled = f"rtx{name}" if name[:1].isdigit() else name
    return difflib.get_close_matches(spelled, CARDS, n=3, cutoff=0.6)


def _installed_gpu() -> Gpu:
    """The one kind of GPU that this machine has."""
    found = [_of_device(device) for device in devices()]
    kinds = list(dict.fromkeys(gpu.flag for gpu in found))
    if len(kinds) > 1:
        choices = " or ".join(f"`--gpu {kind}`" for kind in kinds)
        raise CannotRunError(f"--gpu auto found cards that differ: {', '.join(kinds)}.", f"Name one: {choices}.")
    return min(found, key=lambda gpu: gpu.memory or 0)


def _of_device(device: Device) -> Gpu:
    """A device with the memory that its driver reports, under the name of its card if that is listed."""
    name, size = _name_and_size(device.name)
    card = _card_named(name)
    if device.memory:
        size = max(1, round(device.memory / 2**30))
    if card and device.architecture in (None, card.architecture):
        # A driver reports a little less than the size that the card is sold as.
        sold_as = next((sold for sold in card.sizes if size and 0.9 * sold <= size <= sold), size)
        gpu = _of_card(card, sold_as)
    elif device.architecture and re.fullmatch(_ARCHITECTURE, device.architecture):
        gpu = _of_architecture(device.architecture, size)
    else:
        message = f"--gpu auto found {device.name!r}, whose architecture is unknown."
        raise CannotRunError(message, "Give its architecture and size, as in `--gpu sm89-24gb`.")
    return gpu._replace(memory=device.memory or gpu.memory)
