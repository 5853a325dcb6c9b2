"""Which modules vLLM's model code builds with the label, and which it builds dense whatever the label says."""

from typing import NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.nesting import unnested
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.layouts.packed_embedding import is_embedding
from gptqkit.formats.model import Model
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.vllm.names import runs_on_backend


class _Wrapper(NamedTuple):
    """A multimodal model's towers and projectors, by the first word of their names."""

    packable: tuple[str, ...] = ()
    dense: tuple[str, ...] = ()


# Read in each model's file in 0.35. The methods below have the exceptions that depend on the release or the label.
_QWEN = _Wrapper(packable=("visual",))
_LLAVA = _Wrapper(packable=("vision_tower", "multi_modal_projector"))
_TOWER_ALONE = _Wrapper(packable=("vision_tower",), dense=("multi_modal_projector",))
_WRAPPERS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    **dict.fromkeys(("glm4v", "glm4v_moe"), _QWEN),
    **dict.fromkeys(("llava", "llava_next", "mistral3"), _LLAVA),
    **dict.fromkeys(("gemma3", "paligemma", "llava_onevision"), _TOWER_ALONE),
    "idefics3": _Wrapper(packable=("vision_model", "connector")),
    "internvl_chat": _Wrapper(packable=("vision_model",), dense=("mlp1",)),
    "kimi_k25": _Wrapper(packable=("vision_tower", "mm_projector")),
    "llama4": _Wrapper(dense=("vision_model", "multi_modal_projector")),
    "minicpmv4_6": _Wrapper(packable=("vision_tower",), dense=("merger",)),
}
_TOWER_WORDS = ("vis", "audio", "image", "proj", "merger", "connector", "resampler", "vpm")
# Projections of a decoder that tensor parallelism does not split, or not in every release.
_UNSPLIT_PROJECTIONS = ("q_a_proj", "kv_a_proj_with_mqa", "in_proj_a", "in_proj_b", "in_proj_ba")
_DRAFT_ROOT = "mtp."
_SIGLIP_MLP_MULTIPLE = 64


def is_in_draft(model: Model, module: str) -> bool:
    """Whether the module belongs to a draft layer, which only the drafter builds."""
    name = unnested(module)
    if name.startswith(_DRAFT_ROOT):
        return True
    stack, _, within = name.partition(".")
    number = within.partition(".")[0]
    layers = model.config.text.layers
    return stack == "layers" and number.isdecimal() and layers is not None and int(number) >= layers


class Packable:
    """Answers for one model in one release, under a label of this method."""

    def __init__(self, model: Model, target: Target, method: QuantMethod) -> None:
        self._model = model
        self._since = target.since
        self._method = method
        self._on_backend = runs_on_backend(model, target)

    def takes_label(self, module: str) -> bool | None:
        """Whether the label decides how the module is built. None if that is not known."""
        if roles.is_router(module) or ".router." in module:
            return self._router_takes_label(module)
        if is_embedding(module):
            return self._method is QuantMethod.COMPRESSED_TENSORS and self._since("0.23")
        if roles.is_head(module):
            return self._method is not QuantMethod.COMPRESSED_TENSORS or self._since("0.20")
        if self._on_backend:
            return True  # it replaces every nn.Linear
        root = unnested(module).partition(".")[0]
        if root == "mlp1" or any(word in root for word in _TOWER_WORDS):
            return self._tower_takes_label(module, root)
        is_projection = roles.split_of(module) != "none" or roles.leaf(module) in _UNSPLIT_PROJECTIONS
        if is_projection or roles.expert_of(module) or roles.leaf(module) == "experts":
            return True
        if module.endswith(".mamba.in_proj"):
            return True
        if module == f"{_DRAFT_ROOT}fc":
            return self._since("0.11")
        return None

    def _router_takes_label(self, router: str) -> bool:
        """Most families build their routers dense (qwen3_moe.py, qwen3_next.py, lfm2_moe.py)."""
        if roles.leaf(router) != "gate" or self._on_backend:
            return False
        family = self._model.config.text.model_type.removesuffix("_text")
        if family == "lfm2_moe":
            return True
        if family in ("qwen3_moe", "qwen3_vl_moe", "qwen3_omni_moe"):
            return self._since("0.10.1") and not self._spares_gptq_routers
        if family not in ("qwen3_next", "qwen3_5_moe"):
            return False
        if self._since("0.17"):
            return self._since("0.35") and self._model.quantization.method == "auto-round"
        return not self._spares_gptq_routers

    @property
    def _spares_gptq_routers(self) -> bool:
        """0.10.2 builds Qwen's routers dense under a GPTQ label, unless AutoRound wrote that."""
        quantization = self._model.quantization
        is_plain_gptq = quantization.method == "gptq" and not quantization.settings.get("autoround_version")
        return is_plain_gptq and self._since("0.10.2") and not self._since("0.11")

    def _tower_takes_label(self, module: str, root: str) -> bool | None:
        model_type = self._model.model_type
        wrapper = _WRAPPERS.get(model_type, _Wrapper())
        if root in wrapper.dense:
            return False
        if root not in wrapper.packable:
            return None
        if model_type == "kimi_k25":
            return self._method is not QuantMethod.COMPRESSED_TENSORS or not self._since("0.17")
        if model_type in ("qwen2_vl", "qwen2_5_vl") and self._model.quantization.method == "gptq":
            return self._since("0.11")
        if self._has_siglip and roles.leaf(module) in ("fc1", "fc2"):
            return self._siglip_mlp_is_aligned(module)
        return True

    @property
    def _has_siglip(self) -> bool:
        return self._model.config.part("vision_config").model_type == "siglip_vision_model"

    def _siglip_mlp_is_aligned(self, module: str) -> bool:
        """SigLIP builds its MLP dense unless both widths suit the kernels (siglip.py)."""
        if linear := self._model.linears.get(module):
            widths: tuple[int, ...] = (linear.spec.inputs, linear.spec.outputs)
        else:
            widths = self._model.tensors[f"{module}.weight"].shape
        return all(width % _SIGLIP_MLP_MULTIPLE == 0 for width in widths)
