"""Whether a release of vLLM has the quantization method that a config names, and can parse its settings."""

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.validators.engines.compressed_tensors_parser import check_config_groups
from gptqkit.validators.engines.objections import Objection, refused
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD

_AUTO_ROUND = "auto-round"
_INC_SINCE = "0.15"  # from then, the method `inc` takes AutoRound's checkpoints
# The methods that ROCm gained late, or never, from `supported_quantization` in platforms/rocm.py.
_ON_ROCM_SINCE = {"compressed-tensors": "0.6.2", "inc": "0.28", _AUTO_ROUND: None, "marlin": None}


def check_method(profile: Profile) -> Iterator[Objection]:
    """Judge `quant_method`, and what a library parses on the method's behalf."""
    settings = profile.summary.written_settings
    label = settings.get("quant_method")
    if not isinstance(label, str):
        return
    method = _method_for(label, profile)
    if not profile.release.has("methods", method):
        releases = profile.release.table.releases_with("methods", method)
        reason = f"vLLM has no quantization method {label!r}"
        if releases and releases[0].version > profile.release.version:
            reason += f" before {releases[0].version}"
        yield refused(ENGINE_CANNOT_LOAD, reason, "quantization/__init__.py").from_table()
    elif profile.target.gpu.rocm and not _runs_on_rocm(method, profile):
        yield refused(ENGINE_CANNOT_LOAD, f"vLLM has no quantization method {label!r} on ROCm", "rocm.py")
    if profile.layout is COMPRESSED_TENSORS and (pinned := profile.release.get("requires", "compressed-tensors")):
        yield from check_config_groups(settings, SpecifierSet(pinned))


def _method_for(label: str, profile: Profile) -> str:
    method = label.lower().replace("compressed_tensors", "compressed-tensors")
    if method == _AUTO_ROUND and profile.target.since(_INC_SINCE):
        return "inc"
    return method


def _runs_on_rocm(method: str, profile: Profile) -> bool:
    if method not in _ON_ROCM_SINCE:
        return True
    first = _ON_ROCM_SINCE[method]
    return first is not None and profile.target.since(first)
