"""exllamav2 0.3.0 to 0.3.2. It goes by the tensors, and reads only `checkpoint_format` from the config."""

from collections.abc import Iterator
from functools import cached_property

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.reasons import Limit, Reason, SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.exllama import exllamav2_reads_groups
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES
from gptqkit.validators.engines.exllamav2.architecture import check_architecture
from gptqkit.validators.engines.objections import (
    Objection,
    check_exllama_overflow,
    check_unwrapped_zeros,
    check_words,
    misread_zero_format,
    refused,
    refused_for,
    wrong,
)
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD, SCHEME_UNSUPPORTED, TP_MISALIGNED
from gptqkit.validators.engines.summary import LikeModules
from gptqkit.validators.pasting import quoted

_FUSED = ("qkv_proj", "gate_up_proj", "c_attn", "wqkv", "Wqkv")
# It takes a whole block for packed if one leading module is. With a dense leader, each module runs by itself.
_LEADERS = {
    **dict.fromkeys(("k_proj", "v_proj", "o_proj"), "q_proj"),
    **dict.fromkeys(("gate_proj", "down_proj"), "up_proj"),
}
_EXPERT_LEADERS = ("gate_proj", "w1")  # of the first expert
_BLOCK = 32  # of inputs and of outputs, in the kernel
_MOST_INPUTS = 1 << 16  # its permutation has 16-bit entries


class Exllamav2(Profile):
    """exllamav2, which runs each stored module by itself on its one GPTQ kernel."""

    name = "exllamav2"
    package = "exllamav2"
    fuses = False
    exllama_tokens = 32
    exllama_sums_by_lane = True
    runs_every_expert = False

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        return (GPTQ,)

    @property
    def knows_rope_parameters(self) -> bool:
        return False

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        if roles.is_head(name):
            return spec.bits == 8 or spec.outputs % _BLOCK != 0
        return roles.is_router(name) or name in self._leaders_of_partly_dense_blocks

    @cached_property
    def _leaders_of_partly_dense_blocks(self) -> set[str]:
        """The packed modules that make it take a block for packed, although a part of that block is dense."""
        leaders = set()
        for name in self.summary.dense_modules:
            if expert := roles.expert_of(name):
                leaders |= {f"{expert.block}.0.{leaf}" for leaf in _EXPERT_LEADERS}
            elif leader := _LEADERS.get(roles.leaf(name)):
                leaders.add(roles.sibling(name, leader))
        return leaders & self.model.linears.keys()

    def cannot_open(self) -> Objection | None:
        if self.layout not in (GPTQ, GPTQ_V2, DENSE):
            return self.unknown_layout()
        if any(name.endswith(PICKLE_SUFFIXES) for name in self.model.weight_files):
            return refused(ENGINE_CANNOT_LOAD, "exllamav2 reads only .safetensors files, not pickles", "config.py")
        return None

    def check_model(self) -> Iterator[Objection]:
        yield from check_architecture(self.model, self.release)
        yield from self.check_common()
        for name in sorted(self._leaders_of_partly_dense_blocks):
            reason = "exllamav2 takes a whole attention or MLP block to be packed, but part of the block is dense"
            yield refused(ENGINE_CANNOT_LOAD, reason, "attn.py, mlp.py, moe_mlp.py", name)
        if self.target.tp > 1 and self.model.linears:
            yield refused(TP_MISALIGNED, "exllamav2 has no tensor parallelism for GPTQ", "linear.py")
        stored_v2 = self.layout is GPTQ_V2
        declared_v2 = self.summary.written_settings.get("checkpoint_format") == "gptq_v2"
        if stored_v2 != declared_v2:
            yield misread_zero_format("exllamav2, going by `checkpoint_format`,", "config.py", stored_v2=stored_v2)
        for name in self.summary.zero_biases(in_architecture=True):
            reason = "exllamav2 discards a bias of zeros, and then fails because the architecture has one"
            yield refused(ENGINE_CANNOT_LOAD, reason, "linear.py", name)

    def check_modules(self, modules: LikeModules) -> Iterator[Objection]:
        linear = modules.first
        if roles.is_router(linear.name):
            yield refused(ENGINE_CANNOT_LOAD, "exllamav2 needs dense routers, not packed ones", "moe_mlp.py")
        yield from self.check_layer(linear.name, linear.spec)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        yield from check_words(spec)
        if roles.leaf(name) in _FUSED:
            yield refused(ENGINE_CANNOT_LOAD, "exllamav2 cannot split a fused GPTQ module", "module.py")
        yield from refused_for(SpecCheck(spec).bits(4).reasons, "exllamav2's kernel", "ext_qmatrix.cpp")
        for broken in _broken_assumptions(spec):
            reason = f"for exllamav2's kernel, which does not check, {broken}"
            yield wrong(SCHEME_UNSUPPORTED, reason, "q_matrix.cu", limit=broken.limit)
        yield from check_unwrapped_zeros(spec, "q_matrix.cu")
        yield from self.check_float16(spec)
        yield from check_exllama_overflow(spec, self.exllama_tokens)

    def kernel(self, name: str, spec: Spec) -> Kernel | None:
        return Kernel.EXLLAMA

    def command(self, path: str) -> str:
        return f"python test_inference.py -m {quoted(path)} -p Hello  # in exllamav2's repository"


def _broken_assumptions(spec: Spec) -> list[Reason]:
    """What the kernel takes for granted, and this layer does not have."""
    check = SpecCheck(spec).multiples(_BLOCK, _BLOCK).full_groups()
    text = f"the number of inputs must be at most {_MOST_INPUTS}, not {spec.inputs}"
    check.require(spec.inputs <= _MOST_INPUTS, text, Limit.INPUTS)
    text = f"the group size must be a power of two from 32 up, not {spec.group_size}"
    return check.require(exllamav2_reads_groups(spec), text, Limit.GROUP_SIZE).reasons
