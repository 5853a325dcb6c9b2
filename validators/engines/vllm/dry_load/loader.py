"""Put a profile's checkpoint and flags to the worker, and say its answer in our own terms."""

import shlex

from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.layouts.base import Encoding
from gptqkit.validators.engines.loads import NOT_ASKED, Load
from gptqkit.validators.engines.objections import Objection, caution
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.records import Status
from gptqkit.validators.engines.rules import DRAFT_CANNOT_LOAD, DRY_LOAD_FAILED, ENGINE_CANNOT_LOAD
from gptqkit.validators.engines.vllm.dry_load.outline import outline_of_planned, outline_of_stored
from gptqkit.validators.engines.vllm.dry_load.process import WorkerProcess
from gptqkit.validators.engines.vllm.dry_load.worker.messages import Answer
from gptqkit.validators.engines.vllm.plugin import VllmWithPlugin
from gptqkit.validators.engines.vllm.profile import Vllm

_SOURCE = "dry load"
_PATH = "SRC"
_KERNELS = {
    "MacheteLinearKernel": Kernel.MACHETE,
    "MarlinLinearKernel": Kernel.MARLIN,
    "ExllamaLinearKernel": Kernel.EXLLAMA,
    "HummingLinearKernel": Kernel.HUMMING,
    "TritonW4A16LinearKernel": Kernel.TRITON_W4A16,
    "RDNA3W4A16LinearKernel": Kernel.RDNA3,
    "RDNAHybridW4A16LinearKernel": Kernel.RDNA_HYBRID,
    "AutoAWQLinearMethod": Kernel.AWQ,
    "MARLIN MoE": Kernel.MARLIN_MOE,
    "HUMMING MoE": Kernel.HUMMING_MOE,
    "TRITON MoE": Kernel.TRITON_MOE,
}


class VllmDryLoader:
    """Stock vLLM, in the Python that has it."""

    def __init__(self, python: str) -> None:
        self._python = python
        self._worker: WorkerProcess | None = None

    def load(self, profile: Profile, planned: Encoding | None) -> Load:
        """Load the checkpoint with the flags of the command that gptqkit prints for it."""
        if isinstance(profile, VllmWithPlugin) and profile.claimed:
            return NOT_ASKED
        try:
            outline = outline_of_planned(planned, profile.model.folder) if planned else outline_of_stored(profile.model)
        except CheckpointError as error:
            return _as_load(Answer(failure=f"{error.faults[0].file} could not be read"))
        if self._worker is None:
            self._worker = WorkerProcess(self._python)
        answer = self._worker.ask(outline, profile.target.gpu.name, _flags_of(profile))
        if answer.refusal and isinstance(profile, Vllm) and profile.architecture.needs_remote_code:
            answer = Answer(failure="the model needs its remote code, which a dry load never runs")
        return _as_load(answer)

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def _flags_of(profile: Profile) -> list[str]:
    """The flags of the printed command, but for the one that would run the checkpoint's own code."""
    words = shlex.split(profile.command(_PATH))
    flags = words[words.index(_PATH) + 1 :]
    return [flag for flag in flags if flag != "--trust-remote-code"]


def _as_load(answer: Answer) -> Load:
    if answer.failure:
        reason = f"the dry load broke ({answer.failure}), so the verdict comes from gptqkit's tables"
        return Load(cautions=(caution(DRY_LOAD_FAILED, reason, _SOURCE),))
    objection = None
    if answer.problem:
        status: Status = "refused" if answer.refusal else "silently wrong"
        objection = Objection(status, ENGINE_CANNOT_LOAD, answer.problem, _SOURCE, evidence="engine")
    cautions = []
    if answer.draft_problem:
        reason = f"the draft model does not load, since {answer.draft_problem}"
        cautions.append(caution(DRAFT_CANNOT_LOAD, reason, _SOURCE))
    return Load(
        decided=True,
        objection=objection,
        cautions=tuple(cautions),
        kernels=tuple(dict.fromkeys(map(_kernel_name, answer.kernels))),
        float_type=answer.float_type,
        draft_loads=answer.draft_loads,
    )


def _kernel_name(in_vllm: str) -> str:
    """Our name for a kernel, or else vLLM's."""
    if in_vllm in _KERNELS:
        return _KERNELS[in_vllm].value
    return in_vllm.removesuffix("LinearKernel")
