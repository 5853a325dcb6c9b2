"""Spell the config and the tokenizer's settings so that an engine can read them. Neither changes its meaning."""

import json
from dataclasses import replace

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.sources.folder import HeldFile
from gptqkit.formats.tokenizer.stored import TOKENIZER_CONFIG
from gptqkit.validators.engines.config_types import cured_settings
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.tokenizer_class import cured_tokenizer_settings


def retype_settings(draft: Draft, profile: Profile) -> Draft:
    """Give the right JSON type to each value of the config on which the engine would fail."""
    config = draft.model.config
    cured = cured_settings(draft.model, profile.transformers_versions, own_config=profile.has_own_config)
    for key, value in cured.items():
        config = config.with_setting(key, value)
    detail = "values of the config written in their JSON types"
    return draft.with_config(config).noting(RewriteKind.RELABEL, detail, len(cured))


def relabel_tokenizer(draft: Draft, profile: Profile) -> Draft:
    """Write the tokenizer's settings as transformers 4 reads them, if the engine would fail on them as they are."""
    settings = cured_tokenizer_settings(draft.model, profile.transformers_versions)
    if settings is None:
        return draft
    file = HeldFile(TOKENIZER_CONFIG, f"{json.dumps(settings, indent=2)}\n".encode())
    folder = replace(draft.model.folder, files=draft.model.folder.files | {file.name: file})
    relabelled = replace(draft, model=replace(draft.model, folder=folder))
    return relabelled.noting(RewriteKind.RELABEL, f"{TOKENIZER_CONFIG} written as transformers 4 reads it")
