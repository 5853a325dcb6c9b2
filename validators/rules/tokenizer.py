"""Compare the tokenizer's ids with the embedding's rows."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from gptqkit.formats.containers.json_file import Json, as_int, as_object, read_object
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rule import InEngines, Rule, Topic
from gptqkit.validators.rules.subject import Subject

TOKENIZER_MISMATCH = Rule(
    "tokenizer-mismatch",
    "error",
    Topic.ARCHITECTURE,
    explanation="The tokenizer can produce an id beyond the embedding's rows.",
    why=(
        "The tokenizer turns text into ids, and each id picks one row of the embedding. An id with no row crashes the"
        " request or reads the wrong values. The model works until a prompt holds that token, so a quick test may pass."
    ),
    example="A token is added to the tokenizer with id 32000, and the embedding is not resized from its 32,000 rows.",
    fix="Use the tokenizer of the model that was quantized.",
    in_engines=InEngines.MISREAD,
)
TOKENIZER_SPARE_TOKEN = Rule(
    "tokenizer-spare-token",
    "warning",
    Topic.ARCHITECTURE,
    explanation="A padding or placeholder token has an id beyond the embedding's rows.",
    why=(
        "Each token's id picks one row of the embedding, and this token has none. Tokenizers often add such a token by"
        " themselves when they are saved. Ordinary text does not produce it, so it does harm only if a program puts it"
        " in, as padding a batch does."
    ),
    example="The tokenizer gained `<pad>` with id 32000, and the embedding has 32,000 rows.",
    fix="Keep that token out of the input.",
)

# Any one of these holds a whole vocabulary.
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
# Tokenizer classes add such tokens by themselves when they are saved, and no ordinary text produces them.
_PLACEHOLDER = re.compile(r"pad|unk|mask|endoftext|image|img|audio|video|unused", re.IGNORECASE)
_SHOWN_CHARACTERS = 40


class _Tokens(NamedTuple):
    """The tokens of one file, each as text to id. The ids are as the file has them, so may be of any type."""

    ordinary: Json
    added: Json


def check_tokenizer(subject: Subject) -> Iterator[Fault]:
    """Report the first tokenizer file that has an id beyond the embedding."""
    model = subject.model
    rows = _embedding_rows(subject.standard)
    if rows is None or subject.options.headers_only:
        return
    for name in _tokenizer_files(model):
        try:
            content = read_object(model.folder.files[name])
        except CheckpointError as error:
            # The weights can be read without the tokenizer.
            yield from (replace(fault, file=name, fatal=False) for fault in error.faults)
            continue
        tokens = _READERS[name](content)
        if fault := _id_beyond_rows(model, name, tokens, rows):
            yield fault
            return


def _embedding_rows(subject: Subject) -> int | None:
    """How many tokens the embedding has, if it is known and stored."""
    blueprint = subject.blueprint
    if blueprint is None:
        return None
    embedding = subject.model.module(blueprint.embedding.removesuffix(".weight"))
    if isinstance(embedding, Linear):
        # Either side of a packed embedding may be its rows. The other is the width.
        width = blueprint.tensors[blueprint.embedding][-1]
        return embedding.spec.outputs if embedding.spec.inputs == width else embedding.spec.inputs
    if embedding is None or not embedding.shape:
        return None
    return embedding.shape[0]


def _tokenizer_files(model: Model) -> list[str]:
    names = [name for name in _READERS if name in model.folder.files]
    if "tokenizer.json" in names and "vocab.json" in names:
        names.remove("vocab.json")  # it is large, and repeats the other's vocabulary
    return names


def _id_beyond_rows(model: Model, file: str, tokens: _Tokens, rows: int) -> Fault | None:
    """The fault for the highest id that has no row. It is a warning if only placeholders lack one."""
    every_token = tokens.ordinary | tokens.added
    beyond = {number: text for text, number in every_token.items() if type(number) is int and number >= rows}
    if not beyond:
        return None
    only_placeholders = all(text in tokens.added and _PLACEHOLDER.search(text) for text in beyond.values())
    in_every_text = not model.config.boundary_token_ids.isdisjoint(beyond)
    rule = TOKENIZER_SPARE_TOKEN if only_placeholders and not in_every_text else TOKENIZER_MISMATCH

    highest = max(beyond)
    token = beyond[highest][:_SHOWN_CHARACTERS]
    message = f"Token {token!r} has id {highest}, but the embedding has {rows} rows."
    return Fault(rule, message, file, cause="beyond the embedding", data={"token": token, "id": highest, "rows": rows})


def _from_tokenizer_json(content: Json) -> _Tokens:
    added = {}
    entries = content.get("added_tokens")
    if isinstance(entries, list):
        for entry in map(as_object, entries):
            added[str(entry.get("content"))] = entry.get("id")

    vocabulary = as_object(content.get("model")).get("vocab")
    if isinstance(vocabulary, list) and vocabulary:
        # In a Unigram vocabulary a token's id is its position, so only the last one matters.
        return _Tokens({str(vocabulary[-1]): len(vocabulary) - 1}, added)
    return _Tokens(as_object(vocabulary), added)


def _from_vocab(content: Json) -> _Tokens:
    return _Tokens(ordinary=content, added={})


def _from_added_tokens(content: Json) -> _Tokens:
    return _Tokens(ordinary={}, added=content)


def _from_tokenizer_config(content: Json) -> _Tokens:
    added = {}
    for number, entry in as_object(content.get("added_tokens_decoder")).items():
        added[str(as_object(entry).get("content"))] = as_int(number)
    return _Tokens(ordinary={}, added=added)


_READERS: dict[str, Callable[[Json], _Tokens]] = {
    "tokenizer.json": _from_tokenizer_json,
    "vocab.json": _from_vocab,
    "added_tokens.json": _from_added_tokens,
    "tokenizer_config.json": _from_tokenizer_config,
}

CHECKS = (check_tokenizer,)
