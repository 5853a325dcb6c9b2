"""Check the metadata at the top of README.md, by which the Hub lists a model."""

from collections.abc import Iterator

from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import Fault
from gptqkit.formats.rule import Rule, Topic
from gptqkit.formats.sources.folder import File

CARD_MISSING = Rule(
    "card-missing",
    "error",
    Topic.PUBLISHING,
    explanation="There is no README.md with valid metadata, so the Hub cannot say what the model is.",
    fix="Write a README.md that starts with YAML metadata between two `---` lines.",
    why=(
        "The Hub takes a model's licence, base model and tags from the YAML at the top of README.md, and its search"
        " goes by them."
    ),
    example="README.md begins with a heading, so the model's page shows no licence and no filter finds it.",
)
LICENSE_MISSING = Rule(
    "license-missing",
    "error",
    Topic.PUBLISHING,
    explanation="The model card names no licence. A quantized model carries that of its base.",
    fix="Copy the `license:` line of the base model's card into the metadata of README.md.",
    why=(
        "Without a licence, users cannot tell whether they may run the model, and many base models require that"
        " theirs is passed on."
    ),
    example="The base model's card says `license: apache-2.0`, and the quantized model's card has only `tags`.",
)
BASE_MODEL_MISSING = Rule(
    "base-model-missing",
    "warning",
    Topic.PUBLISHING,
    explanation="The model card names no base model, so the Hub will not list this among its quantizations.",
    fix="Add `base_model:` to the metadata of README.md, with the Hub id of the model that was quantized.",
    why=(
        "People find a quantized model from its base model's page, and need the base to judge what the quantization"
        " cost."
    ),
    example="With `base_model: Qwen/Qwen3-8B` in its card, a model is linked from the page of Qwen3-8B.",
)

CARD = "README.md"
_FENCE = "---"
# The metadata must end within this many bytes.
_READ_BYTES = 1 << 20


def check_card(card: File | None) -> Iterator[Fault]:
    """Check that there is a model card, and that it names a licence and a base model."""
    try:
        metadata = _parse_metadata(_metadata_block(card))
    except _NoMetadataError as error:
        yield Fault(CARD_MISSING, str(error), CARD, cause=error.cause)
        return
    if not metadata.get("license"):
        yield Fault(LICENSE_MISSING, "The model card's metadata has no `license`.", CARD)
    if not metadata.get("base_model"):
        yield Fault(BASE_MODEL_MISSING, "The model card's metadata has no `base_model`.", CARD)


class _NoMetadataError(Exception):
    """Why the Hub would find no metadata in the card."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


def _metadata_block(card: File | None) -> str:
    """The text between the two fences that begin the card."""
    if card is None:
        raise _NoMetadataError("There is no model card.", cause="absent")
    text = card.read(0, _READ_BYTES).decode("utf-8-sig", errors="replace")
    text = text.replace("\r\n", "\n").lstrip()
    block, closing_fence, _ = text.removeprefix(_FENCE).partition(f"\n{_FENCE}")
    if not text.startswith(_FENCE) or not closing_fence:
        raise _NoMetadataError("The model card does not start with a block of metadata.", cause="no metadata")
    return block


def _parse_metadata(block: str) -> Json:
    import yaml

    try:
        # Nested aliases can expand a few lines into gigabytes.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(block, yaml.SafeLoader)):
            raise _NoMetadataError("The model card's metadata uses YAML aliases.", cause="aliases")
        metadata = yaml.safe_load(block)
    except (yaml.YAMLError, RecursionError, ValueError):
        raise _NoMetadataError("The model card's metadata is not valid YAML.", cause="invalid YAML") from None
    if not isinstance(metadata, dict):
        raise _NoMetadataError("The model card's metadata is not a mapping.", cause="not a mapping")
    return metadata
