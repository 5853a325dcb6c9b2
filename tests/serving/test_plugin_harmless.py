"""The plugin stays out of the way of a checkpoint that does not need it, whatever the vLLM."""

import subprocess

import pytest
import support
from plugin_support import ENGINE_TESTS, QWEN3, EngineError

pytestmark = ENGINE_TESTS

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
ACT_ORDER = GPTQ | {"desc_act": True}


@pytest.mark.parametrize(
    ("label", "flag", "claimed"),
    [
        (GPTQ, None, False),
        (GPTQ | {"sym": False}, None, False),
        (ACT_ORDER | {"group_size": -1}, None, False),
        (ACT_ORDER | {"quant_method": "awq"}, None, False),
        (GPTQ | {"dynamic": {"-:.*mlp": {"desc_act": True}}}, None, False),
        (GPTQ | {"dynamic": "nonsense"}, None, False),
        (ACT_ORDER, "moe_wna16", False),
        (ACT_ORDER, None, True),
        (ACT_ORDER, "gptq_marlin", True),
        (GPTQ | {"dynamic": {"+:.*mlp": {"desc_act": True}}}, None, True),
        (GPTQ | {"checkpoint_format": "marlin"}, None, True),
        (GPTQ | {"is_marlin_format": True}, None, True),
        ({"quant_method": "marlin", "group_size": 128}, None, True),
    ],
)
def test_claims(stubbed, label, flag, claimed):
    assert stubbed("claims", label=label, flag=flag) == claimed


def test_registering_is_idempotent_and_loads_no_numba(vllm_python, tmp_path):
    script = """if True:
        import sys
        from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, base_config
        before = set(sys.modules)
        import gptqkit.serving
        gptqkit.serving.register()
        gptqkit.serving.register()
        added = sorted(set(sys.modules) - before)
        print("RESULT", QUANTIZATION_METHODS.count("gptqkit"), "numba" in sys.modules, *added)
    """
    output = subprocess.run([*vllm_python, "-c", script], capture_output=True, text=True, check=True).stdout
    ours = ["gptqkit", "gptqkit.serving", "gptqkit.serving.compatibility", "gptqkit.serving.config"]
    assert output.partition("RESULT")[2].split() == ["1", "False", *ours]


@pytest.mark.parametrize("change", ["signature", "missing"])
def test_other_internals_stop_only_what_needs_the_plugin(stubbed, tmp_path, change):
    in_order = support.make_checkpoint(tmp_path / "in-order", QWEN3)
    (calls,), _ = stubbed("with_other_internals", change=change, path=in_order, gpu="sm80")
    assert (len(calls), stubbed.notes()) == (4, [])
    shuffled = support.make_checkpoint(tmp_path / "shuffled", QWEN3, act_order=True)
    with pytest.raises(EngineError, match=r"^LoadError: .*internals differ.*Install vllm==0\.35\.0"):
        stubbed("with_other_internals", change=change, path=shuffled, gpu="sm80")
