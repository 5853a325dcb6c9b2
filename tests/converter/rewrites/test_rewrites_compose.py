"""Rewrites prove in any combination, in one conversion or over several, and a near miss of each does not."""

import itertools
import json

import damage
import numpy as np
import pytest
from rewrite_cases import BIASED_MLP, GATE, UP, only_downs_shuffled, split_gate_up
from support import BFLOAT16, DOWN, MIXTRAL, PHI3, edit_tensors, load, make_checkpoint, rules

import gptqkit

ROUNDED = "equal after one rounding"
NARROW = {"intermediate_size": 384, "num_hidden_layers": 1}
FAMILIES = {
    "biased": (BIASED_MLP, DOWN),
    "fused": (PHI3, DOWN),
    "split": (PHI3, DOWN),
    "experts": (MIXTRAL, "model.layers.0.block_sparse_moe.experts.1.w2"),
}


def converted(source, name, **request):
    out = source.with_name(name)
    report = gptqkit.convert(source, out, **request)
    assert report.ok, report.findings
    again = gptqkit.verify(source, out)  # this checks the receipt's claims too
    assert again.ok or request.get("act_order") == "requantize", again.findings
    return out


def exponents(folder, down=DOWN, by_group=(3, 0, -2)):
    path = folder / "probe.json"
    entries = [{"module": down, "group": group, "exponent": exponent} for group, exponent in enumerate(by_group)]
    path.write_text(json.dumps({"rescale": entries}))
    return path


def verdict(first, second):
    """The verdict, which must not depend on the order of the arguments."""
    forward = gptqkit.verify(first, second).proof.verdict
    assert gptqkit.verify(second, first).proof.verdict == forward
    return forward


def make_source(tmp_path, family="biased", **settings):
    source = make_checkpoint(tmp_path / "source", FAMILIES[family][0] | NARROW, **settings)
    if not settings.get("act_order"):
        only_downs_shuffled(source)
    if family == "split":
        damage.tensors(split_gate_up)(source)
    with edit_tensors(source) as tensors:
        for name in tensors:
            if name.endswith(".bias"):  # small biases would lose bits in a rescale, which is refused
                tensors[name] += np.float16(1)
    return source


@pytest.mark.parametrize("family", FAMILIES)
def test_every_copy_equals_every_other(tmp_path, family):
    source = make_source(tmp_path, family, bits=3, sym=False)
    down = FAMILIES[family][1]
    rescaled = converted(source, "rescaled", to="gptq", rescale_from=exponents(tmp_path, down))
    padded = converted(source, "padded", to="marlin", tp=8)
    folded = converted(padded, "folded", engine="vllm")
    all_at_once = converted(source, "all", engine="vllm", tp=2, rescale_from=exponents(tmp_path, down, (-1, 2)))
    packed = [source, rescaled, padded, folded, all_at_once]
    exact = [converted(copy, f"{copy.name}-32", to="dense", dtype="float32") for copy in packed]
    halves = [converted(copy, f"{copy.name}-16", to="dense") for copy in packed]

    assert {"fold", "pad", "rescale"} <= gptqkit.verify(halves[1], halves[3]).proof.rewrites.keys()
    for first, second in [*itertools.combinations(packed + exact, 2), *itertools.combinations(halves, 2)]:
        assert verdict(first, second) == "equal", (first.name, second.name)
    for first, second in itertools.product([source, folded, exact[0], exact[4]], halves):
        assert verdict(first, second) == ROUNDED, (first.name, second.name)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize(
    "goal",
    [
        {"to": "dense"},
        {"to": "gptq"},
        {"engine": "vllm", "act_order": "dense"},
        {"engine": "vllm", "act_order": "plugin"},
    ],
)
def test_rescale_composes_in_one_conversion(tmp_path, goal, dtype):
    source = make_source(tmp_path, act_order=True)
    out = converted(source, "out", rescale_from=exponents(tmp_path), dtype=dtype, **goal)
    assert verdict(source, out) in ("equal", ROUNDED)
    assert gptqkit.verify(source, out).proof.rewrites["rescale"] == 1


def test_scales_that_a_kernel_casts_are_not_cast_twice(tmp_path):
    source = make_source(tmp_path)
    out = converted(source, "out", to="exllama", dtype="bfloat16", rescale_from=exponents(tmp_path))
    assert verdict(source, out) == ROUNDED


def test_rescale_does_not_count_as_loss(tmp_path):
    source = make_source(tmp_path, act_order=True)
    request = {"engine": "vllm", "act_order": "requantize", "rescale_from": exponents(tmp_path)}
    proof = gptqkit.convert(source, tmp_path / "out", **request).proof
    assert proof.verdict == "lossy"
    assert max(loss.relative_error for loss in proof.losses) < 0.01


def test_exponents_of_zero_are_no_rewrite(tmp_path):
    converted(make_source(tmp_path), "out", to="gptq", rescale_from=exponents(tmp_path, by_group=(0,)))


def test_two_roundings_are_not_equal(tmp_path):
    source = make_source(tmp_path)
    rescaled = converted(source, "rescaled", engine="vllm", rescale_from=exponents(tmp_path))
    cast = converted(rescaled, "cast", to="gptq", dtype="bfloat16")
    dense = converted(rescaled, "dense", to="dense")
    assert verdict(source, cast) == verdict(source, dense) == ROUNDED
    assert verdict(source, converted(cast, "cast-dense", to="dense")) == "different"
    assert verdict(source, converted(dense, "dense-cast", to="dense", dtype="bfloat16")) == "different"


def test_rounding_among_subnormals_follows_the_rescale(tmp_path):
    source = make_source(tmp_path)
    damage.replace(f"{UP}.scales", lambda scales: scales.astype(np.float32) * np.float32(1.001))(source)
    out = converted(source, "out", to="dense", rescale_from=exponents(tmp_path, by_group=(12, 12, 12)))
    exact = load(converted(source, "exact", to="dense", dtype="float32"))[f"{UP}.weight"]
    assert verdict(source, out) == ROUNDED

    rounded_first = (exact.astype(np.float16).astype(np.float32) / 2**12).astype(np.float16)
    assert (rounded_first != load(out)[f"{UP}.weight"]).any()
    damage.add(f"{UP}.weight", rounded_first)(out)
    (out / "gptqkit.json").unlink()
    assert verdict(source, out) == "different"


def times(name, factor):
    """Multiply the first hidden channel."""

    def change(values):
        result = values.copy()
        channel = (slice(None), 0) if name.startswith(DOWN) else 0
        result[channel] *= factor
        return result

    return damage.replace(name, change)


def rolled(*names):
    edits = [
        damage.replace(name, lambda values, name=name: np.roll(values, 1, int(name.startswith(DOWN)))) for name in names
    ]
    return damage.together(*edits)


DOWN_W, UP_W, UP_B, GATE_W, GATE_B = (f"{DOWN}.weight", f"{UP}.weight", f"{UP}.bias", f"{GATE}.weight", f"{GATE}.bias")
DENSE_EDITS = {
    "a whole rescale": (True, [times(DOWN_W, 2), times(UP_W, 0.5), times(UP_B, 0.5)]),
    "a whole permutation": (True, [rolled(DOWN_W, UP_W, UP_B, GATE_W, GATE_B)]),
    "down alone scaled": (False, [times(DOWN_W, 2)]),
    "up alone scaled": (False, [times(UP_W, 0.5), times(UP_B, 0.5)]),
    "bias not scaled": (False, [times(DOWN_W, 2), times(UP_W, 0.5)]),
    "gate scaled": (False, [times(DOWN_W, 2), times(GATE_W, 0.5), times(GATE_B, 0.5)]),
    "both doubled": (False, [times(DOWN_W, 2), times(UP_W, 2), times(UP_B, 2)]),
    "no power of two": (False, [times(DOWN_W, 3), times(UP_W, 1 / 3), times(UP_B, 1 / 3)]),
    "down alone permuted": (False, [rolled(DOWN_W)]),
    "down not permuted": (False, [rolled(UP_W, UP_B, GATE_W, GATE_B)]),
    "gate not permuted": (False, [rolled(DOWN_W, UP_W, UP_B)]),
    "a bias not permuted": (False, [rolled(DOWN_W, UP_W, UP_B, GATE_W)]),
}


@pytest.mark.parametrize("edit", DENSE_EDITS)
def test_only_a_whole_mapping_is_accepted(tmp_path, edit):
    source = make_source(tmp_path)
    dense = converted(source, "dense", to="dense", dtype="float32")
    edited = converted(source, "edited", to="dense", dtype="float32")
    (edited / "gptqkit.json").unlink()
    is_equal, edits = DENSE_EDITS[edit]
    damage.together(*edits)(edited)
    expected = "equal" if is_equal else "different"
    assert verdict(source, edited) == verdict(dense, edited) == expected


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_factor_that_flushes_scales_is_caught(tmp_path, dtype):
    source = make_checkpoint(tmp_path / "source")
    damage.replace(f"{UP}.scales", lambda scales: scales.astype(dtype))(source)
    out = converted(source, "out", to="gptq")
    (out / "gptqkit.json").unlink()
    damage.replace(f"{DOWN}.scales", lambda scales: scales * np.float16(2**14))(out)
    flushed = (load(source)[f"{UP}.scales"].astype(np.float32) / 2**14).astype(np.float16).astype(dtype)
    damage.add(f"{UP}.scales", flushed)(out)
    assert "weights-differ" in rules(gptqkit.verify(source, out), "error")
