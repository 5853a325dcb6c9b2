"""Which attention modules are fused, and how ranks split them, against the layers that vLLM builds."""

import pytest
from support import audit_of

import gptqkit
from gptqkit.formats.architectures import roles
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.vllm.profile import Vllm

pytestmark = pytest.mark.engines
ENGINE = "vllm@0.35.0"
MODELS = ("gptqmodel-deepseek_v3", "gptqmodel-qwen3_next", "gptqmodel-qwen3_5-mtp")


def in_decoder(name):
    """A name without its prefix, which vLLM changes in a wrapper."""
    return name.partition("layers.")[2]


def test_converted_models_load_with_the_layers_that_roles_describe(load_in_vllm, shared, tmp_path):
    folders = [tmp_path / name for name in MODELS]
    for folder in folders:
        report = gptqkit.convert(shared / "families" / folder.name, folder, engine=ENGINE, gpu="sm80", tp=2)
        assert report.ok, report.findings
    loads = load_in_vllm([(folder, "sm80", 2) for folder in folders])

    for folder, real in zip(folders, loads, strict=True):
        assert "error" not in real
        assert real["unwritten"] == real["unread"] == []
        layers = {in_decoder(name): layer for name, layer in real["layers"].items()}
        summary = ModelSummary(audit_of(folder).model, None)
        profile = Vllm(summary, parse_target(ENGINE, gpu="sm80", tp=2))
        modules = [*summary.model.linears, *summary.dense_modules]
        in_attention = [name for name in modules if "_attn." in name and not name.startswith("mtp.")]
        assert in_attention
        for module in in_attention:
            served = summary.served_name(module)
            if served != module:
                assert roles.leaf(module) in real["fused"][roles.leaf(served)]
            ours = {"splits_inputs": roles.split_of(module) == "row", "splits_outputs": profile.splits_outputs(module)}
            assert ours == layers[in_decoder(served)], module
