"""Which layout a checkpoint is taken for, and what its reader makes of damaged modules."""

import numpy as np
import pytest
from support import DOWN, Q_PROJ, edit_json, edit_tensors, load, make_checkpoint, set_label

import gptqkit
from gptqkit.formats.config import CONFIG
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, CheckpointError
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH, MISSING_TENSOR, PACKING_MISMATCH, ZERO_CONVENTION
from gptqkit.formats.module_reader import ModuleReader
from gptqkit.formats.reader import open_model
from gptqkit.formats.sources.folder import open_folder
from gptqkit.formats.tensor import computed_whole


def opened(path, **options):
    return open_model(open_folder(path), ReadOptions(**options))


def converted(tmp_path, layout, **settings):
    assert gptqkit.convert(make_checkpoint(tmp_path / "source", **settings), tmp_path / "out", to=layout).ok
    return tmp_path / "out"


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_recognises_what_it_wrote(tmp_path, name):
    assert opened(converted(tmp_path, name, group_size=128 if name == "turbomind" else 64)).layout is LAYOUTS[name]


@pytest.mark.parametrize("name", ["gptq", "marlin", "dense"])
def test_without_a_quantization_config_the_suffixes_decide(tmp_path, name):
    folder = converted(tmp_path, name)
    (folder / "quantize_config.json").unlink(missing_ok=True)
    with edit_json(folder / CONFIG) as config:
        config.pop("quantization_config", None)
    assert opened(folder).layout.name == name


def test_autoround_is_read_as_the_layout_that_it_packed_into(tmp_path):
    folder = make_checkpoint(tmp_path / "source")
    set_label(folder, quant_method="auto-round", packing_format="auto_round:auto_gptq")
    assert opened(folder).layout is GPTQ
    set_label(folder, packing_format="llm_compressor")
    with pytest.raises(CheckpointError) as raised:
        opened(folder)
    (fault,) = raised.value.faults
    assert fault.rule is FORMAT_UNSUPPORTED
    assert fault.data == {"quant_method": "auto-round", "format": "llm_compressor"}


def test_symmetric_zero_points_overrule_the_config(tmp_path):
    folder = make_checkpoint(tmp_path / "source", v2=True)
    set_label(folder, checkpoint_format="gptq", meta={"quantizer": ["gptqmodel:5.0.0"]})
    assert opened(folder, headers_only=True).zero_rule == "carry"
    model = opened(folder)
    assert model.layout is GPTQ_V2
    assert model.zero_rule is None
    assert [(fault.rule, fault.data) for fault in model.faults] == [(ZERO_CONVENTION, {"stated": "v1", "found": "v2"})]


@pytest.mark.parametrize(
    ("suffix", "kept", "cause"),
    [
        ("qweight", np.s_[:, :-8], "qweight: outputs"),
        ("scales", np.s_[:, :-8], "scales: outputs"),
        ("qzeros", np.s_[:-1], "qzeros: groups"),
        ("scales", np.s_[:-1], "scales: groups"),
        ("qzeros", np.s_[:, :-1], "qzeros: no bit width"),
        ("qzeros", np.s_[:, :16], "qzeros: bits"),
        ("qweight", np.s_[:32], "qweight: inputs"),
        ("g_idx", np.s_[:256], "g_idx: inputs"),
    ],
)
def test_the_tensor_that_was_cut_gets_the_blame(tmp_path, suffix, kept, cause):
    folder = make_checkpoint(tmp_path / "source")
    name = f"{DOWN}.{suffix}"
    with edit_tensors(folder) as tensors:
        tensors[name] = tensors[name][kept]
    model = opened(folder)
    assert [(fault.rule, fault.tensor, fault.cause) for fault in model.faults] == [(PACKING_MISMATCH, name, cause)]
    assert model.unreadable == {DOWN}
    assert Q_PROJ in model.linears


def test_another_layouts_codes_are_not_taken_for_a_plain_tensor(tmp_path):
    folder = make_checkpoint(tmp_path / "source")
    with edit_tensors(folder) as tensors:
        tensors["extra.triton_qweight"] = np.zeros((8, 8), np.int32)
    with pytest.raises(CheckpointError) as raised:
        opened(folder)
    (fault,) = raised.value.faults
    assert (fault.rule, fault.tensor) == (CONFIG_TENSOR_MISMATCH, "extra.triton_qweight")


def tensors_of(folder, module):
    """A module's tensors by suffix, as an engine would hand them over."""
    return {
        name.removeprefix(f"{module}."): computed_whole(values.dtype, values.shape, None, values.copy)
        for name, values in load(folder).items()
        if name.startswith(f"{module}.")
    }


@pytest.mark.parametrize(
    ("layout", "codec"), [("gptq", None), ("gptq-v2", None), ("marlin", "marlin-original"), ("exllama", "exllama")]
)
def test_one_module_is_read_without_its_folder(tmp_path, layout, codec):
    folder = converted(tmp_path, layout)
    reader = ModuleReader(opened(folder).quantization)
    tensors = tensors_of(folder, DOWN)
    described = reader.describe(DOWN, tensors)
    layer = described.linear.layer()
    assert (described.codec and described.codec.name) == codec
    assert layer.codes.tobytes() == load(tmp_path / "source")[f"{DOWN}.qweight"].tobytes()
    assert layer.zeros is None

    without_scales = {suffix: tensor for suffix, tensor in tensors.items() if tensor.dtype != np.float16}
    with pytest.raises(CheckpointError) as raised:
        reader.describe(DOWN, without_scales)
    assert [fault.rule for fault in raised.value.faults] == [MISSING_TENSOR]
