"""`lmdeploy serve api_server`, which runs TurboMind where that has the model, or else its PyTorch engine."""

from collections.abc import Iterator
from functools import cached_property

from packaging.specifiers import SpecifierSet

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import FLOAT16, DType
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.packed_embedding import is_embedding
from gptqkit.formats.layouts.turbomind.reader import stated_tp
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.validators.engines.config_types import check_config_types
from gptqkit.validators.engines.drafts import is_draft
from gptqkit.validators.engines.lmdeploy.backend import Backend, is_in_tower
from gptqkit.validators.engines.lmdeploy.fallback import runs_in_turbomind
from gptqkit.validators.engines.lmdeploy.pytorch import PyTorchEngine
from gptqkit.validators.engines.lmdeploy.turbomind import TurboMind
from gptqkit.validators.engines.objections import Objection, refused, wrong
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD, ENGINE_DEFECT, TP_MISALIGNED
from gptqkit.validators.engines.summary import LikeModules
from gptqkit.validators.engines.tokenizer_class import check_tokenizer_class, has_remote_tokenizer, tokenizer_settings
from gptqkit.validators.pasting import quoted


class Lmdeploy(Profile):
    """What holds for both of lmdeploy's engines. The rest is asked of the one that the model lands on."""

    name = "lmdeploy"
    package = "lmdeploy"
    port = 23333

    @cached_property
    def _backend(self) -> Backend:
        if self.layout.is_workspace or runs_in_turbomind(self.model.config, self.release, self.target):
            return TurboMind(self)
        return PyTorchEngine(self)

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        return self._backend.output_layouts

    @property
    def uniform(self) -> bool:
        return True

    @property
    def knows_rope_parameters(self) -> bool:
        return self.target.since(self._backend.first_with_rope_parameters) or self.layout.is_workspace

    @property
    def transformers_versions(self) -> SpecifierSet:
        return SpecifierSet(self.release.get("requires", "transformers"))

    @property
    def float_type(self) -> DType:
        return self._backend.float_type if self.model.linears else self.model.dtype

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        is_outside_layers = roles.is_head(name) or is_embedding(name) or is_in_tower(name)
        return is_outside_layers or roles.is_router(name) or self._backend.must_be_dense(name)

    def declared(self, modules: LikeModules) -> Scheme | None:
        return self._backend.declared(modules)

    def as_declared(self, spec: Spec, scheme: Scheme) -> Spec:
        """It believes `desc_act` even of a layer with one group."""
        believed = super().as_declared(spec, scheme)
        if self.layout.is_gptq:
            return believed._replace(act_order=bool(scheme.desc_act))
        return believed

    def reads_zeros(self, name: str, spec: Spec) -> bool:
        return True

    def cannot_open(self) -> Objection | None:
        if self.layout.is_workspace:
            return self._backend.cannot_open() or self._cannot_open_workspace()
        return self._backend.cannot_open()

    def _cannot_open_workspace(self) -> Objection | None:
        if self.target.since("0.10"):
            return refused(ENGINE_CANNOT_LOAD, "lmdeploy dropped TurboMind workspaces in 0.10", "turbomind.py")
        if self.target.since("0.8"):
            reason = "lmdeploy 0.8 and 0.9 accept a workspace, but never load the weights"
            return wrong(ENGINE_DEFECT, reason, "commit c6e7fd579")
        tp = stated_tp(self.model)
        if tp != self.target.tp:
            return refused(TP_MISALIGNED, f"the workspace was split for TP {tp}, not {self.target.tp}", "config.yaml")
        return None

    def check_model(self) -> Iterator[Objection]:
        if self.layout.is_workspace:
            return
        yield from self._backend.check_model()
        yield from self.check_heads()
        yield from self.check_common()
        yield from check_tokenizer_class(self.model, self.transformers_versions)
        yield from check_config_types(self.model, self.transformers_versions)

    def check_modules(self, modules: LikeModules) -> Iterator[Objection]:
        linear = modules.first
        if self.layout.is_workspace or is_draft(self.model, linear.name):
            return
        if doubt := self._backend.doubt_of_packed(linear.name):
            yield doubt
            yield from self.check_layer(linear.name, linear.spec)
        else:
            yield from super().check_modules(modules)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        if self.layout.is_workspace:
            return
        yield from self._backend.check_layer(name, spec)
        if self.float_type == FLOAT16:
            yield from self.check_float16(spec)

    def kernel(self, name: str, spec: Spec) -> Kernel | None:
        return self._backend.kernel

    def command(self, path: str) -> str:
        command = f"lmdeploy serve api_server {quoted(path)} --backend {self._backend.name}{self.tp_flag('--tp')}"
        if self.target.expert_parallel:
            command += self.tp_flag("--ep")
        # Releases without the flag always run a checkpoint's own code.
        brings_code = self.model.config.has_remote_code or has_remote_tokenizer(tokenizer_settings(self.model))
        if brings_code and self.release.has("flags", "--trust-remote-code"):
            command += " --trust-remote-code"
        return command
