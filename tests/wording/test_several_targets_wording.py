"""What `convert` says when no one output serves all of its targets."""

import pytest
from support import make_checkpoint

import gptqkit


@pytest.mark.parametrize(("bits", "conflict"), [(4, True), (8, False)])
def test_separate_outputs_are_suggested_only_if_they_would_do(tmp_path, bits, conflict):
    """vLLM takes asymmetric weights in a layout that ExLlamaV2 does not read, and ExLlamaV2 takes no 8 bits."""
    source = make_checkpoint(tmp_path / "source", sym=False, bits=bits)
    engines = ["vllm@0.35", "exllamav2"]
    report = gptqkit.convert(source, tmp_path / "out", engine=engines)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    assert {"convert for one at a time" in finding.fix for finding in errors} == {conflict}
    assert all(gptqkit.convert(source, tmp_path / engine, engine=engine).ok for engine in engines) == conflict
