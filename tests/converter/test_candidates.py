"""Which output `convert --for` prefers, what it falls back on, and what it says when there is none."""

from dataclasses import replace

import damage
import pytest
import vllm_label_cases as cases
from support import DOWN, LLAMA, MIXTRAL, Q_PROJ, kinds, load, make_checkpoint, read_json, rules

import gptqkit
from gptqkit.converter import engine_planner
from gptqkit.formats.faults import Fault
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD

VLLM = "vllm@0.35"
EXPERTS = "model.layers.0.block_sparse_moe.experts"
NEEDLESS_DESC_ACT = damage.label(desc_act=True)  # so that vLLM refuses the source
FAMILIES_BEYOND_RESCUE = ("gptqmodel-gpt_oss", "gptqmodel-llama-hadamard")


def repacked(module, **scheme):
    return damage.together(damage.packed(module, **scheme), damage.label(dynamic={module: scheme}))


def planned(tmp_path, edit, config=LLAMA, request=None, **scheme):
    source = make_checkpoint(tmp_path / "source", config, **scheme)
    edit(source)
    return gptqkit.convert(source, tmp_path / "out", **{"engine": VLLM, "dry_load": False} | (request or {}))


def label(tmp_path):
    return read_json(tmp_path / "out" / "config.json")["quantization_config"]


def test_one_scheme_is_preferred_where_it_costs_little(tmp_path):
    report = planned(tmp_path, damage.together(repacked(DOWN, group_size=64), NEEDLESS_DESC_ACT))
    assert report.ok
    assert "split-groups" in kinds(report)
    assert label(tmp_path)["group_size"] == 64
    assert "dynamic" not in label(tmp_path)


def test_slow_kernel_in_another_layout_is_the_last_resort(tmp_path):
    # This release gives experts to Marlin even on ROCm, unless Marlin cannot take their group size.
    source = make_checkpoint(tmp_path / "source", cases.QWEN3_MOE)
    report = gptqkit.convert(source, tmp_path / "out", engine="vllm@0.10.0", gpu="gfx1100")
    assert report.ok
    assert "split-groups" in kinds(report)
    assert label(tmp_path)["config_groups"]["group_0"]["weights"]["group_size"] == 16


def test_rules_are_preferred_where_one_scheme_costs_much(tmp_path):
    report = planned(tmp_path, damage.together(repacked(DOWN, bits=8), NEEDLESS_DESC_ACT))
    assert report.ok
    assert "widen" not in kinds(report)
    assert label(tmp_path)["dynamic"]


@pytest.fixture
def engine_says(monkeypatch):
    """Overrule the verdict on each whole plan with a function of it. Returns the plans that were asked about."""
    asked = []
    with_verdicts = engine_planner.with_verdicts

    def overrule(status_of):
        def judged(plan):
            asked.append(plan)
            plan = with_verdicts(plan)
            status = status_of(plan)
            faults = (Fault(ENGINE_CANNOT_LOAD, "no", fatal=True),) if status == "refused" else ()
            return replace(plan, verdicts=(replace(plan.verdicts[0], status=status),), faults=faults)

        monkeypatch.setattr(engine_planner, "with_verdicts", judged)
        return asked

    return overrule


def test_engine_is_asked_once_if_it_serves_the_first_plan(tmp_path, engine_says):
    asked = engine_says(lambda plan: "served")
    assert planned(tmp_path, NEEDLESS_DESC_ACT).layout == "gptq"
    assert len(asked) == 1


@pytest.mark.parametrize("status", ["refused", "unknown"])
def test_next_layout_is_tried_until_one_is_served(tmp_path, engine_says, status):
    engine_says(lambda plan: "served" if plan.layout.name == "compressed-tensors" else status)
    report = planned(tmp_path, NEEDLESS_DESC_ACT)
    assert report.ok
    assert report.layout == "compressed-tensors"


def test_costly_single_scheme_is_tried_once_rules_are_refused(tmp_path, engine_says):
    def refuses_rules(plan):
        widths = {linear.spec.bits for linear in plan.draft.model.linears.values()}
        return "served" if len(widths) == 1 else "refused"

    engine_says(refuses_rules)
    assert planned(tmp_path, damage.together(repacked(DOWN, bits=8), NEEDLESS_DESC_ACT)).ok
    assert label(tmp_path)["bits"] == 8


def test_head_is_stored_dense_once_it_is_refused_packed(tmp_path, engine_says):
    engine_says(lambda plan: "refused" if "lm_head" in plan.draft.model.linears else "served")
    report = planned(tmp_path, damage.together(damage.packed("lm_head"), damage.label(lm_head=True, desc_act=True)))
    assert report.layout == "gptq"
    assert {"lm_head.weight", f"{Q_PROJ}.qweight"} <= load(tmp_path / "out").keys()


@pytest.mark.parametrize(
    ("edit", "width", "scheme", "request_"),
    [
        (repacked(f"{EXPERTS}.1.w2", group_size=32), 512, {}, {}),
        (NEEDLESS_DESC_ACT, 512, {"group_size": -1}, {"gpu": "gfx942"}),
        (NEEDLESS_DESC_ACT, 512, {"group_size": -1}, {"tp": 2}),
        (NEEDLESS_DESC_ACT, 352, {}, {}),
        (NEEDLESS_DESC_ACT, 384, {}, {"tp": 4}),
        (NEEDLESS_DESC_ACT, 384, {"sym": False}, {"tp": 2}),
        (NEEDLESS_DESC_ACT, 512, {"sym": False}, {"engine": "vllm@0.10.2"}),
    ],
    ids=["groups differ", "one group", "one group cut", "short group", "cut groups", "asymmetric", "asymmetric early"],
)
def test_awkward_experts_are_rescued_exactly(tmp_path, edit, width, scheme, request_):
    report = planned(tmp_path, edit, MIXTRAL | {"intermediate_size": width}, request_, **scheme)
    assert report.ok, report.findings
    assert report.verdict.status == "served"
    assert report.proof.verdict == "equal"


@pytest.mark.parametrize(
    ("config", "request_", "rule"),
    [
        (LLAMA, {"tp": 3}, "tp-misaligned"),
        (LLAMA | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}, {"engine": "vllm@0.7.3"}, None),
    ],
)
def test_refusal_that_no_conversion_cures_is_said_once(tmp_path, config, request_, rule):
    report = planned(tmp_path, NEEDLESS_DESC_ACT, config, request_, act_order=True)
    (error,) = [finding for finding in report.findings if finding.severity == "error"]
    assert rule is None or rules(report, "error") == {rule}
    assert "--to" not in error.fix
    assert "gptqkit convert" not in error.fix
    assert report.choices == ()


def test_each_family_is_rescued_for_two_ranks(shared, tmp_path):
    sources = [source for source in sorted((shared / "families").iterdir()) if source.is_dir()]
    refused = []
    for source in sources:
        request = {"engine": VLLM, "tp": 2, "act_order": "dense", "dry_load": False}
        report = gptqkit.convert(source, tmp_path / source.name, **request)
        if not report.ok or report.verdict.status != "served":
            refused.append(source.name)
    assert tuple(refused) == FAMILIES_BEYOND_RESCUE


def test_tower_saved_without_its_inner_level_gets_it(shared, tmp_path):
    source = shared / "families" / "gptqmodel-gemma3"
    report = gptqkit.convert(source, tmp_path / "out", engine=VLLM, dry_load=False)
    assert report.ok, report.findings
    tower = [name for name in load(tmp_path / "out") if "vision_tower." in name]
    assert len(tower) == sum("vision_tower." in name for name in load(source))
    assert all("vision_tower.vision_model." in name for name in tower)
    assert gptqkit.verify(source, tmp_path / "out").ok
    assert gptqkit.validate(tmp_path / "out", engine=VLLM, dry_load=False).ok
