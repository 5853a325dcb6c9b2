"""Listed families are checked and converted without torch or transformers."""

import subprocess
import sys

import tiny_models
from family_cases.llama_like import DEEPSEEK
from family_cases.tiny import DECODER, every_case
from remote_cases import TINY, checkpoint

REMOTE = TINY | {"kimi_k2": DECODER | DEEPSEEK | {"model_type": "kimi_k2", "first_k_dense_replace": 1}}
SCRIPT = """
import sys, gptqkit
for folder in sys.argv[2:]:
    assert gptqkit.validate(folder).ok, folder
    assert gptqkit.convert(folder, sys.argv[1], to="awq", overwrite=True).ok, folder
    assert not sys.modules.keys() & {"torch", "transformers"}, folder
    print(folder)
"""


def test_no_listed_family_imports_torch(tmp_path):
    folders = [tiny_models.quantized_folder(case) for case in every_case()]
    folders += [checkpoint(tmp_path / name, config, group_size=32) for name, config in REMOTE.items()]
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "out", *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [str(folder) for folder in folders]
