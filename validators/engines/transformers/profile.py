"""transformers, which hands GPTQ layers to GPTQModel's kernels. Run in 5.25 with GPTQModel 7.7."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.meta_model import installed_transformers_knows
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.reasons import SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.formats.quantization_unknown import UnknownKey
from gptqkit.validators.engines.objections import (
    Objection,
    check_first_release,
    check_words,
    has_all_ones_zeros,
    refused,
    refused_for,
    wrong,
)
from gptqkit.validators.engines.profile import Profile, quoted
from gptqkit.validators.engines.rules import (
    ENGINE_CANNOT_LOAD,
    ENGINE_DEFECT,
    ENGINE_TOO_OLD,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.summary import LikeModules
from gptqkit.validators.rules.files import has_standard_names

_GROUP_SIZES = (-1, 16, 32, 64, 128, 256, 512, 1024)
_AUTO_ROUND_ROTATIONS = ("rotation_config", "spinquant_config")  # its inference/convert_model.py sets them up
_FIRST_RELEASE = {
    "llama": "4.28",
    "mistral": "4.34",
    "mixtral": "4.36",
    "phi": "4.36",
    "qwen2": "4.37",
    "gemma": "4.38",
    "cohere": "4.39",
    "qwen2_moe": "4.40",
    "phi3": "4.41",
    "gemma2": "4.42",
    "cohere2": "4.48",
    "gemma3": "4.50",
    "gemma3_text": "4.50",
    "qwen3": "4.51",
    "qwen3_moe": "4.51",
    "deepseek_v3": "4.51",
    "deepseek_v2": "4.54",
}


class Transformers(Profile):
    """transformers' `from_pretrained`, with optimum and GPTQModel installed."""

    name = "transformers"
    package = "transformers"
    fuses = False
    dense_by_kind = True

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        return (GPTQ, GPTQ_V2)

    @property
    def uniform(self) -> bool:
        """It builds every layer from the top-level settings, and passes no `dynamic` rule on."""
        return True

    @property
    def knows_rope_parameters(self) -> bool:
        return self.target.since("5")

    def applies(self, key: UnknownKey) -> bool:
        """AutoRound's own loader gets the whole config. Under GPTQ, only `GPTQModel.load` applies keys, not optimum."""
        return self.model.quantization.method == "auto-round" and key.name in _AUTO_ROUND_ROTATIONS

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        return self.layout is not COMPRESSED_TENSORS and (roles.is_router(name) or roles.is_head(name))

    def cannot_open(self) -> Objection | None:
        if self.layout not in (*self.output_layouts, AWQ, COMPRESSED_TENSORS, DENSE):
            return self.unknown_layout()
        if not has_standard_names(self.model):
            reason = "it finds no model.safetensors, pytorch_model.bin or index"
            return refused(ENGINE_CANNOT_LOAD, reason, "modeling_utils.py")
        if self.lacks_quantization_config():
            reason = "config.json has no `quantization_config`, so it starts from random weights"
            return wrong(ENGINE_CANNOT_LOAD, reason, "loader")
        return None

    def check_model(self) -> Iterator[Objection]:
        yield from self._check_model_type()
        if self._loses_experts():
            reason = "it stacks each layer's experts in one dense tensor, finds none, and initialises them at random"
            yield wrong(ENGINE_DEFECT, reason, "conversion_mapping.py")
        else:
            yield from self.check_common()
        if self.layout.is_gptq:
            yield from self._check_dense_modules()
        if self.target.tp > 1 and self.model.linears:
            yield refused(TP_MISALIGNED, "it has no tensor parallelism for quantized layers", "tensor_parallel.py")
        if self.layout.is_gptq:
            yield from self._check_zero_format()

    def _check_model_type(self) -> Iterator[Objection]:
        """Refuse a model_type that it does not know, unless the checkpoint brings its own code."""
        if self.model.config.has_remote_code:
            return
        model_type = self.model.model_type
        if model_type in _FIRST_RELEASE:
            yield from check_first_release(self.target, model_type, _FIRST_RELEASE[model_type], "AutoConfig")
        elif not installed_transformers_knows(model_type):
            reason = f"the installed release does not know the model_type {model_type!r}"
            yield refused(ENGINE_TOO_OLD, reason, "AutoConfig")

    def _loses_experts(self) -> bool:
        """Whether it looks for stacked experts where the checkpoint has packed ones."""
        stacks_experts = self.target.since("5") and not self.model.config.has_remote_code
        return self.summary.has_experts and stacks_experts and self.layout is not COMPRESSED_TENSORS

    def _check_dense_modules(self) -> Iterator[Objection]:
        """Find dense projections among packed layers, which the config's module list does not leave out."""
        stacks = tuple({roles.wildcard(linear.name).partition("*")[0] for linear in self.summary.samples})
        for name in self.summary.dense_modules:
            is_projection = name.startswith(stacks) and roles.split_of(name) != "none"
            if is_projection and self.model.quantization.listed(name) is not False:
                reason = "it expects this dense module to be packed, and leaves it uninitialised"
                yield wrong(ENGINE_DEFECT, reason, "optimum's quantizer.py", name)

    def _check_zero_format(self) -> Iterator[Objection]:
        stored_v2 = self.layout is GPTQ_V2
        declared_v2 = self.model.quantization.format == "gptq_v2"
        if stored_v2 != declared_v2:
            reason = "it trusts `checkpoint_format`, so every weight is one step off"
            yield wrong(SCHEME_UNSUPPORTED, reason, "GPTQConfig")

    def check_modules(self, modules: LikeModules) -> Iterator[Objection]:
        linear = modules.first
        if roles.is_head(linear.name) and self.must_be_dense(linear.name, linear.spec):
            reason = "it skips a packed head, and initialises one at random"
            yield wrong(ENGINE_DEFECT, reason, "optimum's quantizer.py")
        else:
            yield from super().check_modules(modules)

    def declared(self, modules: LikeModules) -> Scheme | None:
        if not self.layout.is_gptq:
            return modules.stored_scheme
        if self.model.quantization.listed(modules.first.name) is False:
            return None
        return self.model.quantization.base

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        if not self.layout.is_gptq:
            return
        yield from check_words(spec)
        check = SpecCheck(spec).group_size(*_GROUP_SIZES)
        yield from refused_for(check.reasons, "GPTQModel has no kernel for this layer", "qlinear/torch.py")
        zero_rule = "wrap" if spec.bits == 3 else "carry"
        if self.layout is GPTQ and has_all_ones_zeros(spec) and self.model.zero_rule != zero_rule:
            reason = f"it reads all-ones zero points by the rule `{zero_rule}`"
            yield wrong(SCHEME_UNSUPPORTED, reason, "utils/model.py")

    def kernel(self, name: str, spec: Spec) -> Kernel | None:
        return Kernel.COMPRESSED_TENSORS if self.layout is COMPRESSED_TENSORS else Kernel.GPTQMODEL

    def command(self, path: str) -> str:
        in_python = "or AutoModelForCausalLM.from_pretrained, with gptqmodel and optimum"
        return f"transformers chat {quoted(path)}  # {in_python}"
