"""exllamav2 0.3.2. It goes by the tensors, and reads only `checkpoint_format` from the config."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.weight_files import PICKLE_SUFFIXES
from gptqkit.formats.kernels.reasons import SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.exllama import exllamav2_reads_groups
from gptqkit.validators.engines.profile import Objection, Profile, exllama_overflow, quoted, refused, wrong
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD, SCHEME_UNSUPPORTED, TP_MISALIGNED
from gptqkit.validators.engines.summary import LikeModules

# It takes any architecture that it does not know for Llama, and then misses these models' tensors.
_UNLIKE_LLAMA = ("qwen2_moe", "deepseek_v2", "deepseek_v3", "opt", "phi", "gemma3_text")
_FUSED = ("qkv_proj", "gate_up_proj", "c_attn")


class Exllamav2(Profile):
    package = "exllamav2"
    oldest = (0, 3)
    newest = (0, 3, 2)
    fuses = False
    layouts = ("gptq",)
    knows_rope_parameters = False

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        return roles.is_router(name) or (roles.is_head(name) and (spec.bits == 8 or spec.outputs % 32 != 0))

    def cannot_open(self) -> Objection | None:
        if self.layout not in ("gptq", "gptq-v2", "dense"):
            return self.unknown_layout()
        if any(name.endswith(PICKLE_SUFFIXES) for name in self.model.weight_files):
            return refused(ENGINE_CANNOT_LOAD, "it reads only .safetensors files", "config.py")
        if self.model.model_type in _UNLIKE_LLAMA:
            return refused(ENGINE_CANNOT_LOAD, f"it has no {self.summary.architecture} model", "architecture.py")
        return None

    def check_model(self) -> Iterator[Objection]:
        yield from self.check_common()
        if self.target.tp > 1 and self.model.linears:
            yield refused(TP_MISALIGNED, "it has no tensor parallelism for GPTQ", "linear.py")
        if (self.layout == "gptq-v2") != (self.summary.written_label.get("checkpoint_format") == "gptq_v2"):
            yield wrong(
                SCHEME_UNSUPPORTED, "it trusts `checkpoint_format`, so every weight is one step off", "config.py"
            )
        for name in self.summary.biased_modules(zero=True, declared=True):
            reason = "it discards a bias of zeros, and then fails because the architecture has one"
            yield refused(ENGINE_CANNOT_LOAD, reason, "linear.py", name)

    def check_kind(self, kind: LikeModules) -> Iterator[Objection]:
        name, spec = kind.first.name, kind.first.spec
        if roles.is_router(name):
            yield refused(ENGINE_CANNOT_LOAD, "it keeps routers dense", "moe_mlp.py")
        yield from self.check_layer(name, spec)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        yield from self.check_words(spec)
        if roles.leaf(name) in _FUSED:
            yield refused(ENGINE_CANNOT_LOAD, "it cannot split a fused GPTQ module", "module.py")
        for reason in SpecCheck(spec).bits(4).reasons:
            yield refused(SCHEME_UNSUPPORTED, f"it does not take this layer: {reason}", "ext_qmatrix.cpp")
        limits = (
            SpecCheck(spec).multiples(32, 32).full_groups().require(spec.inputs <= 65536, "it has over 65536 inputs")
        )
        limits.require(
            exllamav2_reads_groups(spec),
            f"its group size {spec.group_size} is not the power of two from 32 up that the kernel assumes",
        )
        for reason in limits.reasons:
            yield wrong(SCHEME_UNSUPPORTED, f"it misreads this layer without checking: {reason}", "q_matrix.cu")
        yield from self.check_unwrapped_zeros(spec, "q_matrix.cu")
        yield from self.check_float16(spec)
        yield from exllama_overflow(spec, 32)

    def kernel(self, name: str, spec: Spec) -> str | None:
        return "Exllama"

    def command(self, path: str) -> str:
        return f"python test_inference.py -m {quoted(path)} -p Hello  # in exllamav2's repository"
