"""The labels of vllm_label_cases.py, put to vLLM's own loader."""

import pytest
import vllm_label_cases as cases
from engines.sweep.loader import Loader, Question
from support import copy_of, set_label

pytestmark = pytest.mark.engines
RELEASE = "0.35.0"


def test_loader_takes_the_labels_that_are_called_served_and_no_others(lab, tmp_path):
    expected = {}
    for name, (config, edits, verdicts) in cases.CASES.items():
        expected[cases.made(tmp_path / name, config, edits)] = verdicts[RELEASE] == cases.SERVED
    for name, (config, edits, layout, poorer) in cases.CONVERTED.items():
        (tmp_path / name).mkdir()
        out = cases.converted(tmp_path / name, config, edits, layout)
        damaged = copy_of(out, tmp_path / name / "poorer")
        set_label(damaged, **poorer)
        expected |= {out: True, damaged: False}

    loads = Loader(tmp_path / "records", lab).ask([Question(folder, "sm80", 1) for folder in expected])

    assert len(loads) == len(expected)
    disagreements = {
        str(asked.folder): str(load) for asked, load in loads.items() if load.is_clean != expected[asked.folder]
    }
    assert not disagreements
