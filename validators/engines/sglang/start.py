"""What SGLang needs before it builds a layer: a release that was read, a class for the model, and a label it knows."""

from collections.abc import Iterator

from packaging.version import Version

from gptqkit.formats.containers.json_file import Json
from gptqkit.validators.engines.objections import Objection, caution, refused, unknown
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD, ENGINE_TOO_OLD, ENGINE_VERSION_UNKNOWN
from gptqkit.validators.engines.tables import table_of
from gptqkit.validators.engines.tokenizer_class import has_remote_tokenizer, tokenizer_settings

# The keys that each method reads without a default.
_REQUIRED_KEYS = {
    "gptq": ("bits", "group_size", "desc_act"),
    "gptq_marlin": ("bits", "group_size", "desc_act", "sym"),
    "awq": ("zero_point",),
    "auto-round": ("bits", "group_size", "sym"),
}
_AUTO_ROUND_CHOICES = {
    "packing_format": ("auto_round:auto_gptq", "auto_round:auto_awq", "auto_round:llm_compressor"),
    "backend": ("auto", "gptq", "gptq:marlin", "awq", "awq:marlin", "marlin"),
}


def check_release(profile: Profile) -> Iterator[Objection]:
    """Doubt a release that differs from the nearest one read only in its third number. That is SGLang's minor."""
    version = profile.target.version
    nearest = profile.release
    if nearest.table.release(version) or version.release[:2] != nearest.version.release[:2]:
        return
    reason = f"release {version} was not checked, and may differ from {nearest.name}, the nearest that was"
    yield Objection("unknown", ENGINE_VERSION_UNKNOWN, reason, "known releases")
    model = profile.model
    if version < nearest.version and model.config.ties_embeddings and "lm_head.weight" in model.tensors:
        yield caution(ENGINE_TOO_OLD, "early 0.4 releases fail on a tied head that is stored as well", "llama.py")


def objection_to_label(profile: Profile) -> Objection | None:
    """Why it would not read the quantization settings in config.json."""
    written = profile.summary.written_settings
    if not written or not profile.model.linears:
        return profile.lacks_quantization_config()
    method = str(written.get("quant_method", "")).lower()
    if method == "gptq" and not _has_method(profile, method):
        method = "gptq_marlin"
    if not _has_method(profile, method):
        reason = f"SGLang has no quantization method {method!r} on {profile.target.gpu.name}"
        return refused(ENGINE_CANNOT_LOAD, reason, "model_config.py").from_table()
    if absent := [key for key in _REQUIRED_KEYS.get(method, ()) if written.get(key) is None]:
        reason = f"the config lacks {', '.join(f'`{key}`' for key in absent)}, which SGLang needs"
        return refused(ENGINE_CANNOT_LOAD, reason, "base_config.py")
    return _objection_to_auto_round(written) if method == "auto-round" else None


def _has_method(profile: Profile, method: str) -> bool:
    gpus = profile.release.get("methods", method)
    return gpus == "any" or (gpus == "rocm" and profile.target.gpu.rocm)


def _objection_to_auto_round(written: Json) -> Objection | None:
    for key, choices in _AUTO_ROUND_CHOICES.items():
        if key in written and written[key] not in choices:
            return refused(ENGINE_CANNOT_LOAD, f"SGLang knows no AutoRound `{key}` {written[key]!r}", "auto_round.py")
    return None


def objection_to_architecture(profile: Profile) -> Objection | None:
    """What comes of an architecture for which it has no class. It then looks for one in transformers."""
    config = profile.model.config
    architecture = config.architecture
    if architecture is None:
        return refused(ENGINE_CANNOT_LOAD, "SGLang needs `architectures` in the config, which has none", "registry.py")
    release = profile.release
    if release.has("architectures", architecture):
        return None
    if config.has_remote_code or _transformers_knows_model(profile):
        reason = f"SGLang has no architecture {architecture}, and falls back on transformers, which is not checked"
        return unknown(reason, "model_loader/utils.py").from_table()
    later = [
        other for other in release.table.releases_with("architectures", architecture) if other.version > release.version
    ]
    if later:
        reason = f"SGLang lacks the architecture {architecture}, which came with {later[0].name}"
        return refused(ENGINE_TOO_OLD, reason, "registry.py").from_table()
    reason = f"neither SGLang nor the transformers that SGLang requires has the architecture {architecture}"
    return refused(ENGINE_CANNOT_LOAD, reason, "registry.py").from_table()


def needs_remote_code(profile: Profile) -> bool:
    """Whether the config or the tokenizer opens only with the checkpoint's own code."""
    if profile.model.config.has_remote_code and not _transformers_knows_model(profile):
        return True
    return has_remote_tokenizer(tokenizer_settings(profile.model))


def _transformers_knows_model(profile: Profile) -> bool:
    pinned = Version(profile.release.get("requires", "transformers").removeprefix("=="))
    series = Version(f"{pinned.major}.{pinned.minor}")
    return table_of("transformers").nearest(series).has("model types", profile.model.model_type)
