"""Compare chat templates and generation defaults."""

from collections.abc import Collection, Iterator
from os.path import commonprefix

from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import Fault
from gptqkit.formats.file_names import TEMPLATE_FOLDER
from gptqkit.formats.model import Model
from gptqkit.formats.tokenizer.stored import TOKENIZER_CONFIG, Statements, StoredTokenizer, read_text
from gptqkit.validators.proof.statements import differences
from gptqkit.validators.rules.side_files import GENERATION_DIFFERS

_GENERATION_CONFIG = "generation_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_DEFAULT_TEMPLATE = "default"
_BOOKKEEPING = ("transformers_version", "_from_model_config", "_commit_hash", "use_cache")
# What transformers does where a key is absent. Its releases differ in which of these they write out.
_DEFAULTS: Json = {
    "do_sample": False,
    "temperature": 1.0,
    "top_p": 1.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "length_penalty": 1.0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "early_stopping": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_scores": False,
    "return_dict_in_generate": False,
}


def compare_templates(left: StoredTokenizer, right: StoredTokenizer) -> Iterator[Fault]:
    """A fault for each chat template that differs, wherever each side keeps it."""
    for difference in differences(templates_of(left), templates_of(right)):
        if difference.is_one_sided:
            message = f"Only one side has the {difference.key} chat template."
        else:
            line = commonprefix([difference.left, difference.right]).count("\n") + 1
            message = f"The {difference.key} chat template differs, from line {line}."
        yield Fault(GENERATION_DIFFERS, message, difference.file, cause="chat template", data={"name": difference.key})


def templates_of(stored: StoredTokenizer) -> Statements:
    """Each file's templates, by their names."""
    templates: Statements = {}
    for name, file in stored.folder.files.items():
        if name == _TEMPLATE_FILE:
            templates[name] = {_DEFAULT_TEMPLATE: _as_rendered(read_text(file))}
        elif name.startswith(TEMPLATE_FOLDER) and name.endswith(".jinja"):
            template_name = name.removeprefix(TEMPLATE_FOLDER).removesuffix(".jinja")
            templates[name] = {template_name: _as_rendered(read_text(file))}
    for name in (TOKENIZER_CONFIG, "chat_template.json"):
        named = _by_name(stored.content(name).get("chat_template"))
        templates[name] = {key: _as_rendered(str(text)) for key, text in named.items()}
    return templates


def _by_name(stated: object) -> Json:
    """A `chat_template` is one text, a list of named ones, or a map of them."""
    if isinstance(stated, str):
        return {_DEFAULT_TEMPLATE: stated}
    if isinstance(stated, list):
        return {str(entry.get("name")): entry.get("template") for entry in map(as_object, stated)}
    return as_object(stated)


def _as_rendered(template: str) -> str:
    """Jinja reads every line end alike, and drops one at the very end."""
    return template.replace("\r\n", "\n").removesuffix("\n")


def compare_generation_defaults(left: Model, right: Model, changed: Collection[str]) -> Iterator[Fault]:
    """A fault for each default that differs, in generation_config.json or among config.json's token ids."""
    if _GENERATION_CONFIG not in changed and _token_ids(left) == _token_ids(right):
        return
    for difference in differences(_generation_defaults(left), _generation_defaults(right)):
        stated = difference.right if difference.left is None else difference.left
        if not (difference.is_one_sided and stated == _DEFAULTS.get(difference.key)):
            yield difference.as_fault(GENERATION_DIFFERS)


def _generation_defaults(model: Model) -> Statements:
    stated = StoredTokenizer(model.folder).content(_GENERATION_CONFIG)
    return {_GENERATION_CONFIG: _comparable(stated), CONFIG: _token_ids(model)}


def _token_ids(model: Model) -> Json:
    return _comparable(model.config.token_ids)


def _comparable(settings: Json) -> Json:
    comparable = {key: value for key, value in settings.items() if value is not None and key not in _BOOKKEEPING}
    # Any of the listed ids ends a text, so their order means nothing, and one id is a list of one.
    ends = comparable.get("eos_token_id")
    if isinstance(ends, list) and all(isinstance(number, int) for number in ends):
        distinct = sorted(set(ends))
        comparable["eos_token_id"] = distinct[0] if len(distinct) == 1 else distinct
    return comparable
