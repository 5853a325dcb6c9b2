"""Compare the modules that are packed with those that the config's lists and patterns say are."""

from collections.abc import Iterator, Mapping

from gptqkit.formats.architectures import roles
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.layouts.dense_modules import dense_modules
from gptqkit.formats.layouts.prepacked import entry_for
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.formats.rule import FIX_BY_RELABELLING, Cure, Rule, Topic
from gptqkit.validators.rules.structure.stacks import Domain, domain_of

MODULE_LIST_MISMATCH = Rule(
    "module-list-mismatch",
    "error",
    Topic.CONFIG,
    explanation="The config says that a quantized module is unquantized (dense), or the reverse.",
    why=(
        "Some modules of a quantized model are left as floats, and the config says which, in keys such as `dynamic`"
        " and `modules_in_block_to_quantize`. An engine builds each module as the config says. If it then looks for"
        " weight and the file has qweight, or the reverse, it stops with a KeyError or leaves the module unfilled."
    ),
    example="`dynamic` excludes every down_proj from quantization, but the files hold a qweight for each.",
    fix=FIX_BY_RELABELLING,
)
MODULE_UNLISTED = Rule(
    "module-unlisted",
    "warning",
    Topic.CONFIG,
    explanation="A kind of module is left unquantized (dense) in every layer, and the config does not say so.",
    why=(
        "Some loaders look at the tensors to see which modules are quantized. Others assume that every projection is,"
        " unless the config excludes it. Those look for a qweight that does not exist."
    ),
    example="Every down_proj was kept in float16 for accuracy, and the config has no exclusion for it.",
    fix=FIX_BY_RELABELLING,
    cured_by=Cure.ANY_CONVERSION,
)
DYNAMIC_RULES = Rule(
    "dynamic-rules",
    "warning",
    Topic.CONFIG,
    explanation=(
        "The patterns in `dynamic`, which give some modules settings of their own, mean one thing to GPTQModel and"
        " another to vLLM."
    ),
    why=(
        "GPTQModel matches the patterns against the stored names, and tries exclusions first. vLLM first joins"
        " modules, such as q_proj, k_proj and v_proj into qkv_proj, and matches the joined names in the file's order. A"
        " pattern that misses the joined name leaves that layer with the default settings, and the load fails on its"
        " shape."
    ),
    example=(
        r"A pattern that ends in `\.[qkv]_proj` gives attention 8 bits. It does not match qkv_proj, so vLLM expects 4"
        " bits there."
    ),
    fix=FIX_BY_RELABELLING,
    cured_by=Cure.ANY_CONVERSION,
)


def check_prepacked_entries(model: Model) -> Iterator[Fault]:
    """In a layout that is packed for one kernel, check that no dense module has an entry in the config."""
    quantization = model.quantization
    for module in dense_modules(model):
        if entry_for(quantization.settings, module):
            message = "The config says that this module is packed."
            yield Fault(MODULE_LIST_MISMATCH, message, quantization.file, module, cause="dense with an entry")


def check_packed_module(model: Model, linear: Linear, scheme: Scheme | None) -> Iterator[Fault]:
    """Check that the config does not call a packed module dense. `scheme` is None if a pattern excludes it."""
    quantization = model.quantization
    if scheme is not None:
        if quantization.listed(linear.name) is not False:
            return
        excluded_by = "module list"
        cause = "not in the module list"
    elif model.layout.method is QuantMethod.COMPRESSED_TENSORS:
        excluded_by = "`ignore` or `targets`"
        cause = "excluded by ignore or targets"
    elif quantization.dynamic_rule(linear.name, exclusions_first=True) is None:
        excluded_by = "`extra_config`"
        cause = "excluded by extra_config"
    else:
        excluded_by = "`dynamic`"
        cause = "excluded by dynamic"
    message = f"The module is packed, but by the {excluded_by} of {quantization.file} it is dense."
    yield linear.fault(MODULE_LIST_MISMATCH, message, config_only=True, cause=cause)


def check_dense_modules(model: Model) -> Iterator[Fault]:
    """Check that the config excludes each dense module that a loader would expect to be packed."""
    quantization = model.quantization
    dense = dense_modules(model)
    if not dense:
        return
    packed_wildcards = {roles.wildcard(name) for name in model.linears}
    packed_stacks = {_stack_of(wildcard) for wildcard in packed_wildcards}
    for module in dense:
        wildcard = roles.wildcard(module)
        stack = _stack_of(wildcard)
        # Vision towers and draft layers normally stay dense without a word.
        if stack not in packed_stacks or _is_in_draft_layer(model, module, stack):
            continue
        if _is_excluded(quantization, module):
            continue
        name = f"{module}.weight"
        file = model.tensors[name].file
        if wildcard in packed_wildcards:
            message = f"The module is dense, but by {quantization.file} it is packed like its neighbours."
            yield Fault(MODULE_LIST_MISMATCH, message, file, name, config_only=True, cause="dense among packed")
        elif roles.split_of(module) != "none":  # a known projection, and not a router or the like
            message = f"The module is dense, and {quantization.file} does not exclude it."
            yield Fault(MODULE_UNLISTED, message, file, name)


def _stack_of(wildcard: str) -> str:
    """The part of a name before its layer's number, such as `model.layers.`."""
    return wildcard.partition("*")[0]


def _is_in_draft_layer(model: Model, module: str, stack: str) -> bool:
    layers = model.config.text.layers
    if layers is None or domain_of(stack) is not Domain.TEXT:
        return False
    number = module.removeprefix(stack).partition(".")[0]
    return int(number) >= layers


def _is_excluded(quantization: QuantizationConfig, module: str) -> bool:
    return quantization.scheme(module) is None or quantization.listed(module) is False


def check_dynamic_rules(model: Model, schemes: Mapping[str, Scheme | None]) -> Iterator[Fault]:
    """Check that vLLM, which matches `dynamic` against fused names, finds the settings that the producer used."""
    quantization = model.quantization
    if not quantization.settings.get("dynamic"):
        return
    for served, members in roles.group_by_served_name(model.linears).items():
        first = members[0]
        if roles.stays_apart(model.config.text.model_type, served):
            continue
        in_vllm = _scheme_in_vllm(quantization, served)
        in_producer = schemes[first]
        if in_producer is not None and not _packed_alike(in_producer, in_vllm):
            message = f"vLLM matches `dynamic` against {served}, and so misses this module's settings."
            yield model.linears[first].fault(DYNAMIC_RULES, message, data={"served": served})


def _scheme_in_vllm(quantization: QuantizationConfig, served: str) -> Scheme | None:
    rule = quantization.dynamic_rule(served, exclusions_first=False)
    return quantization.base if rule is None else rule.scheme


def _packed_alike(scheme: Scheme, other: Scheme | None) -> bool:
    if other is None:
        return False
    return scheme.bits == other.bits and scheme.group_size == other.group_size and scheme.sym == other.sym
