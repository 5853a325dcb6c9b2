"""What a file's name says of its part in a checkpoint. Names are relative to the checkpoint's folder."""

import re

from gptqkit.formats.sources.suffixes import WEIGHT_SUFFIXES

WORKSPACE_FOLDER = "triton_models/"
INDEX_SUFFIX = ".index.json"
_TEMPLATE_FOLDERS = ("additional_chat_templates/", "chat_templates/")

_SETTINGS = re.compile(
    r"""
    (config | params | configuration | gptqkit | chat_template | tekken)\.json
    | (generation | quant | quantize | quantization | hf_quant | tokenizer | processor)_config\.json
    | (audio_ | image_ | video_)?(preprocessor | tokenizer)_config\.json
    | (tokenizer | vocab | added_tokens | special_tokens_map | normalizer)\.json
    | (vocab | merges)\.txt
    | (tokenizer | spiece | tiktoken | sentencepiece\.bpe)\.model(\.v\w+)?
    | [^/]+\.tiktoken | chat_template\.jinja | recipe\.yaml
    """,
    re.VERBOSE,
)
_REMOTE_CODE = re.compile(
    r"(modeling | modular | configuration | tokenization | (image_|video_)?processing | feature_extraction)_\w+\.py",
    re.VERBOSE,
)
_PAPERS = re.compile(
    r"(readme | licen[cs]e(-\w+)? | notice | use_policy)(\.md | \.txt)? | \.gitattributes | quant_log\.csv",
    re.VERBOSE | re.IGNORECASE,
)


def is_weights(name: str) -> bool:
    """Whether it is a file of tensors, in any container, or the index of such files."""
    return name.endswith((*WEIGHT_SUFFIXES, INDEX_SUFFIX))


def is_settings(name: str) -> bool:
    """Whether it is one of the usual configs, tokenizer files or chat templates."""
    if name.startswith(_TEMPLATE_FOLDERS):
        return name.endswith(".jinja")
    return _SETTINGS.fullmatch(name) is not None


def is_usual_side_file(name: str) -> bool:
    """Whether producers save such a file beside a model's weights: settings, remote code, a card or a licence."""
    return is_settings(name) or any(pattern.fullmatch(name) for pattern in (_REMOTE_CODE, _PAPERS))


def is_checkpoint_file(name: str) -> bool:
    """Whether a file of this name would be taken for part of the checkpoint, or of one nested in it."""
    if name.startswith((WORKSPACE_FOLDER, *_TEMPLATE_FOLDERS)):
        return True
    _, _, base_name = name.rpartition("/")
    return is_weights(base_name) or is_usual_side_file(base_name) or base_name.endswith((".py", "_config.json"))
