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
        "A bias that the architecture needs is absent, or a module that should have no bias has one that is not zero."
    ),
    why=(
        "A bias is a vector that is added to a module's output, and the config decides which modules have one. An"
        " engine builds the model from the config. So a needed bias that is absent stays unfilled, and vLLM drops a"
        " surplus one without a word. Either way the answers change."
    ),
    example="A Qwen2 model, whose q_proj, k_proj and v_proj have biases, is saved without the bias of one k_proj.",
    fix="Check `attention_bias` and `mlp_bias` against the base model's config, or restore the tensor from it.",
    in_engines=InEngines.MISREAD,
)
BIAS_UNUSED = Rule(
    "bias-unused",
    "warning",
    Topic.ARCHITECTURE,
    explanation=(
        "A module has a bias of zeros that its architecture does not call for. AutoGPTQ wrote one for every module."
    ),
    why=(
        "Adding zeros changes nothing, and current engines skip such a tensor. Old loaders look for a place to put it,"
        " find none, and stop with a KeyError that names the bias."
    ),
    example="A Llama model from AutoGPTQ holds model.layers.0.mlp.down_proj.bias, though Llama's MLP has no biases.",
    fix="Current engines need no fix. For an old one, `gptqkit convert SRC DST --to gptq` writes a copy without them.",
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
