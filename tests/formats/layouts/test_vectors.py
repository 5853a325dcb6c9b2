"""Single layers, against the bytes that the engines' own code made of them."""

import numpy as np
import pytest
import safetensors
from support import edit_tensors, load, shared_names, write_checkpoint

import gptqkit
from gptqkit.formats.dtypes import FLOAT16
from gptqkit.formats.layer import Spec, in_order
from gptqkit.formats.layouts.gptq import codec_for
from gptqkit.formats.layouts.marlin_codec import permute_single
from gptqkit.formats.layouts.turbomind.codec import CODEC as TURBOMIND

DENSE, EXPERTS = "model.layers.0.mlp.proj", "model.layers.0.mlp.experts"
# The vector's layout: ours, and the stem of our tensors' names.
TARGETS = {
    "awq_gemm": ("awq", ""),
    "exllama": ("exllama", "exllama_"),
    "exllamav2": ("exllama", "exllama_"),
    "marlin": ("marlin", ""),
    "gptq_marlin": ("marlin", "marlin_"),
    "rocm-triton": ("rocm", "triton_"),
    "rocm-moe": ("rocm", "moe_"),
    "rocm-rdna3": ("rocm-rdna3", "rdna3_"),
    "rocm-hybrid": ("rocm-hybrid", "hybrid_"),
}
OUR_NAMES = {"q_perm": "perm", "g_idx_sort_indices": "perm", "zp": "qzeros"}
# What an engine derives at load from the tensors above.
DERIVED = {"g_idx", "q_invperm", "bias"}
ELSEWHERE = ("tp2", "overflow", "marlin_moe", "stacked", "engineties", "turbomind", "exllamav1")


def read_vector(shared, name):
    path = shared / "vectors" / name
    with safetensors.safe_open(path, "np") as file:
        facts = file.metadata()
    tensors = load(path)
    inputs, outputs = (
        {key.removeprefix(side): value for key, value in tensors.items() if key.startswith(side)}
        for side in ("in.", "out.")
    )
    return facts, inputs, outputs, tensors.get("ref.weight")


def as_checkpoint(path, facts, tensors):
    label = {"quant_method": "gptq", "bits": int(facts["bits"]), "group_size": int(facts["group_size"])}
    label |= {key: facts[key] == "true" for key in ("sym", "desc_act")}
    return write_checkpoint(path, tensors, {"model_type": "one-layer", "quantization_config": label})


def converted(source, destination, layout, **options):
    report = gptqkit.convert(source, destination, to=layout, zero_rule="plain", **options)
    assert report.ok, report.findings
    return load(destination)


@pytest.mark.parametrize("name", [name for name in shared_names("vectors") if not any(x in name for x in ELSEWHERE)])
def test_layer_is_packed_as_the_engine_packs_it(shared, tmp_path, name):
    facts, inputs, expected, reference = read_vector(shared, name)
    layout, stem = TARGETS[facts["layout"]]
    module = f"{EXPERTS}.0.up_proj" if facts["layout"] == "rocm-moe" else DENSE
    source = as_checkpoint(tmp_path / "source", facts, {f"{module}.{key}": value for key, value in inputs.items()})
    written = converted(source, tmp_path / "out", layout)
    for key in expected.keys() - DERIVED:
        original = {"qweight": "B", "scales": "s"}.get(key, key)
        ours = written.get(f"{module}.{stem}{OUR_NAMES.get(key, key)}", written.get(f"{module}.{original}"))
        theirs = expected[key].astype(np.int32) if key == "q_perm" else expected[key]
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes()), key
    if "bias" in inputs:
        bias = written[f"{module}.bias"]
        np.testing.assert_array_equal(bias, inputs["bias"])
        at_load = permute_single(np.pad(bias, (0, len(expected["bias"]) - len(bias))))
        np.testing.assert_array_equal(bias if facts["layout"] == "marlin" else at_load, expected["bias"])
    dense = converted(tmp_path / "out", tmp_path / "dense", "dense", dtype=reference.dtype.name)
    np.testing.assert_array_equal(dense[f"{module}.weight"].T.astype(np.float32), reference.astype(np.float32))


@pytest.mark.parametrize("name", shared_names("vectors", "turbomind*"))
def test_turbomind_matrix(shared, name):
    _, inputs, expected, _ = read_vector(shared, name)
    spec = Spec(4, len(inputs["g_idx"]), inputs["scales"].shape[1], 128, FLOAT16, symmetric=False)
    parts = {"codes": inputs["qweight"], "zeros": inputs["qzeros"], "scales": inputs["scales"]}
    packed = TURBOMIND.pack(codec_for("plain").unpack(parts, spec), spec)
    assert {TURBOMIND.suffixes[part]: x.tobytes() for part, x in packed.items()} == {
        key: value.tobytes() for key, value in expected.items()
    }


@pytest.mark.parametrize(
    "name", [x for x in shared_names("vectors", "*moe*") if "_e" in x or "stacked" in x or x == "absent"]
)
def test_experts_stack_into_the_engines_tensors(shared, tmp_path, name):
    facts, inputs, expected, _ = read_vector(shared, name)
    tensors = {f"{EXPERTS}.{key.removeprefix('experts.')}": value for key, value in inputs.items()}
    layout, stem, axis = ("marlin", "marlin", 1) if "marlin" in name else ("rocm", "moe", 0)
    written = converted(as_checkpoint(tmp_path / "source", facts, tensors), tmp_path / "out", layout)
    for fused, members in {"w13": ("gate_proj", "up_proj"), "w2": ("down_proj",)}.items():
        for part in ("qweight", "scales"):
            theirs = expected[f"{fused}_{part}"]
            ours = [
                np.concatenate([written[f"{EXPERTS}.{number}.{member}.{stem}_{part}"] for member in members], axis)
                for number in range(len(theirs))
            ]
            np.testing.assert_array_equal(np.stack(ours), theirs, strict=True)


def test_rows_in_the_engines_own_tie_order_are_read(shared, tmp_path):
    facts, inputs, theirs, _ = read_vector(shared, "gptq_marlin_w4_g64_actorder_engineties_k256_n64.safetensors")
    source = as_checkpoint(tmp_path / "source", facts, {f"{DENSE}.{key}": value for key, value in inputs.items()})
    ours = converted(source, tmp_path / "out", "marlin")
    assert (ours[f"{DENSE}.marlin_perm"] != theirs["g_idx_sort_indices"]).any()
    (tmp_path / "out" / "gptqkit.json").unlink()
    with edit_tensors(tmp_path / "out") as tensors:
        for key in ("qweight", "scales", "g_idx_sort_indices"):
            tensors[f"{DENSE}.marlin_{OUR_NAMES.get(key, key)}"] = theirs[key]
    assert gptqkit.verify(source, tmp_path / "out").proof.verdict == "equal"


@pytest.mark.parametrize("name", shared_names("vectors", "marlin_*"))
def test_old_marlin_checkpoint_goes_back_to_gptq(shared, tmp_path, name):
    facts, expected, stored, _ = read_vector(shared, name)
    label = {"quant_method": "gptq", "bits": 4, "group_size": int(facts["group_size"]), "is_marlin_format": True}
    tensors = {f"{DENSE}.{key}": value for key, value in stored.items()}
    source = write_checkpoint(tmp_path / "old", tensors, {"model_type": "one-layer", "quantization_config": label})
    written = converted(source, tmp_path / "out", "gptq")
    assert {key: value.tobytes() for key, value in written.items()} == {
        f"{DENSE}.{key}": value.tobytes() for key, value in expected.items()
    }


def test_wrap_rule_reads_zero_points_as_exllama_v1_does(shared, tmp_path):
    name = "exllamav1_b4_g64_asym_act_zmax.safetensors"
    facts, inputs, theirs, _ = read_vector(shared, name)
    source = as_checkpoint(tmp_path / "source", facts, {f"{DENSE}.{key}": value for key, value in inputs.items()})
    assert gptqkit.convert(source, tmp_path / "out", to="dense", zero_rule="wrap").ok
    ours = load(tmp_path / "out")[f"{DENSE}.weight"].T[theirs["q_perm"]]
    np.testing.assert_array_equal(ours, load(shared / "vectors" / name)["ref.weight_sorted"])
    assert (inputs["g_idx"][theirs["q_perm"]] == in_order(256, 64)).all()
