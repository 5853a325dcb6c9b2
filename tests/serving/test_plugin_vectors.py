"""With the GPU stubbed, the plugin hands each kernel the very bytes that the engines' own packers wrote."""

import json

import numpy as np
import pytest
import safetensors
import support
from plugin_kernels import layer_weight
from plugin_support import ENGINE_TESTS, EXPERTS, QWEN3_MOE, converted

pytestmark = ENGINE_TESTS

_PARTS = {"qweight": "codes", "B": "codes", "scales": "scales", "s": "scales", "zp": "zeros", "qzeros": "zeros"}
# The layout to convert to, a GPU that has its kernel, and that kernel.
_TARGETS = {
    "gptq_marlin": ("marlin", "sm80", "Marlin"),
    "marlin": ("marlin", "sm80", "Marlin"),
    "exllama": ("exllama", "sm80", "Exllama"),
    "rocm-triton": ("rocm", "gfx942", "TritonW4A16"),
    "rocm-rdna3": ("rocm-rdna3", "gfx1100", "RDNA3W4A16"),
    "rocm-hybrid": ("rocm-hybrid", "gfx1201", "RDNAHybridW4A16"),
}
# Today's kernels take neither ragged groups on a rank nor 2 and 3 bits, and we sort ties in one way.
_OTHER_BYTES = ("actorder_rowtp2", "engineties", "_b2_", "_b3_")
_PATTERNS = ("gptq_marlin_w*", "marlin_*", "exllama_*", "rocm-triton_*", "rocm-rdna3_*", "rocm-hybrid_*")
_LAYERS = [name for pattern in _PATTERNS for name in support.shared_names("vectors", pattern)]


class Vector:
    def __init__(self, file, folder):
        self.tensors, self.about = support.load(file), safetensors.safe_open(file, "np").metadata()
        self.quantization = {key: json.loads(self.about[key]) for key in ("bits", "group_size", "sym", "desc_act")}
        self.quantization |= {"quant_method": "gptq"}
        self.tp, self._folder = int(self.about.get("tp_size", 1)), folder

    def under(self, prefix):
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    def write_layer(self):
        """Returns the checkpoint, and the arguments that describe its layer."""
        stored, (inputs, outputs) = self.under("in."), self.tensors["ref.weight"].shape
        widths = json.loads(self.about.get("output_sizes", "null"))
        tensors = {f"layers.0.o_proj.{part}": values for part, values in stored.items()}
        if widths:
            tensors = {f"layers.0.{letter}_proj.g_idx": stored["g_idx"] for letter in "qkv"}
            for part in stored.keys() - {"g_idx"}:
                pieces = np.split(stored[part], np.cumsum(widths[:2]) * stored[part].shape[-1] // outputs, -1)
                tensors |= {
                    f"layers.0.{letter}_proj.{part}": piece for letter, piece in zip("qkv", pieces, strict=True)
                }
        path = support.write_checkpoint(self._folder / "plain", tensors, {"quantization_config": self.quantization})
        layer = {"inputs": inputs, "outputs": widths or outputs, "split": "qkv" if widths else "row", "tp": self.tp}
        return path, layer | {"dtype": stored["scales"].dtype.name}

    def assert_reached(self, calls):
        for rank, call in enumerate(calls):
            expected = self.under(f"out.rank{rank}." if self.tp > 1 else "out.")
            assert "qweight" in expected or "B" in expected
            for name in expected.keys() & _PARTS.keys():
                assert_same(call[_PARTS[name]], expected[name])
            if "bias" in expected and self.about["layout"] == "gptq_marlin":
                assert_same(call["bias"], expected["bias"])
            for name in expected.keys() & {"q_perm", "g_idx_sort_indices"}:
                assert np.array_equal(call["inputs"], expected[name])


def assert_same(found, expected):
    expected = expected.astype(np.float32) if expected.dtype == support.BFLOAT16 else expected
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def packed(source, layout, *ignored):
    """Some vectors have all-ones zero points."""
    return converted(source, layout, to=layout, zero_rule="plain", ignore=["zero-wrap", *ignored])


@pytest.mark.parametrize("name", _LAYERS)
def test_layer(stubbed, shared, tmp_path, name):
    vector = Vector(shared / "vectors" / name, tmp_path)
    (layout, gpu, kernel), (source, layer) = _TARGETS[vector.about["layout"]], vector.write_layer()
    calls, repacks = stubbed("layer_calls", path=packed(source, layout), gpu=gpu, **layer)
    if layer["split"] == "row":
        reference = vector.tensors["ref.weight"]
        weight = sum(layer_weight(call, *reference.shape) for call in calls)
        assert np.array_equal(weight.astype(reference.dtype), reference)
    if not any(mark in name for mark in _OTHER_BYTES):
        assert {call["kernel"] for call in calls} == {kernel}
        assert bool(repacks) == ("qkv_tp2" in name)  # a rank's half of a 64-column tile of k cannot be cut out
        vector.assert_reached(calls)


@pytest.mark.parametrize("name", support.shared_names("vectors", "gptq_marlin_w*order*"))
def test_unconverted_act_order(stubbed, shared, tmp_path, name):
    vector = Vector(shared / "vectors" / name, tmp_path)
    source, layer = vector.write_layer()
    calls, _ = stubbed("layer_calls", path=source, gpu="sm80", **layer)
    reference = vector.tensors["ref.weight"]
    assert np.array_equal(
        sum(layer_weight(call, *reference.shape) for call in calls).astype(reference.dtype), reference
    )
    if not any(mark in name for mark in _OTHER_BYTES):
        vector.assert_reached(calls)


@pytest.mark.parametrize(
    "name", ["gptq_marlin_w4_g32_padded_bias_k288_n72", "gptq_marlin_w8_g64_bias_k256_n192", "rocm-rdna3_b4_g64_sym"]
)
def test_stand_ins_for_the_repacking_kernels_give_the_engines_bytes(stubbed, shared, tmp_path, name):
    """Stock vLLM, which the other tests compare with, is only as good as these."""
    vector = Vector(shared / "vectors" / f"{name}.safetensors", tmp_path)
    source, layer = vector.write_layer()
    calls, repacks = stubbed("layer_calls", path=source, gpu=_TARGETS[vector.about["layout"]][1], **layer)
    assert repacks
    vector.assert_reached(calls)


def test_bias_that_the_model_adds_itself_keeps_its_order(stubbed, shared, tmp_path):
    vector = Vector(shared / "vectors" / "gptq_marlin_w4_g32_padded_bias_k288_n72.safetensors", tmp_path)
    source, layer = vector.write_layer()
    (call,), _ = stubbed("layer_calls", path=packed(source, "marlin"), gpu="sm80", skip_bias_add=True, **layer)
    assert call["bias"] is None
    assert_same(call["layer_bias"], vector.tensors["in.bias"])


@pytest.mark.parametrize(
    "name", [*support.shared_names("vectors", "rocm-triton_*"), "exllama_b4_g32_asym_act.safetensors"]
)
def test_rocm_triton_kernel_runs_on_our_bytes(stubbed, shared, tmp_path, name):
    vector = Vector(shared / "vectors" / name, tmp_path)
    (source, layer), reference = vector.write_layer(), vector.tensors["ref.weight"]
    identity = np.eye(len(reference), dtype=np.float16)
    (result,), repacks = stubbed("layer_calls", path=packed(source, "rocm"), gpu="gfx942", x=identity, **layer)
    assert not repacks
    assert np.array_equal(result["y"], reference)


@pytest.mark.parametrize(
    "name", [*support.shared_names("vectors", "gptq_marlin_moe_*"), "rocm-moe-stacked_b4_g64_sym.safetensors"]
)
def test_experts(stubbed, shared, tmp_path, name):
    vector = Vector(shared / "vectors" / name, tmp_path)
    stored = {key.removeprefix("experts."): values for key, values in vector.under("in.").items()}
    sizes = {
        "hidden_size": len(stored["0.gate_proj.g_idx"]),
        "moe_intermediate_size": len(stored["0.down_proj.g_idx"]),
        "num_experts": len({key.partition(".")[0] for key in stored}),
    }
    source = support.make_checkpoint(
        tmp_path / "plain", QWEN3_MOE | sizes, group_size=vector.quantization["group_size"]
    )
    with support.edit_tensors(source) as tensors:
        tensors |= {f"{EXPERTS}.{key}": values for key, values in stored.items()}
    layout, gpu = ("rocm", "gfx942") if name.startswith("rocm") else ("marlin", "sm90")
    (calls,), repacks = stubbed("model_calls", path=packed(source, layout, "bias-mismatch"), gpu=gpu)
    assert not repacks
    found = {key: values for key, values in calls[EXPERTS].items() if key[0] == "w" and values is not None}
    expected = {key.replace("qweight", "codes"): values for key, values in vector.under("out.").items()}
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert_same(found[key], values)
