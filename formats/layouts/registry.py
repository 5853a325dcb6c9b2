"""Every layout, by name."""

from gptqkit.formats.layouts import exllama, marlin, rocm
from gptqkit.formats.layouts.awq import Awq
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.formats.layouts.compressed_tensors import CompressedTensors
from gptqkit.formats.layouts.dense import Dense
from gptqkit.formats.layouts.gptq import Gptq
from gptqkit.formats.layouts.turbomind.writer import TurboMind

_ALL = (
    marlin.MARLIN,
    exllama.Exllama(),
    TurboMind(),
    *rocm.LAYOUTS,
    Gptq(v2=False),
    Gptq(v2=True),
    Awq(),
    CompressedTensors(),
    Dense(),
)
LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in _ALL}
KERNEL_CODECS: dict[str, KernelCodec] = {codec.name: codec for codec in (*marlin.CODECS, exllama.CODEC, *rocm.CODECS)}
