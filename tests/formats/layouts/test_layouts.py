"""Seeded properties of every layout, judged by the plain NumPy reference in support.py."""

import hashlib

import numpy as np
import pytest
from support import (
    BFLOAT16,
    LLAMA,
    MIXTRAL,
    dequantize,
    load,
    make_checkpoint,
    pack,
    read_json,
    rules,
    write_checkpoint,
)

import gptqkit

MODULE = "model.layers.0.mlp.proj"
QUANTIZED = ("marlin", "exllama", "rocm", "rocm-rdna3", "rocm-hybrid", "gptq", "gptq-v2", "awq", "compressed-tensors")


def random_layer(random, bits, inputs, outputs, group_size, symmetric, shuffled, dtype=np.float16):
    """In v2, where a zero point may be anything."""
    g_idx = np.arange(inputs, dtype=np.int32) // (inputs if group_size == -1 else group_size)
    shape = (g_idx[-1] + 1, outputs)
    zeros = np.full(shape, 1 << (bits - 1)) if symmetric else random.integers(0, 1 << bits, shape)
    return {
        f"{MODULE}.qweight": pack(random.integers(0, 1 << bits, (inputs, outputs)), bits),
        f"{MODULE}.qzeros": pack(zeros.T, bits).T.copy(),
        f"{MODULE}.scales": (random.uniform(0.001, 0.02, shape) * random.choice([-1, 1], shape)).astype(dtype),
        f"{MODULE}.g_idx": random.permutation(g_idx) if shuffled else g_idx,
    }


def one_layer_checkpoint(path, tensors, bits, group_size, symmetric, shuffled):
    label = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": bits, "group_size": group_size}
    label |= {"sym": symmetric, "desc_act": shuffled}
    return write_checkpoint(path, tensors, {"model_type": "one-layer", "quantization_config": label})


@pytest.mark.parametrize("layout", QUANTIZED)
def test_random_layers_come_back_exactly_or_are_refused(tmp_path, layout):
    random = np.random.default_rng(list(layout.encode()))
    proved = 0
    for case in range(40):
        bits = int(random.choice([2, 3, 4, 4, 8]))
        size = int(random.choice([-1, 32, 64, 96, 128, 256]))
        inputs = 32 * int(random.integers(1, 13))
        outputs = 32 * int(random.integers(1, 13))
        symmetric = bool(random.random() < 0.6)
        shuffled = bool(random.random() < 0.3)
        tensors = random_layer(random, bits, inputs, outputs, size, symmetric, shuffled)
        source = one_layer_checkpoint(tmp_path / f"source{case}", tensors, bits, size, symmetric, shuffled)
        out = tmp_path / f"out{case}"
        back = tmp_path / f"back{case}"
        report = gptqkit.convert(source, out, to=layout)
        if report.ok:
            assert report.proof.verdict == "equal"
            assert gptqkit.convert(out, back, to="gptq-v2").ok
            np.testing.assert_array_equal(dequantize(load(back), MODULE, True), dequantize(tensors, MODULE, True))
            proved += 1
        else:
            assert rules(report, "error") == {"layout-unsupported"}
    assert proved >= 10


@pytest.mark.parametrize("layout", ["marlin", "exllama", "rocm"])
def test_act_order_is_stably_sorted_rows_plus_the_permutation(tmp_path, layout):
    tensors = random_layer(np.random.default_rng(0), 4, 576, 576, 64, symmetric=True, shuffled=True)
    source = one_layer_checkpoint(tmp_path / "source", tensors, 4, 64, symmetric=True, shuffled=True)
    assert gptqkit.convert(source, tmp_path / "out", to=layout).ok
    (order,) = (value for name, value in load(tmp_path / "out").items() if name.endswith("_perm"))
    np.testing.assert_array_equal(order, np.argsort(tensors[f"{MODULE}.g_idx"], kind="stable"))


@pytest.mark.parametrize("layout", ["exllama", "gptq"])
def test_short_last_group(tmp_path, layout):
    tensors = random_layer(np.random.default_rng(0), 4, 320, 64, 128, symmetric=True, shuffled=True)
    source = one_layer_checkpoint(tmp_path / "source", tensors, 4, 128, symmetric=True, shuffled=True)
    report = gptqkit.convert(source, tmp_path / "out", to=layout)
    assert (report.proof.verdict, report.proof.rewrites) == ("equal", {})


def test_bfloat16_scales_are_kept_where_the_kernel_takes_them_and_rounded_where_not(tmp_path):
    tensors = random_layer(np.random.default_rng(0), 4, 256, 64, 128, symmetric=True, shuffled=False, dtype=BFLOAT16)
    tensors[f"{MODULE}.scales"][0, 0] = 1.23e-6
    source = one_layer_checkpoint(tmp_path / "source", tensors, 4, 128, symmetric=True, shuffled=False)
    assert gptqkit.convert(source, tmp_path / "marlin", to="marlin").proof.verdict == "equal"
    proof = gptqkit.convert(source, tmp_path / "exllama", to="exllama").proof
    assert proof.verdict == "equal after one rounding"
    assert 0 < proof.largest_error < 1e-6


@pytest.mark.parametrize("layout", ["marlin", "exllama", "rocm", "rocm-rdna3", "rocm-hybrid"])
def test_shuffled_tensors_never_carry_gptqs_names(tmp_path, layout):
    assert gptqkit.convert(make_checkpoint(tmp_path / "source", group_size=64), tmp_path / "out", to=layout).ok
    assert not [name for name in load(tmp_path / "out") if name.endswith((".qweight", ".scales"))]
    assert read_json(tmp_path / "out" / "config.json")["quantization_config"]["quant_method"] == "gptqkit"


# Released outputs must keep their meaning, so a digest changes only with a new format version.
PINNED = {
    "marlin": "4d90942626e119fd",
    "exllama": "f6512b916f8908bf",
    "rocm": "5c0c8989837705b5",
    "rocm-rdna3": "4c3359697c79bd73",
    "rocm-hybrid": "76acf4cf4e71a20b",
    "gptq": "c9dbe3be6bb11540",
    "gptq-v2": "47067909b65a33f9",
    "awq": "bbb83d8b56613dc7",
    "compressed-tensors": "fc0d0524eb14f53e",
    "turbomind": "80c74ea5b5afd0e9",
    "dense": "fc907ff10c70cddd",
}


@pytest.mark.parametrize("layout", [*QUANTIZED, "turbomind", "dense"])
def test_bytes_do_not_drift(tmp_path, layout):
    digest = hashlib.sha256()
    variants = [(LLAMA, {}), (MIXTRAL, {})]
    if layout not in ("turbomind", "awq"):
        variants.append((LLAMA, {"group_size": 32, "act_order": True}))
    if layout not in ("rocm-rdna3", "rocm-hybrid"):
        variants.append((LLAMA, {"sym": False}))
    for number, (config, settings) in enumerate(variants):
        out = tmp_path / f"out{number}"
        assert gptqkit.convert(make_checkpoint(tmp_path / f"source{number}", config, **settings), out, to=layout).ok
        contents = {name: values.tobytes() for name, values in load(out).items()}
        contents |= {path.name: path.read_bytes() for path in out.glob("triton_models/weights/*.*.*")}
        for name in sorted(contents):
            digest.update(name.encode() + contents[name])
    assert digest.hexdigest()[:16] == PINNED[layout]
