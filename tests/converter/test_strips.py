"""Large modules go a strip at a time. Here small ones do, and must give what they give when handled whole."""

import damage
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import DOWN, LLAMA, MIXTRAL, PHI3, Q_PROJ, kinds, make_checkpoint, rules

import gptqkit
from gptqkit.formats import gathering
from gptqkit.formats.bands import bands_of
from gptqkit.formats.layer import Layer
from gptqkit.formats.layouts import codec, gptq, stored_linear, strips
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.reader import open_model
from gptqkit.formats.sources.folder import open_folder
from gptqkit.validators.proof.strips import compare_with_strips
from gptqkit.validators.proof.written_config import WrittenConfig
from gptqkit.validators.rules.payload import may_be_damaged

UP = "model.layers.0.mlp.up_proj"
# Three strips fit into this width, and the last of them takes a remainder.
WIDE = {"num_hidden_layers": 1, "intermediate_size": 896}
WIDE_LLAMA = LLAMA | WIDE


@pytest.fixture
def cut_small(monkeypatch):
    """A function after which every module counts as large, and has the smallest strips."""

    def start():
        monkeypatch.setattr(strips, "FEWEST_WEIGHTS", 1)
        monkeypatch.setattr(strips, "STRIP_WEIGHTS", 1)
        codec.cuts_of.cache_clear()

    yield start
    codec.cuts_of.cache_clear()


def weights_of(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and file.suffix not in (".json", ".yaml")]
    return {file.name: file.read_bytes() for file in files}


def linears_of(folder):
    return open_model(open_folder(folder), ReadOptions(headers_only=True)).linears


ACT_ORDER = {"act_order": True}
ASYMMETRIC = {"sym": False}
CASES = [
    ("marlin", WIDE_LLAMA, {}),
    ("marlin", WIDE_LLAMA, ACT_ORDER | ASYMMETRIC),
    ("marlin", WIDE_LLAMA, {"bits": 8, "group_size": -1}),
    ("marlin", WIDE_LLAMA, {"bits": 3}),
    ("marlin", WIDE_LLAMA | {"intermediate_size": 864}, {"group_size": 32}),
    ("exllama", WIDE_LLAMA, ACT_ORDER | {"bits": 3}),
    ("exllama", WIDE_LLAMA, ASYMMETRIC | {"bits": 2, "group_size": 64}),
    ("rocm", WIDE_LLAMA, ACT_ORDER | ASYMMETRIC),
    ("rocm", MIXTRAL | WIDE, ACT_ORDER | ASYMMETRIC),
    ("rocm-hybrid", WIDE_LLAMA, ACT_ORDER),
    ("rocm-rdna3", WIDE_LLAMA, {}),
    ("awq", WIDE_LLAMA, ASYMMETRIC),
    ("compressed-tensors", WIDE_LLAMA, ACT_ORDER | ASYMMETRIC),
    ("turbomind", WIDE_LLAMA, ASYMMETRIC),
    ("gptq-v2", WIDE_LLAMA, ACT_ORDER | ASYMMETRIC),
]


@pytest.mark.parametrize(("layout", "config", "settings"), CASES)
def test_strips_change_no_byte_there_or_back(tmp_path, cut_small, layout, config, settings):
    source = make_checkpoint(tmp_path / "source", config, **settings)
    whole = gptqkit.convert(source, tmp_path / "whole", to=layout)
    assert gptqkit.convert(tmp_path / "whole", tmp_path / "whole-back", to="gptq-v2").ok

    cut_small()
    report = gptqkit.convert(source, tmp_path / "cut", to=layout)
    assert gptqkit.convert(tmp_path / "cut", tmp_path / "cut-back", to="gptq-v2").ok

    assert any(linear.strips for linear in linears_of(tmp_path / "cut").values())
    assert report.ok
    assert report.proof == whole.proof
    assert weights_of(tmp_path / "cut") == weights_of(tmp_path / "whole")
    assert weights_of(tmp_path / "cut-back") == weights_of(tmp_path / "whole-back")


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_workspace_is_read_in_strips_from_every_rank(tmp_path, cut_small, tp):
    source = make_checkpoint(tmp_path / "source", WIDE_LLAMA | {"hidden_size": 512}, sym=False)
    whole = gptqkit.convert(source, tmp_path / "whole", to="turbomind", tp=tp)

    cut_small()
    report = gptqkit.convert(source, tmp_path / "cut", to="turbomind", tp=tp)

    linears = linears_of(tmp_path / "cut")
    assert linears[Q_PROJ].strips
    assert linears[UP].strips
    assert report.ok
    assert report.proof == whole.proof
    assert weights_of(tmp_path / "cut") == weights_of(tmp_path / "whole")

    damage.assign(f"{Q_PROJ}.qweight", (-1, -1), 1)(source)
    assert rules(gptqkit.verify(source, tmp_path / "cut"), "error") == {"weights-differ"}


def test_source_that_is_only_copied_is_still_checked(tmp_path, cut_small):
    source = make_checkpoint(tmp_path / "source", WIDE_LLAMA)
    damage.assign(f"{DOWN}.qweight", slice(None), 0)(source)
    cut_small()
    assert "bad-payload" in rules(gptqkit.convert(source, tmp_path / "out", engine="vllm"), "error")


def _blank_words(start):
    """As many zero words in a row as make a blank stretch."""
    return damage.tensors(lambda tensors: tensors[f"{DOWN}.qweight"].reshape(-1)[start : start + 256].fill(0))


# The down projection's 2,304 inputs make 288 rows of 256 words, and 32 rows make a band.
TALL_LLAMA = WIDE_LLAMA | {"intermediate_size": 2304}
DAMAGED_CODES = {
    "constant": damage.assign(f"{DOWN}.qweight", slice(None), 0x12345678),
    "blank stretch in the first band": _blank_words(256),
    "blank stretch in the last band": _blank_words(286 * 256),
    "blank column": damage.assign(f"{DOWN}.qweight", (slice(None), 7), 0),
    "zero scales in the last band": damage.assign(f"{DOWN}.scales", -1, 0),
    "one zero scale": damage.assign(f"{DOWN}.scales", (9, 9), 0),
}


@pytest.mark.parametrize("edit", DAMAGED_CODES.values(), ids=DAMAGED_CODES)
def test_damaged_codes_are_found_in_a_module_that_is_read_in_bands(tmp_path, cut_small, edit):
    source = make_checkpoint(tmp_path / "source", TALL_LLAMA)
    edit(source)
    whole = gptqkit.convert(source, tmp_path / "whole", to="exllama")

    cut_small()
    report = gptqkit.convert(source, tmp_path / "cut", to="exllama")

    assert rules(whole) & {"bad-payload", "bad-scales", "scale-underflow"}
    assert report.findings == whole.findings


@pytest.mark.parametrize("outputs", [8, 40, 264, 12, 41])  # at the last two, some stretches cross into the next band
def test_blank_stretch_shows_in_some_band_wherever_it_lies(outputs):
    inputs = 1024
    scales = np.ones((1, outputs), np.float16)
    g_idx = np.zeros(inputs, np.int32)
    sound = np.random.default_rng(0).integers(1, 1 << 32, (inputs // 8, outputs), np.uint32)

    def any_band_may_be_damaged(codes):
        band = bands_of(4, Layer(4, codes, scales, None, g_idx), codes.__getitem__)
        return any(may_be_damaged(band(slice(start, start + 256))) for start in range(0, inputs, 256))

    assert not any_band_may_be_damaged(sound)
    for start in range(0, sound.size - 255, 256):
        codes = sound.copy()
        codes.reshape(-1)[start : start + 256] = 0
        assert any_band_may_be_damaged(codes), start


def test_sound_module_is_converted_without_ever_being_read_whole(tmp_path, cut_small, monkeypatch):
    source = make_checkpoint(tmp_path / "source", TALL_LLAMA)
    read_whole = []
    real_layer = stored_linear._Reader.layer

    def layer(reader):
        read_whole.append(reader.module.name)
        return real_layer(reader)

    monkeypatch.setattr(stored_linear._Reader, "layer", layer)
    cut_small()
    assert gptqkit.convert(source, tmp_path / "out", to="exllama").ok
    assert Q_PROJ in read_whole  # it has too few inputs to be cut
    assert DOWN not in read_whole


def test_band_from_the_wrong_place_stops_the_conversion(tmp_path, cut_small, monkeypatch):
    source = make_checkpoint(tmp_path / "source", TALL_LLAMA)

    def always_the_first_rows(bits, groups, rows_of_codes):
        return bands_of(bits, groups, lambda words: rows_of_codes(slice(0, words.stop - words.start)))

    monkeypatch.setattr(stored_linear, "bands_of", always_the_first_rows)
    cut_small()
    assert rules(gptqkit.convert(source, tmp_path / "out", to="exllama"), "error") == {"weights-differ"}


def _shuffle_down(tensors):
    tensors[f"{DOWN}.g_idx"] = np.random.default_rng(0).permutation(tensors[f"{DOWN}.g_idx"])


@pytest.mark.parametrize("config", [LLAMA, PHI3])
def test_fold_is_proved_in_strips(tmp_path, cut_small, config):
    source = make_checkpoint(tmp_path / "source", config | WIDE)
    damage.together(damage.tensors(_shuffle_down), damage.label(desc_act=True))(source)
    whole = gptqkit.convert(source, tmp_path / "whole", to="awq")

    cut_small()
    report = gptqkit.convert(source, tmp_path / "cut", to="awq")

    assert "fold" in kinds(report)
    assert report.proof == whole.proof
    assert weights_of(tmp_path / "cut") == weights_of(tmp_path / "whole")


@pytest.mark.parametrize("layout", ["marlin", "rocm-hybrid", "gptq-v2"])
@pytest.mark.parametrize("module", [DOWN, UP])
@pytest.mark.parametrize("part", ["qweight", "scales"])
@pytest.mark.parametrize("position", [(0, 0), (-1, -1)])
@pytest.mark.parametrize("act_order", [False, True])
def test_one_wrong_value_is_found_where_it_is(tmp_path, cut_small, layout, module, part, position, act_order):
    source = make_checkpoint(tmp_path / "source", WIDE_LLAMA, act_order=act_order)
    assert gptqkit.convert(source, tmp_path / "out", to=layout).ok
    stored = load_file(source / "model.safetensors")[f"{module}.{part}"][position]
    damage.assign(f"{module}.{part}", position, stored ^ 1 if part == "qweight" else 2 * stored)(source)
    whole = gptqkit.verify(source, tmp_path / "out")

    cut_small()
    report = gptqkit.verify(source, tmp_path / "out")

    assert rules(report, "error") == {"weights-differ"}
    assert report.proof.mismatches == whole.proof.mismatches


def test_a_mistake_in_sorting_the_strips_stops_the_conversion(tmp_path, cut_small, monkeypatch):
    source = make_checkpoint(tmp_path / "source", WIDE_LLAMA, act_order=True)
    cut_small()
    monkeypatch.setattr(gathering, "_transpose_nibbles", lambda rows: None)
    assert rules(gptqkit.convert(source, tmp_path / "out", to="marlin"), "error") == {"weights-differ"}


@pytest.mark.parametrize(
    ("settings", "lie"),
    [({"sym": False}, {"sym": True}), ({"act_order": True}, {"desc_act": False})],
    ids=["sym", "desc_act"],
)
def test_written_config_is_held_to_values_that_are_read_in_strips(tmp_path, cut_small, monkeypatch, settings, lie):
    source = make_checkpoint(tmp_path / "source", WIDE_LLAMA, **settings)
    cut_small()
    truthful = gptq.gptq_config
    monkeypatch.setattr(gptq, "gptq_config", lambda *arguments: truthful(*arguments) | lie)
    # Only the modules that have strips are left to show the lie.
    monkeypatch.setattr(WrittenConfig, "_read", lambda config, linear: linear.layer())

    report = gptqkit.convert(source, tmp_path / "out", to="gptq-v2")

    assert rules(report, "error") == {"config-tensor-mismatch"}
    assert not (tmp_path / "out").exists()


def test_a_strip_that_is_left_out_proves_nothing(tmp_path, cut_small):
    cut_small()
    down = linears_of(make_checkpoint(tmp_path / "source", WIDE_LLAMA))[DOWN]
    first, *others = down.strips()

    assert not compare_with_strips(down, [first, *others]).count
    for incomplete in (others, [first, first, *others[1:]]):
        with pytest.raises(ValueError):
            compare_with_strips(down, incomplete)
