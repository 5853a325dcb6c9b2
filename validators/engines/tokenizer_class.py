"""Whether an engine's transformers can open the tokenizer. Version 5 saves settings on which version 4 fails."""

from collections.abc import Iterator
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.model import Model
from gptqkit.formats.tokenizer.stored import TOKENIZER_CONFIG, TOKENIZER_JSON, StoredTokenizer
from gptqkit.validators.engines.objections import Objection, refused
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD
from gptqkit.validators.engines.version_ranges import in_releases

# The tokenizer classes of transformers 4, without the word Tokenizer. Each of the first has a Fast class.
_FAST_STEMS = """
    Albert Bart Barthez Bert BigBird Blenderbot BlenderbotSmall Bloom CLIP Camembert CodeGen CodeLlama Cohere
    ConvBert Cpm DPRContextEncoder DPRQuestionEncoder DPRReader Deberta DebertaV2 DistilBert Electra FNet Funnel
    GPT2 GPTNeoX Gemma Herbert LED LayoutLM LayoutLMv2 LayoutLMv3 LayoutXLM Llama Longformer Lxmert MBart MBart50
    MPNet MT5 MarkupLM MobileBert Mvp Nllb Nougat OpenAIGPT Parakeet Pegasus PreTrained Qwen2 Reformer RemBert
    RoFormer Roberta SeamlessM4T Splinter SqueezeBert T5 Udop Whisper XGLM XLMRoberta XLNet
"""
_SLOW_STEMS = """
    Auto Bartpho Basic BertGeneration BertJapanese Bertweet BioGpt ByT5 CTRL Canine Character Clvp CpmAnt Dia Esm
    FSMT FastSpeech2Conformer Flaubert GPTNeoXJapanese GPTSw3 JiebaPre Jumanpp Luke M2M100 MLuke Marian Mecab Mgpstr
    MistralCommon MyT5 PLBart Perceiver Phobert Pop2Piano ProphetNet Rag RoCBert RoCBertBasic RoCBertWordpiece SPM
    Sentencepiece Siglip Speech2Text SpeechT5 SubWordJapanese Sudachi TFBert TFGPT2 Tapas Tweet Vits Wav2Vec2
    Wav2Vec2CTC Wav2Vec2PhonemeCTC Wordpiece XLM
"""
_CLASSES_OF_VERSION_4 = frozenset(
    [f"{stem}Tokenizer" for stem in (_FAST_STEMS + _SLOW_STEMS).split()]
    + [f"{stem}TokenizerFast" for stem in _FAST_STEMS.split()]
)
# It reads tokenizer.json as it is, in either version. Version 5 takes it in place of any class that it lacks.
_GENERIC_CLASS = "PreTrainedTokenizerFast"
_VERSION_4 = SpecifierSet("<5")
_WITH_NAMED_EXTRA_TOKENS = SpecifierSet(">=4.47,<5")
_EXTRA_TOKENS = "extra_special_tokens"


class _Obstacle(NamedTuple):
    """A setting on which some releases of transformers fail."""

    key: str
    releases: SpecifierSet
    reason: str
    source: str


def check_tokenizer_class(model: Model, transformers_versions: SpecifierSet | None) -> Iterator[Objection]:
    """Refuse a tokenizer that none of these releases opens. One that only some of them open gets a caution."""
    for obstacle in _obstacles(tokenizer_settings(model)):
        refusal = refused(ENGINE_CANNOT_LOAD, obstacle.reason, obstacle.source).unseen_by_load()
        yield from in_releases(refusal, obstacle.releases, transformers_versions)


def tokenizer_settings(model: Model) -> Json:
    """The content of tokenizer_config.json. A malformed one says nothing here, since a rule reports it."""
    try:
        return StoredTokenizer(model.folder).content(TOKENIZER_CONFIG)
    except CheckpointError:
        return {}


def has_remote_tokenizer(settings: Json) -> bool:
    """Whether these tokenizer settings name a class in the checkpoint's own code."""
    auto_map = settings.get("auto_map")
    return isinstance(auto_map, list) or "AutoTokenizer" in as_object(auto_map)


def version_4_has_class(settings: Json) -> bool:
    """Whether transformers 4 has the class that these tokenizer settings name."""
    return str(settings.get("tokenizer_class")) in _CLASSES_OF_VERSION_4


def cured_tokenizer_settings(model: Model, transformers_versions: SpecifierSet | None) -> Json | None:
    """The same tokenizer in settings that these releases open. None if no change is needed, or none would help."""
    if all(objection.is_caution for objection in check_tokenizer_class(model, transformers_versions)):
        return None
    if TOKENIZER_JSON not in model.folder.files:
        return None
    settings = dict(tokenizer_settings(model))
    keys = {obstacle.key for obstacle in _obstacles(settings)}
    if "tokenizer_class" in keys:
        settings["tokenizer_class"] = _GENERIC_CLASS
    if _EXTRA_TOKENS in keys and (tokens := settings.pop(_EXTRA_TOKENS)):
        listed = settings.get("additional_special_tokens") or []
        settings["additional_special_tokens"] = [*listed, *(token for token in tokens if token not in listed)]
    return settings


def _obstacles(settings: Json) -> Iterator[_Obstacle]:
    name = settings.get("tokenizer_class")
    if name is not None and not version_4_has_class(settings) and not has_remote_tokenizer(settings):
        reason = f"transformers 4 has no tokenizer class {name!r}, which {TOKENIZER_CONFIG} names"
        yield _Obstacle("tokenizer_class", _VERSION_4, reason, "tokenization_auto.py")
    if isinstance(settings.get(_EXTRA_TOKENS, {}), list | None):
        reason = f"transformers 4 fails on a tokenizer whose `{_EXTRA_TOKENS}` is not an object"
        yield _Obstacle(_EXTRA_TOKENS, _WITH_NAMED_EXTRA_TOKENS, reason, "tokenization_utils_base.py")
