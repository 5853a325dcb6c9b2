"""Compare the tokenizer's ids with the embedding's rows."""

import re
from collections.abc import Iterator

from gptqkit.formats.containers.json_file import Json, as_int, as_object, read_object
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.rule import InEngines, Rule, Topic
from gptqkit.validators.rules.subject import Subject

TOKENIZER_MISMATCH = Rule(
    "tokenizer-mismatch",
    "error",
    Topic.ARCHITECTURE,
    explanation="The tokenizer can produce an id beyond the embedding's rows.",
    fix="Use the tokenizer of the model that was quantized.",
    in_engines=InEngines.MISREAD,
)
TOKENIZER_SPARE_TOKEN = Rule(
    "tokenizer-spare-token",
    "warning",
    Topic.ARCHITECTURE,
    explanation="A padding or placeholder token has an id beyond the embedding's rows.",
    fix="Keep that token out of the input.",
)


# Tokenizer classes add such tokens by themselves when they are saved, and no ordinary text produces them.
_PLACEHOLDER = re.compile(r"pad|unk|mask|endoftext|image|img|audio|video|unused", re.IGNORECASE)


def check_tokenizer(subject: Subject) -> Iterator[Fault]:
    model = subject.model
    embedding = model.tensors.get(subject.blueprint.embedding) if subject.blueprint else None
    if not embedding or not embedding.shape or subject.options.headers_only:
        return
    rows = embedding.shape[0]
    for name in ("tokenizer.json", "vocab.json", "added_tokens.json", "tokenizer_config.json"):
        if name not in model.folder.files or (name == "vocab.json" and "tokenizer.json" in model.folder.files):
            continue
        try:
            ordinary, added = _tokens(name, read_object(model.folder.files[name]))
        except CheckpointError as error:
            yield from (Fault(fault.rule, fault.message, name, fix=fault.fix) for fault in error.faults)
            continue
        beyond = {number: text for text, number in (ordinary | added).items() if type(number) is int and number >= rows}
        if beyond:
            spare = all(text in added and _PLACEHOLDER.search(text) for text in beyond.values())
            spare = spare and beyond.keys().isdisjoint(model.config.boundary_token_ids)
            top = max(beyond)
            message = f"Token {beyond[top][:40]!r} has id {top}, but the embedding has {rows} rows."
            yield Fault(TOKENIZER_SPARE_TOKEN if spare else TOKENIZER_MISMATCH, message, name)
            return


def _tokens(name: str, content: Json) -> tuple[Json, Json]:
    """The ordinary and the added tokens, each as text to id."""
    if name == "vocab.json":
        return content, {}
    if name == "added_tokens.json":
        return {}, content
    if name == "tokenizer_config.json":
        entries = as_object(content.get("added_tokens_decoder")).items()
        return {}, {str(as_object(entry).get("content")): as_int(number) for number, entry in entries}
    vocabulary, extra = as_object(content.get("model")).get("vocab"), content.get("added_tokens")
    added = {
        str(entry.get("content")): entry.get("id") for entry in map(as_object, extra if isinstance(extra, list) else [])
    }
    if isinstance(vocabulary, list):  # Unigram: a token's id is its position
        return ({str(vocabulary[-1]): len(vocabulary) - 1} if vocabulary else {}), added
    return as_object(vocabulary), added


CHECKS = (check_tokenizer,)
