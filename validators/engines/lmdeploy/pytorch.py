"""lmdeploy's PyTorch engine, which takes the models that TurboMind lacks. It was read, and never run."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import as_object
from gptqkit.formats.dtypes import FLOAT16, DType
from gptqkit.formats.kernels.reasons import SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.validators.engines.lmdeploy.backend import Backend
from gptqkit.validators.engines.objections import Objection, refused, refused_for, unknown
from gptqkit.validators.engines.rules import ACT_ORDER_UNSUPPORTED, ENGINE_CANNOT_LOAD, SCHEME_UNSUPPORTED
from gptqkit.validators.engines.summary import LikeModules

_LEAD = "TurboMind does not take the model, and lmdeploy's PyTorch engine"
_AWQ_GROUP_SIZES = (32, 64, 128)  # its Triton kernel takes a group as one block of inputs
_EXPERT_GROUP_SIZE = 32
_WITH_PACKED_EXPERTS = ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")
_OLDEST_CAPABILITY = 70


class PyTorchEngine(Backend):
    """lmdeploy with `--backend pytorch`. It has AWQ for linear layers, and from 0.17 compressed-tensors for experts."""

    name = "pytorch"
    kernel = None
    first_with_rope_parameters = "0.12.1"

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        """Its compressed-tensors experts need a label in the names of its own modules, which no plan writes."""
        return (AWQ,)

    @property
    def _has_layers(self) -> bool:
        """Whether it has any packed layer for this layout."""
        topic = "pytorch expert methods" if self.layout is COMPRESSED_TENSORS else "pytorch linear methods"
        return self.release.has(topic, self.layout.name)

    @property
    def float_type(self) -> DType:
        return FLOAT16 if self.layout is AWQ else self.model.dtype

    def cannot_open(self) -> Objection | None:
        architecture = self.model.config.architecture or "unnamed"
        if not self.release.has("pytorch architectures", architecture):
            reason = f"neither TurboMind nor lmdeploy's PyTorch engine takes this {architecture} model"
            return refused(ENGINE_CANNOT_LOAD, reason, "module_map.py").from_table()
        return self.profile.lacks_quantization_config()

    def declared(self, modules: LikeModules) -> Scheme | None:
        return modules.stored_scheme

    def must_be_dense(self, name: str) -> bool:
        return self._has_layers and self.layout is COMPRESSED_TENSORS and roles.expert_of(name) is None

    # The whole model

    def check_model(self) -> Iterator[Objection]:
        if self.target.gpu.capability < _OLDEST_CAPABILITY:
            yield unknown(f"{_LEAD} was checked only for NVIDIA GPUs of sm70 or later", "backends/cuda")
        if self.target.expert_parallel and self.target.tp > 1:
            yield unknown(f"{_LEAD} leaves expert parallelism to DeepEP, whose limits are not known", "nn/moe")
        if self.layout is DENSE:
            return
        method = self.summary.written_settings.get("quant_method")
        if not self._has_layers or method != self.layout.name:
            reason = f"{_LEAD} has no layers for the `quant_method` {method!r}"
            yield refused(ENGINE_CANNOT_LOAD, reason, "nn/linear").from_table()
        elif self.layout is AWQ:
            yield from self._check_awq_model()
        else:
            yield from self._check_groups()

    def _check_awq_model(self) -> Iterator[Objection]:
        for name in self.summary.zero_biases(in_architecture=False):
            yield refused(ENGINE_CANNOT_LOAD, f"{_LEAD} has no place for a stored bias", "model code", name)
        if self.model.config.text is not self.model.config:
            yield unknown(f"{_LEAD} is not known to pass `quantization_config` on to a nested decoder", "model code")
        for name in self.dense_projections():
            if self.target.since("0.12.1") and self.model.quantization.listed(name) is False:
                reason = f"{_LEAD} follows `modules_to_not_convert` in only some models' code"
                yield unknown(reason, "config.py", name)
            else:
                yield refused(ENGINE_CANNOT_LOAD, f"{_LEAD} expects a dense projection to be packed", "nn/linear", name)

    def _check_groups(self) -> Iterator[Objection]:
        groups = as_object(self.summary.written_settings.get("config_groups"))
        if list(groups) != ["group_0"] or as_object(groups["group_0"]).get("targets") != ["Linear"]:
            reason = f"{_LEAD} takes only one config group, `group_0`, whose `targets` is just Linear"
            yield refused(ENGINE_CANNOT_LOAD, reason, "config.py")
        if self.model.config.architecture not in _WITH_PACKED_EXPERTS:
            yield unknown(f"{_LEAD} is known to find compressed-tensors experts only in Kimi K2.5", "model code")

    # One layer

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        if spec.act_order:
            yield refused(ACT_ORDER_UNSUPPORTED, f"{_LEAD} has no act-order", "nn/linear")
        if not self._has_layers:
            return  # check_model refuses the whole
        check = SpecCheck(spec).bits(4).whole_groups()
        if self.layout is COMPRESSED_TENSORS:
            check = check.symmetric().group_size(_EXPERT_GROUP_SIZE)
        elif roles.expert_of(name):
            yield refused(SCHEME_UNSUPPORTED, f"{_LEAD} has no AWQ experts", "nn/moe").from_table()
        else:
            check = check.group_size(*_AWQ_GROUP_SIZES)
        who = "lmdeploy's PyTorch engine, which runs the models that TurboMind lacks"
        yield from refused_for(check.reasons, who, "nn/linear")
        yield from self.check_attention_cut(name, spec, "nn/linear/awq.py")
