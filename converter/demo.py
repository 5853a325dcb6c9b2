"""`demo`: the whole tool on a small checkpoint, offline."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from gptqkit.converter.convert import ConvertReport, convert
from gptqkit.converter.sample import SMALL_LLAMA, write_sample
from gptqkit.formats.containers.safetensors_file import read_header
from gptqkit.formats.receipt import RECEIPT
from gptqkit.formats.sources.folder import LocalFile
from gptqkit.formats.tensor import StoredTensor
from gptqkit.validators.arguments import system_errors
from gptqkit.validators.findings import Report
from gptqkit.validators.verify import VerifyReport, verify

_LAYOUTS = ("marlin", "exllama", "turbomind", "rocm")
_DAMAGED = "model.layers.1.mlp.down_proj.exllama_qweight"


@dataclass(frozen=True, kw_only=True)
class DemoReport(Report):
    """`ok` means that every conversion was proved and that `damage`, the last comparison, failed as it must."""

    conversions: tuple[ConvertReport, ...]
    damaged_tensor: str
    damage: VerifyReport | None


def demo() -> DemoReport:
    """Convert a made-up checkpoint to four layouts with proofs, then flip one bit and catch it. It leaves no files."""
    with system_errors(), tempfile.TemporaryDirectory(prefix="gptqkit-demo-") as scratch:
        root = Path(scratch)
        write_sample(root / "gptq", SMALL_LLAMA)
        conversions = tuple(convert(root / "gptq", root / layout, to=layout) for layout in _LAYOUTS)
        damage = None
        if all(report.ok for report in conversions):
            _flip_one_bit(root / "exllama" / "model.safetensors")
            (root / "exllama" / RECEIPT).unlink()  # so that no checksum gives it away
            damage = verify(root / "gptq", root / "exllama")
    caught = damage is not None and damage.proof is not None and bool(damage.proof.mismatches)
    findings = tuple(finding for report in conversions for finding in report.findings)
    return DemoReport(ok=caught, findings=findings, conversions=conversions, damaged_tensor=_DAMAGED, damage=damage)


def _flip_one_bit(path: Path) -> None:
    tensor = read_header(LocalFile(path, path.name))[0][_DAMAGED]
    assert isinstance(tensor, StoredTensor)
    content = bytearray(path.read_bytes())
    content[tensor.offset + 12345] ^= 1
    path.write_bytes(content)
