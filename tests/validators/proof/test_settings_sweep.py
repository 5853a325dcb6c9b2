"""A seeded part of the sweep: `verify` calls two configs different when transformers' logits differ, and only then."""

import pytest
from settings_sweep import FAMILIES, sweep

PAIRS_A_FAMILY = 8


@pytest.mark.parametrize("family", FAMILIES)
def test_verdicts_follow_the_logits(tmp_path, family):
    outcomes = sweep(family, tmp_path, PAIRS_A_FAMILY)
    assert any(outcome.logits != "unloadable" for outcome in outcomes)
    assert [outcome for outcome in outcomes if outcome.is_silent_pass] == []
    assert [outcome for outcome in outcomes if outcome.is_false_alarm] == []
