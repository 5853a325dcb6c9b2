"""Each listed family's blueprint against transformers' own model, built on the meta device."""

import pytest
from family_cases.tiny import every_case

from gptqkit.formats.architectures.registry import FAMILIES
from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.architectures.unlisted import meta_blueprints
from gptqkit.formats.config import ModelConfig

CASES = every_case()


def shapes_of(blueprint):
    """The shape of every tensor that a checkpoint must have."""
    shapes = dict(blueprint.tensors)
    for name, projection in blueprint.projections.items():
        shapes[f"{name}.weight"] = (projection.outputs, projection.inputs)
        if projection.bias:
            shapes[f"{name}.bias"] = (projection.outputs,)
    return shapes


def outline(blueprint):
    return shapes_of(blueprint), blueprint.embedding, blueprint.head, blueprint.tied


@pytest.mark.parametrize("names", ["saved", "held"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_blueprint_is_that_of_transformers(case, names):
    config = ModelConfig(case.config)
    saved, held = meta_blueprints(config)
    theirs = saved if names == "saved" else held
    stored = {name.removesuffix(".weight") for name in shapes_of(theirs)}
    ours = build_blueprint(config, stored)
    # Their blueprint calls for no buffer. Ours calls for those that come from training.
    ours.tensors = {name: shape for name, shape in ours.tensors.items() if name not in theirs.optional}
    assert outline(ours) == outline(theirs)


def test_every_listed_family_that_transformers_has_is_compared():
    configs = [ModelConfig(case.config) for case in CASES]
    compared = {config.family.model_type for config in configs}
    compared |= {config.decoder_family.model_type for config in configs}
    listed = {name for name, family in FAMILIES.items() if family.build and not family.remote_code}
    assert listed - compared == set()
