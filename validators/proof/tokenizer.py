"""Compare two tokenizers, however each was saved."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import zip_longest

from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.tokenizer.loaded import load_tokenizer, stored_sample_ids
from gptqkit.formats.tokenizer.pipeline import pipeline_of
from gptqkit.formats.tokenizer.stored import (
    FLAG_FILES,
    ID_FILES,
    MERGE_FILES,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    VOCABULARY_FILES,
    StoredTokenizer,
    Token,
    read_text,
)
from gptqkit.validators.proof.statements import Difference, differences
from gptqkit.validators.rules.side_files import FILE_UNSETTLED, GENERATION_DIFFERS, TOKENIZER_DIFFERS

_UNDERSTOOD_FILES = (*ID_FILES, *MERGE_FILES, SPECIAL_TOKENS_MAP)
_FRAMING_OPTIONS = ("add_bos_token", "add_eos_token")
# These change the ids in some release of transformers, though a later one may pass over them.
_ID_OPTIONS = (*_FRAMING_OPTIONS, "add_prefix_space", "do_lower_case", "split_special_tokens", "legacy")
# These say how a batch is cut and filled, or how an answer is tidied.
_USAGE_OPTIONS = ("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces")
# Bookkeeping, and what is compared elsewhere.
_SKIPPED_OPTIONS = frozenset(
    {
        *("name_or_path", "_name_or_path", "_commit_hash", "transformers_version", "backend", "processor_class"),
        *("is_local", "local_files_only", "trust_remote_code", "use_fast", "from_slow", "vocab_size"),
        *("special_tokens_map_file", "tokenizer_file", "vocab_file", "merges_file"),
        *("added_tokens_decoder", "chat_template"),
    }
)
# Names of the one class that runs tokenizer.json as it stands. GPTQModel adds `Fast` to the name that version 5 saves.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend", "TokenizersBackendFast")
_SHOWN_CHARACTERS = 40


@dataclass(frozen=True)
class TokenizerPair:
    """Two tokenizers, and those of their files that differ in their bytes or that one side lacks."""

    left: StoredTokenizer
    right: StoredTokenizer
    changed: Collection[str]

    def both_have(self, *names: str) -> bool:
        """Whether each side has at least one of these files."""
        return self.left.has_any(names) and self.right.has_any(names)

    def disagree(self, names: tuple[str, ...], read: Callable[[StoredTokenizer, str], object]) -> list[str]:
        """Those of these files that say different things. One with the same bytes is not parsed."""
        return [name for name in names if name in self.changed and read(self.left, name) != read(self.right, name)]


def unreadable_changes(pair: TokenizerPair) -> Iterator[Fault]:
    """An error for each JSON file that differs and cannot be parsed, so that its side loads no tokenizer."""
    json_files = [name for name in pair.changed if name.endswith(".json")]
    for side in (pair.left, pair.right):
        for name in json_files:
            try:
                side.content(name)
            except CheckpointError as error:
                message = f"The file cannot be read in {side.folder.title}. {error}"
                yield Fault(TOKENIZER_DIFFERS, message, name, cause="unreadable")


def compare_tokenizers(pair: TokenizerPair) -> list[Fault]:
    """The faults of two tokenizers. What their files leave in doubt is settled by loading both."""
    faults = [*_compare_ids(pair), *_compare_merges(pair), *_compare_other_formats(pair), *_compare_options(pair)]
    if any(fault.is_error for fault in faults):
        return faults
    doubts = [fault for fault in faults if fault.rule is FILE_UNSETTLED]
    faults = [fault for fault in faults if fault.rule is not FILE_UNSETTLED]
    faults += compare_pipelines(pair)
    if any(fault.is_error for fault in faults):
        return faults
    return [*faults, *(_settled(pair, doubts) or _unseen_by_transformers(pair))]


def _compare_ids(pair: TokenizerPair) -> Iterator[Fault]:
    """Compare the ids that all of a side's files give together, since a token may move from one to another."""
    files = pair.disagree(ID_FILES, StoredTokenizer.tokens)
    if not files:
        return
    left = {token for name in ID_FILES for token in pair.left.tokens(name)}
    right = {token for name in ID_FILES for token in pair.right.tokens(name)}
    odd = left ^ right
    if not pair.both_have(*VOCABULARY_FILES):
        # Part of a vocabulary is in a format that is not read here, so only a token with two ids is a sure sign.
        on_both_sides = {token.text for token in left} & {token.text for token in right}
        if odd and not any(token.text in on_both_sides for token in odd):
            yield _in_doubt(files[0], "The file lists tokens that the other side's files do not.")
            return
    if odd:
        first = min(odd, key=lambda token: (token.id or 0, token.text))
        holder = next(name for name in files if first in pair.left.tokens(name) | pair.right.tokens(name))
        yield _ids_differ(holder, first.text, left, right)


def _ids_differ(file: str, text: str, left: set[Token], right: set[Token]) -> Fault:
    left_ids = [token.id for token in left if token.text == text]
    right_ids = [token.id for token in right if token.text == text]
    shown = text[:_SHOWN_CHARACTERS]
    message = f"Token {shown!r} has the ids {left_ids} against {right_ids}."
    data = {"token": shown, "left": left_ids, "right": right_ids}
    return Fault(TOKENIZER_DIFFERS, message, file, cause="ids", data=data)


def _compare_merges(pair: TokenizerPair) -> Iterator[Fault]:
    """Compare each file's merges with those of the same file on the other side, or else of the one that it has."""
    files = pair.disagree(MERGE_FILES, StoredTokenizer.merges)
    if files and not pair.both_have(*MERGE_FILES):
        yield _in_doubt(files[0], "Only one side lists merges.")
        return
    for name in files:
        left = pair.left.merges(_merge_file(pair.left, name))
        right = pair.right.merges(_merge_file(pair.right, name))
        for rank, (left_merge, right_merge) in enumerate(zip_longest(left, right)):
            if left_merge != right_merge:
                message = f"Merge {rank} is {left_merge} against {right_merge}."
                yield Fault(TOKENIZER_DIFFERS, message, name, cause="merges", data={"rank": rank})
                return


def _merge_file(tokenizer: StoredTokenizer, wanted: str) -> str:
    return next(name for name in (wanted, *MERGE_FILES) if name in tokenizer.folder.files)


def _compare_other_formats(pair: TokenizerPair) -> Iterator[Fault]:
    """Compare the files of SentencePiece, tiktoken and Tekken, each as a whole."""
    for name in pair.changed:
        if name in _UNDERSTOOD_FILES:
            continue
        if pair.both_have(name):
            if _whole(pair.left, name) != _whole(pair.right, name):
                yield Fault(TOKENIZER_DIFFERS, "The two files hold different tokenizers.", name, cause="content")
        elif not pair.both_have(TOKENIZER_JSON):
            yield _in_doubt(name, "Only one side has this tokenizer file.")


def _whole(tokenizer: StoredTokenizer, name: str) -> object:
    """A file's content, without what saving it again may change."""
    if name.endswith(".json"):
        return tokenizer.content(name)
    file = tokenizer.folder.files[name]
    text = read_text(file)
    # tiktoken's files are lines of base64, and SentencePiece's are binary.
    words = text.split()
    if text.isascii() and all(word.isprintable() for word in words):
        return words
    return file.read()


def _compare_options(pair: TokenizerPair) -> Iterator[Fault]:
    """Compare the special tokens, the added tokens' flags and the other settings."""
    about_tokens = differences(pair.left.special_tokens(), pair.right.special_tokens())
    if pair.disagree(FLAG_FILES, StoredTokenizer.flags):
        left_flags = {name: pair.left.flags(name) for name in FLAG_FILES}
        right_flags = {name: pair.right.flags(name) for name in FLAG_FILES}
        about_tokens += differences(left_flags, right_flags)
    for difference in about_tokens:
        yield difference.as_fault(FILE_UNSETTLED if difference.is_one_sided else TOKENIZER_DIFFERS)

    for difference in differences({TOKENIZER_CONFIG: pair.left.options()}, {TOKENIZER_CONFIG: pair.right.options()}):
        if fault := _option_fault(difference):
            yield fault


def _option_fault(difference: Difference) -> Fault | None:
    if difference.key in _SKIPPED_OPTIONS:
        return None
    if difference.key == "tokenizer_class" and all(
        name in _GENERIC_CLASSES for name in (difference.left, difference.right)
    ):
        return None
    if difference.key in _USAGE_OPTIONS:
        # Saving writes their defaults out.
        return None if difference.is_one_sided else difference.as_fault(GENERATION_DIFFERS)
    if difference.key in _ID_OPTIONS and not difference.is_one_sided:
        return difference.as_fault(TOKENIZER_DIFFERS)
    return difference.as_fault(FILE_UNSETTLED)


def compare_pipelines(pair: TokenizerPair) -> Iterator[Fault]:
    """Compare the stages that tokenizer.json runs a text through."""
    if TOKENIZER_JSON not in pair.changed:
        return
    if not pair.both_have(TOKENIZER_JSON):
        yield from _settled(pair, [_in_doubt(TOKENIZER_JSON, "Only one side has this tokenizer file.")])
        return
    if pair.left.scores() != pair.right.scores():
        yield Fault(TOKENIZER_DIFFERS, "The tokens' scores differ.", TOKENIZER_JSON, cause="scores")

    left = pipeline_of(pair.left.content(TOKENIZER_JSON))
    right = pipeline_of(pair.right.content(TOKENIZER_JSON))
    stages = [stage for stage in left if left[stage] != right[stage]]
    if not stages:
        return
    message = f"The two differ in their {' and '.join(stages)}."
    data = {"stages": stages}
    if not _is_rebuilt(pair, [left, right]):
        yield Fault(TOKENIZER_DIFFERS, message, TOKENIZER_JSON, cause="pipeline", data=data)
    elif stored_sample_ids(pair.left) != stored_sample_ids(pair.right):
        message += " transformers loads both alike, but a loader that runs the file as it stands gets other ids."
        yield Fault(FILE_UNSETTLED, message, TOKENIZER_JSON, cause="rebuilt pipeline", data=data)


def _is_rebuilt(pair: TokenizerPair, pipelines: list[object]) -> bool:
    """Whether one side is the other as saved by transformers 5, whose tokenizer classes build their own stages."""
    if pair.left.content(TOKENIZER_CONFIG) == pair.right.content(TOKENIZER_CONFIG):
        return False
    loaded = load_tokenizer(pair.left)
    return loaded is not None and loaded.pipeline in pipelines and loaded == load_tokenizer(pair.right)


def _settled(pair: TokenizerPair, doubts: list[Fault]) -> list[Fault]:
    """No fault if transformers loads both sides alike, errors if it does not, and the doubts if it cannot say."""
    if not doubts:
        return []
    left = load_tokenizer(pair.left)
    right = load_tokenizer(pair.right)
    if left is None or right is None:
        return doubts
    if left == right:
        return []
    return [_confirmed(doubt) for doubt in doubts]


def _unseen_by_transformers(pair: TokenizerPair) -> Iterator[Fault]:
    """What one side has, that transformers 5 passes over beside a tokenizer.json, and that other loaders heed."""
    if not pair.both_have(TOKENIZER_JSON):
        return
    for name in pair.changed:
        # Every loader prefers tokenizer.json to a SentencePiece model.
        if not (name in _UNDERSTOOD_FILES or name.endswith(".model") or pair.both_have(name)):
            yield _in_doubt(name, "Only one side has this tokenizer file.")
    for key in _FRAMING_OPTIONS:
        difference = Difference(TOKENIZER_CONFIG, key, pair.left.options().get(key), pair.right.options().get(key))
        if bool(difference.left) == bool(difference.right):
            continue
        if not pipeline_of(pair.left.content(TOKENIZER_JSON))["post_processor"]:
            yield difference.as_fault(FILE_UNSETTLED)


def _confirmed(doubt: Fault) -> Fault:
    message = f"{doubt.message} transformers loads two different tokenizers."
    return Fault(TOKENIZER_DIFFERS, message, doubt.file, cause=doubt.cause, data=doubt.data)


def _in_doubt(file: str, message: str) -> Fault:
    return Fault(FILE_UNSETTLED, message, file, cause="tokenizer")
