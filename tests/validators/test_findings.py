"""Faults become findings by rule and cause, whatever their words."""

import damage as d
import numpy as np
from support import MIXTRAL, make_checkpoint

import gptqkit
from gptqkit.formats.faults import Fault
from gptqkit.validators.findings import in_place_order, to_findings
from gptqkit.validators.rules.catalogue import RULES

BAD_SCALES = RULES["bad-scales"]
BAD_PAYLOAD = RULES["bad-payload"]
A_WARNING = RULES["bias-unused"]
WORDS = ("red", "green", "blue", "black", "white")


def faults(count, rule=BAD_SCALES, cause="NaN"):
    """Faults of one rule and cause, each with its own words and tensor."""
    return [Fault(rule, word, "file", f"{cause} {word}", cause=cause) for word in WORDS[:count]]


def counts(findings):
    return [finding.count for finding in findings]


def test_a_few_faults_of_one_cause_stay_apart():
    assert counts(to_findings(faults(3))) == [1, 1, 1]


def test_many_faults_of_one_cause_are_joined_at_the_first_ones_place():
    (finding,) = to_findings(faults(4))
    assert finding.count == 4
    assert finding.tensor == "NaN red"


def test_two_causes_are_not_joined_although_their_words_are_the_same():
    assert counts(to_findings(faults(4) + faults(5, cause="inf"))) == [4, 5]


def test_two_rules_are_not_joined_although_their_cause_is_the_same():
    assert counts(to_findings(faults(4) + faults(5, rule=BAD_PAYLOAD))) == [4, 5]


def test_a_fault_that_is_raised_twice_counts_once():
    assert counts(to_findings(faults(4) + faults(4))) == [4]


def test_errors_come_first():
    findings = to_findings(faults(1, rule=A_WARNING) + faults(1))
    assert [finding.severity for finding in findings] == ["error", "warning"]


def test_a_faults_own_fix_replaces_its_rules():
    findings = to_findings([Fault(BAD_SCALES, "one"), Fault(BAD_SCALES, "two", fix="Its own.")])
    assert [finding.fix for finding in findings] == [BAD_SCALES.fix, "Its own."]


def test_layer_2_comes_before_layer_10():
    late, early = (Fault(BAD_SCALES, "", tensor=f"model.layers.{number}.mlp") for number in (10, 2))
    assert in_place_order([late, early]) == [early, late]


def test_damage_to_every_expert_is_one_finding(tmp_path):
    folder = make_checkpoint(tmp_path / "model", MIXTRAL | {"num_local_experts": 8, "intermediate_size": 128})
    scales = [f"model.layers.0.block_sparse_moe.experts.{number}.w1.scales" for number in range(8)]
    d.together(*(d.assign(name, ..., np.nan) for name in scales))(folder)
    (finding,) = gptqkit.validate(folder).findings
    assert finding.count == 8
    assert finding.tensor == scales[0]
