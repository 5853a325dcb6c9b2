"""The checks of the written files. tests/converter/mutations shows that each of them can fail."""

import subprocess
import sys

import numpy as np
from support import make_checkpoint

import gptqkit


def test_bfloat16_shards_are_opened_by_the_library_without_torch(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    script = (
        "import sys, gptqkit;"
        "assert gptqkit.convert(*sys.argv[1:], to='gptq', dtype='bfloat16').ok;"
        "print('safetensors' in sys.modules, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, source, tmp_path / "out"], text=True)
    assert printed.split() == ["True", "False"]


def test_copy_of_several_chunks_has_the_sources_bytes(tmp_path):
    source = make_checkpoint(tmp_path / "source")
    content = np.random.default_rng(0).bytes(9_000_001)
    (source / "figure.png").write_bytes(content)
    assert gptqkit.convert(source, tmp_path / "out", to="gptq").ok
    assert (tmp_path / "out" / "figure.png").read_bytes() == content
