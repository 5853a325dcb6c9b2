"""What changed in the tokenizer, the chat templates and the generation defaults."""

from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

from gptqkit.formats.faults import Fault
from gptqkit.formats.file_names import is_tokenizer_file
from gptqkit.formats.tokenizer.stored import ID_FILES, VOCABULARY_FILES, StoredTokenizer, Token
from gptqkit.validators.baseline.files import differs
from gptqkit.validators.baseline.records import Change, changed_value, loss_if
from gptqkit.validators.baseline.release import Release
from gptqkit.validators.proof.generation import compare_generation_defaults, templates_of
from gptqkit.validators.proof.side_files import has_vocabulary
from gptqkit.validators.proof.statements import differences
from gptqkit.validators.proof.tokenizer import TokenizerPair, compare_pipelines, compare_tokenizers
from gptqkit.validators.reports.words import count

_GENERATION_CONFIG = "generation_config.json"
_TOKENS_SHOWN = 3
_SHOWN_CHARACTERS = 40
# These hold one item or a list, and each item counts.
_LISTS = ("eos_token_id", "stop_strings", "additional_special_tokens")
_LENGTHS = ("model_max_length", "max_length", "max_new_tokens")
_NO_LIMIT = 10**12  # transformers writes 1e30 for a length that nobody set
# What differs, by the cause that the proof gives.
_DIFFERING = {"merges": "merges", "scores": "tokens' scores", "content": "contents"}


def changed_tokenizer(old: Release, new: Release) -> Iterator[Change]:
    """The tokens that came, went or moved, and the settings and stages that differ."""
    if not has_vocabulary(old.model):
        return  # the files are reported as new
    if not has_vocabulary(new.model):
        yield Change("tokenizer", "loss", "tokenizer", "The tokenizer is gone: no file holds a vocabulary.")
        return
    names = sorted(name for name in old.folder.files | new.folder.files if is_tokenizer_file(name))
    pair = TokenizerPair(old.tokenizer, new.tokenizer, [name for name in names if differs(name, old, new)])
    if not pair.changed:
        return
    faults = compare_tokenizers(pair)
    if any(fault.is_error for fault in faults):
        faults += compare_pipelines(pair)  # the proof stops at its first error
    one_sided = _texts(pair.left) ^ _texts(pair.right)
    for fault in dict.fromkeys(faults):
        if fault.cause == "ids":
            yield from _changed_tokens(pair, fault.file)
        elif "key" not in fault.data:
            yield from _changed_handling(fault, pair)
        elif _flagged_token(fault) not in one_sided:  # a token's flags come and go with the token
            yield _changed_option(fault)


def _flagged_token(fault: Fault) -> str | None:
    """The token, if the fault is about one of its flags, as in "lstrip of <mask>"."""
    _, separator, text = str(fault.data["key"]).partition(" of ")
    return text if separator else None


def _changed_tokens(pair: TokenizerPair, file: str | None) -> Iterator[Change]:
    before = _tokens(pair.left)
    after = _tokens(pair.right)
    old_texts = _texts(pair.left)
    new_texts = _texts(pair.right)
    gone = {token for token in before if token.text not in new_texts}
    added = {token for token in after if token.text not in old_texts}
    moved = {token for token in before ^ after if token not in gone and token not in added}
    # Otherwise part of a vocabulary is in a format that is not read here, and may hold the token.
    is_whole = pair.right.has_any(VOCABULARY_FILES) or not pair.left.has_any(VOCABULARY_FILES)
    if gone and is_whole:
        yield Change("tokenizer", "loss", "tokens gone", f"The tokenizer lost {_some_tokens(gone)}.", file)
    if moved:
        yield Change("tokenizer", "loss", "token ids", f"The tokenizer gives other ids to {_some_tokens(moved)}.", file)
    if added:
        yield Change("tokenizer", "neutral", "tokens added", f"The tokenizer gained {_some_tokens(added)}.", file)


def _tokens(tokenizer: StoredTokenizer) -> set[Token]:
    return {token for name in ID_FILES for token in tokenizer.tokens(name)}


def _texts(tokenizer: StoredTokenizer) -> set[str]:
    return {token.text for token in _tokens(tokenizer)}


def _some_tokens(tokens: set[Token]) -> str:
    """As in "5 tokens: 'a', 'b', 'c', ...", from the highest id down, since special tokens tend to come last."""
    in_order = sorted(tokens, key=lambda token: (token.id or 0, token.text), reverse=True)
    texts = list(dict.fromkeys(token.text for token in in_order))
    shown = [repr(text[:_SHOWN_CHARACTERS]) for text in texts[:_TOKENS_SHOWN]]
    if len(texts) > _TOKENS_SHOWN:
        shown.append("...")
    return f"{count(len(texts), 'token')}: {', '.join(shown)}"


def _changed_option(fault: Fault) -> Change:
    """A special token, a token's flag or another setting of the tokenizer."""
    key, was, now = _values(fault)
    if key in (*_LISTS, *_LENGTHS):
        is_lost = _is_less(key, was, now)
    elif key == "eos_token":
        is_lost = was is not None  # engines no longer stop at the old one
    else:
        is_role = key.endswith("_token") and isinstance(was, str)
        is_lost = now is None and (is_role or (fault.is_error and was is not None))
    return changed_value("tokenizer", is_lost, key, fault.file or "", was, now)


def _changed_handling(fault: Fault, pair: TokenizerPair) -> Iterator[Change]:
    """A difference in how a text is cut into tokens. A file that one side lacks is left to the list of files."""
    if fault.file is None or not pair.both_have(fault.file):
        return
    stages = fault.data.get("stages")
    subject = " and ".join(stages) if isinstance(stages, list) else _DIFFERING.get(fault.cause, "contents")
    message = f"The tokenizer's {subject} changed, so the same text may get other ids than it did."
    yield Change("tokenizer", loss_if(fault.is_error), subject, message, fault.file)


def changed_templates(old: Release, new: Release) -> Iterator[Change]:
    """Each chat template that came, went or changed. One that only moved to another file did not."""
    for file, name, was, now in differences(templates_of(old.tokenizer), templates_of(new.tokenizer)):
        is_lost = bool(was) and not now
        if is_lost:
            message = f"The {name} chat template is gone."
        elif not was:
            message = f"The {name} chat template is new."
        else:
            line = commonprefix([was, now]).count("\n") + 1
            message = f"The {name} chat template changed, from line {line} on."
        yield Change("chat template", loss_if(is_lost), name, message, file)


def changed_generation_defaults(old: Release, new: Release) -> Iterator[Change]:
    """Each default that differs, in generation_config.json or among config.json's token ids."""
    for fault in compare_generation_defaults(old.model, new.model, changed=[_GENERATION_CONFIG]):
        key, was, now = _values(fault)
        is_lost = now is None or _is_less(key, was, now)
        yield changed_value("generation defaults", is_lost, key, fault.file or "", was, now)


def _values(fault: Fault) -> tuple[str, Any, Any]:
    return str(fault.data["key"]), fault.data["left"], fault.data["right"]


def _is_less(key: str, was: Any, now: Any) -> bool:
    """Whether a list lost an item, or a length shrank."""
    if key in _LISTS:
        return any(item not in _items(now) for item in _items(was))
    are_numbers = isinstance(was, int | float) and isinstance(now, int | float)
    return key in _LENGTHS and are_numbers and now < was < _NO_LIMIT


def _items(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
