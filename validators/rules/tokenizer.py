"""Compare the tokenizer's ids with the embedding's rows."""

import re
from collections.abc import Iterator

from gptqkit.formats.containers.json_file import Json, as_int, as_object, read_object
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.model import Model

# Tokenizer classes add such tokens by themselves when they are saved, and no ordinary text produces them.
_PLACEHOLDER = re.compile(r"pad|unk|mask|endoftext|image|img|audio|video|unused", re.IGNORECASE)


def check_tokenizer(model: Model, rows: int) -> Iterator[Fault]:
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
            spare = spare and beyond.keys().isdisjoint(_ids_in_every_text(model))
            top = max(beyond)
            message = f"Token {beyond[top][:40]!r} has id {top}, but the embedding has {rows} rows."
            yield Fault("tokenizer-spare-token" if spare else "tokenizer-mismatch", message, name)
            return


def _ids_in_every_text(model: Model) -> list[int | None]:
    stated = [model.config.get(key) for key in ("bos_token_id", "eos_token_id")]
    return [as_int(number) for entry in stated for number in (entry if isinstance(entry, list) else [entry])]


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
