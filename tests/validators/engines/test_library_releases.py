"""What the libraries inside an engine refuse: the tokenizer's settings, the config's types, and config groups."""

from types import SimpleNamespace

import damage as d
import pytest
import transformers
from huggingface_hub.errors import StrictDataclassError
from packaging.specifiers import SpecifierSet
from support import LLAMA

from gptqkit.formats.config import ModelConfig
from gptqkit.formats.sources.folder import open_folder
from gptqkit.validators.engines.compressed_tensors_parser import check_config_groups
from gptqkit.validators.engines.config_types import check_config_types
from gptqkit.validators.engines.tokenizer_class import check_tokenizer_class

CAUTION = "caution"


def found(objections):
    """Each objection's status. A caution must be only a warning."""
    statuses = []
    for objection in objections:
        assert (objection.rule.severity == "warning") == objection.is_caution
        statuses.append(CAUTION if objection.is_caution else objection.status)
    return statuses


@pytest.mark.parametrize(
    ("settings", "versions", "expected"),
    [
        ({"tokenizer_class": "TokenizersBackend"}, "==4.57.*", ["refused"]),
        ({"tokenizer_class": "TokenizersBackend"}, ">=4.56,!=5.0.*", [CAUTION]),
        ({"tokenizer_class": "TokenizersBackendFast"}, ">=5.5.3", []),
        ({"tokenizer_class": "MadeUpTokenizer"}, "<5", ["refused"]),
        ({"tokenizer_class": "MadeUpTokenizer", "auto_map": {"AutoTokenizer": ["a.B", None]}}, "<5", []),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, "<5", []),
        ({"tokenizer_class": "BloomTokenizer"}, "<5", []),
        ({"extra_special_tokens": ["<a>"]}, ">=4.56,<5", ["refused"]),
        ({"extra_special_tokens": ["<a>"]}, "==4.46.3", []),
        ({"extra_special_tokens": {"image_token": "<a>"}}, ">=4.56,<5", []),
    ],
)
def test_tokenizer_settings(tmp_path, settings, versions, expected):
    d.write("tokenizer_config.json", settings)(tmp_path)
    model = SimpleNamespace(folder=open_folder(tmp_path))
    assert found(check_tokenizer_class(model, SpecifierSet(versions))) == expected


def config_objections(changes, versions):
    return found(check_config_types(SimpleNamespace(config=ModelConfig(LLAMA | changes)), SpecifierSet(versions)))


@pytest.mark.parametrize("value", ["256", 256, 256.0, True, None, [256]])
@pytest.mark.parametrize("key", ["hidden_size", "head_dim", "rms_norm_eps", "use_cache", "eos_token_id", "own_key"])
def test_types_are_refused_where_transformers_refuses_them(key, value):
    try:
        transformers.LlamaConfig.from_dict(LLAMA | {"num_attention_heads": 1, "head_dim": 64, key: value})
        expected = []
    except StrictDataclassError:
        expected = ["refused"]
    assert config_objections({key: value}, f"=={transformers.__version__}") == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"hidden_size": "256"}, ["refused"]),
        ({"rope_scaling": {"rope_type": "linear", "factor": "2"}}, ["refused"]),
        ({"rope_parameters": {"rope_theta": "1e4"}}, ["refused"]),
        ({"attention_bias": "false"}, ["silently wrong"]),
        ({"use_cache": None}, []),
    ],
)
def test_a_loader_that_checks_no_type_still_computes_with_the_value(changes, expected):
    assert config_objections(changes, "==4.57.*") == expected


@pytest.mark.parametrize(
    ("weights", "refusing"),
    [
        ({}, []),
        ({"scale_dtype": None}, ["0.11.0", "0.12.2"]),
        ({"actorder": "static", "group_size": None}, ["0.10.2", "0.11.0", "0.12.2", "0.13.0", "0.15.0.1"]),
        ({"actorder": "weight"}, []),
        ({"actorder": True}, ["0.19.0"]),
    ],
)
def test_config_groups(weights, refusing):
    settings = {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 128} | weights}}}
    for release in ("0.10.2", "0.11.0", "0.12.2", "0.13.0", "0.15.0.1", "0.16.0", "0.18.0", "0.19.0"):
        expected = ["refused"] if release in refusing else []
        assert found(check_config_groups(settings, SpecifierSet(f"=={release}"))) == expected, release
