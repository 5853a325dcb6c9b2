"""Give an adapter's modules the names that a conversion gave the model's."""

import re
from collections.abc import Mapping

from gptqkit.formats.adapters.reader import Adapter, Part
from gptqkit.formats.adapters.sites import Sites
from gptqkit.formats.containers.json_file import Json

# These choose modules by their old names. A full list of the new ones takes their place.
_NARROWING_KEYS = ("exclude_modules", "layers_to_transform", "layers_pattern")


def new_names(adapter: Adapter, before: Sites, after: Sites) -> dict[str, str]:
    """The new name of each module that the output knows under no other."""
    names = {}
    for module in adapter.modules:
        site = before.find(module)
        if site and (after.find(module) is None or (before.stores(module) and not after.stores(module))):
            names[module] = site.name
    return {old: new for old, new in names.items() if new != old}


def renamed_settings(adapter: Adapter, names: Mapping[str, str]) -> Json:
    """The adapter's config, choosing the same modules with the same ranks and alphas under their new names."""
    settings = adapter.settings
    if not names:
        return settings.stated
    targets = {names.get(module, module): module for module, parts in adapter.modules.items() if Part.A in parts}
    stated = {key: None if key in _NARROWING_KEYS else value for key, value in settings.stated.items()}
    stated["target_modules"] = sorted(targets)
    for key, setting in (("rank_pattern", settings.rank), ("alpha_pattern", settings.alpha)):
        values = {re.escape(new): setting.of(old) for new, old in targets.items()}
        stated[key] = {pattern: value for pattern, value in values.items() if value != setting.usual}
    if stated.get("modules_to_save"):
        saved = [module for module, parts in adapter.modules.items() if Part.WEIGHT in parts and Part.A not in parts]
        stated["modules_to_save"] = [names.get(module, module) for module in saved]
    return stated
