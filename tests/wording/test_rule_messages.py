"""Each rule's message names its cause and the values behind it. The damage is that of tests/rule_cases/."""

import re

import pytest
from rule_cases.case import Checkpoints
from rule_cases.every_topic import DAMAGE
from support import faults_of

import gptqkit
from gptqkit.formats.faults import Fault
from gptqkit.validators.findings import to_findings
from gptqkit.validators.rules.catalogue import RULES

# A pattern that the message must hold, by the row's name.
WORDS = {
    "data cut short": "truncated",
    "header cut short": "truncated",
    "an LFS pointer": "LFS",
    "a web page": "HTML",
    "an empty file": "empty",
    "a shard is gone": "missing",
    "the index leaves the folder": "outside",
    "no weights at all": r"no \.safetensors",
    "the index names an absent tensor": "no shard holds it",
    "another model's index": "another model",
    "a tensor in two shards": "different values",
    "a module both packed and dense": "packed and dense",
    "a rotation": "`rotation`",
    "a stray weights file": "not read",
    "a custom file name": r"not named model\.safetensors",
    "pickled weights": "pickle",
    "no metadata": "`format`",
    "a pickle that runs code": "run code",
    "another quantization method": "bitsandbytes",
    "a billion layers": "num_hidden_layers",
    "a bit flipped after conversion": "sha256",
    "a file grown after conversion": "size",
    "no config.json": r"config\.json",
    "config.json cut short": "not valid JSON",
    "bits in words": "`bits` is 'four'",
    "two copies that disagree": "`group_size` is 64",
    "settings only in their own file": "quantization_config",
    "no quantization settings": "no config has quantization settings",
    "wrong bits": r"`bits` is 8 in config\.json, but the tensors imply 4",
    "wrong group size": "`group_size` is 64 .* imply 128",
    "wrong pack_dtype": "`pack_dtype` is int16 .* int32",
    "wrong sym": "`sym` is true .* imply false",
    "one odd zero point under sym": r"0\.20% of the zero points are not 8",
    "wrong desc_act": "`desc_act` is false .* imply true",
    "wrong bits in a dynamic rule": "dynamic rule .*down_proj",
    "GPTQ tensors called AWQ": "GPTQ's shape",
    "a packed module off the list": "module list",
    "a packed module excluded": "`dynamic`",
    "one dense module": "neighbours",
    "dense in every layer": "does not exclude",
    "a dynamic rule that vLLM misses": "qkv_proj",
    "needless desc_act": "in order",
    "scales too narrow": r"\[2, 248\].* 256 outputs",
    "too few zero points": r"\[1, 32\].* 2 group",
    "g_idx too short": r"\[248\].* 256 inputs",
    "codes cast to float": "cast to float",
    "a bias of another length": r"\[248\].* 256 outputs",
    "a scale in Marlin's padding": "padding",
    "a workspace with two rope bases": "`rope_theta` is 50000.* 10000",
    "a NaN scale": r"\[1, 5\] is NaN",
    "an infinite scale": r"\[1, 5\] is inf",
    "every scale zero": "Every scale",
    "a row of zero scales": "256 of 512 .* codes vary",
    "one zero scale": "1 of 512",
    "scales too small for float16": "zero in float16",
    "a scale too large for float16": "beyond",
    "small scales in a bfloat16 model": "zero in float16",
    "blank codes": "blank",
    "constant codes": "constant: 0x88888888",
    "a blank stretch of codes": r"stretch .*\[160, 0\]",
    "blank zero points": "zero points are blank",
    "a NaN in a norm": r"\[3\] is NaN",
    "symmetric v2 called v1": "says v1",
    "symmetric v1 called v2": "says v2",
    "asymmetric v2 called v1": "look like v2",
    "asymmetric v1 called v2": "look like v1",
    "smeared zero points": "overwrote",
    "an all-ones field of an unknown producer": "producer is unknown",
    "an all-ones field of GPTQModel": "carry",
    "a group past the last": r"g_idx\[5\] is 2",
    "a negative group": "out of range",
    "blank g_idx": "all zeros",
    "uneven groups": "Group 1 has 127 rows",
    "act-order without g_idx": "order of its rows is lost",
    "two orders from a producer that shares one": "k_proj.* share an input",
    "two orders in a fused layer": "k_proj.* share an input",
    "two bit widths in a fused layer": "8 bits .* 128.*gate_proj, which has 4 bits .* 128",
    "a dense part in a fused layer": "gate_up_proj",
    "wrong intermediate_size": "`intermediate_size` is 640 .* imply 512",
    "wrong intermediate_size under a fused gate_up": "`intermediate_size` is 640 .* imply 512",
    "wrong num_hidden_layers": "`num_hidden_layers` is 1 .* imply 2",
    "wrong vocab_size": "`vocab_size` is 130",
    "a short norm": r"\[256\].*\[255\]",
    "a flat head": "not a matrix",
    "a layer is gone": "no file has it",
    "a module's scales are gone": "lacks this tensor",
    "the last norm is gone": "no file has it",
    "an expert is gone": "no file has it",
    "one module under another prefix": r"renamed to base\.model",
    "an extra tensor": "no such tensor",
    "an unknown architecture": "unheard-of",
    "a bias is gone": "no file holds it",
    "an extra bias": "not zero",
    "an extra bias of zeros": "all zeros",
    "an untied head is gone": "no head",
    "a tied head with its own values": "differs",
    "a tied head that is packed": "packed, but `tie_word_embeddings`",
    "a packed head that is not declared": "`lm_head` is not true",
    "a declared head that is not packed": "not packed",
    "one dense expert": "dense, but .* other parts",
    "a tower that the config does not declare": "no such tensor",
    "declared draft layers are gone": "declares the draft layers",
    "an unknown model's last layer is gone": "`num_hidden_layers` counts 2",
    "one of an unknown model's two layers has no bias": "layer 1, which is otherwise like it",
    "the prefix that torch.compile leaves": "_orig_mod",
    "a packed router": "router",
    "GPTQModel's names for Mixtral": "block_sparse_moe",
    "a token beyond the embedding": "id 128",
    "a pad token beyond the embedding": "<pad>",
    "a placeholder that ends every text": "endoftext",
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("bases"))


@pytest.mark.parametrize("name", DAMAGE)
def test_message_names_the_cause(checkpoints, tmp_path, name):
    case = DAMAGE[name]
    fault = next(filter(case.matches, faults_of(checkpoints.edited(case, tmp_path))))
    assert re.search(WORDS[name], fault.message)


def test_a_joined_finding_says_how_many_more_there_are():
    faults = [Fault(RULES["bad-scales"], "A scale is NaN.", tensor=str(number), cause="NaN") for number in range(5)]
    (finding,) = to_findings(faults)
    assert finding.message == "A scale is NaN. (4 more like it.)"


def test_a_misspelt_rule_gets_a_suggestion():
    with pytest.raises(gptqkit.CannotRunError, match="Did you mean bad-scales"):
        gptqkit.explain("bad-scalez")
