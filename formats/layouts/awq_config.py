"""Write AWQ's list of dense modules. Loaders match its entries as parts of their own names for the modules."""

from gptqkit.formats.architectures import roles
from gptqkit.formats.layouts.dense_modules import dense_expert_blocks, dense_linears, dense_routers
from gptqkit.formats.layouts.name_patterns import Spellings, mixer_endings
from gptqkit.formats.model import Model


def modules_to_not_convert(model: Model) -> list[str]:
    """Every dense linear module, under each name that a loader may have for it. Empty if no loader needs a list."""
    stored = _dense_layers(model)
    if not stored:
        # Without a list, vLLM takes the holder of any bare parameter for dense, with all the modules in it.
        return ["lm_head"] if _has_parameters_beside_packed_modules(model) else []
    entries = stored + _fused_layers(model, stored) + mixer_endings(model, stored)
    spellings = Spellings(model)
    if spellings.vary:
        packed = "\n".join(model.linears)
        entries += [core for core in map(spellings.core, entries) if core not in packed]
    return list(dict.fromkeys(entries))


def _dense_layers(model: Model) -> list[str]:
    """The dense linear modules. A block of experts stands for them if all are dense."""
    packed_blocks = {expert.block for expert in map(roles.expert_of, model.linears) if expert}
    layers = []
    for module in dense_linears(model):
        expert = roles.expert_of(module)
        layers.append(expert.block if expert and expert.block not in packed_blocks else module)
    # "mlp.gate" is the start of "mlp.gate_proj".
    routers = [router for router in dense_routers(model) if f"{router}_proj" not in model.linears]
    return list(dict.fromkeys(layers + dense_expert_blocks(model) + routers))


def _fused_layers(model: Model, dense: list[str]) -> list[str]:
    """The fused layers whose parts are all dense. Older releases of vLLM know them by these names alone."""
    partly_packed = {roles.served_name(name) for name in model.linears}
    layers = roles.group_by_served_name(dense)
    return [served for served, members in layers.items() if len(members) > 1 and served not in partly_packed]


def _has_parameters_beside_packed_modules(model: Model) -> bool:
    """Whether a module such as `linear_attn` has both packed projections and a tensor of its own."""
    holders = {name.rpartition(".")[0] for name in model.tensors if not name.endswith((".weight", ".bias"))}
    prefixes = tuple(f"{holder}." for holder in holders)
    return any(name.startswith(prefixes) for name in model.linears)
