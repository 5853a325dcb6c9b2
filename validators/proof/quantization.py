"""Compare the quantization keys whose effect the tensors do not show."""

from collections.abc import Iterable, Iterator

from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.carried_keys import is_in_deciding_rules, keys_by_module
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_unknown import UnknownKey
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.validators.rules.quantization_keys import QUANTIZATION_KEY_LOST, key_fault, stated_method, unknown_keys_of

# These leave each module packed or not, under its name, with its weights in their places. A key may depend on any of
# that: GPTQModel's `rotation` mixes a packed down projection's inputs, and an adapter adds to a module's outputs.
_SAFE_UNDER_ANY_KEY = {
    RewriteKind.CAST,
    RewriteKind.DROP_INERT,
    RewriteKind.LEGACY_ROPE,
    RewriteKind.MIRROR,
    RewriteKind.RELABEL,
    RewriteKind.SPLIT_GROUPS,
    RewriteKind.WIDEN,
}


def compare_quantization(left: Model, right: Model) -> list[Fault]:
    """One fault for each unknown key that does not say the same of both models."""
    faults: dict[str, Fault] = {}
    for model, other, side in ((left, right, "first"), (right, left, "second")):
        for key in _unmatched_keys(model, other):
            message = (
                f"The {side} checkpoint has the quantization key {key}, and the other does not have it with that"
                " value, for the same modules and under the same `quant_method`."
            )
            faults.setdefault(key.name, key_fault(QUANTIZATION_KEY_LOST, key, message, "differs"))
    return list(faults.values())


def check_rewrites_under_keys(keys: Iterable[UnknownKey], rewrites: Iterable[RewriteKind]) -> Iterator[Fault]:
    """Two sides that state a key alike may still differ, if the proof has found one to be a rewrite of the other."""
    unsafe = unsafe_under_keys(rewrites)
    if not unsafe:
        return
    for key in keys:
        message = f"The quantization key {key} may not hold across the rewrites between the two: {', '.join(unsafe)}."
        yield key_fault(QUANTIZATION_KEY_LOST, key, message, "rewritten under it")


def unsafe_under_keys(rewrites: Iterable[RewriteKind]) -> list[str]:
    """The names of those rewrites after which an unknown key may no longer mean what it did."""
    return sorted({kind.value for kind in rewrites if kind not in _SAFE_UNDER_ANY_KEY})


def _unmatched_keys(model: Model, other: Model) -> Iterator[UnknownKey]:
    """The model's unknown keys that the other lacks."""
    keys = unknown_keys_of(model)
    other_keys = unknown_keys_of(other)
    if not keys or not other_keys or stated_method(model) != stated_method(other):
        yield from keys
        return
    stated_by_other = {(key.path, key.value_text) for key in other_keys}
    # Different patterns may choose the same modules, so the keys of `dynamic` rules are compared by module.
    differing = _names_that_differ_by_module(model, other)
    for key in keys:
        if is_in_deciding_rules(key, model.quantization):
            if key.path[-1] in differing:
                yield key
        elif (key.path, key.value_text) not in stated_by_other:
            yield key


def _names_that_differ_by_module(model: Model, other: Model) -> set[str]:
    """The keys that `dynamic` gives to one of the model's modules, and not alike to the same module of the other."""
    by_other_module = keys_by_module(other)
    names = set()
    for module, keys in keys_by_module(model).items():
        other_keys = by_other_module.get(module, {})
        for name, value in keys.items():
            if name not in other_keys or other_keys[name] != value:
                names.add(name)
    return names
