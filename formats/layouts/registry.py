"""Every layout. To add one, write a module that lists its `LAYOUTS`, and name the module here."""

from importlib import import_module

from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.formats.layouts.gptq import SUFFIXES as GPTQ_SUFFIXES

# In the order of `convert --help`. A checkpoint goes to the first layout that recognises it.
_MODULES = (
    "marlin",
    "exllama",
    "turbomind.layout",
    "rocm",
    "gptq",
    "awq",
    "compressed_tensors",
    "dense",
)


def _load() -> list[Layout]:
    layouts: list[Layout] = []
    for name in _MODULES:
        layouts += import_module(f"{__package__}.{name}").LAYOUTS
    return layouts


READABLE = _load()
# Those that `--to` can name.
LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in READABLE if layout.is_selectable}
KERNEL_CODECS: dict[str, KernelCodec] = {codec.name: codec for layout in READABLE for codec in layout.kernel_codecs}
# The tensor suffixes that only packed codes have.
PACKED_SUFFIXES = frozenset(suffix for layout in READABLE for suffix in layout.packed_suffixes())
# Any of these shows that a checkpoint with no config is packed. qzeros does so even if the codes are lost.
SIGNS_OF_PACKING = PACKED_SUFFIXES | {GPTQ_SUFFIXES["zeros"]}
