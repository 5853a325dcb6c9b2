"""What needs no vLLM: cutting and joining packed tensors, the profile's part in `convert`, and a vLLM that differs."""

import copy
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import support
from plugin_support import QWEN3, QWEN3_MOE, converted

import gptqkit
from gptqkit.formats.dtypes import FLOAT16
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts import exllama, gptq, marlin, rocm
from gptqkit.formats.transforms import widen
from gptqkit.serving import packed, unpacked
from gptqkit.serving.packed import Window


def random_layer(bits=4, group_size=128, sym=True, act_order=False, inputs=256, outputs=256):
    """The layer, its spec, and its weights as the tests' own dequantizer finds them."""
    random = np.random.default_rng(bits)
    order = random.permutation(inputs) if act_order else None
    stored = support.quantize(random.standard_normal((inputs, outputs)), bits, group_size, sym, order)
    spec = Spec(bits, inputs, outputs, group_size, FLOAT16, sym, act_order)
    layer = gptq.codec_for("plain").unpack({part: stored[name] for part, name in gptq.SUFFIXES.items()}, spec)
    return layer, spec, support.dequantize({f"x.{name}": values for name, values in stored.items()}, "x")


def weights_of(layer):
    steps = support.unpack(np.ascontiguousarray(layer.codes), layer.bits) - layer.zero_points()[layer.g_idx]
    return layer.scales.astype(np.float32)[layer.g_idx] * steps.astype(np.float32)


@pytest.mark.parametrize("group_size", [64, 128])
@pytest.mark.parametrize(
    ("codec", "sym"),
    [(marlin.LINEAR, False), (exllama.CODEC, False), (rocm.TRITON, False), (rocm.MOE, False), (rocm.HYBRID, True)],
    ids=lambda value: getattr(value, "name", ""),
)
def test_sliced_tensors_hold_the_windows_weights(codec, sym, group_size):
    layer, spec, weights = random_layer(group_size=group_size, sym=sym)
    windows = [Window(range(128, 256), columns) for columns in (range(192, 256), range(64, 192))]
    assert all(packed.can_cut(codec, spec, window, is_last=False) for window in windows)
    shard = packed.rank_spec(spec, 128, 192)
    stored = codec.pack(layer, spec)
    parts = packed.join(codec, shard, [packed.cut(codec, spec, stored, window) for window in windows])
    assert np.array_equal(weights_of(codec.unpack(parts, shard)), weights[128:, np.r_[192:256, 64:192]])


@pytest.mark.parametrize(
    "window", [Window(range(256), range(32, 96)), Window(range(256), range(32)), Window(range(64), range(256))]
)
def test_no_cut_inside_a_tile_or_a_group(window):
    assert not packed.can_cut(marlin.LINEAR, random_layer()[1], window, is_last=True)


def test_no_cut_in_a_layout_that_the_plugin_has_no_kernel_for():
    _, spec, _ = random_layer()
    whole = Window(range(256), range(256))
    assert packed.can_cut(exllama.CODEC, spec, whole, is_last=True)
    assert not packed.can_cut(copy.copy(exllama.CODEC), spec, whole, is_last=True)


@pytest.mark.parametrize(("bits", "wider"), [(2, 4), (3, 4), (3, 8), (4, 8)])
def test_sorting_splitting_and_widening_are_exact(bits, wider):
    layer, _, weights = random_layer(bits, sym=False, act_order=True, inputs=384)
    shard = widen(unpacked.cut(layer, Window(range(192, 384), range(64, 128)), group_size=64), wider)
    assert (shard.bits, shard.zeros) == (wider, None)
    assert np.array_equal(weights_of(shard), weights[np.argsort(layer.g_idx, kind="stable")[192:], 64:128])


@pytest.mark.parametrize(
    ("config", "scheme", "rewrites"),
    [
        (QWEN3, {"sym": False}, {"fold"}),
        (QWEN3, {"bits": 3}, {"fold"}),
        (QWEN3, {"bits": 8, "sym": False}, {"fold"}),
        (QWEN3_MOE, {"sym": False}, set()),  # the plugin folds experts as it loads them
    ],
)
def test_converting_for_the_plugin_at_most_folds(tmp_path, config, scheme, rewrites):
    source = support.make_checkpoint(tmp_path / "plain", config, act_order=True, **scheme)
    report = gptqkit.convert(source, tmp_path / "out", engine="vllm@0.35", act_order="plugin", tp=2)
    assert report.ok
    assert support.kinds(report) - {"relabel"} == rewrites
    assert tensor_bytes(source) == tensor_bytes(tmp_path / "out")


def tensor_bytes(folder):
    return sum(tensor.nbytes for tensor in support.load(folder).values())


def verdicts(path, *engines):
    (result,) = gptqkit.validate(path, engine=engines).checkpoints
    return [verdict.status for verdict in result.verdicts]


def test_profile_claims_what_the_plugin_does(tmp_path):
    engines = "vllm@0.35", "vllm+gptqkit@0.35"
    in_order = support.make_checkpoint(tmp_path / "in-order", QWEN3, sym=False)
    shuffled = support.make_checkpoint(tmp_path / "shuffled", QWEN3, sym=False, act_order=True)
    assert verdicts(in_order, *engines) == ["refused", "refused"]
    assert verdicts(shuffled, *engines) == ["refused", "served"]
    assert verdicts(converted(in_order, "marlin", to="marlin"), *engines) == ["refused", "served"]
    mislabelled = support.make_checkpoint(tmp_path / "mislabelled", QWEN3, act_order=True)
    support.set_label(mislabelled, desc_act=False)
    assert verdicts(mislabelled, *engines) == ["silently wrong", "silently wrong"]


def python(script):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_import_loads_nothing_heavy():
    loaded = python("import sys, gptqkit.serving; print(*sys.modules)").stdout.split()
    assert not {"numba", "numpy", "torch", "vllm", "gptqkit.formats"} & set(loaded)


def test_deciding_a_claim_loads_nothing_heavy():
    loaded = python("import sys, gptqkit.formats.kernels.plugin_claims; print(*sys.modules)").stdout.split()
    assert not {"numba", "numpy", "torch"} & set(loaded)


def test_registering_with_an_unknown_vllm_warns_and_returns():
    script = """
        import sys, types, gptqkit.serving
        sys.modules["vllm"] = types.ModuleType("vllm")
        gptqkit.serving.register()
    """
    (line,) = python(script).stderr.splitlines()
    assert "Install vllm==0.35.0" in line
    assert line.endswith("Other checkpoints are not affected.")
