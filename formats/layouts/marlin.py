"""Marlin's two checkpoint formats: our own for today's kernel, and the original `B` and `s`."""

from dataclasses import replace

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.kernels.reasons import SpecCheck
from gptqkit.formats.layer import ONE_GROUP, Spec
from gptqkit.formats.layouts import marlin_codec
from gptqkit.formats.layouts.base import Encoding, Layout, QuantMethod
from gptqkit.formats.layouts.codec import Codec
from gptqkit.formats.layouts.dense_modules import dense_modules
from gptqkit.formats.layouts.gptq_config import provenance
from gptqkit.formats.layouts.marlin_codec import TILE_INPUTS, TILE_OUTPUTS, MarlinCodec
from gptqkit.formats.layouts.prepacked import Prepacked
from gptqkit.formats.layouts.reading import Contents, Signs, StoredCheckpoint, read_modules
from gptqkit.formats.layouts.shapes import check_dimensions_and_dtypes, checked_linear, group_size_for
from gptqkit.formats.layouts.stored import StoredModule, claim_modules
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_config import QuantizationConfig

LINEAR = MarlinCodec("marlin", marlin_codec.linear_padding)
EXPERT_FEEDER = MarlinCodec("marlin-moe-w13", marlin_codec.expert_feeder_padding)
EXPERT_DOWN = MarlinCodec("marlin-moe-w2", marlin_codec.expert_down_padding)
ORIGINAL = MarlinCodec("marlin-original", marlin_codec.no_padding, {"codes": "B", "scales": "s"})

_ORIGINAL_BITS = 4
_TGI_OUTPUTS_MULTIPLE = 256  # TGI and AutoGPTQ keep the first kernel's limit


def describe(module: StoredModule, quantization: QuantizationConfig) -> Linear:
    """A module of `B` and `s`, with its sizes taken from its shapes."""
    check_dimensions_and_dtypes(module)
    inputs = TILE_INPUTS * module.parts["codes"].shape[0]
    scales = module.parts["scales"]
    groups, outputs = scales.shape
    group_size = group_size_for(inputs, groups, quantization.base.group_size)
    if group_size is None or outputs % TILE_OUTPUTS:
        message = f"The shape of the scales does not fit Marlin tiles of {inputs} inputs."
        raise module.misshapen("scales", message, "scales: tiles")
    return checked_linear(ORIGINAL, module, Spec(_ORIGINAL_BITS, inputs, outputs, group_size, scales.dtype))


class OriginalMarlin(Layout):
    """The first Marlin checkpoint format, `B` and `s`: the same bytes under names that older engines load."""

    name = "marlin"
    method = QuantMethod.MARLIN
    is_selectable = False  # Marlin writes it wherever it can

    def recognises(self, signs: Signs) -> bool:
        if signs.is_bare:
            return signs.suffixes.issuperset(ORIGINAL.suffixes.values())
        if signs.method in (None, QuantMethod.GPTQ.value):
            return signs.format == "marlin"
        return signs.method == QuantMethod.MARLIN.value

    def read(self, stored: StoredCheckpoint) -> Contents:
        claimed = claim_modules(stored.weights.tensors, ORIGINAL.suffixes, telling=("codes", "scales"))
        contents = read_modules(self, stored, claimed, lambda module: describe(module, stored.quantization))
        # Each is a scratch buffer of locks, which some writers saved along with the weights.
        scratch = {f"{module}.workspace" for module in contents.linears}
        tensors = {name: tensor for name, tensor in contents.tensors.items() if name not in scratch}
        return replace(contents, tensors=tensors)

    def codec(self, module: str, spec: Spec) -> Codec:
        return ORIGINAL

    def holds(self, model: Model) -> bool:
        """Whether the whole model is within the first kernel's limits, and its config can describe it."""
        specs = {linear.spec for linear in model.linears.values()}
        group_sizes = {spec.group_size for spec in specs}
        if group_sizes not in ({ONE_GROUP}, {128}):
            return False
        for spec in specs:
            if SpecCheck(spec).bits(_ORIGINAL_BITS).symmetric().in_order().multiples(128, 64).scales().reasons:
                return False
        if any(roles.expert_of(name) or roles.is_head(name) for name in model.linears):
            return False
        return not dense_modules(model)

    def quantization_config(self, model: Model) -> Json:
        return {
            "quant_method": QuantMethod.GPTQ.value,
            "checkpoint_format": "marlin",
            "is_marlin_format": True,
            "bits": _ORIGINAL_BITS,
            "group_size": next(iter(model.linears.values())).spec.group_size,
            "sym": True,
            "desc_act": False,
            "meta": provenance(model),
        }

    def loaded_by(self, model: Model) -> list[str]:
        loaders = [*MARLIN.loaded_by(model), "vLLM up to 0.10.1 as it is: `vllm serve DST --dtype float16`."]
        if all(linear.spec.outputs % _TGI_OUTPUTS_MULTIPLE == 0 for linear in model.linears.values()):
            loaders.append("TGI 2.1 to 3.3 with `--quantize marlin`, and AutoGPTQ 0.7 with `use_marlin=True`.")
        return loaders


class Marlin(Prepacked):
    """Today's Marlin kernels, for dense layers and for experts."""

    name = "marlin"
    kernel_codecs = (LINEAR, EXPERT_FEEDER, EXPERT_DOWN)

    def codec(self, module: str, spec: Spec) -> Codec:
        if not roles.is_expert(module):
            return LINEAR
        return EXPERT_DOWN if roles.split_of(module) == "row" else EXPERT_FEEDER

    def encode(self, model: Model, tp: int) -> Encoding:
        # More engines load the original format, so it is preferred.
        if ORIGINAL_MARLIN.holds(model):
            return ORIGINAL_MARLIN.encode(model, tp)
        return super().encode(model, tp)


MARLIN = Marlin()
ORIGINAL_MARLIN = OriginalMarlin()
LAYOUTS = (MARLIN, ORIGINAL_MARLIN)
