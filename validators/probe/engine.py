"""`--for`: the engine's verdict on the checkpoint, and what the run's activations do to its kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Linear
from gptqkit.validators.audit import Audit
from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.engines.rules import FP16_OVERFLOW
from gptqkit.validators.engines.verdict import judge_all
from gptqkit.validators.probe.exllama_arithmetic import FLOAT16_MAX
from gptqkit.validators.probe.headroom import WARNED_BELOW, KernelWatch, Sums
from gptqkit.validators.probe.records import Rescale, at_lengths
from gptqkit.validators.probe.rescales import choose_rescales
from gptqkit.validators.probe.rules import KERNEL_HEADROOM, KERNEL_OVERFLOW

_USE_ANOTHER_KERNEL = "No exact rescale cures this module. Serve it with a kernel that sums in float32, such as Marlin."
_USE_BFLOAT16 = "No rescale cures this. Serve it in bfloat16, on a kernel that has it, such as Marlin."
# Sums below this share of float16's range cannot have overflowed through rounding alone.
_CLEAR_OF_ROUNDING = 0.99


@dataclass(frozen=True)
class EngineOutcome:
    """What the engine would do with the checkpoint."""

    verdict: Verdict | None
    faults: tuple[Fault, ...]
    clauses: tuple[str, ...]  # for the report's verdict
    sums: Mapping[str, Sums]  # by module
    rescales: tuple[Rescale, ...]


def judge_engine(audit: Audit, watch: KernelWatch, static_faults: Sequence[Fault], all_finite: bool) -> EngineOutcome:
    """Ask the engine's profile about the checkpoint, and judge the sums that `watch` measured during the run.

    Unless the run was `all_finite`, some activations never reached the kernel, so it cannot be cleared.
    """
    verdicts, profile_faults = judge_all(audit, [watch.target], static_faults)
    verdict = verdicts[0] if verdicts else None
    clauses = _clauses(watch, verdict, profile_faults, all_finite)

    faults = list(profile_faults)
    if watch.sums:
        # `fp16-overflow` only says that overflow is possible, and that has now been measured.
        faults = [fault for fault in faults if fault.rule is not FP16_OVERFLOW]
    rescales: list[Rescale] = []
    for name, sums in watch.sums.items():
        if not sums.overflows_at and sums.peak <= FLOAT16_MAX / WARNED_BELOW:
            continue
        cure = choose_rescales(audit, name, sums)
        rescales += cure
        faults.append(_kernel_fault(watch, audit.model.linears[name], sums, curable=bool(cure)))
    return EngineOutcome(verdict, tuple(faults), tuple(clauses), watch.sums, tuple(rescales))


def _kernel_fault(watch: KernelWatch, linear: Linear, sums: Sums, curable: bool) -> Fault:
    """The fault of a module whose sums overflow, or nearly do."""
    kernel = f"The exllama kernel of {watch.target} on {watch.target.gpu.name}"
    reach = f"the unscaled sums reach {sums.peak:,.0f}, and float16 ends at {FLOAT16_MAX:,.0f}"
    data = {"peak": sums.peak, "lengths": sorted(sums.overflows_at)}
    if not sums.overflows_at:
        return linear.fault(KERNEL_HEADROOM, f"{kernel} is close to overflow in {linear.name}: {reach}.", data=data)

    overflow = f"{kernel} overflows in {linear.name} {at_lengths(sums.overflows_at)}"
    if sums.output_overflows or sums.peak <= FLOAT16_MAX * _CLEAR_OF_ROUNDING:
        message = f"{overflow}: the module's output exceeds float16's range."
        return linear.fault(KERNEL_OVERFLOW, message, fix=_USE_BFLOAT16, cause="output", data=data)
    message = f"{overflow}: {reach}. Batches of over {watch.most_tokens} tokens take another path."
    fix = _fix_by_rescaling(watch) if curable else _USE_ANOTHER_KERNEL
    return linear.fault(KERNEL_OVERFLOW, message, fix=fix, cause="unscaled sums", data=data)


def _fix_by_rescaling(watch: KernelWatch) -> str:
    """The rule's fix, for the engine and the GPU that were probed."""
    return KERNEL_OVERFLOW.fix.replace("--for vllm", watch.target.flags)


def _clauses(
    watch: KernelWatch, verdict: Verdict | None, profile_faults: Sequence[Fault], all_finite: bool
) -> Iterator[str]:
    """What the report's verdict says of the engine, and then of its kernel."""
    target = watch.target
    objects = any(fault.is_error for fault in profile_faults)
    if objects and verdict and verdict.status == "refused":
        yield f"{target} refuses the checkpoint"
    elif objects:
        yield f"{target} misreads the checkpoint"

    overflowing_lengths = {length for sums in watch.sums.values() for length in sums.overflows_at}
    if overflowing_lengths:
        yield f"the exllama kernel of {target} overflows {at_lengths(overflowing_lengths)}"
    elif watch.sums and all_finite:
        yield f"the exllama kernel of {target} does not overflow on these prompts"
    elif not watch.watched and not objects:
        yield f"{target} runs no module on exllama's float16 sums, so nothing was emulated"
