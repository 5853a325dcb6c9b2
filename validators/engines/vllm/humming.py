"""Humming, the kernel that vLLM falls back on. It is a package of its own, which accepts nearly any layer."""

from gptqkit.formats.kernels.linear import MARLIN_GROUP_SIZES
from gptqkit.formats.kernels.reasons import scheme_in_words
from gptqkit.validators.engines.objections import Objection, caution, refused, unknown
from gptqkit.validators.engines.rules import ENGINE_SUSPECT, SCHEME_UNSUPPORTED
from gptqkit.validators.engines.vllm.layer import VllmLayer

_SOURCE = "humming.py"


def only_humming(layer: VllmLayer) -> Objection:
    """The doubt about a layer that no other kernel takes. What Humming does after loading has not been read."""
    spec = layer.spec
    reason = f"of vLLM's kernels only Humming takes a layer of {scheme_in_words(spec)}"
    if layer.profile.is_plan:
        reason += ", and gptqkit writes no output for that kernel alone"
        return refused(SCHEME_UNSUPPORTED, reason, _SOURCE).unseen_by_load()
    if spec.group_size in MARLIN_GROUP_SIZES:
        return caution(ENGINE_SUSPECT, f"{reason}, and that kernel's own limits have not been checked", _SOURCE)
    reason += ", and only a run on a GPU shows whether that kernel has such groups"
    return unknown(reason, _SOURCE).unseen_by_load()
