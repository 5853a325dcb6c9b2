"""Real vLLM still builds what memory_in_vllm.json says that it does."""

import pytest
from engines.memory_cases import Case, folder_of, measure, pinned

pytestmark = pytest.mark.engines

# Repeated kv heads, sliding windows, latent attention, linear attention and parallel experts.
CASES = [
    Case("families/gptqmodel-llama-hadamard", 4),
    Case("families/gptqmodel-gemma3"),
    Case("families/gptqmodel-deepseek_v3", 4),
    Case("families/gptqmodel-qwen3_next", 2),
    Case("published/Qwen3-30B-A3B-GPTQ-Int4", 8, expert_parallel=True),
]


def test_the_pinned_figures_are_vllms(lab, tmp_path):
    questions = [(folder_of(model, tmp_path), *ranks) for model, *ranks in CASES]
    assert measure(lab, questions, tmp_path) == [pinned()[case] for case in CASES]
