"""Every layout, by name."""

from gptqkit.formats.layouts import exllama, marlin, rocm
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.codec import KernelCodec
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.layouts.turbomind.writer import TURBOMIND

_ALL = (
    marlin.MARLIN,
    exllama.Exllama(),
    TURBOMIND,
    *rocm.LAYOUTS,
    GPTQ,
    GPTQ_V2,
    AWQ,
    COMPRESSED_TENSORS,
    DENSE,
)
LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in _ALL}
KERNEL_CODECS: dict[str, KernelCodec] = {codec.name: codec for codec in (*marlin.CODECS, exllama.CODEC, *rocm.CODECS)}
