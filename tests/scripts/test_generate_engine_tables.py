"""Drawing an engine's facts from its source, and storing them by release."""

import textwrap

import pytest
from packaging.version import Version
from support import ROOT, read_json

from gptqkit.validators.engines.tables import Table, table_of

REGISTRY = """
    _TEXT_GENERATION_MODELS = {"ToyForCausalLM": ("toy", "Toy"), "OddForCausalLM": ("toy", "Odd")}
    _MULTIMODAL_MODELS = {"ToyVision": ("vllm.models.toy_vision", "Wrapper")}
    _EMBEDDING_MODELS = {"ToyModel": ("toy", "Toy"), **{key: value for key, value in _TEXT_GENERATION_MODELS.items()}}
    _PREVIOUSLY_SUPPORTED_MODELS = {"OldForCausalLM": "0.1.0"}
"""
TOY = """
    raise SystemExit("the source must never be run")

    class Base(nn.Module):
        packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}

    class Toy(Base):
        hf_to_vllm_mapper = WeightsMapper(orig_to_new_prefix={"mtp.": None})

    class Odd(Base):
        hf_to_vllm_mapper = make_mapper("odd")
"""
WRAPPER = """
    from ...model_executor.models.toy import Toy as Decoder

    class Wrapper(nn.Module):
        packed_modules_mapping = Decoder.packed_modules_mapping | {"qkv": ["q", "k", "v"]}
        hf_to_vllm_mapper = Decoder.hf_to_vllm_mapper | WeightsMapper(orig_to_new_prefix={"model.visual.": "visual."})
"""
SOURCE = {
    "PKG-INFO": "Name: vllm\nRequires-Dist: transformers>=5\nRequires-Dist: compressed-tensors; extra == 'x'\n",
    "vllm/engine/arg_utils.py": "parser.add_argument('--dtype')",
    "vllm/transformers_utils/config.py": "_CONFIG_REGISTRY = LazyConfigDict(toy='ToyConfig')",
    "vllm/model_executor/layers/quantization/__init__.py": "QUANTIZATION_METHODS = {'gptq': GPTQConfig}",
    "vllm/model_executor/models/registry.py": REGISTRY,
    "vllm/model_executor/models/toy.py": TOY,
    "vllm/models/toy_vision/__init__.py": "if is_cuda():\n    from .model import Wrapper",
    "vllm/models/toy_vision/model.py": WRAPPER,
}
QKV = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}


@pytest.fixture(autouse=True)
def scripts_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")


def test_facts_come_from_the_syntax_alone(tmp_path):
    from engine_tables import vllm_table
    from engine_tables.python_source import PythonSource

    for name, text in SOURCE.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    facts = vllm_table.read_release(PythonSource(tmp_path))

    uses = {"ToyForCausalLM": "text", "OddForCausalLM": "text", "ToyVision": "multimodal", "ToyModel": "pooling"}
    assert facts["architectures"] == uses
    assert facts["dropped"] == {"OldForCausalLM": "0.1.0"}
    assert facts["fused"]["ToyForCausalLM"] == QKV
    assert facts["fused"]["ToyVision"] == QKV | {"qkv": ["q", "k", "v"]}
    assert facts["renamings"]["ToyVision"] == {"prefix": {"mtp.": None, "model.visual.": "visual."}}
    assert facts["renamings"]["OddForCausalLM"] == "unread"
    assert facts["methods"] == {"gptq": True}
    assert facts["own configs"] == {"toy": True}
    assert facts["flags"] == {"--dtype": True}
    assert facts["requires"] == {"transformers": ">=5", "compressed-tensors": None}


def test_a_table_stores_only_changes_and_gives_each_release_back(tmp_path):
    from engine_tables.history import read_table, write_table

    facts = {
        "0.10.0": {"models": {"a": 1, "b": [2]}},
        "0.9.0.post1": {"models": {"a": 1}},
        "0.11.0": {"models": {"b": [3]}},
    }
    path = tmp_path / "table.json"
    write_table(path, facts)
    assert read_json(path)["topics"]["models"]["a"] == {"0.9.0.post1": 1, "0.11.0": None}
    assert read_table(path) == facts
    assert Table(read_json(path)).release(Version("0.9")).name == "0.9.0.post1"


def test_every_minor_release_of_vllm_is_tabled():
    minors = {release.version.minor for release in table_of("vllm").releases}
    assert minors == set(range(6, max(minors) + 1))
