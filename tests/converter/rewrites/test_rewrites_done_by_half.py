"""`verify` catches each rewrite that was done by half, and each receipt that lies about one."""

import damage
import numpy as np
import pytest
from rewrite_cases import GATE, GATE_UP, MOE, UP, convert_case
from support import DOWN, Q_PROJ, edit_json, edit_tensors, load, rules

import gptqkit


def restored(*prefixes):
    """Put some of the source's tensors back into the output."""

    def edit(out):
        source = load(out.with_name("source"))
        with edit_tensors(out) as tensors:
            tensors.update({name: source[name] for name in source if name.startswith(prefixes)})

    return edit


GATE_AND_UP_SWAPPED = damage.rename((".w1.", ".x."), (".w3.", ".w1."), (".x.", ".w3."))
HALF_DONE = [
    ("fold", restored(GATE), "weights-differ"),
    ("fold", restored(f"{UP}.bias"), "weights-differ"),
    ("fold", restored(GATE, UP), "weights-differ"),
    ("fold", restored(f"{DOWN}.qweight"), "weights-differ"),
    ("fold experts", restored(f"{MOE}.experts.2.w3"), "weights-differ"),
    ("short last group", damage.assign(f"{DOWN}.qweight", (-1, 0), 1), "padding-not-zero"),
    ("short last group", damage.assign(f"{UP}.scales", (0, -1), 1), "padding-not-zero"),
    ("padded with biases", damage.assign(f"{UP}.bias", -1, 1), "padding-not-zero"),
    ("short last group", damage.config(intermediate_size=488), "weights-differ"),
    ("cut group", damage.replace(f"{DOWN}.scales", lambda scales: np.tile(scales[::2], (2, 1))), "weights-differ"),
    ("3 bits", damage.replace(f"{DOWN}.scales", lambda scales: scales / 2), "weights-differ"),
    ("v2 to v1", restored(f"{DOWN}.qzeros"), "weights-differ"),
    ("zero bias in a refused source", damage.add(f"{Q_PROJ}.bias", np.ones(256, np.float16)), "weights-differ"),
    ("Mixtral's names", GATE_AND_UP_SWAPPED, "weights-differ"),
    ("Phi-3's names", damage.replace(f"{GATE_UP}.qweight", lambda codes: np.roll(codes, 512, 1)), "weights-differ"),
    ("act-order dense", damage.assign(f"{Q_PROJ}.weight", (0, 0), 1), "weights-differ"),
]


@pytest.mark.parametrize(("case", "undo", "rule"), HALF_DONE)
def test_rewrite_done_by_half_is_caught(tmp_path, case, undo, rule):
    convert_case(tmp_path, case)
    out = tmp_path / "out"
    (out / "gptqkit.json").unlink()
    undo(out)
    assert rule in rules(gptqkit.verify(tmp_path / "source", out), "error")


@pytest.mark.parametrize(
    "lie",
    [
        lambda receipt: receipt["rewrites"].clear(),
        lambda receipt: receipt["rewrites"].append({"kind": "pad"}),
        lambda receipt: receipt["compared"].update(verdict="equal"),
        lambda receipt: receipt["compared"].update(weights=1),
        lambda receipt: receipt.update(layout="marlin"),
    ],
)
def test_receipt_that_lies_is_caught(tmp_path, lie):
    convert_case(tmp_path, "act-order dense")
    out = tmp_path / "out"
    with edit_json(out / "gptqkit.json") as receipt:
        lie(receipt)
    assert rules(gptqkit.verify(tmp_path / "source", out), "error") == {"receipt-mismatch"}
