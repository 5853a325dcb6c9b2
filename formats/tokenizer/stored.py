"""What each of a tokenizer's files says, in one spelling. A file is parsed only when it is asked about."""

import codecs
from typing import Any, NamedTuple, TypeAlias

from gptqkit.formats.containers.json_file import Json, as_int, as_object, read_object
from gptqkit.formats.sources.folder import File, Folder

TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
# Each list goes from the file that loaders prefer down.
VOCABULARY_FILES = (TOKENIZER_JSON, "vocab.json", "vocab.txt")
ID_FILES = (*VOCABULARY_FILES, TOKENIZER_CONFIG, ADDED_TOKENS)
MERGE_FILES = (TOKENIZER_JSON, "merges.txt")
FLAG_FILES = (TOKENIZER_CONFIG, TOKENIZER_JSON)

_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
_UNNAMED_TOKEN_KEYS = ("additional_special_tokens", "extra_special_tokens")  # transformers 4's name, then 5's

# What several files say, by file and then by key. The file that loaders prefer comes first.
Statements: TypeAlias = dict[str, Json]


class Token(NamedTuple):
    """A token and its id."""

    text: str
    id: int | None


def read_text(file: File) -> str:
    """A text file without its byte-order mark, and with Unix line ends."""
    data = file.read().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return data.decode(errors="surrogateescape")


class StoredTokenizer:
    """A folder's tokenizer files. An absent file says nothing, and a malformed one raises CheckpointError."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._parsed: dict[str, Json] = {}

    def has_any(self, names: tuple[str, ...]) -> bool:
        return any(name in self.folder.files for name in names)

    def content(self, name: str) -> Json:
        """The object in a JSON file."""
        if name not in self._parsed:
            file = self.folder.files.get(name)
            self._parsed[name] = read_object(file) if file else {}
        return self._parsed[name]

    def tokens(self, name: str) -> set[Token]:
        """The tokens to which one of ID_FILES gives an id."""
        if name == "vocab.txt":
            return {Token(text, number) for number, text in enumerate(self._lines(name))}
        if name not in FLAG_FILES:
            return _tokens_of(self.content(name))
        added = {Token(str(entry.get("content")), as_int(entry.get("id"))) for entry in self._added_tokens(name)}
        return added | _tokens_of(self._model(name).get("vocab"))

    def scores(self) -> list[Any]:
        """The score of each token of a Unigram vocabulary, by which it chooses among ways to split a word."""
        vocabulary = self._model(TOKENIZER_JSON).get("vocab")
        return [entry[1:] for entry in _listed(vocabulary) if isinstance(entry, list)]

    def merges(self, name: str) -> list[Any]:
        """The merges in one of MERGE_FILES, in order and as pairs."""
        if name == TOKENIZER_JSON:
            merges = _listed(self._model(name).get("merges"))
        else:
            merges = [line for line in self._lines(name) if line and not line.startswith("#version")]
        return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]

    def flags(self, name: str) -> Json:
        """How one of FLAG_FILES has each added token matched in a text."""
        flags: Json = {}
        for entry in self._added_tokens(name):
            flags |= {f"{flag} of {entry.get('content')}": entry[flag] for flag in _FLAGS if flag in entry}
        return flags

    def special_tokens(self) -> Statements:
        """The token in each role, such as `eos_token`."""
        names = [SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG]
        # transformers reads the map only beside a config from before this key.
        if "added_tokens_decoder" in self.content(TOKENIZER_CONFIG):
            names.reverse()
        return {name: _special_tokens_in(self.content(name)) for name in names}

    def options(self) -> Json:
        """The settings in tokenizer_config.json that name no token."""
        options = {}
        for key, value in self.content(TOKENIZER_CONFIG).items():
            if value is not None and not _is_role(key, value) and not key.endswith("special_tokens"):
                options[key] = value
        return options

    def _model(self, name: str) -> Json:
        return as_object(self.content(name).get("model"))

    def _lines(self, name: str) -> list[str]:
        file = self.folder.files.get(name)
        return read_text(file).rstrip("\n").split("\n") if file else []

    def _added_tokens(self, name: str) -> list[Json]:
        content = self.content(name)
        entries = [as_object(entry) for entry in _listed(content.get("added_tokens"))]
        for number, entry in as_object(content.get("added_tokens_decoder")).items():
            entries.append(as_object(entry) | {"id": number})
        return entries


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _tokens_of(vocabulary: Any) -> set[Token]:
    """The tokens of a map from text to id, or of a Unigram list, in which a token's id is its position."""
    tokens = {Token(text, as_int(number)) for text, number in as_object(vocabulary).items()}
    for number, entry in enumerate(_listed(vocabulary)):
        text = entry[0] if _listed(entry) else entry
        tokens.add(Token(str(text), number))
    return tokens


def _is_role(key: str, value: Any) -> bool:
    """Whether a setting names a token, as `bos_token` does and `add_bos_token` does not."""
    return key.endswith("_token") and isinstance(value, str | dict)


def _special_tokens_in(content: Json) -> Json:
    named = content | as_object(content.get("extra_special_tokens"))
    named |= as_object(content.get("model_specific_special_tokens"))
    roles: Json = {key: _text_of(value) for key, value in named.items() if _is_role(key, value)}
    unnamed = {_text_of(token) for key in _UNNAMED_TOKEN_KEYS for token in _listed(content.get(key))}
    # To list a token that has a role as well changes nothing.
    unnamed -= set(roles.values())
    if unnamed:
        roles["additional_special_tokens"] = sorted(unnamed)
    return roles


def _text_of(token: Any) -> str:
    """A token is saved as its text, or as an object with its flags."""
    return str(token.get("content") if isinstance(token, dict) else token)
