"""Whole checkpoints through vLLM's loader on a stubbed GPU: what reaches each kernel, rank by rank."""

import numpy as np
import pytest
import support
from plugin_kernels import expert_weight, layer_weight, marlin_single
from plugin_support import (
    ENGINE_TESTS,
    EXPERTS,
    QWEN3,
    QWEN3_MOE,
    EngineError,
    converted,
    follow_advice,
    true_weights,
)

import gptqkit
from gptqkit.formats.architectures import roles

pytestmark = ENGINE_TESTS

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
BIASED = QWEN3 | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}  # vLLM drops one of Qwen3's biases
ODD = BIASED | {"hidden_size": 288, "intermediate_size": 320}  # every layer needs Marlin's tile padding
NARROW = QWEN3 | {"intermediate_size": 384}  # two ranks cut a group of 128
ONE_KV_HEAD = QWEN3 | {"num_key_value_heads": 1}
SMALL_HEADS = QWEN3 | {"head_dim": 32}  # two ranks cut a tile of k and v
ASYMMETRIC = {"sym": False}
SHUFFLED = {"act_order": True}


def prepare(tmp_path, layout, config=QWEN3, **scheme):
    """A GPTQ checkpoint, and the one to serve: itself, or its conversion to `layout`."""
    source = support.make_checkpoint(tmp_path / "plain", config, **scheme)
    return source, converted(source, layout, to=layout) if layout else source


def shuffle_attention(source, **scheme):
    """Puts the experts of a checkpoint before the plugin: its attention becomes act-order."""
    shuffled = support.make_checkpoint(source.with_name("shuffled"), QWEN3_MOE, act_order=True, **scheme)
    with support.edit_tensors(source) as tensors:
        tensors |= {name: values for name, values in support.load(shuffled).items() if "self_attn" in name}
    support.set_label(source, desc_act=True)


def rank_weight(weights, name, rank, tp, kv_heads):
    """What the rank must compute, with zero rows for the inputs of other ranks left to the caller."""
    if roles.split_of(name) == "row":
        return weights[name]
    shares = []
    for leaf in _FUSED.get(roles.leaf(name), [roles.leaf(name)]):
        owners = min(tp, kv_heads) if leaf in ("k_proj", "v_proj") else tp
        shares.append(np.split(weights[roles.sibling(name, leaf)], owners, 1)[rank * owners // tp])
    return np.hstack(shares)


def assert_exact(ranks, source):
    """Every weight that any kernel would use equals the source's, with no tolerance."""
    weights = true_weights(source)
    config = support.read_json(source / "config.json")
    tp = len(ranks)
    assert set(ranks[0]) == set(map(roles.served_name, weights))
    for name in ranks[0].keys() - {EXPERTS}:
        wanted = [rank_weight(weights, name, rank, tp, config["num_key_value_heads"]) for rank in range(tp)]
        found = [layer_weight(calls[name], *wanted[0].shape) for calls in ranks]
        if roles.split_of(name) == "row":
            assert np.array_equal(sum(found), wanted[0]), name
        else:
            assert np.array_equal(found, wanted), name
    if EXPERTS not in ranks[0]:
        return
    for rank, calls in enumerate(ranks):
        for expert in range(config["num_experts"]):
            assert_expert(calls[EXPERTS], expert, source, weights, expert, rank, tp)


def channel_order(source, expert):
    return np.argsort(support.load(source)[f"{EXPERTS}.{expert}.down_proj.g_idx"], kind="stable")


def assert_expert(call, position, source, weights, expert, rank=0, tp=1):
    """Its hidden channels may be in any order that all three projections share. This one sorts down's rows."""
    gate, up = np.split(expert_weight(call, "w13", position), 2, 1)
    channels = np.split(channel_order(source, expert), tp)[rank]
    for leaf, found in (("gate", gate), ("up", up), ("down", expert_weight(call, "w2", position).T)):
        whole = weights[f"{EXPERTS}.{expert}.{leaf}_proj"]
        share = (whole.T if leaf == "down" else whole[call["inputs"][expert]])[:, channels]
        assert np.array_equal(found[:, : len(channels)], share), (expert, leaf)
        assert leaf == "down" or not found[:, len(channels) :].any()


def kernels_of(ranks):
    return {call["kernel"] for calls in ranks for call in calls.values()}


def verdict(path, gpu, tp):
    (result,) = gptqkit.validate(path, engine="vllm+gptqkit@0.35", gpu=gpu, tp=tp).checkpoints
    return result.verdicts[0]


def assert_profile_agrees(ranks, path, gpu):
    judged = verdict(path, gpu, len(ranks))
    assert (judged.status, set(judged.kernels)) == ("served", kernels_of(ranks))


def assert_same_calls(ours, stock):
    for our_calls, stock_calls in zip(ours, stock, strict=True):
        assert our_calls.keys() == stock_calls.keys()
        for name, call in stock_calls.items():
            for key, value in call.items():
                found = our_calls[name][key]
                if (call["kernel"], key) == ("RDNAHybridW4A16", "zeros"):
                    # Stock vLLM passes on GPTQ's stored zero points, which are not in this kernel's form.
                    value = None
                if isinstance(value, np.ndarray):
                    assert (found.dtype, found.shape) == (value.dtype, value.shape), (name, key)
                    assert found.tobytes() == value.tobytes(), (name, key)
                else:
                    assert found == value, (name, key)


@pytest.mark.parametrize(
    ("layout", "gpu", "tp", "config", "scheme"),
    [
        ("marlin", "sm80", 1, BIASED, {}),  # B and s
        ("marlin", "sm80", 2, BIASED, {}),  # a rank's o_proj has one group
        ("marlin", "sm80", 2, ONE_KV_HEAD, {"group_size": -1}),
        ("marlin", "sm75", 1, ODD, {"group_size": 32}),
        ("marlin", "sm80", 4, QWEN3, {"group_size": 64, "bits": 8}),
        ("marlin", "sm80", 2, QWEN3_MOE, {"group_size": 64}),
        ("marlin", "sm80", 2, QWEN3_MOE | {"moe_intermediate_size": 128}, {"group_size": -1, "bits": 8}),
        ("exllama", "sm80", 2, QWEN3, {"group_size": 32}),
        ("exllama", "gfx942", 1, QWEN3, {"bits": 8}),
        ("rocm", "gfx942", 2, QWEN3, {}),
        ("rocm", "gfx90a", 2, ONE_KV_HEAD, {"group_size": -1, "bits": 8}),
        ("rocm", "gfx942", 2, QWEN3_MOE, {"group_size": 64}),
        ("rocm-rdna3", "gfx1100", 2, QWEN3, {"group_size": 64}),
        ("rocm-hybrid", "gfx1201", 2, QWEN3, {"group_size": 32}),
    ],
)
def test_packed_tensors_equal_what_stock_vllm_builds(stubbed, tmp_path, layout, gpu, tp, config, scheme):
    source, packed = prepare(tmp_path, layout, config, **scheme)
    ours, repacks = stubbed("model_calls", path=packed, gpu=gpu, tp=tp)
    assert (repacks, stubbed.notes()) == ([], [])
    options = {"linear_backend": "exllama"} if layout == "exllama" else {}
    stock, _ = stubbed("model_calls", path=source, gpu=gpu, tp=tp, **options)
    assert_same_calls(ours, stock)
    assert_exact(ours, source)
    assert_profile_agrees(ours, packed, gpu)


def test_bfloat16_scales_equal_what_stock_vllm_builds(stubbed, tmp_path):
    source, packed = prepare(tmp_path, "marlin")
    ours, stock = (stubbed("model_calls", path=path, gpu="sm80", dtype="bfloat16")[0] for path in (packed, source))
    assert_same_calls(ours, stock)


@pytest.mark.parametrize(
    ("layout", "gpu", "tp", "config", "scheme", "reason"),
    [
        ("marlin", "gfx942", 2, QWEN3, {}, "cannot run here"),
        ("marlin", "sm80", 2, SMALL_HEADS, {"group_size": 64}, "cannot be cut"),
        ("rocm-rdna3", "sm90", 1, QWEN3, {}, "cannot run here"),
        ("rocm-hybrid", "gfx1100", 1, QWEN3, {}, None),
    ],
)
def test_elsewhere_vllm_chooses(stubbed, tmp_path, layout, gpu, tp, config, scheme, reason):
    source, packed = prepare(tmp_path, layout, config, **scheme)
    options = {} if reason else {"linear_backend": "triton"}  # the user's choice outranks the layout's
    ours, _ = stubbed("model_calls", path=packed, gpu=gpu, tp=tp, **options)
    (note,) = stubbed.notes()
    assert "unpacking" in note
    assert (reason or "") in note
    assert_same_calls(ours, stubbed("model_calls", path=source, gpu=gpu, tp=tp, **options)[0])


@pytest.mark.parametrize(
    ("layout", "gpu", "tp", "config", "scheme", "kernels"),
    [
        (None, "sm80", 2, QWEN3, SHUFFLED, {"Marlin"}),
        (None, "sm70", 1, QWEN3, SHUFFLED, {"Exllama"}),
        (None, "gfx908", 4, QWEN3, SHUFFLED, {"TritonW4A16"}),
        (None, "gfx1100", 2, NARROW, SHUFFLED, {"RDNA3W4A16"}),
        (None, "gfx1201", 1, QWEN3, SHUFFLED, {"RDNAHybridW4A16"}),
        (None, "sm80", 1, ODD, SHUFFLED, {"Marlin"}),  # a short last group
        (None, "sm80", 2, QWEN3, SHUFFLED | ASYMMETRIC, {"Marlin"}),
        (None, "sm90", 1, QWEN3, SHUFFLED | ASYMMETRIC | {"v2": True}, {"Machete"}),
        (None, "gfx942", 1, QWEN3, SHUFFLED | ASYMMETRIC, {"TritonW4A16"}),
        (None, "gfx1100", 1, QWEN3, SHUFFLED | ASYMMETRIC, {"RDNAHybridW4A16"}),
        (None, "sm80", 2, QWEN3, SHUFFLED | ASYMMETRIC | {"bits": 2, "group_size": 32}, {"Marlin"}),
        (None, "sm80", 2, QWEN3, SHUFFLED | ASYMMETRIC | {"bits": 3}, {"Marlin"}),
        (None, "sm80", 2, QWEN3, SHUFFLED | ASYMMETRIC | {"bits": 8}, {"Exllama"}),
        ("marlin", "sm90", 2, QWEN3, SHUFFLED | ASYMMETRIC, {"Marlin"}),
        ("marlin", "sm80", 2, NARROW, SHUFFLED, {"Marlin"}),
        ("exllama", "sm80", 2, QWEN3, SHUFFLED | ASYMMETRIC, {"Exllama"}),
        ("exllama", "sm80", 2, QWEN3, ASYMMETRIC | {"group_size": -1}, {"Exllama"}),
        ("exllama", "sm80", 1, QWEN3, ASYMMETRIC | {"bits": 3}, {"Marlin"}),
        ("rocm", "gfx942", 2, QWEN3, SHUFFLED | ASYMMETRIC, {"TritonW4A16"}),
        ("marlin", "sm80", 2, QWEN3_MOE, {}, {"Marlin", "Marlin MoE"}),  # stock vLLM misorders these scales
        ("marlin", "sm80", 2, QWEN3_MOE, ASYMMETRIC, {"Marlin", "Marlin MoE"}),
        ("marlin", "sm80", 4, QWEN3_MOE, ASYMMETRIC, {"Marlin", "Triton MoE"}),
        ("marlin", "sm70", 1, QWEN3_MOE, {}, {"Exllama", "Triton MoE"}),
        ("exllama", "sm80", 2, QWEN3_MOE, ASYMMETRIC | {"bits": 3}, {"Marlin", "Marlin MoE"}),
        (None, "sm90", 2, QWEN3_MOE, SHUFFLED, {"Machete", "Marlin MoE"}),
        ("marlin", "sm80", 1, QWEN3_MOE, SHUFFLED | ASYMMETRIC, {"Marlin", "Marlin MoE"}),
        ("rocm", "gfx942", 2, QWEN3_MOE, ASYMMETRIC, {"TritonW4A16", "Triton MoE"}),
    ],
)
def test_what_stock_vllm_cannot_load_has_the_true_weights(stubbed, tmp_path, layout, gpu, tp, config, scheme, kernels):
    source, path = prepare(tmp_path, layout, config, **scheme)
    ranks, _ = stubbed("model_calls", path=path, gpu=gpu, tp=tp)
    assert kernels_of(ranks) == kernels
    assert any("widening" in note for note in stubbed.notes()) == (scheme.get("bits", 4) < 4)
    assert_exact(ranks, source)
    assert_profile_agrees(ranks, path, gpu)


def test_zero_point_past_the_top_is_widened(stubbed, tmp_path):
    source, _ = prepare(tmp_path, None, **SHUFFLED, **ASYMMETRIC)
    with support.edit_tensors(source) as tensors:
        tensors[f"{support.DOWN}.qzeros"][0, 0] |= 15  # AutoRound means 16
    with pytest.raises(EngineError, match=r"down_proj\.qzeros: .*several readings.*gptqkit convert"):
        stubbed("model_calls", path=source, gpu="sm80")
    support.set_label(source, provider="auto-round")
    ranks, _ = stubbed("model_calls", path=source, gpu="sm80")
    assert "to 8 bits" in stubbed.notes()[0]
    assert_exact(ranks, source)
    assert_profile_agrees(ranks, source, "sm80")


def test_in_order_experts_beside_act_order_attention(stubbed, tmp_path):
    source, _ = prepare(tmp_path, None, QWEN3_MOE)
    shuffle_attention(source)
    ranks, _ = stubbed("model_calls", path=source, gpu="sm80", tp=2)
    assert_exact(ranks, source)
    assert_profile_agrees(ranks, source, "sm80")


@pytest.mark.parametrize(
    ("name", "layout", "stored"),
    [
        ("autogptq0.7.1-mixtral-4bit-g128-sym-actorder", None, "block_sparse_moe.experts.1.w2"),
        ("gptqmodel-mixtral-4bit-g128-sym", "marlin", "mlp.experts.1.down_proj"),
    ],
)
def test_mixtral_under_each_producers_names(stubbed, shared, tmp_path, name, layout, stored):
    source = support.copy_of(shared / "checkpoints" / name, tmp_path / name)
    path = converted(source, layout, to=layout) if layout else source
    ranks, _ = stubbed("model_calls", path=path, gpu="sm80")
    tensors = support.load(source)
    module = f"model.layers.0.{stored}"
    expected = support.dequantize(tensors, module)[np.argsort(tensors[f"{module}.g_idx"], kind="stable")]
    assert np.array_equal(expert_weight(ranks[0]["model.layers.0.block_sparse_moe.experts"], "w2", 1), expected)
    assert_profile_agrees(ranks, path, "sm80")


def test_expert_parallel_ranks_hold_their_own_experts(stubbed, tmp_path):
    source, _ = prepare(tmp_path, None, QWEN3_MOE, act_order=True)
    # As after a fold. Down projections in act-order would have to be unpacked, to be folded as they load.
    with support.edit_tensors(source) as tensors:
        for name in tensors:
            if name.endswith("down_proj.g_idx"):
                tensors[name] = np.sort(tensors[name])
    packed = converted(source, "marlin", to="marlin")
    ranks, repacks = stubbed("model_calls", path=packed, gpu="sm80", tp=2, enable_expert_parallel=True)
    assert not repacks
    assert [len(calls[EXPERTS]["w2_codes"]) for calls in ranks] == [2, 2]
    for expert in range(4):
        assert_expert(ranks[expert // 2][EXPERTS], expert % 2, source, true_weights(source), expert)


def test_expert_biases_are_added_once_or_refused(stubbed, tmp_path):
    source, _ = prepare(tmp_path, None, QWEN3_MOE, act_order=True)
    bias = np.arange(256, dtype=np.float16)
    with support.edit_tensors(source) as tensors:
        tensors |= {f"{EXPERTS}.1.{leaf}_proj.bias": bias for leaf in ("up", "down")}
    packed = converted(source, "marlin", to="marlin", ignore=["bias-mismatch"])
    for rank, calls in enumerate(stubbed("model_calls", path=packed, gpu="sm80", tp=2)[0]):
        first, second = (marlin_single(calls[EXPERTS][f"{stack}_bias"]) for stack in ("w13", "w2"))
        assert np.array_equal(first[1], [*np.zeros(128), *np.split(bias[channel_order(source, 1)], 2)[rank]])
        assert np.array_equal(second[1], bias * (rank == 0))
        assert not first[[0, 2, 3]].any()
    with pytest.raises(EngineError, match=r"experts\.1\.\w+\.bias: .*would drop this bias"):
        stubbed("model_calls", path=packed, gpu="gfx942")


@pytest.mark.parametrize(("layout", "tp", "scheme"), [("rocm", 1, {}), (None, 2, SHUFFLED | ASYMMETRIC)])
def test_triton_expert_kernel_runs_on_our_bytes(stubbed, tmp_path, layout, tp, scheme):
    source, path = prepare(tmp_path, layout, QWEN3_MOE, **scheme)
    weights = true_weights(source)
    random = np.random.default_rng(0)
    inputs = random.standard_normal((3, 256)).astype(np.float16)
    shares = random.random((3, 2), np.float32)
    chosen = np.array([[0, 3], [2, 1], [3, 2]])
    expected = np.zeros((3, 256))
    for (token, choice), expert in np.ndenumerate(chosen):
        gate, up, down = (weights[f"{EXPERTS}.{expert}.{leaf}_proj"] for leaf in ("gate", "up", "down"))
        gated = inputs[token] @ gate
        expected[token] += shares[token, choice] * (gated / (1 + np.exp(-gated)) * (inputs[token] @ up)) @ down
    outputs = stubbed("expert_outputs", path=path, gpu="gfx942", tp=tp, block=EXPERTS, routing=(inputs, shares, chosen))
    assert np.abs(sum(outputs) - expected).max() < 0.002 * np.abs(expected).max()  # a few roundings to float16


def test_experts_whose_channels_the_plugin_would_sort_refuse_lora(stubbed, tmp_path):
    source, _ = prepare(tmp_path, None, QWEN3_MOE, act_order=True)
    with support.edit_tensors(source) as tensors:
        for name in tensors:
            if name.endswith(("gate_proj.g_idx", "up_proj.g_idx")):
                tensors[name].sort()
    with pytest.raises(EngineError, match=r"experts\.0\.down_proj: .*act-order.*LoRA"):
        stubbed("model_calls", path=source, gpu="sm80", enable_lora=True)


def test_act_order_experts_refuse_lora(stubbed, tmp_path):
    source, _ = prepare(tmp_path, None, QWEN3_MOE, act_order=True)
    with pytest.raises(EngineError, match=r"experts\.0\.gate_proj: .*act-order.*LoRA") as refusal:
        stubbed("model_calls", path=source, gpu="sm80", enable_lora=True)
    fixed = follow_advice(str(refusal.value), tmp_path / "fixed")
    assert verdict(fixed, "sm80", 1).status == "served"
    assert not [name for name in support.load(fixed) if name.startswith(EXPERTS) and name.endswith("g_idx")]


def _disagree(source):
    with support.edit_tensors(source) as tensors:
        tensors["model.layers.0.self_attn.k_proj.g_idx"][:] = tensors[f"{support.Q_PROJ}.g_idx"][::-1]


def _experts_disagree(source):
    with support.edit_tensors(source) as tensors:
        tensors[f"{EXPERTS}.2.up_proj.g_idx"][:] = tensors[f"{EXPERTS}.2.gate_proj.g_idx"][::-1]


def _zero_at_floor(source):
    with support.edit_tensors(source) as tensors:
        tensors[f"{support.DOWN}.qzeros"][0, 0] &= ~255


@pytest.mark.parametrize(
    ("config", "scheme", "change", "tp", "message"),
    [
        (QWEN3, {}, _disagree, 1, r"k_proj: The module's g_idx differs from that of .*q_proj"),
        (QWEN3_MOE, {}, _experts_disagree, 2, r"experts\.2\.up_proj: The module's g_idx differs"),
        (QWEN3 | {"intermediate_size": 352}, {}, None, 2, r"down_proj: No kernel takes a rank's 176 x 256"),
        (QWEN3, {"bits": 8, "sym": False, "v2": True}, _zero_at_floor, 1, r"down_proj: .* a zero point of 0"),
    ],
)
def test_refusal_names_a_conversion_that_loads(stubbed, tmp_path, config, scheme, change, tp, message):
    source, _ = prepare(tmp_path, None, config, act_order=True, **scheme)
    if change:
        change(source)
    with pytest.raises(EngineError, match=f"LoadError: gptqkit: model.*{message}") as refusal:
        stubbed("model_calls", path=source, gpu="sm80", tp=tp)
    assert verdict(source, "sm80", tp).status == "refused"
    fixed = follow_advice(str(refusal.value), tmp_path / "fixed")
    assert len(stubbed("model_calls", path=fixed, gpu="sm80", tp=tp)[0]) == tp


def _drop(*suffixes):
    def change(tensors):
        for name in [name for name in tensors if name.endswith(suffixes)]:
            del tensors[name]

    return change


_ALL_OF_DOWN = [f"layers.1.mlp.down_proj.{part}" for part in ("qweight", "qzeros", "scales", "g_idx")]


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        (None, _drop("down_proj.g_idx"), r"down_proj\.g_idx: .*lacks this tensor"),
        (None, _drop("k_proj.scales"), r"k_proj: The checkpoint has no scales"),
        (None, _drop(*_ALL_OF_DOWN), r"down_proj: The checkpoint has no packed tensors"),
        (None, lambda tensors: tensors[f"{support.DOWN}.g_idx"].put(0, 99), r"down_proj\.g_idx: .*out of range"),
        (None, lambda tensors: tensors[f"{support.DOWN}.scales"].put(0, np.nan), r"down_proj\.scales: .*not finite"),
        ("marlin", _drop("down_proj.marlin_perm"), r"down_proj\.marlin_perm: .*lacks this tensor"),
        (
            "marlin",
            lambda tensors: tensors[f"{support.DOWN}.marlin_perm"].put([0, 1], 0),
            r"marlin_perm: .*not a permutation",
        ),
    ],
)
def test_damage_stops_the_load(stubbed, tmp_path, layout, change, message):
    _, path = prepare(tmp_path, layout, QWEN3 | {"num_hidden_layers": 2}, act_order=True)
    with support.edit_tensors(path) as tensors:
        change(tensors)
    with pytest.raises(EngineError, match=f"{message}.*gptqkit validate {path}"):
        stubbed("model_calls", path=path, gpu="sm80")


def test_configs_that_disagree_on_the_zero_points_stop_the_load(stubbed, tmp_path):
    source, _ = prepare(tmp_path, None, act_order=True, sym=False)
    (source / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    with pytest.raises(EngineError, match=r"quantize_config\.json: .*v1 or v2"):
        stubbed("model_calls", path=source, gpu="sm80")
