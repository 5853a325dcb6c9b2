"""lmdeploy 0.18's own loader takes the `--for lmdeploy` outputs, and hands over the source's weights."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import DAMAGED, ROOT, kinds, load, read_json, unpack

import gptqkit

pytestmark = pytest.mark.engines
PACKAGES = ("lmdeploy==0.18.0", "mmengine-lite==0.10.7", "addict==2.4.0", "yapf==0.43.0", "termcolor", "platformdirs")
PARTS = {
    "w_qkv": ("q_proj", "k_proj", "v_proj"),
    "wo": ("o_proj",),
    "w1w3": ("gate_proj", "up_proj"),
    "w2": ("down_proj",),
}
MIXTRAL = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
BLOCKS = {"attention": "self_attn", "feed_forward": "mlp", "moe_ffn.shared": "mlp.shared_expert", "moe_ffn": "mlp"}


@pytest.fixture(scope="module")
def lmdeploy(lab):
    """Run load_in_lmdeploy.py on some checkpoints. lmdeploy is installed on first use."""
    target = ROOT / "build" / "lmdeploy"
    if not (target / "lmdeploy").exists():
        lab("vllm", "pip", "install", "--quiet", "--no-deps", "--target", target, *PACKAGES)
    script = Path(__file__).with_name("load_in_lmdeploy.py")
    return lambda *paths: lab("vllm", "python", script, *paths, env={"PYTHONPATH": str(target)})


def source_weight(dense, config, matrix):
    """[K, N] of a fused matrix, with q and k interleaved for TurboMind's rotation."""
    block, _, fused = matrix.replace("text_model", "model").rpartition(".")
    block = re.sub("|".join(BLOCKS), lambda match: BLOCKS[match[0]], block)
    columns = []
    for part in PARTS[fused]:
        name = f"{block}.{part}.weight"
        if name not in dense:
            name = f"{block.replace('.mlp.', '.block_sparse_moe.')}.{MIXTRAL[part]}.weight"
        weight = dense[name].T
        if part in ("q_proj", "k_proj"):
            half = (config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]) // 2
            weight = weight.reshape(len(weight), -1, 2, half).swapaxes(2, 3).reshape(weight.shape)
        columns.append(weight)
    return np.hstack(columns)


def handed_weight(handed, matrix):
    """[K, N] of a matrix, from the codes, scales and zero points that TurboMind was given."""
    codes = unpack(np.ascontiguousarray(handed[f"{matrix}.weight"].T), 4).T
    group_size = len(codes) // len(handed[f"{matrix}.zeros"])
    scales = handed[f"{matrix}.scales"].astype(np.float32).repeat(group_size, axis=0)
    zeros = handed[f"{matrix}.zeros"].astype(np.float32).repeat(group_size, axis=0)
    return scales * (codes - zeros)


def test_loader_hands_over_the_sources_weights(shared, lmdeploy, tmp_path):
    reports = {}
    for source in sorted((shared / "checkpoints").iterdir()):
        if source.name not in DAMAGED:
            report = gptqkit.convert(source, tmp_path / source.name, engine="lmdeploy")
            if report.ok:
                reports[source] = report
    assert {report.layout for report in reports.values()} == {"gptq", "awq", "compressed-tensors"}
    assert any("qwen2_moe" in source.name for source in reports)

    lmdeploy(*(report.destination for report in reports.values()))

    for source, report in reports.items():
        assert gptqkit.convert(source, tmp_path / "dense", to="dense", dtype="float32", overwrite=True).ok
        dense = load(tmp_path / "dense")
        handed = load(Path(f"{report.destination}.handed"))
        compared = 0
        for matrix in (name.removesuffix(".zeros") for name in handed if name.endswith(".zeros")):
            expected = source_weight(dense, read_json(source / "config.json"), matrix)
            np.testing.assert_array_equal(handed_weight(handed, matrix), expected, err_msg=f"{source.name} {matrix}")
            compared += expected.size
        packed_head = dense["lm_head.weight"].size if "store-dense" in kinds(report) else 0
        assert compared == report.proof.weights - packed_head, source.name
