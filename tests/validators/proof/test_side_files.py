"""`verify` compares what the files beside the weights mean, and not how they were saved."""

import codecs
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save as to_safetensors
from support import make_checkpoint, rules, set_config
from tokenizers import Tokenizer, models, pre_tokenizers

import gptqkit
from gptqkit.formats.tokenizer import stored

VOCABULARY = {"<s>": 0, "</s>": 1, "a": 2, "b": 3, "c": 4, "ab": 5, "abc": 6}
MERGES = [("a", "b"), ("ab", "c")]
TEMPLATE = "{% for message in messages %}\n{{ message.content }}{% endfor %}"
CONFIG = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": False}
ONES = {"weight": np.ones(4, np.float16)}
ZEROS = {"weight": np.zeros(4, np.float16)}


def tokenizer(vocabulary=VOCABULARY, merges=MERGES):
    built = Tokenizer(models.BPE(vocabulary, merges))
    built.pre_tokenizer = pre_tokenizers.Whitespace()
    built.add_special_tokens(["<s>", "</s>"])
    return json.loads(built.to_str())


TOKENIZER = tokenizer()
SWAPPED = VOCABULARY | {"a": 3, "b": 2}
BOS_FIRST = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
}
FILES = {
    "tokenizer.json": TOKENIZER,
    "tokenizer_config.json": CONFIG,
    "special_tokens_map.json": {"bos_token": "<s>", "eos_token": "</s>"},
    "vocab.json": VOCABULARY,
    "merges.txt": "#version: 0.2\na b\nab c\n",
    "tokenizer.model": b"\x0a\x01\r\n\xff",
    "chat_template.jinja": TEMPLATE,
    "generation_config.json": {"eos_token_id": [1, 4], "temperature": 0.6, "transformers_version": "4.40.0"},
    "preprocessor_config.json": {"size": {"height": 224}, "auto_map": {"AutoProcessor": "processing.Processor"}},
    "processing.py": "SCALE = 1\n",
    "lora/adapter_config.json": {"r": 4, "target_modules": ["q_proj", "v_proj"]},
    "lora/adapter_model.safetensors": to_safetensors(ONES),
    "2_Dense/model.safetensors": to_safetensors(ONES),
    "README.md": "A model",
    "table.dat": "1 2 3",
}

SAME = {
    "merges as strings": {"tokenizer.json": TOKENIZER | {"model": TOKENIZER["model"] | {"merges": ["a b", "ab c"]}}},
    "defaults left out": {"tokenizer.json": TOKENIZER | {"model": {"vocab": VOCABULARY, "merges": MERGES}}},
    "an empty stage": {"tokenizer.json": TOKENIZER | {"normalizer": {"type": "Sequence", "normalizers": []}}},
    "tokens as objects": {"special_tokens_map.json": {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}},
    "repeats removed": dict.fromkeys(["special_tokens_map.json", "vocab.json", "merges.txt", "tokenizer.model"]),
    "added tokens in one more file": {"added_tokens.json": {"</s>": 1}},
    "the template moved": {"chat_template.jinja": None, "tokenizer_config.json": CONFIG | {"chat_template": TEMPLATE}},
    "a default of the class stated": {"tokenizer_config.json": CONFIG | {"split_special_tokens": False}},
    "generation bookkeeping": {"generation_config.json": {"eos_token_id": [4, 1], "temperature": 0.6, "top_p": 1}},
    "a set in another order": {"lora/adapter_config.json": {"r": 4, "target_modules": ["v_proj", "q_proj"]}},
    "other metadata": {"2_Dense/model.safetensors": to_safetensors(ONES, {"format": "pt"})},
    "documents": {"README.md": "Another", "LICENSE": "MIT", "quant_log.csv": "1", "plot.png": b"\x89PNG"},
}
# Each rule's cases: a file, and what it holds on the second side.
DIFFERENT = {
    "tokenizer-differs": [
        ("tokenizer.json", tokenizer(SWAPPED)),
        ("tokenizer.json", tokenizer(merges=MERGES[::-1])),
        ("tokenizer.json", TOKENIZER | {"normalizer": {"type": "Lowercase"}}),
        ("tokenizer.json", TOKENIZER | {"pre_tokenizer": None}),
        ("tokenizer.json", TOKENIZER | {"post_processor": BOS_FIRST}),
        ("tokenizer.json", TOKENIZER | {"added_tokens": [t | {"lstrip": True} for t in TOKENIZER["added_tokens"]]}),
        ("tokenizer.json", "{"),
        ("vocab.json", SWAPPED),
        ("merges.txt", "a b\n"),
        ("added_tokens.json", {"<tool>": 7}),
        ("special_tokens_map.json", {"bos_token": "<s>", "eos_token": "<s>"}),
        ("tokenizer_config.json", CONFIG | {"eos_token": "<s>"}),
        ("tokenizer_config.json", CONFIG | {"pad_token": "</s>"}),
        ("tokenizer_config.json", CONFIG | {"add_bos_token": True}),
        ("tokenizer.model", b"\x0a\x01\n\xff"),
    ],
    "generation-differs": [
        ("chat_template.jinja", TEMPLATE + " "),
        ("chat_template.jinja", None),
        ("generation_config.json", {"eos_token_id": 1, "temperature": 0.6}),
        ("generation_config.json", {"eos_token_id": [1, 4]}),
    ],
    "file-differs": [
        ("lora/adapter_model.safetensors", to_safetensors(ZEROS)),
        ("lora/adapter_config.json", {"r": 8, "target_modules": ["q_proj", "v_proj"]}),
        ("2_Dense/model.safetensors", to_safetensors(ZEROS)),
        ("processing.py", "SCALE = 2\n"),
        ("preprocessor_config.json", FILES["preprocessor_config.json"] | {"size": {"height": 336}}),
    ],
    "file-unsettled": [
        ("2_Dense/model.safetensors", None),
        ("processing.py", None),
        ("table.dat", "1 2 4"),
        ("tekken.json", {"vocab": []}),
        ("preprocessor_config.json", "{"),
    ],
}
VERDICTS = {"generation-differs": "equal", "file-unsettled": "tensors equal"}


def write(folder, files):
    """Write bytes, text or JSON under each name. None removes the file."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if content is None:
            path.unlink()
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture(scope="module")
def left(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("side") / "left")
    write(folder, FILES)
    return folder


@pytest.fixture
def right(left, tmp_path):
    return shutil.copytree(left, tmp_path / "right")


@pytest.mark.parametrize("case", SAME)
def test_the_same_saved_another_way(left, right, case):
    write(right, SAME[case])
    assert rules(gptqkit.verify(left, right)) == set()
    assert rules(gptqkit.verify(right, left)) == set()


def test_files_as_windows_saves_them(left, right):
    for name, content in FILES.items():
        if not isinstance(content, bytes):
            text = content if isinstance(content, str) else json.dumps(content, indent=3, sort_keys=True)
            (right / name).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert rules(gptqkit.verify(left, right)) == set()


@pytest.mark.parametrize(
    ("rule", "name", "content"),
    [pytest.param(rule, *case, id=f"{rule} {case[0]}") for rule, cases in DIFFERENT.items() for case in cases],
)
def test_a_difference(left, right, rule, name, content):
    write(right, {name: content})
    for report in (gptqkit.verify(left, right), gptqkit.verify(right, left)):
        assert {(finding.rule, finding.file) for finding in report.findings} == {(rule, name)}
        assert report.proof.verdict == VERDICTS.get(rule, "different")
        assert report.ok == (rule in VERDICTS)


def test_the_token_ids_in_config_json(left, right):
    set_config(right, bos_token_id=77)
    assert rules(gptqkit.verify(left, right)) == {"generation-differs"}


def test_a_side_without_a_tokenizer_passes_unproved(left, tmp_path):
    report = gptqkit.verify(left, make_checkpoint(tmp_path / "bare"))
    assert (report.ok, report.proof.verdict) == (True, "tensors equal")
    assert "tokenizer.json" in report.proof.unsettled


def test_a_tokenizer_saved_again_by_transformers(left, right):
    from transformers import AutoTokenizer

    write(right, dict.fromkeys(["tokenizer.json", "special_tokens_map.json", "vocab.json", "merges.txt"]))
    AutoTokenizer.from_pretrained(left).save_pretrained(right)
    assert rules(gptqkit.verify(left, right)) == set()


def test_an_identical_tokenizer_json_is_not_parsed(left, right, monkeypatch):
    parsed = set()
    read_object = stored.read_object
    monkeypatch.setattr(stored, "read_object", lambda file: parsed.add(file.name) or read_object(file))
    write(right, SAME["the template moved"])
    gptqkit.verify(left, right)
    assert "tokenizer_config.json" in parsed
    assert "tokenizer.json" not in parsed
