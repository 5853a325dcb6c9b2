"""Ask transformers what it makes of a tokenizer's files. Only it knows the defaults of each tokenizer class."""

import json
from dataclasses import dataclass

from gptqkit.formats.architectures.meta_model import quiet_transformers
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.tokenizer.pipeline import pipeline_of
from gptqkit.formats.tokenizer.stored import TOKENIZER_CONFIG, TOKENIZER_JSON, StoredTokenizer

# Texts on which normalizers and pre-tokenizers are apt to disagree.
_SAMPLES = (
    "Hello, World! It's 12345.678 o'clock; DON'T stop.",
    "  indented\n\n\tcode(x_1,  2)  \r\n",
    "Cafe\u0301 caf\u00e9 \ufb01n \u2460 \u4f60\u597d \u041c\u0438\u0440 \U0001f600",
)


@dataclass(frozen=True)
class LoadedTokenizer:
    """All that decides which ids a loaded tokenizer gives."""

    pipeline: Json
    model: Json  # with the vocabulary and the merges
    added_tokens: list[Json]
    special_tokens: Json
    special_ids: frozenset[int]
    sample_ids: list[list[int]]


def load_tokenizer(stored: StoredTokenizer) -> LoadedTokenizer | None:
    """The tokenizer as transformers loads it. None if it cannot, or would need the checkpoint's own code."""
    path = stored.folder.path
    if path is None or "auto_map" in stored.content(TOKENIZER_CONFIG):
        return None
    from transformers import AutoTokenizer

    try:
        with quiet_transformers():
            tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False, local_files_only=True)
            content = json.loads(tokenizer.backend_tokenizer.to_str())
            sample_ids = [tokenizer.encode(text) for text in _SAMPLES]
    except Exception:  # each tokenizer class fails in its own way
        return None
    if len(tokenizer) <= len(content["added_tokens"]):
        return None  # a class that finds no vocabulary loads too
    return LoadedTokenizer(
        pipeline=pipeline_of(content),
        model={key: content["model"].get(key) for key in ("vocab", "merges")},
        added_tokens=content["added_tokens"],
        special_tokens=dict(tokenizer.special_tokens_map),
        special_ids=frozenset(tokenizer.all_special_ids),
        sample_ids=sample_ids,
    )


def stored_sample_ids(stored: StoredTokenizer) -> list[list[int]] | None:
    """The ids that tokenizer.json gives the sample texts when it is run as it stands, if it can be."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(json.dumps(stored.content(TOKENIZER_JSON)))
        return [tokenizer.encode(text).ids for text in _SAMPLES]
    except Exception:  # the library raises nothing narrower
        return None
