"""Quark's variants of AWQ, packed here as its torch/utils/pack.py describes them."""

import numpy as np
import pytest
from support import edit_tensors, make_checkpoint, rules, set_label

import gptqkit

SHIFTS = 4 * np.arange(8, dtype=np.uint32)
OUTPUT_OF_FIELD = {"reorder": [0, 2, 4, 6, 1, 3, 5, 7], "order": [0, 1, 2, 3, 4, 5, 6, 7]}


def as_awq(tmp_path, sym):
    source = make_checkpoint(tmp_path / "source", sym=sym)
    awq = tmp_path / "awq"
    assert gptqkit.convert(source, awq, to="awq").ok
    (awq / "gptqkit.json").unlink()
    return source, awq


def repack(words, pack_method, signed):
    fields = (words.view(np.uint32)[..., None] >> SHIFTS) & 15
    outputs = fields[..., np.argsort(OUTPUT_OF_FIELD["reorder"])].astype(np.int64)
    if signed:
        outputs = (outputs - 8) & 15
    return (outputs[..., OUTPUT_OF_FIELD[pack_method]] << SHIFTS).sum(-1).astype(np.uint32).view(np.int32)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("pack_method", ["order", "reorder"])
def test_each_variant_has_its_sources_weights(tmp_path, pack_method, signed):
    source, quark = as_awq(tmp_path, sym=signed)
    with edit_tensors(quark) as tensors:
        for name in tensors:
            if name.endswith(("qweight", "qzeros")):
                tensors[name] = repack(tensors[name], pack_method, signed)
    set_label(quark, pack_method=pack_method, zero_point=not signed)
    assert gptqkit.verify(source, quark).proof.verdict == "equal"

    is_standard = pack_method == "reorder" and not signed
    assert gptqkit.validate(quark, engine="vllm@0.35").ok is is_standard
    assert gptqkit.convert(quark, tmp_path / "out", engine="vllm@0.35").ok
    assert gptqkit.verify(source, tmp_path / "out").ok


@pytest.mark.parametrize(
    "keys",
    [
        {"pack_method": "sideways"},
        {"pack_method": "order", "export": {"pack_method": "reorder"}},
        {"pack_method": "reorder", "zero_point": False},
    ],
)
def test_fields_with_no_one_reading_are_refused(tmp_path, keys):
    _, awq = as_awq(tmp_path, sym=True)
    set_label(awq, **keys)
    assert rules(gptqkit.validate(awq), "error") == {"format-unsupported"}
