"""`convert --for` respells a config or a tokenizer that the engine cannot read, and only then."""

import json

import damage as d
import pytest
from support import LLAMA, make_checkpoint

import gptqkit

TOKENIZER = {"model": {"type": "WordLevel", "vocab": {"<a>": 0, "<b>": 1}, "unk_token": "<a>"}}
VERSION_5_SETTINGS = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<b>"]}


def converted(tmp_path, edit, engine):
    """The output's folder, once it is served and verified."""
    source = make_checkpoint(tmp_path / "source")
    edit(source)
    report = gptqkit.convert(source, tmp_path / "out", engine=engine)
    assert report.ok, report.findings
    assert report.verdict.status == "served"
    assert report.already_served == all(rewrite.kind != "relabel" for rewrite in report.rewrites)
    verified = gptqkit.verify(source, tmp_path / "out")
    assert verified.ok
    assert not [finding for finding in verified.findings if finding.file == "tokenizer_config.json"]
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("key", "stated", "engine", "written"),
    [
        ("hidden_size", "256", "vllm@0.35", LLAMA["hidden_size"]),
        ("tie_word_embeddings", "false", "vllm@0.19.0", False),
        ("attention_bias", None, "vllm@0.35", False),
        ("use_cache", None, "vllm@0.35", False),
        ("rope_theta", "10000", "vllm@0.35", 10000),
        ("rms_norm_eps", 1, "vllm@0.35", 1.0),
        ("rms_norm_eps", 1, "vllm@0.19.0", 1),
    ],
)
def test_a_value_gets_its_json_type(tmp_path, key, stated, engine, written):
    out = converted(tmp_path, d.config(**{key: stated}), engine)
    assert repr(json.loads((out / "config.json").read_text())[key]) == repr(written)


@pytest.mark.parametrize(
    ("engine", "written"),
    [
        ("vllm@0.19.0", {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["<b>"]}),
        ("vllm@0.35", VERSION_5_SETTINGS),
    ],
)
def test_the_tokenizer_is_written_as_the_engine_reads_it(tmp_path, engine, written):
    edit = d.together(d.write("tokenizer.json", TOKENIZER), d.write("tokenizer_config.json", VERSION_5_SETTINGS))
    out = converted(tmp_path, edit, engine)
    assert json.loads((out / "tokenizer_config.json").read_text()) == written
