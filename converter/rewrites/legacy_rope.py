"""Engines from before transformers 5 ignore `rope_parameters`, and fall back to theta 10000 without a word."""

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.rewrite_kinds import RewriteKind


def add_legacy_rope(draft: Draft) -> Draft:
    """Repeat the rotary settings under the keys that those engines read."""
    config = draft.model.config.with_legacy_rope()
    if config is draft.model.config:
        return draft
    detail = "rope_theta and rope_scaling written beside rope_parameters"
    return draft.with_config(config).noting(RewriteKind.LEGACY_ROPE, detail)
