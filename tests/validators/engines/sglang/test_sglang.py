"""SGLang's verdicts that differ from release to release."""

import pytest
from support import make_checkpoint

import gptqkit


@pytest.mark.parametrize(
    ("release", "gpu", "symmetric", "expected"),
    [
        ("0.5.10", "a100", False, "served"),
        ("0.5.23", "a100", False, "refused"),
        ("0.5.23", "mi300x", True, "refused"),
        ("1.0.1", "mi300x", True, "served"),
        ("0.4.1", "a100", True, "unknown"),
        ("1.0.2", "a100", True, "unknown"),
    ],
)
def test_gptq_by_release_and_gpu(tmp_path, release, gpu, symmetric, expected):
    folder = make_checkpoint(tmp_path / "model", sym=symmetric)
    (verdict,) = gptqkit.validate(folder, engine=f"sglang@{release}", gpu=gpu).checkpoints[0].verdicts
    assert verdict.status == expected
