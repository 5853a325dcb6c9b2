"""A survey measures a module from its scales, zero points and g_idx, and changes nothing."""

import numpy as np
import pytest
from support import DOWN, audit_of, make_checkpoint, set_label

from gptqkit.formats.layer import Groups, Spec
from gptqkit.formats.reader import open_model
from gptqkit.formats.survey import survey

DECLARED = Spec(bits=4, inputs=128, outputs=100, group_size=32, scale_dtype=np.dtype(np.float16))
IN_ORDER = np.arange(128, dtype=np.int32) // 32
SHAPE = (4, 100)


def surveyed(declared=DECLARED, scales=None, zeros=None, g_idx=IN_ORDER):
    """Survey arrays that raise on any write."""
    if scales is None:
        scales = np.full(SHAPE, 0.01, np.float16)
    groups = Groups(scales, zeros, g_idx.copy())
    for array in (groups.scales, groups.zeros, groups.g_idx):
        if array is not None:
            array.flags.writeable = False
    return survey(declared, groups)


def zeros_with(value):
    zeros = np.full(SHAPE, 8, np.int16)
    zeros[0, :4] = value
    return zeros


def test_true_claims_are_measured_as_they_were():
    found = surveyed()
    assert found.spec == DECLARED
    assert found.zeros is None
    assert found.order.digest is None


def test_false_claims_give_way_to_the_values():
    claimed = DECLARED._replace(symmetric=False, act_order=True, zero_at_floor=True, scales_fit_fp16=False)
    assert surveyed(claimed).spec == DECLARED


@pytest.mark.parametrize(
    ("value", "traits"), [(3, {}), (15, {}), (0, {"zero_at_floor": True}), (16, {"zero_past_top": True})]
)
def test_zero_points(value, traits):
    found = surveyed(zeros=zeros_with(value))
    assert found.spec == DECLARED._replace(symmetric=False, **traits)
    assert {found.zeros.lowest, found.zeros.highest} == {value, 8}
    assert found.zeros.off_centre == 0.01


def test_shuffled_rows_are_act_order_and_equal_orders_share_a_digest():
    reversed_rows = surveyed(g_idx=IN_ORDER[::-1])
    assert reversed_rows.spec == DECLARED._replace(act_order=True)
    assert reversed_rows.order.digest == surveyed(g_idx=IN_ORDER[::-1]).order.digest
    assert reversed_rows.order.digest != surveyed(g_idx=np.roll(IN_ORDER, 1)).order.digest


def test_g_idx_gives_the_group_size_where_the_last_group_is_short():
    found = surveyed(g_idx=np.arange(128, dtype=np.int32) // 40)
    assert found.spec == DECLARED._replace(group_size=40)


def test_the_first_uneven_group_is_named():
    g_idx = IN_ORDER.copy()
    g_idx[40] = 2
    found = surveyed(g_idx=g_idx)
    assert found.spec == DECLARED._replace(act_order=True, full_groups=False)
    assert found.order.uneven._asdict() == {"group": 1, "rows": 31, "g_idx_is_blank": False}


@pytest.mark.parametrize(
    ("count", "value", "fit"),
    [
        (1, 8160, True),  # 8 steps of it are 65,280, and float16 ends at 65,504
        (1, 8192, False),
        (1, -8192, False),
        (4, 1e-9, True),  # 1% of the scales may vanish
        (5, 1e-9, False),
        (400, 1e-7, True),  # subnormal in float16, and not zero
        (5, 0, True),  # zero already, so nothing is lost
    ],
)
def test_whether_scales_fit_float16(count, value, fit):
    scales = np.full(SHAPE, 0.01, np.float32)
    scales.flat[:count] = value
    assert surveyed(scales=scales).spec.scales_fit_fp16 == fit


def test_non_finite_scales_are_placed_and_counted():
    scales = np.ones(SHAPE, np.float16)
    scales[1, 5] = -np.inf
    scales[3, 0] = np.nan
    found = surveyed(scales=scales).scales.non_finite
    assert found._asdict() == {"position": [1, 5], "value": -np.inf, "total": 2}


def test_a_survey_leaves_the_model_as_it_was_opened(tmp_path):
    folder = make_checkpoint(tmp_path / "model", sym=False, act_order=True)
    set_label(folder, sym=True, desc_act=False)
    audit = audit_of(folder)
    linear = open_model(audit.model.folder, audit.options).linears[DOWN]
    declared = linear.spec

    measured = survey(declared, linear.groups()).spec
    assert measured.act_order and not measured.symmetric
    assert measured != declared
    assert linear.spec == declared
    assert audit.model.linears[DOWN].spec == measured
