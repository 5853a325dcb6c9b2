"""What each release of the compressed-tensors library refuses in a config. Engines hand it the `config_groups`."""

from collections.abc import Iterator
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from gptqkit.formats.containers.json_file import Json, as_int, as_object
from gptqkit.formats.rule import Rule
from gptqkit.validators.engines.objections import Objection, refused
from gptqkit.validators.engines.rules import ACT_ORDER_UNSUPPORTED, ENGINE_CANNOT_LOAD
from gptqkit.validators.engines.version_ranges import in_releases

_SOURCE = "quant_args.py"
_KEYS = (
    *("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "dynamic", "actorder"),
    *("observer", "observer_kwargs"),
)
_KEYS_FROM_0_13 = ("scale_dtype", "zp_dtype")
_SHUFFLED = ("group", "dynamic", "true")  # the values of `actorder` that come with a g_idx
_ALIASES = ("dynamic", "static")
_UNORDERED = ("none", "false")


class _Refusal(NamedTuple):
    """Something in a group's `weights`, with the releases that refuse it."""

    releases: str
    what: str
    rule: Rule = ENGINE_CANNOT_LOAD


def check_config_groups(settings: Json, versions: SpecifierSet | None) -> Iterator[Objection]:
    """Refuse what these releases cannot parse. `settings` is the `quantization_config` as it is written."""
    refusals: list[_Refusal] = []
    for group in as_object(settings.get("config_groups")).values():
        weights = as_object(as_object(group).get("weights"))
        refusals += [*_refused_keys(weights), *_refused_orders(weights)]
    for refusal in dict.fromkeys(refusals):
        reason = f"compressed-tensors{refusal.releases} refuses {refusal.what} in the config"
        yield from in_releases(refused(refusal.rule, reason, _SOURCE), SpecifierSet(refusal.releases), versions)


def _refused_keys(weights: Json) -> Iterator[_Refusal]:
    """Until 0.11, a key that it did not know was passed over."""
    for key in weights:
        if key in _KEYS_FROM_0_13:
            yield _Refusal(">=0.11,<0.13", f"the key `{key}`")
        elif key not in _KEYS:
            yield _Refusal(">=0.11", f"the key `{key}`")
    if weights.get("observer", "") is None:
        yield _Refusal("<0.8", "a null `observer`")


def _refused_orders(weights: Json) -> Iterator[_Refusal]:
    order = str(weights.get("actorder")).lower()
    if order in _UNORDERED:
        return
    setting = f"`actorder: {order}`"
    if order in _SHUFFLED:
        yield _Refusal(">=0.19", setting, ACT_ORDER_UNSUPPORTED)
    if order in _ALIASES:
        yield _Refusal("<0.9", setting)
    if (as_int(weights.get("group_size")) or 0) <= 0:
        yield _Refusal("<0.19" if order in _SHUFFLED else "<0.16", f"{setting} without groups")
