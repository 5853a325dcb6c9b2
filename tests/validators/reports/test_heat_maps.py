"""How modules' figures are arranged in a grid."""

import math

import pytest

from gptqkit.validators.reports.heat_maps import Measure, arrange

AS_IT_IS = Measure("Measure", "Its meaning.", write=str, heat=float)


def test_layers_are_in_numeric_order_with_other_modules_last():
    values = {"lm_head": 0.1, "model.layers.10.mlp.up_proj": 0.2, "model.layers.2.mlp.up_proj": 0.3}
    heat_map = arrange(AS_IT_IS, values)
    assert heat_map.layers == ["2", "10", "other"]
    assert heat_map.projections == ["lm_head", "up_proj"]
    missing, cell = heat_map.row("10")
    assert missing is None
    assert cell.module == "model.layers.10.mlp.up_proj"


def test_experts_share_a_cell_that_shows_the_worst():
    values = {f"model.layers.0.mlp.experts.{expert}.up_proj": value for expert, value in enumerate([0.2, 0.9, 0.4])}
    (cell,) = arrange(AS_IT_IS, values).row("0")
    assert cell.module == "model.layers.0.mlp.experts.1.up_proj"


def test_unmeasured_module_has_no_cell():
    assert not arrange(AS_IT_IS, {"lm_head": None}).cells


@pytest.mark.parametrize(("value", "heat"), [(-1, 0), (0.5, 0.5), (math.inf, 1), (math.nan, 1)])
def test_heat_is_from_zero_to_one(value, heat):
    (cell,) = arrange(AS_IT_IS, {"lm_head": value}).row("other")
    assert cell.heat == heat
