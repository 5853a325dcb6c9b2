"""Write a GPTQ config from the tensors, so that it cannot disagree with them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

from gptqkit import __version__
from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.model import Model

_PROVENANCE = ("damp_percent", "true_sequential")


def dense_modules(model: Model) -> list[str]:
    """Unpacked modules that an engine would otherwise expect packed."""
    matrices = (name for name, tensor in model.tensors.items() if len(tensor.shape) == 2 and name.endswith(".weight"))
    modules = (name.removesuffix(".weight") for name in matrices)
    return [module for module in modules if "*" in roles.wildcard(module) and not roles.is_router(module)]


def gptq_config(model: Model, checkpoint_format: str) -> Json:
    specs = {name: linear.spec for name, linear in model.linears.items()}
    # Some engines give experts the top-level settings whatever the rules say.
    deciding = [spec for name, spec in specs.items() if roles.expert_of(name)] or specs.values()
    bits, group_size = Counter((spec.bits, spec.group_size) for spec in deciding).most_common(1)[0][0]
    # `sym: false` is true of a symmetric layer too, so one flag serves all.
    symmetric = all(spec.symmetric for spec in specs.values())
    label: Json = {
        "quant_method": "gptq",
        "checkpoint_format": checkpoint_format,
        "format": checkpoint_format,
        "bits": bits,
        "group_size": group_size,
        "sym": symmetric,
        "desc_act": any(spec.act_order for spec in specs.values()),
        "lm_head": any(map(roles.is_head, specs)),
    }
    exceptions = defaultdict(list)
    for name, spec in specs.items():
        if (spec.bits, spec.group_size) != (bits, group_size):
            exceptions[spec.bits, spec.group_size].append(name)
    dense = dense_modules(model)
    everything = [*specs, *dense]
    dynamic: Json = {f"-:{pattern}": {} for pattern in name_patterns(dense, everything)}
    for (own_bits, own_size), names in exceptions.items():
        dynamic |= {
            f"+:{pattern}": {"bits": own_bits, "group_size": own_size} for pattern in name_patterns(names, everything)
        }
    if dynamic:
        label["dynamic"] = dynamic
    kinds = {roles.wildcard(name) for name in specs if not roles.is_head(name)}
    if dense and kinds.isdisjoint(map(roles.wildcard, dense)) and all(kind.count("*") == 1 for kind in kinds):
        # transformers knows no `dynamic`, but takes this list, which can only name a module in every layer at once.
        in_block = sorted({kind.partition("*.")[2] for kind in kinds})
        if in_block and not any(fragment in name for name in dense for fragment in in_block):
            label["modules_in_block_to_quantize"] = [in_block]
    label |= {key: model.quantization.settings[key] for key in _PROVENANCE if key in model.quantization.settings}
    return label | {"meta": provenance(model)}


def provenance(model: Model) -> Json:
    """Who quantized it stays on record: GPTQModel will not load asymmetric v1 files without its own mark."""
    name, version = model.quantization.producer
    quantizer = as_object(model.quantization.settings.get("meta")).get("quantizer") or (
        [f"{name}:{version}"] if name else None
    )
    return ({"quantizer": quantizer} if quantizer else {}) | {"packer": f"gptqkit:{__version__}"}


def name_patterns(modules: Collection[str], everything: Collection[str]) -> list[str]:
    """Anchored patterns for these modules and no others, under their own names and those that engines fuse them to."""
    chosen = set(modules)
    if not chosen:
        return []
    names = set(chosen)
    others = set(everything) - chosen
    for served, members in roles.group_by_served_name(everything).items():
        if chosen.issuperset(members):
            names.add(served)
        else:
            others.add(served)
    # Numbers become \d+ where that takes in nothing else, the last number first, or else a list.
    taken = {roles.wildcard(name) for name in others}
    stems = {_around_last_number(name)[::2] for name in others}
    numbers: dict[tuple[str, str], list[str]] = defaultdict(list)
    patterns = set()
    for name in names:
        before, number, after = _around_last_number(name)
        if roles.wildcard(name) not in taken:
            patterns.add(re.escape(roles.wildcard(name)).replace(r"\*", r"\d+") + "$")
        else:
            numbers[before, after].append(number)
    for (before, after), found in numbers.items():
        middle = f"(?:{'|'.join(sorted(found, key=lambda text: (len(text), text)))})" if len(found) > 1 else found[0]
        patterns.add(re.escape(before) + (middle if (before, after) in stems else r"\d+") + re.escape(after) + "$")
    return sorted(patterns)


def _around_last_number(name: str) -> tuple[str, str, str]:
    match = re.fullmatch(r"(.*\.)(\d+)(\..*)", name)
    return (match[1], match[2], match[3]) if match else (name, "", "")
