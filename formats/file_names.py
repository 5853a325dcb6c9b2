"""What a file's name says of its part in a checkpoint. Names are relative to the checkpoint's folder.

A "usual" name is one that producers really write. Only such a file is ever replaced or deleted. The wider tests say
what a file may be, so that it is copied and compared as that. sources/weight_names.py tells weights files apart.
"""

import re

from gptqkit.formats.config import CONFIG
from gptqkit.formats.config_files import QUANTIZATION_FILES
from gptqkit.formats.receipt import RECEIPT
from gptqkit.formats.sources.suffixes import WEIGHT_SUFFIXES

WORKSPACE_FOLDER = "triton_models/"
INDEX_SUFFIX = ".index.json"
TEMPLATE_FOLDER = "additional_chat_templates/"
_ANY_TEMPLATE_FOLDER = (TEMPLATE_FOLDER, "chat_templates/")

# recipe.yaml is llm-compressor's.
_FORM_FILES = (CONFIG, *QUANTIZATION_FILES, RECEIPT, "recipe.yaml")
_WORKSPACE_CONFIG = f"{WORKSPACE_FOLDER}weights/config.yaml"
_GENERATION_FILES = ("generation_config.json", "chat_template.jinja", "chat_template.json")
_USUAL_TOKENIZER_FILE = re.compile(
    r"""
    (tokenizer | tokenizer_config | special_tokens_map | added_tokens | vocab | tekken)\.json
    | (vocab | merges)\.txt | [^/]+\.tiktoken
    | (tokenizer | spiece | tiktoken | sentencepiece\.bpe)\.model | tokenizer\.model\.v\w+
    """,
    re.VERBOSE,
)
_ANY_VOCABULARY = re.compile(r"[^/]+\.(model|spm)")
_OTHER_SETTINGS = re.compile(
    r"""
    (params | configuration | normalizer)\.json
    | (hf_quant | processor | preprocessor | (audio | image | video)_(preprocessor | tokenizer))_config\.json
    | (spiece | tiktoken | sentencepiece\.bpe)\.model\.v\w+
    """,
    re.VERBOSE,
)
_REMOTE_CODE = re.compile(
    r"(modeling | modular | configuration | tokenization | (image_|video_)?processing | feature_extraction)_\w+\.py",
    re.VERBOSE,
)
_USUAL_DOCUMENT = re.compile(
    r"(readme | licen[cs]e(-\w+)? | notice | use_policy)(\.md | \.txt)? | \.gitattributes | quant_log\.csv",
    re.VERBOSE | re.IGNORECASE,
)
_ANY_DOCUMENT = re.compile(
    r"""
    .*\.(md | rst | pdf | html | docx | ipynb | bib | cff | log | png | jpe?g | gif | svg | webp | mp4)
    | (readme | licen[cs]e | notice | copying | authors | citation | changelog | use_policy | notes) [^.]* (\.txt)?
    | .*[_-]licen[cs]e(\.txt)? | events\.out\..* | nohup\.out
    """,
    re.VERBOSE | re.IGNORECASE,
)
_RUN_RECORD = re.compile(
    r"""
    trainer_state\.json
    | (.*[_.-])? (logs? | results? | evals? | metrics | report | expected) ([_.-].*)? \.(jsonl? | csv | tsv | txt)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LEFTOVER = re.compile(
    r"""
    \.(log(\.\d+)? | tmp | bak | swp | orig | pyc)$ | ~$
    | (^|/)(nohup\.out | slurm-\d+\.out | quant_log\.csv | events\.out\.)
    | (^|/)(wandb | runs | mlruns | logs? | lightning_logs)/
    """,
    re.VERBOSE,
)
_TOOL_FILE = re.compile(r"\.(DS_Store|git|gitignore|gitkeep|gitmodules|gitattributes|msc|mv|mdl|_.*)|Thumbs\.db")


def base_name(name: str) -> str:
    """The name without its folders."""
    return name.rpartition("/")[2]


# What a file may be


def is_form_file(name: str) -> bool:
    """Whether it describes the weights as they are stored."""
    return name in _FORM_FILES or name == _WORKSPACE_CONFIG


def is_tokenizer_file(name: str) -> bool:
    return bool(_USUAL_TOKENIZER_FILE.fullmatch(name) or _ANY_VOCABULARY.fullmatch(name))


def is_generation_file(name: str) -> bool:
    """Whether it holds a chat template or generation defaults."""
    return name in _GENERATION_FILES or (name.startswith(TEMPLATE_FOLDER) and name.endswith(".jinja"))


def is_document(name: str) -> bool:
    """Whether it is a card, a licence, a log or a picture."""
    return is_leftover(name) or is_run_record(name) or bool(_ANY_DOCUMENT.fullmatch(base_name(name)))


def is_leftover(name: str) -> bool:
    """Whether it is a log, or a tool's backup or scratch file. `convert` leaves it out, and `upload` warns of it."""
    return bool(_LEFTOVER.search(name))


def is_run_record(name: str) -> bool:
    """Whether it is a document that a program wrote about a run, such as an evaluation's results or a notebook."""
    return name.endswith(".ipynb") or bool(_RUN_RECORD.fullmatch(base_name(name)))


def is_tool_file(name: str) -> bool:
    """Whether git, a download client or a file manager keeps it for itself."""
    return bool(_TOOL_FILE.fullmatch(base_name(name)))


def is_weights(name: str) -> bool:
    """Whether it is a file of tensors, in any container, or the index of such files."""
    return name.endswith((*WEIGHT_SUFFIXES, INDEX_SUFFIX))


def is_checkpoint_file(name: str) -> bool:
    """Whether a file of this name would be taken for part of the checkpoint, or of one nested in it."""
    if name.startswith((WORKSPACE_FOLDER, *_ANY_TEMPLATE_FOLDER)):
        return True
    base = base_name(name)
    return is_weights(base) or is_usual_side_file(base) or base.endswith((".py", "_config.json"))


# The usual names


def is_settings(name: str) -> bool:
    """Whether it is one of the usual configs, tokenizer files or chat templates."""
    if name.startswith(_ANY_TEMPLATE_FOLDER):
        return name.endswith(".jinja")
    if name in _FORM_FILES or name in _GENERATION_FILES:
        return True
    return bool(_USUAL_TOKENIZER_FILE.fullmatch(name) or _OTHER_SETTINGS.fullmatch(name))


def is_usual_side_file(name: str) -> bool:
    """Whether producers save such a file beside a model's weights: settings, remote code, a card or a licence."""
    return is_settings(name) or bool(_REMOTE_CODE.fullmatch(name) or _USUAL_DOCUMENT.fullmatch(name))
