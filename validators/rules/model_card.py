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
)
LICENSE_MISSING = Rule(
    "license-missing",
    "error",
    Topic.PUBLISHING,
    explanation="The model card names no licence. A quantized model carries that of its base.",
    fix="Add `license:` to the metadata of README.md.",
)
BASE_MODEL_MISSING = Rule(
    "base-model-missing",
    "warning",
    Topic.PUBLISHING,
    explanation="The model card names no base model, so the Hub will not list this among its quantizations.",
    fix="Add `base_model: ORG/NAME` to the metadata of README.md.",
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
        yield Fault(LICENSE_MISSING, "The metadata has no `license`.", CARD)
    if not metadata.get("base_model"):
        yield Fault(BASE_MODEL_MISSING, "The metadata has no `base_model`.", CARD)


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
