"""Check a LoRA adapter: is it sound in itself, and does it fit a model as that model now is?"""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gptqkit.formats.adapters import history
from gptqkit.formats.adapters.files import ADAPTER_CONFIG, CARRIED_FOLDER
from gptqkit.formats.adapters.history import Step
from gptqkit.formats.adapters.reader import Adapter, Entry, Part
from gptqkit.formats.adapters.rules import ADAPTER_INVALID
from gptqkit.formats.adapters.sites import Site, Sites
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.dtypes import Shape, all_finite, is_float, name_of
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import RECEIPT
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.rule import InEngines, Rule, Topic
from gptqkit.validators.rules.skipped import Skip

ADAPTER_MISMATCH = Rule(
    "adapter-mismatch",
    "error",
    Topic.ADAPTERS,
    explanation="The adapter acts on a module that the model lacks, or that has other sizes.",
    why=(
        "An adapter is made for one base model, and finds its modules by name. With other sizes, an engine stops when"
        " the adapter is first used. With other names, it may skip those tensors and answer as the base model does."
    ),
    example="The adapter was trained on the 8B model, whose q_proj has 4,096 inputs, and this is the 3B with 3,072.",
    fix="Use the adapter with a checkpoint of the model that it was trained on.",
    in_engines=InEngines.NO_EFFECT,
)
ADAPTER_STALE = Rule(
    "adapter-stale",
    "error",
    Topic.ADAPTERS,
    explanation="The model's hidden channels are not in the order, width or scale that the adapter was made for.",
    why=(
        "An adapter corrects each channel of a module by position. A conversion may reorder, pad or rescale the"
        " channels inside an MLP, and notes that in its receipt. An adapter that did not undergo the same then"
        " corrects the wrong channels. Unless its shapes have stopped fitting, an engine loads it without a word."
    ),
    example="`convert` folded away down_proj's act-order, and the adapter was trained on the checkpoint before that.",
    fix="Convert the adapter's own base model again, with --adapter or --keep-channels.",
    in_engines=InEngines.NO_EFFECT,
)
ADAPTER_UNCHECKED = Rule(
    "adapter-unchecked",
    "warning",
    Topic.ADAPTERS,
    explanation="The adapter has a method, a setting or a tensor whose fit gptqkit cannot judge.",
    why=(
        "gptqkit knows LoRA, with rsLoRA, DoRA and modules that are saved whole. PEFT has many more methods and"
        " settings. Each of those is named, so that a pass is never taken to cover it."
    ),
    example='`init_lora_weights` is "pissa", so the adapter needs a base model whose weights were changed to match.',
    fix="Compare the adapter's answers on this model with those on the model that it was trained on.",
    in_engines=InEngines.NO_EFFECT,
)
ADAPTER_UNCARRIED = Rule(
    "adapter-uncarried",
    "error",
    Topic.ADAPTERS,
    explanation="`convert --adapter` cannot make the adapter follow one of the conversion's rewrites exactly.",
    why=(
        "When a conversion changes an MLP's hidden channels, the adapter's tensors must change in the same way. For a"
        " tensor whose meaning is not known, that would be a guess, so nothing is written."
    ),
    example="The conversion folds down_proj's act-order, and the adapter is an IA3 adapter that scales its inputs.",
    fix="Add --keep-channels, so that the adapter fits as it is. Or merge it into its base model, and quantize that.",
    in_engines=InEngines.NO_EFFECT,
)
ADAPTER_DIFFERS = Rule(
    "adapter-differs",
    "error",
    Topic.ADAPTERS,
    explanation="A carried adapter does not do to the output what the original does to the source.",
    why=(
        "After carrying an adapter, gptqkit reads the written files back. It works out from the two models' weights"
        " how their channels correspond, and holds every tensor of the two adapters to that."
    ),
    example="lora_B of up_proj kept its rows in the old order, while the model's were sorted.",
    fix="Convert again with --adapter. If `convert` itself reports this, please report it as a bug in gptqkit.",
    in_engines=InEngines.NO_EFFECT,
)

_OLDER_RECEIPT = Skip(
    ("what earlier conversions did to the adapter's channels",),
    f"an older gptqkit wrote {RECEIPT}, which records only the last conversion",
    "None needed, unless that conversion's source was itself an output of gptqkit. Then check the adapter against it.",
)
_VALUES = Skip(("the adapter's values",), "only headers were read", "Run without --headers-only to check the values.")
_LORA_PARTS = (Part.A, Part.B, Part.B_BIAS, Part.MAGNITUDE)


# The adapter by itself


def own_faults(adapter: Adapter, headers_only: bool) -> Iterator[Fault]:
    """What is wrong with the adapter, or not understood, whatever the model."""
    yield from _not_understood(adapter)
    for module, parts in adapter.modules.items():
        yield from _check_parts(adapter, module, parts)
    if headers_only:
        yield _VALUES.as_fault()
        return
    for entry in adapter.entries:
        if is_float(entry.tensor.dtype) and not all(map(all_finite, entry.tensor.blocks())):
            yield _invalid(entry, "The adapter's tensor holds a NaN or an infinity.", "not finite")


def _not_understood(adapter: Adapter) -> Iterator[Fault]:
    settings = adapter.settings
    if settings.kind != "LORA":
        message = f"{adapter.folder.title} is a {settings.kind} adapter, and gptqkit knows the tensors of LoRA only."
        yield Fault(ADAPTER_UNCHECKED, message, cause="method", data={"peft_type": settings.kind})
        return
    if keys := settings.unknown_keys:
        listed = ", ".join(f"`{key}`" for key in keys)
        message = f"The adapter's {ADAPTER_CONFIG} sets {listed}, whose effect gptqkit does not follow."
        yield Fault(ADAPTER_UNCHECKED, message, cause="settings", data={"keys": keys})
    for entry in adapter.entries:
        if entry.part is Part.UNKNOWN:
            message = "gptqkit does not know what this tensor of the adapter does."
            yield Fault(ADAPTER_UNCHECKED, message, tensor=entry.name, cause="tensor")


def _check_parts(adapter: Adapter, module: str, parts: dict[Part, Entry]) -> Iterator[Fault]:
    """Whether one module's tensors are floats, all there, and of the config's rank."""
    for entry in parts.values():
        if entry.part is not Part.UNKNOWN and not is_float(entry.tensor.dtype):
            yield _invalid(entry, f"The adapter's tensor is {name_of(entry.tensor.dtype)}, and no float.", "dtype")
    lora = [parts[part] for part in _LORA_PARTS if part in parts]
    if not lora:
        return
    uses_dora = bool(adapter.settings.stated.get("use_dora"))
    if uses_dora != (Part.MAGNITUDE in parts):
        message = f"The adapter's `use_dora` is {str(uses_dora).lower()}, but {module} has "
        yield _invalid(lora[-1], message + ("no magnitudes." if uses_dora else "magnitudes."), "magnitudes")
    if Part.A not in parts or Part.B not in parts:
        missing = "lora_B" if Part.A in parts else "lora_A"
        yield _invalid(lora[0], f"The adapter has no {missing} for {module}.", "half missing")
        return
    a_shape = parts[Part.A].tensor.shape
    b_shape = parts[Part.B].tensor.shape
    rank = adapter.settings.rank.of(module)
    if min(len(a_shape), len(b_shape)) < 2 or a_shape[0] != b_shape[1]:
        message = f"The adapter's lora_A is {list(a_shape)} and its lora_B {list(b_shape)}, which do not multiply."
        yield _invalid(lora[0], message, "ranks differ")
    elif a_shape[0] != rank and not module.removesuffix(".base_layer").endswith(".experts"):
        yield _invalid(lora[0], f"The adapter's tensor has rank {a_shape[0]}, but its config says {rank}.", "rank")


def _invalid(entry: Entry, message: str, cause: str) -> Fault:
    return Fault(ADAPTER_INVALID, message, tensor=entry.name, cause=cause)


# The adapter on a model


def misfits(adapter: Adapter, model: Model, receipt: Json | None) -> Iterator[Fault]:
    """Where the adapter does not fit the model, by its modules or by what conversions did to their channels."""
    if not model.complete or model.unreadable:
        yield Skip(("the adapter's fit",), "part of the model is unreadable", "Mend the model first.").as_fault()
        return
    sites = Sites(model)
    wrong_shapes = list(wrong_modules(adapter, sites))
    steps = history.recorded_steps(receipt)
    in_mlps = [site for site in sites_of(adapter, sites) if site.mlps]
    # Padding changes only sizes, so an adapter whose sizes fit has no quarrel with it.
    minds_padding = any(fault.cause == "shape" for fault in wrong_shapes)
    of_model = _concerning(steps, in_mlps, minds_padding)
    of_adapter = _concerning(adapter.steps or (), in_mlps, minds_padding)
    if of_model != of_adapter:
        yield _stale(adapter, model, receipt or {}, of_model, of_adapter)
    elif in_mlps and receipt and history.RECEIPT_KEY not in receipt:
        yield _OLDER_RECEIPT.as_fault()
    yield from wrong_shapes


def sites_of(adapter: Adapter, sites: Sites) -> Iterator[Site]:
    """The modules of the model that the adapter acts on."""
    for module, parts in adapter.modules.items():
        if site := sites.around(module) if Part.UNKNOWN in parts else sites.find(module):
            yield site


def wrong_modules(adapter: Adapter, sites: Sites) -> Iterator[Fault]:
    """A fault for each module that the model lacks, and for each tensor whose shape is not its module's."""
    for module, parts in adapter.modules.items():
        entries = [entry for entry in parts.values() if entry.part is not Part.UNKNOWN]
        site = sites.find(module)
        if entries and site is None:
            yield _absent(adapter, entries[0])
        elif site and site.experts:
            yield from _check_stacked(entries, site)
        elif site:
            yield from (_wrong_shape(entry, site) for entry in entries if not _fits(entry, site))


def _absent(adapter: Adapter, entry: Entry) -> Fault:
    is_top_level = "." not in entry.module and entry.part in (Part.WEIGHT, Part.BIAS)
    if is_top_level and adapter.settings.stated.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        message = f"The adapter brings a head of its own, {entry.module}, which the model does not have."
        return Fault(ADAPTER_UNCHECKED, message, tensor=entry.name, cause="own head")
    message = f"The adapter acts on {entry.module}, which the model does not have."
    return Fault(ADAPTER_MISMATCH, message, tensor=entry.name, cause="no such module", data={"module": entry.module})


def _fits(entry: Entry, site: Site) -> bool:
    shape = entry.tensor.shape
    if entry.part is Part.WEIGHT:
        return shape == site.shape
    if len(site.shape) < 2:  # a norm
        return entry.part is Part.BIAS and shape == site.shape
    if entry.part is Part.A:
        return shape[1:2] == (site.inputs,)
    if entry.part is Part.B:
        return shape[:1] == (site.outputs,)
    return _without_ones(shape) == _without_ones((site.outputs,))


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _check_stacked(entries: Sequence[Entry], site: Site) -> Iterator[Fault]:
    """PEFT gives all the experts of a block one pair of matrices for each stack, with the ranks side by side."""
    shapes = {entry.part: entry.tensor.shape for entry in entries}
    a_shape = shapes.get(Part.A, ())
    b_shape = shapes.get(Part.B, ())
    if len(a_shape) != 2 or len(b_shape) != 2:
        return  # `own_faults` reports that
    # Which of the two sizes PEFT takes for the inputs depends on its release, and on the family.
    sizes = sorted((a_shape[1], b_shape[0]))
    stacks = [sorted((site.outputs, copies * site.inputs)) for copies in (1, 2)]
    if sizes not in stacks or a_shape[0] % site.experts:
        message = (
            f"The adapter's matrices are {list(a_shape)} and {list(b_shape)}, but {site.name} has {site.experts}"
            f" experts, each {site.inputs:,} wide with {site.outputs:,} outputs."
        )
        yield Fault(ADAPTER_MISMATCH, message, tensor=entries[0].name, cause="shape")


def _wrong_shape(entry: Entry, site: Site) -> Fault:
    sizes = f"the shape {list(site.shape)}"
    if len(site.shape) == 2:
        sizes = f"{site.inputs:,} inputs and {site.outputs:,} outputs"
    message = f"The adapter's tensor is {list(entry.tensor.shape)}, but {site.name} has {sizes}."
    return Fault(ADAPTER_MISMATCH, message, tensor=entry.name, cause="shape", data={"module": site.name})


def _concerning(steps: Iterable[Step], sites: Sequence[Site], with_padding: bool) -> list[Step]:
    counted = [step for step in steps if with_padding or step.kind is not RewriteKind.PAD]
    return [step for step in counted if any(map(step.concerns, sites))]


def _stale(adapter: Adapter, model: Model, receipt: Json, of_model: list[Step], of_adapter: list[Step]) -> Fault:
    """The fault of an adapter whose history is not the model's."""
    title = adapter.folder.title
    moved = ", ".join(history.kinds_of(of_model))
    data = {"model": history.kinds_of(of_model), "adapter": history.kinds_of(of_adapter)}
    if adapter.steps is None and _names_as_base(adapter, model, receipt):
        message = (
            f"A conversion changed the model's hidden channels ({moved}). {title} names this model as its base,"
            " so it fits if it was trained after that conversion. Its files cannot show when it was."
        )
        return Fault(ADAPTER_UNCHECKED, message, RECEIPT, cause="trained when", data=data)

    if not of_adapter:
        message = f"A conversion changed the model's hidden channels ({moved}), and {title} was not carried through it."
        cause = "not carried"
    else:
        carried = ", ".join(history.kinds_of(of_adapter))
        state = f"were changed in another way ({moved})" if of_model else "are not recorded as changed"
        message = f"{title} was carried into another output ({carried}), and this model's hidden channels {state}."
        cause = "carried for another"
    return Fault(ADAPTER_STALE, message, fix=_way_to_fit(adapter, model, receipt), cause=cause, data=data)


def _names_as_base(adapter: Adapter, model: Model, receipt: Json) -> bool:
    """Whether the adapter's base is this very folder or repository, which did not take its source's place."""
    base = adapter.settings.base_model
    source = str(as_object(receipt.get("source")).get("name"))
    if not base or Path(base).name == Path(source).name:
        return False
    title = model.folder.title
    return base == title or (os.path.isdir(base) and os.path.isdir(title) and os.path.samefile(base, title))


def _way_to_fit(adapter: Adapter, model: Model, receipt: Json) -> str:
    if adapter.steps:
        fix = "Serve the adapter with the output that it was carried into, or start again from the original adapter."
    else:
        flag = f"--adapter {shlex.quote(adapter.folder.title)}"
        fix = f"Convert the checkpoint that the adapter was trained on again, and add `{flag}` or `--keep-channels`."
    if receipt.get("adapter") and f"{CARRIED_FOLDER}/{ADAPTER_CONFIG}" in model.folder.files:
        name = as_object(receipt["adapter"]).get("name")
        fix += f" This model's folder `{CARRIED_FOLDER}` holds {name!r}, which was carried and fits."
    return fix
