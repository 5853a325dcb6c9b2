import json
from pathlib import Path

import pytest
from support import read_json


@pytest.fixture
def load_in_vllm(lab, shared, tmp_path):
    """Give stock vLLM a list of (folder, GPU, TP size). Returns what load_on_stubbed_gpus.py says of each."""

    def load(cases):
        cases_file = tmp_path / "cases.json"
        cases_file.write_text(json.dumps(cases, default=str))
        results_file = tmp_path / "loads.json"
        script = Path(__file__).with_name("load_on_stubbed_gpus.py")
        lab("vllm", "python", script, shared / "tools", cases_file, results_file, env={"VLLM_PLUGINS": "judge"})
        return read_json(results_file)

    return load
