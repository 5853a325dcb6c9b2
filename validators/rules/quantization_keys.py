"""Rules about quantization keys whose meaning is not known."""

from collections.abc import Iterator

from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_unknown import UnknownKey
from gptqkit.formats.rule import Rule, Topic
from gptqkit.validators.rules.subject import Subject

QUANTIZATION_KEY_UNKNOWN = Rule(
    "quantization-key-unknown",
    "warning",
    Topic.CONFIG,
    explanation=(
        "The quantization config has a key that gptqkit neither reads nor knows to be harmless, such as a rotation, an"
        " adapter or quantized activations. A loader that skips it may compute another model."
    ),
    why=(
        "Some methods store ordinary GPTQ tensors and rely on an extra step when the model runs, which only a key in"
        " the config announces. Most engines skip keys that they do not know. gptqkit cannot tell such a key from a"
        " mere note, so it names each that it has no record of."
    ),
    example=(
        'The config has `rotation: "hadamard"`. The weights were rotated before they were quantized, and a loader that'
        " skips the key may not apply the matching rotation to their inputs."
    ),
    fix="Load it with the library that quantized it. If the key has no effect, remove it from every copy.",
)
QUANTIZATION_KEY_LOST = Rule(
    "quantization-key-lost",
    "error",
    Topic.CONVERSION,
    explanation=(
        "An unknown quantization key would not keep its effect: an output cannot hold it, an engine is not known to"
        " apply it, or the other checkpoint does not have it with that value."
    ),
    why=(
        "A key that gptqkit does not know may ask the loader for an extra step when the model runs. Only the library"
        " that wrote it is sure to take that step. Without it, equal tensors may compute another model, so gptqkit"
        " cannot call the two equal or the model served."
    ),
    example=(
        'A GPTQ model with `rotation: "hadamard"` is converted to AWQ, whose loaders are not known to read that key.'
    ),
    fix=(
        "Keep the source's `quant_method` and load it with the library that quantized it. If the key has no effect,"
        " add `--ignore quantization-key-lost`."
    ),
)


def unknown_keys_of(model: Model) -> tuple[UnknownKey, ...]:
    """The unknown keys that a loader might act on. Nothing reads a workspace's `quantization_config`."""
    if model.layout.is_workspace:
        return ()
    return model.quantization.unknown_keys


def stated_method(model: Model) -> str | None:
    """The `quant_method` that chooses the loader, and so gives the other keys their meaning."""
    # Early configs name no method, and the first Marlin format calls itself GPTQ.
    if model.quantization.method in (None, QuantMethod.GPTQ.value):
        method: str | None = model.layout.method.value
        return method
    return model.quantization.method  # AutoRound keeps its own name over another method's tensors


def key_fault(rule: Rule, key: UnknownKey, message: str, cause: str) -> Fault:
    """A fault about one key. Keys of different names are never joined into one finding, so each is named."""
    return Fault(rule, message, key.file, cause=f"{cause}: {key.path[-1]}", data={"key": key.name, "value": key.value})


def check_unknown_keys(subject: Subject) -> Iterator[Fault]:
    """Warn of each key that is neither read nor harmless."""
    for key in unknown_keys_of(subject.model):
        message = f"The quantization key {key} may change the model's function in a way that gptqkit does not check."
        yield key_fault(QUANTIZATION_KEY_UNKNOWN, key, message, "unknown")


CHECKS = (check_unknown_keys,)
