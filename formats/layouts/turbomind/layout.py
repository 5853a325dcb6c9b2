"""The workspace as a layout: which models it takes, and what to say about them."""

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.json_file import Json, as_int, dump
from gptqkit.formats.dtypes import Shape
from gptqkit.formats.faults import Fault
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import Encoding, Layout
from gptqkit.formats.layouts.codec import Codec
from gptqkit.formats.layouts.gptq import GPTQ
from gptqkit.formats.layouts.reading import Contents, Signs, StoredCheckpoint
from gptqkit.formats.layouts.rules import LAYOUT_CAVEAT, LAYOUT_UNSUPPORTED
from gptqkit.formats.layouts.turbomind.codec import CODEC
from gptqkit.formats.layouts.turbomind.config_yaml import dump_config_yaml
from gptqkit.formats.layouts.turbomind.geometry import CONFIG_YAML, WEIGHTS, Geometry, architecture_obstacle
from gptqkit.formats.layouts.turbomind.reader import read_workspace
from gptqkit.formats.layouts.turbomind.writer import workspace_jobs
from gptqkit.formats.model import Model
from gptqkit.formats.sources.folder import Folder

_USE_A_CHECKPOINT = (
    "Current lmdeploy needs no workspace. `gptqkit validate SRC --for lmdeploy` says whether it serves the checkpoint,"
    " or which conversion it needs."
)


class TurboMind(Layout):
    """An lmdeploy 0.7.3 workspace, with the model's config.json at its root."""

    name = "turbomind"
    is_workspace = True
    dense_head = True

    def recognises_folder(self, folder: Folder) -> bool:
        # A user who names one weights file means that file.
        return CONFIG_YAML in folder.files and not folder.chosen

    def recognises(self, signs: Signs) -> bool:
        return False

    def read(self, stored: StoredCheckpoint) -> Contents:
        return read_workspace(self, stored)

    def codec(self, module: str, spec: Spec) -> Codec:
        return CODEC

    def model_refusals(self, model: Model, tp: int) -> list[Fault]:
        if family := architecture_obstacle(model.config):
            return [_refusal(family.text, family.cause, file=CONFIG)]
        geometry = Geometry.of(model.config, tp)
        faults = []
        for obstacle in geometry.obstacles():
            message = f"A workspace cannot hold this model: {obstacle.text}."
            faults.append(Fault(LAYOUT_UNSUPPORTED, message, CONFIG, fatal=True, cause=obstacle.cause))
        return faults + _unplaced(model, geometry)

    def quantization_config(self, model: Model) -> Json:
        """The engine reads config.yaml. config.json stays as the record of the unpadded model."""
        if model.layout in (GPTQ, AWQ, self) and CONFIG in model.quantization.copies:
            return model.quantization.copies[CONFIG]
        return GPTQ.quantization_config(model)

    def loaded_by(self, model: Model) -> list[str]:
        return [
            "lmdeploy 0.7.3, the last release that reads a workspace: `lmdeploy serve api_server DST --tp N`. A chat"
            " model also needs `--chat-template`. 0.8 and 0.9 start on a workspace without loading the weights."
        ]

    def warnings(self, model: Model) -> list[Fault]:
        settings = model.config.effective
        window = as_int(settings.get("sliding_window"))
        context = as_int(settings.get("max_position_embeddings"))
        rope = model.config.rope
        faults = []
        if window and context and window < context:
            message = f"TurboMind has no sliding window, so it departs from the model past {window} tokens."
            faults.append(Fault(LAYOUT_CAVEAT, message, CONFIG, fix=_USE_A_CHECKPOINT, cause="sliding window"))
        if rope["rope_type"] == "yarn" and rope.get("original_max_position_embeddings", context) != context:
            message = "config.yaml has no place for YaRN's original_max_position_embeddings."
            faults.append(Fault(LAYOUT_CAVEAT, message, CONFIG, fix=_USE_A_CHECKPOINT, cause="YaRN's context"))
        return faults

    def encode(self, model: Model, tp: int) -> Encoding:
        geometry = Geometry.of(model.config, tp)
        symmetric = all(linear.spec.symmetric for linear in model.linears.values())
        model_name = model.folder.title.rstrip("/").rpartition("/")[2]
        documents = {
            CONFIG: dump(model.config.to_json(self.quantization_config(model))),
            CONFIG_YAML: dump_config_yaml(geometry, model_name, symmetric),
        }
        jobs = workspace_jobs(model, geometry)
        return Encoding(jobs, documents, self.loaded_by(model), self.warnings(model), raw_folder=WEIGHTS)


def _unplaced(model: Model, geometry: Geometry) -> list[Fault]:
    """Refuse whatever the workspace needs and the model lacks, or the model has and the workspace has no file for."""
    packed, plain = _needed(model, geometry)
    faults = []
    for name, (inputs, outputs) in packed.items():
        linear = model.linears.get(name)
        if linear is None:
            message = "A workspace needs every projection packed, and this one is not."
            faults.append(_refusal(message, "unpacked projection", name))
        elif (linear.spec.inputs, linear.spec.outputs) != (inputs, outputs):
            message = f"The module does not have the {inputs} inputs and {outputs} outputs that the config gives."
            faults.append(_refusal(message, "module's sizes", name))
    for name, shape in plain.items():
        if name not in model.tensors or model.tensors[name].shape != shape:
            faults.append(_refusal(f"A workspace needs this tensor, with shape {list(shape)}.", "needed tensor", name))
    message = "The workspace has no file for this, and the engine would run without it."
    for name in model.linears:
        if name not in packed:
            faults.append(_refusal(message, "no file in a workspace", name))
    for name, tensor in model.tensors.items():
        if name not in plain:
            faults.append(_refusal(message, "no file in a workspace", name, tensor.file))
    return faults


def _needed(model: Model, geometry: Geometry) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """What a workspace is made from: the packed modules with their K and N, and the plain tensors with their shapes."""
    blueprint = build_blueprint(model.config)
    if blueprint is None:
        raise ValueError("the architecture was not checked")
    packed: dict[str, Shape] = {}
    plain: dict[str, Shape] = dict(blueprint.tensors)
    for name, projection in blueprint.projections.items():
        weight = f"{name}.weight"
        bias = f"{name}.bias"
        if roles.is_head(name) and blueprint.tied and weight not in model.tensors:
            continue
        if roles.is_head(name) or roles.is_router(name):
            plain[weight] = (projection.outputs, projection.inputs)
            continue
        packed[name] = (projection.inputs, projection.outputs)
        # The engine wants all four attention biases. The writer makes o_proj's of zeros if there is none.
        is_optional = roles.leaf(name) == "o_proj"
        if geometry.attention_bias and ".self_attn." in name and (bias in model.tensors or not is_optional):
            plain[bias] = (projection.outputs,)
    return packed, plain


def _refusal(message: str, cause: str, tensor: str | None = None, file: str | None = None) -> Fault:
    return Fault(LAYOUT_UNSUPPORTED, message, file, tensor, _USE_A_CHECKPOINT, fatal=True, cause=cause)


TURBOMIND = TurboMind()
LAYOUTS = (TURBOMIND,)
