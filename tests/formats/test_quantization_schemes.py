"""Which settings a quantization config gives to each module."""

import pytest

from gptqkit.formats.quantization_config import QuantizationConfig

Q_PROJ = "model.layers.0.self_attn.q_proj"
UP_PROJ = "model.layers.0.mlp.up_proj"
DOWN_PROJ = "model.layers.0.mlp.down_proj"


def test_dynamic_exclusion_wins_only_where_exclusions_come_first():
    dynamic = {r"+:.*\.mlp\.": {"bits": 8}, "-:.*down_proj": {}}
    quantization = QuantizationConfig({"bits": 4, "group_size": 128, "dynamic": dynamic})
    assert quantization.scheme(Q_PROJ).bits == 4
    assert (quantization.scheme(UP_PROJ).bits, quantization.scheme(UP_PROJ).group_size) == (8, 128)
    assert quantization.scheme(DOWN_PROJ) is None

    rule = quantization.dynamic_rule(DOWN_PROJ, exclusions_first=False)
    assert (rule.key, rule.scheme.bits) == (r"+:.*\.mlp\.", 8)


def test_extra_config_changes_a_module_or_leaves_it_in_floats():
    quantization = QuantizationConfig({"bits": 4, "extra_config": {UP_PROJ: {"bits": 8}, DOWN_PROJ: {"bits": 16}}})
    assert quantization.scheme(Q_PROJ).bits == 4
    assert quantization.scheme(UP_PROJ).bits == 8
    assert quantization.scheme(DOWN_PROJ) is None


def test_compressed_tensors_name_outranks_pattern_and_pattern_outranks_class():
    groups = {
        "class": {"targets": ["Linear"], "weights": {"num_bits": 4}},
        "pattern": {"targets": [r"re:.*\.mlp\."], "weights": {"num_bits": 8, "strategy": "channel"}},
        "name": {"targets": [DOWN_PROJ], "weights": {"num_bits": 2}},
    }
    settings = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head", "re:.*gate_proj"]}
    quantization = QuantizationConfig(settings)
    assert [quantization.scheme(name).bits for name in (Q_PROJ, UP_PROJ, DOWN_PROJ)] == [4, 8, 2]
    assert quantization.scheme(UP_PROJ).group_size == -1
    assert quantization.scheme("lm_head") is None
    assert quantization.scheme("model.layers.0.mlp.gate_proj") is None


@pytest.mark.parametrize("layers", [2, 600])
def test_module_list_holds_whole_names_and_parts_of_names(layers):
    whole_names = [f"model.layers.{number}.self_attn.q_proj" for number in range(layers)]
    quantization = QuantizationConfig({"modules_in_block_to_quantize": [whole_names, ["mlp.up_proj"]]})
    assert [quantization.listed(name) for name in (Q_PROJ, UP_PROJ, DOWN_PROJ)] == [True, True, False]


def test_list_of_dense_modules_says_nothing_of_the_others():
    quantization = QuantizationConfig({"modules_to_not_convert": ["down_proj"]})
    assert [quantization.listed(name) for name in (Q_PROJ, DOWN_PROJ)] == [None, False]
