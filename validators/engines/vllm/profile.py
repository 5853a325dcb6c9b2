"""vLLM as released: how it starts, before and around the loading of the weights."""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from packaging.specifiers import SpecifierSet

from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, name_of
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.validators.engines.config_types import check_config_types
from gptqkit.validators.engines.objections import Objection, caution, refused, unknown
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD, ENGINE_TOO_OLD, SCHEME_UNSUPPORTED
from gptqkit.validators.engines.tokenizer_class import check_tokenizer_class, tokenizer_needs_remote_code
from gptqkit.validators.engines.vllm.architecture import Architecture
from gptqkit.validators.engines.vllm.features import Features, features_of
from gptqkit.validators.engines.vllm.float_types import FloatTypes
from gptqkit.validators.engines.vllm.loader import VllmLoader
from gptqkit.validators.engines.vllm.methods import check_method
from gptqkit.validators.pasting import quoted
from gptqkit.validators.rules.groups import DTYPE_MISMATCH

PLUGIN_ENGINE = "vllm+gptqkit"
_EXPERT_PARALLEL = "--enable-expert-parallel"
_AWQ_IN_BFLOAT16_SINCE = "0.24"  # until then, the `awq` method has only float16
_FLOAT_TYPE_SOURCE = "config/model.py"


class Vllm(VllmLoader):
    """vLLM as released, without our plugin."""

    name = "vllm"
    title = "vLLM"
    package = "vllm"
    port = 8000
    with_plugin: ClassVar[str | None] = PLUGIN_ENGINE

    @cached_property
    def features(self) -> Features:
        return features_of(self.target)

    def cannot_open_original_marlin(self) -> Objection | None:
        if self.target.since("0.10.2"):
            return refused(ENGINE_CANNOT_LOAD, "vLLM dropped Marlin's `B` and `s` checkpoints in 0.10.2", "PR 23204")
        return None

    # The config and the tokenizer

    @property
    def transformers_versions(self) -> SpecifierSet:
        return self.architecture.transformers_versions

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture(self.model, self.target)

    @property
    def has_own_config(self) -> bool:
        return self.architecture.has_own_config

    def check_model(self) -> Iterator[Objection]:
        yield from check_method(self)
        yield from self.check_start()
        yield from super().check_model()

    def objection_to_activation_scales(self, name: str) -> Objection:
        if self.target.since("0.6.4"):
            return super().objection_to_activation_scales(name)
        reason = "vLLM applies AWQ's activation scales with the `awq` method, but not with `awq_marlin`"
        return unknown(reason, "awq.py, awq_marlin.py", name).unseen_by_load()

    def check_start(self) -> Iterator[Objection]:
        """Judge what it does before it reads a weight, whatever the quantization method."""
        yield from self.architecture.check()
        yield from check_config_types(self.model, self.transformers_versions, own_config=self.has_own_config)
        yield from self._check_float_type()
        yield from self._check_expert_parallel()
        yield from check_tokenizer_class(self.model, self.transformers_versions)

    def _check_expert_parallel(self) -> Iterator[Objection]:
        if not self.target.expert_parallel:
            return
        if not self.release.has("flags", _EXPERT_PARALLEL):
            first = self.release.table.releases_with("flags", _EXPERT_PARALLEL)[0]
            reason = f"vLLM has `{_EXPERT_PARALLEL}` only from {first.version} on"
            yield refused(ENGINE_TOO_OLD, reason, "arg_utils.py").from_table()
        elif not (self.summary.has_experts or self.model.config.text.has_experts):
            yield refused(ENGINE_CANNOT_LOAD, "expert parallelism needs a model with experts", _FLOAT_TYPE_SOURCE)

    # The float type

    @cached_property
    def float_types(self) -> FloatTypes:
        return FloatTypes(self.model, self.target, self.release)

    @cached_property
    def float_type(self) -> DType:
        """The type that it takes by itself, unless the model starts only in float16."""
        automatic = self.float_types.automatic
        if automatic != BFLOAT16 or self.float_types.forbids_float16:
            return automatic
        if BFLOAT16 not in self.float_types.allowed:
            return FLOAT16
        in_bfloat16 = self._in_float_type(BFLOAT16)
        if in_bfloat16.needs_float16():
            return FLOAT16
        return BFLOAT16

    def _in_float_type(self, float_type: DType) -> "Vllm":
        """The same profile, as if the command named this type."""
        started = copy.copy(self)
        started.float_type = float_type
        return started

    def needs_float16(self) -> bool:
        """Whether the quantization method that it chooses has no other type."""
        return any(self._method_needs_float16(linear.name, linear.spec) for linear in self.summary.samples)

    def _method_needs_float16(self, name: str, spec: Spec) -> bool:
        if self.layout.method is QuantMethod.MARLIN:
            return True
        layer = self.layer(name, spec)
        if layer.goes_to_gptq_method:
            return True
        return layer.kernel is Kernel.AWQ and not self.target.since(_AWQ_IN_BFLOAT16_SINCE)

    def _check_float_type(self) -> Iterator[Objection]:
        if self.float_type == FLOAT32 and self.model.linears:
            lacks = f"{self.target.gpu.name} has no bfloat16, vLLM forbids float16 for {self.model.model_type}"
            reason = f"{lacks}, and the kernels for packed weights take no float32"
            yield refused(ENGINE_CANNOT_LOAD, reason, _FLOAT_TYPE_SOURCE).from_table()
        elif self.float_type != self.float_types.automatic:
            reason = f"the server starts only with `--dtype {name_of(self.float_type)}`"
            yield caution(DTYPE_MISMATCH, reason, _FLOAT_TYPE_SOURCE)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        yield from super().check_layer(name, spec)
        if self.float_type == BFLOAT16 and self.float_types.forbids_float16 and self._method_needs_float16(name, spec):
            reason = f"the layer's kernel runs only in float16, which vLLM forbids for {self.model.model_type}"
            yield refused(SCHEME_UNSUPPORTED, reason, _FLOAT_TYPE_SOURCE).from_table()

    # The command

    @property
    def needs_remote_code(self) -> bool:
        """Whether it starts only with `--trust-remote-code`."""
        if self.architecture.needs_remote_code:
            return True
        return tokenizer_needs_remote_code(self.model, self.transformers_versions)

    def command(self, path: str) -> str:
        command = f"vllm serve {quoted(path)}{self.tp_flag('--tensor-parallel-size')}"
        if self.target.expert_parallel:
            command += f" {_EXPERT_PARALLEL}"
        if self.float_type != self.float_types.automatic:
            command += f" --dtype {name_of(self.float_type)}"
        if self.needs_remote_code:
            command += " --trust-remote-code"
        return command
