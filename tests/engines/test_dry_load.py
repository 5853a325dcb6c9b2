"""The dry load in a real vLLM 0.35, without the lab's platform or its environment."""

import pytest
import torch
from safetensors.torch import load_file
from support import LLAMA, copy_of, edit_tensors, make_checkpoint, rules, set_config

import gptqkit
from gptqkit.validators.engines.dry_loads import shared_dry_loaders

pytestmark = pytest.mark.engines

SOUND = "checkpoints/gptqmodel-llama-4bit-g128-sym"


@pytest.fixture(scope="module")
def python(lab):
    """The lab's Python. Its vLLM is started once for all these tests."""
    with shared_dry_loaders():
        yield lab("vllm", "python", "-c", "import sys; print(sys.executable)").strip()


@pytest.fixture
def ask(python):
    def validated(folder, **options):
        report = gptqkit.validate(folder, engine="vllm", engine_python=python, **options)
        return report, report.checkpoints[0].verdicts[0]

    return validated


@pytest.mark.parametrize(("gpu", "kernel"), [("a100", "Marlin"), ("h100", "Machete"), ("mi300x", "TritonW4A16")])
def test_a_sound_checkpoint_loads_with_each_cards_kernel(ask, shared, gpu, kernel):
    _, verdict = ask(shared / SOUND, gpu=gpu)
    assert (verdict.status, verdict.evidence, verdict.float_type) == ("served", "engine", "float16")
    assert verdict.kernels[0] == kernel


def test_a_refusal_quotes_vllm(ask, shared):
    _, verdict = ask(shared / SOUND, gpu="v100")
    assert (verdict.status, verdict.evidence) == ("refused", "engine")
    assert "ValueError at marlin_utils.py" in verdict.reason


def test_an_assertion_is_a_refusal_if_the_same_model_builds_on_one_rank(ask, tmp_path):
    heads = {"hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 3}
    _, verdict = ask(make_checkpoint(tmp_path / "model", LLAMA | heads, group_size=64), tp=2)
    assert (verdict.status, verdict.evidence, verdict.working_tp[0]) == ("refused", "engine", 1)
    assert "AssertionError" in verdict.reason


def test_a_cut_group_leaves_scales_unread(ask, shared):
    _, verdict = ask(shared / "families/gptqmodel-deepseek_v3", tp=2)
    assert (verdict.status, verdict.evidence) == ("silently wrong", "engine")
    assert "down_proj.scales" in verdict.reason
    assert 2 not in verdict.working_tp


def test_a_parameter_without_its_tensor_is_left_unfilled(ask, tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    with edit_tensors(folder) as tensors:
        del tensors["model.norm.weight"]
    _, verdict = ask(folder)
    assert (verdict.status, verdict.evidence) == ("silently wrong", "engine")
    assert "model.norm.weight" in verdict.reason


def test_a_pickle_is_loaded_from_its_outline(ask, shared, tmp_path):
    folder = copy_of(shared / SOUND, tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert ask(folder)[1].evidence == "engine"


def test_a_draft_model_is_loaded_too(ask, shared):
    _, verdict = ask(shared / "families/rounded-glm4_moe-mtp")
    assert (verdict.evidence, verdict.draft_loads) == ("engine", True)


def test_whole_experts_keep_a_kernel_that_slices_lose(ask, shared):
    folder = shared / "families/gptqmodel-deepseek_v3"
    assert "Triton MoE" in ask(folder, tp=2)[1].kernels
    assert "Marlin MoE" in ask(folder, tp=2, expert_parallel=True)[1].kernels


def test_an_absent_package_is_not_the_checkpoints_fault(ask, shared):
    report, verdict = ask(shared / "families/gptqmodel-mistral3")
    assert "dry-load-failed" in rules(report, "warning")
    assert verdict.evidence != "engine"


def test_remote_code_is_never_run(ask, tmp_path):
    folder = make_checkpoint(tmp_path / "model", LLAMA)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    set_config(folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig"})
    report, _ = ask(folder)
    assert "dry-load-failed" in rules(report, "warning")
    assert not (tmp_path / "ran").exists()


def test_a_rescue_is_loaded_as_planned_and_as_written(python, ask, shared, tmp_path):
    source = shared / "families/gptqmodel-deepseek_v3"
    report = gptqkit.convert(source, tmp_path / "out", engine="vllm", tp=2, engine_python=python)
    assert (report.written, report.already_served) == (True, False)
    assert (report.verdict.status, report.verdict.evidence) == ("served", "engine")
    assert ask(tmp_path / "out", tp=2)[1] == report.verdict
