"""`demo`: the whole tool on a small checkpoint, offline."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from gptqkit.converter.convert import convert
from gptqkit.converter.report import ConvertReport
from gptqkit.converter.sample import SMALL_LLAMA, write_sample
from gptqkit.formats.containers.safetensors_file import read_header
from gptqkit.formats.receipt import RECEIPT
from gptqkit.formats.sources.folder import LocalFile
from gptqkit.formats.tensor import StoredTensor
from gptqkit.validators.arguments import system_errors
from gptqkit.validators.findings import Report
from gptqkit.validators.verify import VerifyReport, verify

_LAYOUTS = ("marlin", "exllama", "turbomind", "rocm")
_DAMAGED_LAYOUT = "exllama"
_DAMAGED_TENSOR = "model.layers.1.mlp.down_proj.exllama_qweight"
_DAMAGED_BYTE = 12345  # any byte of the tensor would do


@dataclass(frozen=True, kw_only=True)
class DemoReport(Report):
    """The result of `demo`. It is `ok` if every conversion was proved, and the comparison `damage` failed."""

    conversions: tuple[ConvertReport, ...]
    damaged_tensor: str
    damage: VerifyReport | None


def demo() -> DemoReport:
    """Convert a made-up checkpoint to four layouts with proofs, then flip one bit and catch it. It leaves no files."""
    with system_errors(), tempfile.TemporaryDirectory(prefix="gptqkit-demo-") as scratch:
        root = Path(scratch)
        source = root / "gptq"
        write_sample(source, SMALL_LLAMA)
        conversions = tuple(convert(source, root / layout, to=layout) for layout in _LAYOUTS)
        damage = None
        if all(report.ok for report in conversions):
            _flip_one_bit(root / _DAMAGED_LAYOUT)
            damage = verify(source, root / _DAMAGED_LAYOUT)
    caught = damage is not None and damage.proof is not None and bool(damage.proof.mismatches)
    return DemoReport(
        ok=caught,
        findings=tuple(finding for report in conversions for finding in report.findings),
        conversions=conversions,
        damaged_tensor=_DAMAGED_TENSOR,
        damage=damage,
    )


def _flip_one_bit(folder: Path) -> None:
    """Change one code of a converted checkpoint, and delete its receipt so that no checksum gives that away."""
    path = folder / "model.safetensors"
    tensors, _ = read_header(LocalFile(path, path.name))
    tensor = tensors[_DAMAGED_TENSOR]
    assert isinstance(tensor, StoredTensor)
    content = bytearray(path.read_bytes())
    content[tensor.offset + _DAMAGED_BYTE] ^= 1
    path.write_bytes(content)
    (folder / RECEIPT).unlink()
