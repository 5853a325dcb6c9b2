"""Bring the stages of a tokenizer.json to one spelling."""

import json
from typing import Any

from gptqkit.formats.containers.json_file import Json, as_object

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
# A Sequence keeps its steps under one of these.
_STEP_LISTS = ("normalizers", "pretokenizers", "processors", "decoders")
# These only place each token in the text.
_IDLE_KEYS = ("trim_offsets",)
_TEXT_ALONE = [{"Sequence": {"id": "A", "type_id": 0}}]


def pipeline_of(content: Json) -> Json:
    """All that a tokenizer.json says besides its tokens and merges, with the library's defaults filled in."""
    content = _as_the_library_saves(content)
    pipeline: Json = {stage: _steps(content.get(stage)) for stage in _STAGES}
    pipeline["post_processor"] = [step for step in pipeline["post_processor"] if _adds_tokens(step)]

    model = as_object(content.get("model"))
    pipeline["model"] = {}
    for key, value in model.items():
        if key not in ("vocab", "merges") and value not in (None, ""):
            pipeline["model"][key] = value
    return pipeline


def _as_the_library_saves(content: Json) -> Json:
    """The content without its old spellings. What the library cannot load stays as it is."""
    from tokenizers import Tokenizer

    model = as_object(content.get("model"))
    if "merges" in model:
        # Building the vocabulary takes most of the time, and no stage needs it.
        content = content | {"model": model | {"vocab": {}, "merges": []}}
    try:
        return as_object(json.loads(Tokenizer.from_str(json.dumps(content)).to_str()))
    except Exception:  # the library raises nothing narrower
        return content


def _steps(stage: Any) -> list[Any]:
    """A stage as a flat list of steps."""
    if stage is None:
        return []
    if not isinstance(stage, dict):
        return [stage]
    for key in _STEP_LISTS:
        if isinstance(stage.get(key), list):
            return [step for inner in stage[key] for step in _steps(inner)]
    return [{key: value for key, value in stage.items() if key not in _IDLE_KEYS}]


def _adds_tokens(post_processor: Any) -> bool:
    step = as_object(post_processor)
    return step.get("type") != "ByteLevel" and step.get("single") != _TEXT_ALONE
