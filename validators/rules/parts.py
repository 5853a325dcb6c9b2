"""Report the towers and draft layers that a config declares and the checkpoint lacks."""

from collections.abc import Iterator

from gptqkit.formats.architectures.blueprint import Presence
from gptqkit.formats.config import CONFIG
from gptqkit.formats.faults import Fault
from gptqkit.formats.rule import Rule, Topic
from gptqkit.validators.rules.subject import Subject

PART_ABSENT = Rule(
    "part-absent",
    "warning",
    Topic.ARCHITECTURE,
    explanation=(
        "The config declares a part beside the text model, such as a vision tower or draft layers, and the checkpoint"
        " has none of its tensors."
    ),
    why=(
        "A tower and its projector turn images or sound into the model's input. Draft layers guess tokens ahead, for"
        " speculative decoding. Quantizers often save only the text model and keep the whole config. The text model"
        " still serves, but an engine that builds the absent part fails or leaves it unfilled."
    ),
    example=(
        "The config declares one draft layer, which the quantizer dropped. Plain serving works, and speculative"
        " decoding does not."
    ),
    fix="Copy the part's tensors from the base model, or serve only text, without speculative decoding.",
)


def absent_part(title: str, roots: tuple[str, ...] = ()) -> Fault:
    """The fault for a part of which nothing is stored. `roots` are the names that it could have, if they are known."""
    message = f"The config declares the {title}, but the checkpoint has no such tensors."
    return Fault(PART_ABSENT, message, CONFIG, next(iter(roots), None), cause=title, data={"roots": roots})


def check_parts(subject: Subject) -> Iterator[Fault]:
    """Report each part that the blueprint records as absent, unless it may lie in a file that was not read."""
    blueprint = subject.standard.blueprint
    if blueprint is None or not subject.model.complete:
        return
    for part in blueprint.parts:
        if part.presence is Presence.ABSENT:
            yield absent_part(part.title, part.roots)


CHECKS = (check_parts,)
