"""Check that a module has a bias if and only if its architecture gives it one."""

from collections.abc import Iterator

from gptqkit.formats.architectures.blueprint import Projection
from gptqkit.formats.dtypes import all_zero
from gptqkit.formats.faults import Fault
from gptqkit.formats.rule import Cure, InEngines, Rule, Topic
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.rules.inventory import listing_file
from gptqkit.validators.rules.subject import Subject

BIAS_MISMATCH = Rule(
    "bias-mismatch",
    "error",
    Topic.ARCHITECTURE,
    explanation=(
        "A bias that the architecture needs is absent, or one that it lacks is not zero. vLLM drops the latter."
    ),
    fix="Check `attention_bias` and `mlp_bias` against the base model's config, or restore the tensor from it.",
    in_engines=InEngines.MISREAD,
)
BIAS_UNUSED = Rule(
    "bias-unused",
    "warning",
    Topic.ARCHITECTURE,
    explanation="AutoGPTQ gives every packed module a bias of zeros. Old loaders fail on those with a KeyError.",
    fix="Harmless in current engines. Any `gptqkit convert` drops them.",
    cured_by=Cure.ANY_CONVERSION,
)


def check_bias(subject: Subject, module: str, projection: Projection) -> Iterator[Fault]:
    """Compare one module's bias, or its lack of one, with the blueprint."""
    model = subject.model
    name = f"{module}.bias"
    bias = model.tensors.get(name)
    if bias is None:
        if projection.bias and model.complete:
            message = "The architecture has this bias, and no file holds it."
            yield Fault(BIAS_MISMATCH, message, listing_file(model), name, cause="absent")
    elif not projection.bias:
        yield from _check_surplus_bias(subject, name, bias)


def _check_surplus_bias(subject: Subject, name: str, bias: Tensor) -> Iterator[Fault]:
    """A bias that the architecture lacks changes nothing only if it is all zeros."""
    if subject.options.headers_only:
        message = "The architecture has no such bias. Its values were not read."
        yield Fault(BIAS_UNUSED, message, bias.file, name, cause="not read")
    elif not all_zero(bias.read()):
        message = "The architecture has no such bias, and it is not zero."
        yield Fault(BIAS_MISMATCH, message, bias.file, name, cause="not zero")
    # A workspace has biases for all the attention's modules or for none, so it holds zeros by design.
    elif not subject.model.layout.is_workspace:
        message = "The architecture has no such bias. It is all zeros."
        yield Fault(BIAS_UNUSED, message, bias.file, name, cause="all zero")
