"""transformers, which hands GPTQ layers to GPTQModel's kernels. Run in 5.25 with GPTQModel 7.7."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.reasons import SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.quantization_config import Scheme
from gptqkit.validators.engines.profile import Objection, Profile, quoted, refused, wrong
from gptqkit.validators.engines.releases import model_type_objection
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD, ENGINE_DEFECT, SCHEME_UNSUPPORTED, TP_MISALIGNED
from gptqkit.validators.engines.summary import LikeModules
from gptqkit.validators.rules.quantization_config import has_standard_names

_GROUP_SIZES = (-1, 16, 32, 64, 128, 256, 512, 1024)


class Transformers(Profile):
    package = "transformers"
    oldest = (4, 49)
    newest = (5, 27, 1)
    fuses = False
    dense_by_kind = True
    layouts = ("gptq", "gptq-v2")

    @property
    def uniform(self) -> bool:
        """It builds every layer from the top-level settings, and passes no `dynamic` rule on."""
        return True

    @property
    def knows_rope_parameters(self) -> bool:
        return self.target.since(5)

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        return self.layout != "compressed-tensors" and (roles.is_router(name) or roles.is_head(name))

    def cannot_open(self) -> Objection | None:
        if self.layout not in (*self.layouts, "awq", "compressed-tensors", "dense"):
            return self.unknown_layout()
        if not has_standard_names(self.model):
            return refused(
                ENGINE_CANNOT_LOAD, "it finds no model.safetensors, pytorch_model.bin or index", "modeling_utils.py"
            )
        if self.model.linears and not self.summary.written_label:
            return wrong(
                ENGINE_CANNOT_LOAD,
                "config.json has no `quantization_config`, so it starts from random weights",
                "loader",
            )
        return None

    def check_model(self) -> Iterator[Objection]:
        yield from model_type_objection(self.model, self.target)
        stacks_experts = self.target.since(5) and not self.model.config.has_remote_code
        if self.summary.has_experts and stacks_experts and self.layout != "compressed-tensors":
            reason = "it stacks each layer's experts in one dense tensor, finds none, and initialises them at random"
            yield wrong(ENGINE_DEFECT, reason, "conversion_mapping.py")
        else:
            yield from self.check_common()
        stacks = tuple({roles.wildcard(kind.first.name).partition("*")[0] for kind in self.summary.kinds})
        for name in self.summary.dense_modules if self.layout.startswith("gptq") else ():
            if (
                name.startswith(stacks)
                and self.model.quantization.listed(name) is not False
                and roles.split_of(name) != "none"
            ):
                reason = "it expects this dense module to be packed, and leaves it uninitialised"
                yield wrong(ENGINE_DEFECT, reason, "optimum's quantizer.py", name)
        if self.target.tp > 1 and self.model.linears:
            yield refused(TP_MISALIGNED, "it has no tensor parallelism for quantized layers", "tensor_parallel.py")
        if self.layout.startswith("gptq") and (self.layout == "gptq-v2") != (
            self.model.quantization.format == "gptq_v2"
        ):
            yield wrong(
                SCHEME_UNSUPPORTED, "it trusts `checkpoint_format`, so every weight is one step off", "GPTQConfig"
            )

    def check_kind(self, kind: LikeModules) -> Iterator[Objection]:
        if roles.is_head(kind.first.name) and self.must_be_dense(kind.first.name, kind.first.spec):
            yield wrong(
                ENGINE_DEFECT, "it skips a packed head, and initialises one at random", "optimum's quantizer.py"
            )
        else:
            yield from super().check_kind(kind)

    def declared(self, kind: LikeModules) -> Scheme | None:
        if not self.layout.startswith("gptq"):
            return kind.stored_scheme
        return None if self.model.quantization.listed(kind.first.name) is False else self.model.quantization.base

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        if not self.layout.startswith("gptq"):
            return
        yield from self.check_words(spec)
        for reason in SpecCheck(spec).group_size(*_GROUP_SIZES).reasons:
            yield refused(SCHEME_UNSUPPORTED, f"GPTQModel has no kernel for this layer: {reason}", "qlinear/torch.py")
        rule = "wrap" if spec.bits == 3 else "carry"
        if self.layout == "gptq" and (spec.zero_at_floor or spec.zero_past_top) and self.model.zero_rule != rule:
            yield wrong(SCHEME_UNSUPPORTED, f"it reads all-ones zero points by the rule `{rule}`", "utils/model.py")

    def kernel(self, name: str, spec: Spec) -> str | None:
        return "compressed-tensors" if self.layout == "compressed-tensors" else "GPTQModel"

    def command(self, path: str) -> str:
        return (
            f"transformers chat {quoted(path)}  # or AutoModelForCausalLM.from_pretrained, with gptqmodel and optimum"
        )
