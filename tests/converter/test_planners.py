"""What the planners choose, offer and refuse."""

import damage
import numpy as np
import pytest
from support import DAMAGED, DOWN, LLAMA, audit_of, make_checkpoint, read_json, rules, shared_names

import gptqkit
from gptqkit.converter.engine_planner import plan_engine
from gptqkit.converter.layout_planner import plan_layout
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.kernels.reasons import Limit, SpecCheck
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.validators.engines.choice import parse_target


def draft_of(folder):
    return Draft.of(audit_of(folder).model)


@pytest.mark.parametrize(("engine", "modes"), [("vllm", ["plugin", "dense", "requantize"]), ("lmdeploy", ["dense"])])
def test_real_act_order_needs_a_choice(tmp_path, engine, modes):
    source = make_checkpoint(tmp_path / "source", act_order=True)
    report = gptqkit.convert(source, tmp_path / "out", engine=engine)
    assert rules(report, "error") == {"act-order-unsupported"}
    assert [choice.act_order for choice in report.choices] == modes
    assert len({choice.bytes for choice in report.choices}) == len(modes)


def test_fold_is_chosen_by_the_limit_whatever_its_words(tmp_path, monkeypatch):
    def reworded(check):
        return check.require(not check.spec.act_order, "something else entirely", Limit.ACT_ORDER)

    monkeypatch.setattr(SpecCheck, "in_order", reworded)
    # A width that no other test has, since reasons are cached by spec.
    source = make_checkpoint(tmp_path / "source", LLAMA | {"intermediate_size": 1792})
    damage.replace(f"{DOWN}.g_idx", np.random.default_rng(0).permutation)(source)

    plan = plan_layout(draft_of(source), LAYOUTS["awq"], tp=1, dtype=None)
    assert not plan.refused
    assert plan.draft.has(RewriteKind.FOLD)


def test_refusal_names_only_the_limit_that_no_rewrite_cures(tmp_path):
    # AWQ takes neither 3 bits nor act-order, but 3 bits can be widened and an MLP's down projection folded.
    source = make_checkpoint(tmp_path / "source", bits=3, act_order=True)
    plan = plan_layout(draft_of(source), LAYOUTS["awq"], tp=1, dtype=None)
    assert plan.refused
    assert {fault.data["limit"] for fault in plan.faults} == {Limit.ACT_ORDER}
    assert not any("down_proj" in fault.tensor for fault in plan.faults)


def test_planning_leaves_its_draft_as_it_was(tmp_path):
    draft = draft_of(make_checkpoint(tmp_path / "source", bits=3, act_order=True))
    linears = dict(draft.model.linears)
    tensors = dict(draft.model.tensors)

    plan = plan_engine(draft, (parse_target("vllm"),), "dense", dtype=None)
    assert plan.draft.has(RewriteKind.STORE_DENSE)
    assert draft.rewrites == ()
    assert draft.model.linears == linears
    assert draft.model.tensors == tensors


def test_layout_says_which_kernel_builds_would_misread_it(tmp_path):
    report = gptqkit.convert(make_checkpoint(tmp_path / "source", bits=8), tmp_path / "out", to="exllama")
    assert report.ok
    assert rules(report) == {"layout-caveat"}


@pytest.mark.parametrize("name", [name for name in shared_names("checkpoints") if name not in DAMAGED])
def test_real_checkpoint_is_rescued_or_its_limit_is_named(shared, tmp_path, name):
    source = shared / "checkpoints" / name
    for engine in ("vllm", "lmdeploy", "exllamav2", "transformers"):
        out = tmp_path / engine
        report = gptqkit.convert(source, out, engine=engine, act_order="dense")
        if report.ok:
            assert gptqkit.validate(out, engine=engine).ok
            assert read_json(out / "gptqkit.json")["compared"]["verdict"].startswith("equal")
        else:
            assert engine != "vllm", report.findings
            assert rules(report, "error") <= {"scheme-unsupported", "engine-cannot-load", "engine-defect"}
