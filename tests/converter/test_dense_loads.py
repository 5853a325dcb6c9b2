"""`--to dense` gives a folder that transformers loads whole, and that computes what the source does."""

import re

import damage
import numpy as np
import pytest
import torch
import transformers
from family_cases.tiny import every_case
from support import LLAMA, dequantize, edit_json, edit_tensors, load, make_checkpoint, read_json, shared_names
from tiny_models import logits, quantized_folder

import gptqkit

EMBEDDING = "model.embed_tokens"


def dense_of(source, tmp_path, **options):
    report = gptqkit.convert(source, tmp_path / "dense", to="dense", **options)
    assert report.ok, report.findings
    return tmp_path / "dense"


def is_in_a_draft_layer(name, config):
    """transformers has no code for draft layers. Some families number them after the decoder's own."""
    numbered = re.match(r"model\.layers\.(\d+)\.", name)
    return name.startswith("mtp.") or bool(numbered and int(numbered[1]) >= config["num_hidden_layers"])


def loaded_whole(folder):
    """The model as a user loads it, with no weight missing, left over or of the wrong shape."""
    config = read_json(folder / "config.json")
    model_class = getattr(transformers, config["architectures"][0])
    model, loading = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["mismatched_keys"]
    assert not [name for name in loading["unexpected_keys"] if not is_in_a_draft_layer(name, config)]
    return model


@pytest.mark.parametrize("case", every_case(), ids=lambda case: case.id)
def test_every_family_loads_and_computes_the_same(case, tmp_path):
    source = quantized_folder(case)
    # In float32 nothing is rounded, so no token goes to another expert.
    model = loaded_whole(dense_of(source, tmp_path, dtype="float32"))
    with torch.no_grad():
        ours = model(input_ids=torch.arange(10, 22)[None], use_cache=False).logits[0].numpy()
    np.testing.assert_allclose(ours, logits(source), atol=1e-4)


# A rotation that the loader applies as it runs has no dense form, so that model is refused.
@pytest.mark.parametrize("name", [name for name in shared_names("families") if "hadamard" not in name])
def test_every_real_producers_model_loads(name, shared, tmp_path):
    loaded_whole(dense_of(shared / "families" / name, tmp_path))


each_shape = pytest.mark.parametrize("vocabulary", [128, 256], ids=["oblong", "square"])


@each_shape
@pytest.mark.parametrize("layout", ["dense", "turbomind", "compressed-tensors", "exllama"])
def test_embedding_packed_by_gptqmodel_gives_a_row_to_each_token(vocabulary, layout, tmp_path):
    source = make_checkpoint(tmp_path / "source", LLAMA | {"vocab_size": vocabulary, "num_hidden_layers": 1})
    by_token = load(source)[f"{EMBEDDING}.weight"]
    damage.replace(f"{EMBEDDING}.weight", np.transpose)(source)  # its inputs are the tokens
    damage.packed(EMBEDDING)(source)
    expected = dequantize(load(source), EMBEDDING).astype(np.float16)
    assert np.abs(expected - by_token).max() < 0.02

    report = gptqkit.convert(source, tmp_path / "out", to=layout)
    assert report.ok, report.findings
    assert gptqkit.verify(tmp_path / "out", source).ok
    np.testing.assert_array_equal(load(dense_of(tmp_path / "out", tmp_path))[f"{EMBEDDING}.weight"], expected)


@each_shape
@pytest.mark.parametrize("layout", ["dense", "gptq"])
def test_embedding_packed_by_compressed_tensors_gives_a_row_to_each_token(vocabulary, layout, tmp_path):
    """That library packs an embedding just as it packs a head of the same weights."""
    gptq = make_checkpoint(tmp_path / "gptq", LLAMA | {"vocab_size": vocabulary, "num_hidden_layers": 1})
    damage.together(damage.packed("lm_head"), damage.label(lm_head=True))(gptq)
    source = tmp_path / "source"
    assert gptqkit.convert(gptq, source, to="compressed-tensors").ok
    (source / "gptqkit.json").unlink()
    with edit_tensors(source) as tensors:
        del tensors[f"{EMBEDDING}.weight"]
        for name in [name for name in tensors if name.startswith("lm_head.")]:
            tensors[name.replace("lm_head", EMBEDDING)] = tensors[name]
    with edit_json(source / "config.json") as config:
        for group in config["quantization_config"]["config_groups"].values():
            group["targets"].append(EMBEDDING)

    report = gptqkit.convert(source, tmp_path / "out", to=layout)
    assert report.ok, report.findings
    expected = dequantize(load(gptq), "lm_head").T.astype(np.float16)
    np.testing.assert_array_equal(load(tmp_path / "out")[f"{EMBEDDING}.weight"], expected)
