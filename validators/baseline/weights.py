"""What changed in the weights' scheme, parts and size. Their values are not compared."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Presence
from gptqkit.formats.dtypes import name_of
from gptqkit.formats.layer import ONE_GROUP
from gptqkit.formats.model import Linear, Model
from gptqkit.validators.baseline.records import Change, loss_if
from gptqkit.validators.baseline.release import Release
from gptqkit.validators.reports.words import count, size

_BITS = "bits"
_DENSE = "none (not quantized)"
# Resharding alone moves the size by the files' headers.
_NOTABLE_SHARE = 0.01
_STACK_AXES = 3  # all of a layer's experts in one tensor, whose name need not end in `.weight`


def changed_scheme(old: Release, new: Release) -> Iterator[Change]:
    """The layout, the producer, and each setting of the modules that both releases have."""
    before = old.model
    after = new.model
    for subject, was, now in (
        ("layout", before.layout.name, after.layout.name),
        ("producer", str(before.quantization.producer), str(after.quantization.producer)),
    ):
        if was != now:
            yield Change("scheme", "neutral", subject, f"The {subject} was {was} and is now {now}.", None, was, now)

    changed: dict[tuple[str, Any, Any], list[str]] = defaultdict(list)
    for module in dict.fromkeys([*after.linears, *before.linears]):
        was_scheme = _scheme_of(module, before)
        now_scheme = _scheme_of(module, after)
        for subject, now in now_scheme.items():
            if was_scheme.get(subject, now) != now:
                changed[subject, was_scheme[subject], now].append(module)
    for (subject, was, now), modules in changed.items():
        is_lost = subject == _BITS and now != _DENSE and (was == _DENSE or now < was)
        message = f"The {subject} went from {was} to {now} in {_some_modules(modules)}."
        yield Change("scheme", loss_if(is_lost), subject, message, None, was, now)


def _scheme_of(module: str, model: Model) -> dict[str, Any]:
    """A module's settings, or those of the fused layer that holds it. Empty if the model has neither."""
    stored = model.module(module) or model.module(roles.fused_name(module))
    if stored is None:
        return {}
    if not isinstance(stored, Linear):
        return {_BITS: _DENSE}
    spec = stored.spec
    return {
        _BITS: spec.bits,
        "group size": "one group a channel" if spec.group_size == ONE_GROUP else spec.group_size,
        "zero points": "symmetric" if spec.symmetric else "asymmetric",
        "act-order": "on" if spec.act_order else "off",
        "scales' type": name_of(spec.scale_dtype),
    }


def changed_weights(old: Release, new: Release) -> Iterator[Change]:
    """The parts and modules that came or went, and the size."""
    before = _stored_parts(old)
    after = _stored_parts(new)
    gone = _modules(old.model) - _modules(new.model)
    added = _modules(new.model) - _modules(old.model)
    for title, roots in before.items():
        # The new release's family may not name the part, and still store it.
        if title not in after and (inside := _under(roots, gone)):
            gone -= inside
            yield Change("weights", "loss", title, f"The weights no longer hold the {title}.")
    for title, roots in after.items():
        if title not in before and (inside := _under(roots, added)):
            added -= inside
            yield Change("weights", "neutral", title, f"The weights now hold the {title}.")

    if new.model.config.ties_embeddings:
        gone = {module for module in gone if not roles.is_head(module)}
    if gone:
        # Where others came, these were renamed, fused or stacked. A head that came was only untied.
        is_lost = all(map(roles.is_head, added))
        message = f"The weights no longer hold {_some_modules(gone)}."
        yield Change("weights", loss_if(is_lost), "modules gone", message, old=len(gone))
    if added:
        yield Change(
            "weights", "neutral", "modules added", f"The weights now hold {_some_modules(added)}.", new=len(added)
        )
    yield from _changed_size(old.model, new.model)


def _stored_parts(release: Release) -> dict[str, tuple[str, ...]]:
    """The towers, projectors and draft layers that are there, each with the names that it lies under."""
    blueprint = release.audit.standard.blueprint if release.audit else None
    parts: dict[str, tuple[str, ...]] = {}
    for part in blueprint.parts if blueprint else ():
        if part.presence is not Presence.ABSENT:
            parts[part.title] = parts.get(part.title, ()) + part.roots
    return parts


def _modules(model: Model) -> set[str]:
    """Every module that has a weight. Biases of zeros and buffers come and go with the producer."""
    dense = {name.removesuffix(".weight") for name in model.tensors if name.endswith(".weight")}
    stacks = {
        name.removesuffix(".weight") for name, tensor in model.tensors.items() if len(tensor.shape) == _STACK_AXES
    }
    return dense | stacks | model.linears.keys()


def _under(roots: tuple[str, ...], modules: set[str]) -> set[str]:
    prefixes = tuple(f"{root}." for root in roots)
    return {module for module in modules if f"{module}.".startswith(prefixes)}


def _some_modules(modules: Collection[str]) -> str:
    """As in "14 modules, such as model.layers.*.mlp.up_proj"."""
    if len(modules) == 1:
        return next(iter(modules))
    ((commonest, _),) = Counter(map(roles.wildcard, sorted(modules))).most_common(1)
    return f"{count(len(modules), 'module')}, such as {commonest}"


def _changed_size(before: Model, after: Model) -> Iterator[Change]:
    was = before.weight_bytes
    now = after.weight_bytes
    if was and abs(now - was) >= _NOTABLE_SHARE * was:
        message = f"The size of the weights went from {size(was)} to {size(now)} ({now / was - 1:+.0%})."
        yield Change("weights", "neutral", "size", message, None, was, now)
    was_files = len(before.weight_files)
    now_files = len(after.weight_files)
    if was_files != now_files:
        message = f"The weights were in {count(was_files, 'file')} and are now in {now_files:,}."
        yield Change("weights", "neutral", "shards", message, None, was_files, now_files)
