"""Draft layers in the blueprint, against checkpoints that have them."""

import gzip
import json

import pytest
from support import load, read_json

from gptqkit.formats.architectures.blueprint import Presence
from gptqkit.formats.architectures.drafts import TITLE
from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.config import ModelConfig

GLM = "families/rounded-glm4_moe-mtp"
QWEN = "families/gptqmodel-qwen3_5-mtp"
PUBLISHED = "published/Qwen3.5-35B-A3B-GPTQ-Int4"
ROOTS = {GLM: "model.layers.2", QWEN: "mtp", PUBLISHED: "mtp"}
PACKED_PARTS = ("qweight", "qzeros", "scales", "g_idx")


def stored_shapes(folder):
    if (folder / "tensors.json.gz").exists():
        files = json.loads(gzip.decompress((folder / "tensors.json.gz").read_bytes()))
        return {name: tuple(entry[1]) for tensors in files.values() for name, entry in tensors.items()}
    return {name: values.shape for name, values in load(folder).items()}


def blueprint_for(config, tensors):
    stored = set()
    for name in tensors:
        module, _, part = name.rpartition(".")
        stored.add(module if part in ("weight", *PACKED_PARTS) else name)
    return build_blueprint(ModelConfig(config), stored)


def called_for(blueprint):
    shapes = dict(blueprint.tensors)
    for name, projection in blueprint.projections.items():
        shapes[f"{name}.weight"] = (projection.outputs, projection.inputs)
        if projection.bias:
            shapes[f"{name}.bias"] = (projection.outputs,)
    return shapes


def under(root, shapes):
    return {name: shape for name, shape in shapes.items() if name.startswith(f"{root}.")}


def without(shapes, *prefixes):
    return {name: shape for name, shape in shapes.items() if not name.startswith(prefixes)}


def presences(blueprint):
    return [part.presence for part in blueprint.parts if part.title == TITLE]


def undeclared(config):
    for level in (config, config.get("text_config", {})):
        level.pop("num_nextn_predict_layers", None)
        level.pop("mtp_num_hidden_layers", None)
    return config


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("name", ROOTS)
def test_drafts_are_called_for_as_stored(shared, name, declared):
    config = read_json(shared / name / "config.json")
    shapes = stored_shapes(shared / name)
    blueprint = blueprint_for(config if declared else undeclared(config), shapes)
    assert presences(blueprint) == [Presence.STORED]
    assert under(ROOTS[name], called_for(blueprint)) == under(ROOTS[name], shapes)
    assert any(mlp.down.startswith(ROOTS[name]) for mlp in blueprint.mlps)


@pytest.mark.parametrize("name", [GLM, QWEN])
def test_absent_drafts_are_recorded_only_if_declared(shared, name):
    config = read_json(shared / name / "config.json")
    shapes = without(stored_shapes(shared / name), ROOTS[name])
    blueprint = blueprint_for(config, shapes)
    assert presences(blueprint) == [Presence.ABSENT]
    assert not under(ROOTS[name], called_for(blueprint))
    assert presences(blueprint_for(undeclared(config), shapes)) == []


@pytest.mark.parametrize(("name", "lost"), [(GLM, "model.layers.2.eh_proj"), (QWEN, "mtp.fc"), (QWEN, "mtp.layers")])
def test_the_rest_of_a_draft_calls_for_what_it_lost(shared, name, lost):
    shapes = stored_shapes(shared / name)
    blueprint = blueprint_for(read_json(shared / name / "config.json"), without(shapes, lost))
    assert under(lost, called_for(blueprint)) == under(lost, shapes) != {}


def test_a_draft_may_borrow_the_embedding_and_the_head(shared):
    shapes = without(stored_shapes(shared / GLM), "model.layers.2.embed_tokens", "model.layers.2.shared_head.head")
    blueprint = blueprint_for(read_json(shared / GLM / "config.json"), shapes)
    assert under(ROOTS[GLM], called_for(blueprint)) == under(ROOTS[GLM], shapes)


def test_a_surplus_decoder_layer_is_not_taken_for_a_draft(shared):
    config = undeclared(read_json(shared / GLM / "config.json")) | {"num_hidden_layers": 1}
    blueprint = blueprint_for(config, without(stored_shapes(shared / GLM), ROOTS[GLM]))
    assert not under("model.layers.1", called_for(blueprint))
