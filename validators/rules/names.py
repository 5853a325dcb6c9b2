"""Check that loaders know the modules by the names that they are stored under."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.standard_names import wrong_prefixes
from gptqkit.formats.architectures.wrapper import AS_TRANSFORMERS_5
from gptqkit.formats.containers.rules import DUPLICATE_TENSOR
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import PACKING_MISMATCH
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rule import FIX_FOR_ENGINE, Cure, InEngines, Rule, Topic
from gptqkit.validators.rules.subject import Subject

ROUTER_QUANTIZED = Rule(
    "router-quantized",
    "warning",
    Topic.ARCHITECTURE,
    explanation=(
        "The router of a mixture-of-experts layer is quantized. Engines expect it unquantized, and fail on its tensors."
    ),
    why=(
        "The router is the small matrix that picks the experts for each token. Engines build it as plain floats"
        " whatever the config says. They have no place for its qweight or g_idx, and stop with a KeyError."
    ),
    example="A quantizer packs every linear module that it finds, mlp.gate among them. vLLM stops at mlp.gate.g_idx.",
    fix=FIX_FOR_ENGINE,
    cured_by=Cure.CONVERSION_FOR_AN_ENGINE,
)
MODULE_RENAMED = Rule(
    "module-renamed",
    "warning",
    Topic.ARCHITECTURE,
    explanation="The producer saved modules under names that only it knows.",
    why=(
        "Engines find each tensor by its name. Some quantizers rename or split modules while they work, and save them"
        " so. Their own loader undoes that, but other engines fail on the names or skip those weights."
    ),
    example="GPTQModel saves Mixtral's experts under mlp.experts, and engines look under block_sparse_moe.experts.",
    fix=FIX_FOR_ENGINE,
    cured_by=Cure.CONVERSION_FOR_AN_ENGINE,
)
PREFIX_WRONG = Rule(
    "prefix-wrong",
    "error",
    Topic.ARCHITECTURE,
    explanation=(
        "A whole part of the model, such as its decoder, head or vision tower, is saved under a wrong or repeated"
        " prefix."
    ),
    why=(
        "A tensor's name is its path through the Python objects that held it, so saving a model from inside a wrapper"
        " adds to every name. Loaders fail on those names, or skip them and leave the modules unfilled."
    ),
    example="A model is saved after torch.compile, and every name begins with `_orig_mod.`.",
    fix="`gptqkit convert SRC DST --to gptq` writes a copy under the right names.",
    in_engines=InEngines.REFUSED_EVEN_IF_CONFIG_ONLY,
)

# transformers saves these text models under their wrapper's prefix again. Both it and vLLM take that prefix off.
_SAVED_AS_IN_A_WRAPPER = ("qwen3_5_text", "qwen3_5_moe_text")


def check_prefixes(subject: Subject) -> Iterator[Fault]:
    """Report each piece of the model that lies under a wrong prefix."""
    model = subject.model
    for move in wrong_prefixes(model):
        if move.found == AS_TRANSFORMERS_5.body and model.model_type in _SAVED_AS_IN_A_WRAPPER:
            continue
        message = f"The names of the {move.title} begin with {move.found!r}, and loaders expect {move.expected!r}."
        data = {"found": move.found, "expected": move.expected, "names": len(move.names)}
        first = min(name for name in move.names if name.startswith(move.found))
        module = model.module(first) or model.tensors.get(first)
        file = module.file if module else None
        yield Fault(PREFIX_WRONG, message, file, first, config_only=True, cause=move.title, data=data)


def check_names(subject: Subject) -> Iterator[Fault]:
    """Check that engines know each packed module by its name, and that the tensors beside it belong there."""
    model = subject.model
    model_type = model.decoder_type
    with_other_tensors = {name.rpartition(".")[0] for name in model.tensors}
    for name, linear in model.linears.items():
        # Some families call an MLP's gate `gate` too. A router has only one output for each expert.
        if roles.is_router(name) and linear.spec.outputs < linear.spec.inputs:
            yield linear.fault(ROUTER_QUANTIZED, "The router is packed.")
        if fault := _unknown_name(model_type, linear):
            yield fault
        if name not in with_other_tensors:
            continue
        if fault := _dense_copy(model, linear):
            yield fault
        if fault := _misshapen_bias(model, linear):
            yield fault


def _unknown_name(model_type: str, linear: Linear) -> Fault | None:
    name = linear.name
    standard = roles.standard_name(model_type, name)
    if standard != name:
        message = f"Engines know this module as {standard}."
        return linear.fault(MODULE_RENAMED, message, cause="another name", data={"standard": standard})
    if roles.fuses_gate_up(model_type) and roles.leaf(name) == "gate_proj":
        message = "Engines expect gate_proj and up_proj as one gate_up_proj."
        return linear.fault(MODULE_RENAMED, message, cause="gate and up apart")
    if roles.is_unstacked_expert(model_type, name):
        message = "vLLM and transformers expect this family's experts stacked, and skip these, packed or dense."
        return linear.fault(MODULE_RENAMED, message, fix="Load it with GPTQModel.", cause="experts apart")
    return None


def _dense_copy(model: Model, linear: Linear) -> Fault | None:
    name = f"{linear.name}.weight"
    dense = model.tensors.get(name)
    if dense is None:
        return None
    message = "The module is stored both packed and dense."
    return Fault(DUPLICATE_TENSOR, message, dense.file, name, fatal=True, cause="packed and dense")


def _misshapen_bias(model: Model, linear: Linear) -> Fault | None:
    name = f"{linear.name}.bias"
    bias = model.tensors.get(name)
    outputs = linear.spec.outputs
    if bias is None or bias.shape == (outputs,):
        return None
    message = f"The bias has the shape {list(bias.shape)}, but the module has {outputs} outputs."
    data = {"shape": bias.shape, "outputs": outputs}
    return Fault(PACKING_MISMATCH, message, bias.file, name, fatal=True, cause="bias shape", data=data)


CHECKS = (check_prefixes, check_names)
