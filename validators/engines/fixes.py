"""The next step after an engine's objection."""

from collections.abc import Sequence

from gptqkit.formats.rule import Rule
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD, ENGINE_DEFECT, SCHEME_UNSUPPORTED, TP_MISALIGNED
from gptqkit.validators.engines.target import Target


def fix_for(rule: Rule, target: Target, working_tp: Sequence[int]) -> str | None:
    """The next step for this very target, or None where the rule's own will do."""
    flags = f"--for {target.engine}@{target.version} --gpu {target.gpu.name}"
    if target.tp > 1:
        flags += f" --tp {target.tp}"
    command = f"`gptqkit convert SRC DST {flags}`"
    if rule is TP_MISALIGNED:
        lead = f"Use --tp {' or '.join(map(str, working_tp))}, or run" if working_tp else "Run"
        return f"{lead} {command} to split groups or pad where that helps."
    if rule in (SCHEME_UNSUPPORTED, ENGINE_CANNOT_LOAD, ENGINE_DEFECT):
        return f"{command} rewrites it exactly, where that is possible."
    return None
