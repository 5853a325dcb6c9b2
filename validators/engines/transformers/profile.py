"""transformers' `from_pretrained`. It only warns of a tensor that it misses, and starts that one from random values."""

import shlex
from collections.abc import Iterator
from functools import cached_property

from packaging.specifiers import SpecifierSet

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.dense_modules import unpacked_weights
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.formats.quantization_unknown import UnknownKey
from gptqkit.validators.engines.config_types import check_config_types
from gptqkit.validators.engines.drafts import is_draft
from gptqkit.validators.engines.objections import Objection, refused, unknown, wrong
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD, ENGINE_DEFECT, ENGINE_TOO_OLD, TP_MISALIGNED
from gptqkit.validators.engines.summary import LikeModules
from gptqkit.validators.engines.tokenizer_class import check_tokenizer_class
from gptqkit.validators.engines.transformers.quantizer import Quantizer
from gptqkit.validators.engines.transformers.quantizers import AutoRound, Awq, CompressedTensors, Optimum
from gptqkit.validators.pasting import quoted
from gptqkit.validators.rules.files import has_standard_names

_QUANTIZERS: dict[Layout, type[Quantizer]] = {AWQ: Awq, COMPRESSED_TENSORS: CompressedTensors}
_AUTO_ROUND_ROTATIONS = ("rotation_config", "spinquant_config")  # its inference/convert_model.py sets them up
# In version 4, these families' routers are linear modules, which a quantizer takes like any other.
_WITH_LINEAR_ROUTERS = ("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "olmoe", "phimoe")
_STACKS_EXPERTS = "transformers looks for each layer's experts in one dense stack, finds none, and uses random ones"


class Transformers(Profile):
    """What holds under every quantizer. The rest is asked of the one that the label names."""

    name = "transformers"
    package = "transformers"
    fuses = False
    applies_activation_scales = True  # integrations/awq.py

    @cached_property
    def _quantizer(self) -> Quantizer:
        """A plan writes its layout's own label, and never AutoRound's."""
        if self.model.quantization.method == "auto-round" and not self.is_plan:
            return AutoRound(self)
        return _QUANTIZERS.get(self.layout, Optimum)(self)

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        """compressed-tensors is for the models that optimum cannot build: it needs one more package."""
        if self.summary.has_experts or not Optimum(self).can_be_told_the_modules:
            return (GPTQ, GPTQ_V2, COMPRESSED_TENSORS)
        return (GPTQ, GPTQ_V2)

    @property
    def uniform(self) -> bool:
        """optimum builds every layer from the top-level settings, and stacked experts share one scheme."""
        return True

    @property
    def dense_by_kind(self) -> bool:
        """optimum's list names a module in every layer at once."""
        return isinstance(self._quantizer, Optimum)

    @property
    def knows_rope_parameters(self) -> bool:
        return self.target.since("5")

    @property
    def knows_gptqmodel_names(self) -> bool:
        """They are the names under which auto-round takes Mixtral's stacks apart."""
        return isinstance(self._quantizer, AutoRound) and self.target.since("5") and self.model.model_type == "mixtral"

    @property
    def transformers_versions(self) -> SpecifierSet:
        return SpecifierSet(f"=={self.release.version}")

    def applies(self, key: UnknownKey) -> bool:
        """AutoRound's own loader gets the whole config. Under GPTQ, only `GPTQModel.load` applies keys, not optimum."""
        return self.model.quantization.method == "auto-round" and key.name in _AUTO_ROUND_ROTATIONS

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        return self._quantizer.has_no_form_for(name)

    # The whole model

    def cannot_open(self) -> Objection | None:
        if self.layout not in (GPTQ, GPTQ_V2, AWQ, COMPRESSED_TENSORS, DENSE):
            return self.unknown_layout()
        if not has_standard_names(self.model):
            reason = "transformers finds no model.safetensors, pytorch_model.bin or index"
            return refused(ENGINE_CANNOT_LOAD, reason, "modeling_utils.py")
        if not self._has_model_type and not self.model.config.has_remote_code:
            return self._lacks_model_type()
        if self.lacks_quantization_config():
            reason = "config.json has no `quantization_config`, so transformers starts from random weights"
            return wrong(ENGINE_CANNOT_LOAD, reason, "loader")
        return self._lacks_method() if self.model.linears else None

    @property
    def _has_model_type(self) -> bool:
        return self.release.has("model types", self.model.model_type)

    def _lacks_model_type(self) -> Objection:
        model_type = self.model.model_type
        reason = f"transformers does not know the model_type {model_type!r}"
        having = self.release.table.releases_with("model types", model_type)
        if having:
            reason += f", which {having[0].name} to {having[-1].name} have"
        return refused(ENGINE_TOO_OLD, reason, "AutoConfig").from_table()

    def _lacks_method(self) -> Objection | None:
        method = self.summary.written_settings.get("quant_method")
        if method is None:
            return refused(ENGINE_CANNOT_LOAD, "`quantization_config` has no `quant_method`", "quantizers/auto.py")
        if not self.release.has("methods", str(method)):
            reason = f"transformers passes over the `quant_method` {method!r}, and starts from random weights"
            return wrong(ENGINE_CANNOT_LOAD, reason, "quantizers/auto.py").from_table()
        return None

    def check_model(self) -> Iterator[Objection]:
        if not self._has_model_type and self.target.since("5"):
            reason = "transformers 5 runs the checkpoint's own code, which may be written for transformers 4"
            yield unknown(reason, "auto_map")
        if any(self._is_lost_expert(linear.name) for linear in self.summary.samples) or self._has_dense_experts_apart():
            yield wrong(ENGINE_DEFECT, _STACKS_EXPERTS, "conversion_mapping.py")
        else:
            yield from self.check_common()
        if self.model.linears:
            yield from self._quantizer.check_model()
            yield from self._check_dense_modules()
        if self.target.tp > 1 and self.model.linears:
            yield refused(TP_MISALIGNED, "transformers cannot split packed layers among ranks", "tensor_parallel.py")
        yield from check_tokenizer_class(self.model, self.transformers_versions)
        yield from check_config_types(self.model, self.transformers_versions)

    def _is_lost_expert(self, module: str) -> bool:
        return roles.expert_of(module) is not None and self._quantizer.has_no_form_for(module)

    def _has_dense_experts_apart(self) -> bool:
        """Whether dense experts are stored one by one, in a family that it reads only from stacks."""
        if self.model.config.decoder_family.naming.stacking is None or self.summary.has_experts:
            return False
        return any(roles.expert_of(name) for name in self.summary.dense_modules)

    def _check_dense_modules(self) -> Iterator[Objection]:
        """Find the dense modules in whose place the quantizer builds packed ones."""
        for name, dimensions in unpacked_weights(self.model).items():
            if dimensions == 2 and self._is_linear(name) and self._quantizer.replaces(name):
                reason = "transformers expects a dense module to be packed, and leaves the weights uninitialised"
                yield wrong(ENGINE_DEFECT, reason, self._quantizer.source, name)

    def _is_linear(self, module: str) -> bool:
        """Whether the model that it builds has a linear module for this stored matrix."""
        if is_draft(self.model, module):
            return False
        if roles.expert_of(module):
            return not self.target.since("5")
        if roles.leaf(module) == "shared_expert_gate" or roles.is_head_gate(module):
            return True
        if roles.is_router(module):
            return not self.target.since("5") and self.model.decoder_type in _WITH_LINEAR_ROUTERS
        blueprint = self.summary.blueprint
        return roles.split_of(module) != "none" or (blueprint is not None and module in blueprint.projections)

    # One module

    def check_modules(self, modules: LikeModules) -> Iterator[Objection]:
        name = modules.first.name
        spec = modules.first.spec
        if self._is_lost_expert(name) or is_draft(self.model, name):
            return
        if isinstance(self._quantizer, Optimum) and not self._quantizer.finds_layers:
            return  # check_model refuses the whole
        if self.must_be_dense(name, spec) or not self._quantizer.replaces(name):
            reason = "transformers takes a packed module to be dense, and gives the module random weights"
            yield wrong(ENGINE_DEFECT, reason, self._quantizer.source)
        else:
            yield from super().check_modules(modules)

    def _is_undeclared_head(self, name: str) -> bool:
        return False  # each quantizer says for itself whether it replaces the head

    def declared(self, modules: LikeModules) -> Scheme | None:
        return self._quantizer.declared(modules)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        return self._quantizer.check_layer(name, spec)

    def kernel(self, name: str, spec: Spec) -> Kernel | None:
        return self._quantizer.kernel

    def command(self, path: str) -> str:
        """A line of Python, since its own commands differ from release to release."""
        auto_class = self.release.get("generators", self.model.model_type) or "CausalLM"
        arguments = 'sys.argv[1], device_map="auto"'
        if self.model.config.has_remote_code:
            arguments += ", trust_remote_code=True"
        code = f"import sys, transformers; model = transformers.AutoModelFor{auto_class}.from_pretrained({arguments})"
        command = f"python -i -c {shlex.quote(code)} {quoted(path)}"
        return f"{command}  # needs {self._quantizer.packages}" if self.model.linears else command
