"""Put on record what writing any output changes, so that a user sees why it loads where the source did not."""

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.config import CONFIG
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.model import Model
from gptqkit.formats.parts_beside import is_part_beside
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES
from gptqkit.validators.rules.files import has_standard_names


def relabel(draft: Draft, source: Model, layout: Layout) -> Draft:
    """Note how `layout` stores the source differently. No weight changes: the layout does this as it writes."""
    changes = _changes_to_modules(source, layout) | _changes_to_files(source)
    for detail, count in changes.items():
        draft = draft.noting(RewriteKind.RELABEL, detail, count)
    return draft


def _changes_to_modules(source: Model, layout: Layout) -> dict[str, int]:
    """Each change in how packed modules are stored or described, with its count."""
    specs = [linear.spec for linear in source.linears.values()]
    changes = {}
    old_format = source.layout.zero_format
    new_format = layout.zero_format
    if old_format and new_format and old_format != new_format:
        changes[f"zero points from {old_format} to {new_format}"] = len(specs)
    if source.quantization.base.desc_act and specs and not any(spec.act_order for spec in specs):
        changes["`desc_act` cleared, since the rows are in order"] = 1
    if narrow := [spec for spec in specs if spec.word_bits != 32]:
        changes["narrow words joined into int32"] = len(narrow)
    return changes


def _changes_to_files(source: Model) -> dict[str, int]:
    """Each change in which files hold the settings and the weights, with its count."""
    changes = {}
    if source.quantization.copies and CONFIG not in source.quantization.copies:
        changes[f"the quantization settings written into {CONFIG}"] = 1
    if any(name.endswith(PICKLE_SUFFIXES) for name in source.weight_files):
        changes["pickles written as safetensors"] = len(source.weight_files)
    elif not source.layout.is_workspace and not has_standard_names(source):
        changes["weights files given the usual names"] = len(source.weight_files)
    changes["files beside the index brought into the shards"] = sum(map(is_part_beside, source.faults))
    return changes
