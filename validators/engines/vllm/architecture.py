"""How vLLM finds a config class by `model_type`, and the model's code by `architectures`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from packaging.specifiers import SpecifierSet

from gptqkit.formats import limits
from gptqkit.formats.model import Model
from gptqkit.validators.engines.objections import Objection, caution, refused, unknown
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD, ENGINE_LIBRARY_RELEASE, ENGINE_TOO_OLD
from gptqkit.validators.engines.tables import Release, table_of
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.transformers_releases import first_with, oldest_has

_REGISTRY = "registry.py"
_CONFIG_READER = "transformers_utils/config.py"
_TRANSFORMERS_BACKEND_SINCE = "0.7.2"
_BACKEND_BY_MODEL_TYPE_SINCE = "0.35"
_TRANSFORMERS_5_SINCE = "0.12"  # until then it reads a tokenizer's `all_special_tokens_extended`, which 5 lacks
_SUFFIXES_SINCE = "0.10.1"
_DEFAULT_ARCHITECTURE_SINCE = "0.11.1"
# An architecture that it lacks stands for one that differs only in this suffix. The order is vLLM's.
_GENERATING_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration", "ChatModel", "LMHeadModel")
_SUFFIXES = (
    *_GENERATING_SUFFIXES,
    *("ForTextEncoding", "EmbeddingModel", "ForSequenceClassification", "ForTokenClassification"),
    *("ClassificationModel", "ForRewardModeling", "RewardModel", "Model"),
)
# The backend puts its own attention into a model, which code with an attention class of its own must allow.
_ATTENTION_CLASS = rb"class \w*Attention\w*\("
_ALLOWS_OTHER_ATTENTION = rb"ALL_ATTENTION_FUNCTIONS|_supports_attention_backend"


@dataclass(frozen=True)
class Architecture:
    """A checkpoint's architecture, as one release of vLLM resolves it."""

    model: Model
    target: Target

    @cached_property
    def release(self) -> Release:
        return table_of("vllm").nearest(self.target.version)

    @cached_property
    def transformers_versions(self) -> SpecifierSet:
        """The releases of transformers with which it runs."""
        required = SpecifierSet(self.release.get("requires", "transformers"))
        return required if self.target.since(_TRANSFORMERS_5_SINCE) else required & "<5"

    @property
    def name(self) -> str:
        """The name under which to look the model up in the table. It is the config's own if the registry has none."""
        return self.registered or self.model.config.architecture or ""

    @property
    def registered(self) -> str | None:
        """The name under which the registry has the model's code. None if it has none."""
        names = self.model.config.architectures
        candidates = list(names)
        if self.target.since(_SUFFIXES_SINCE):
            # An unregistered class that generates goes to the transformers backend first.
            for name in names:
                if not (name.endswith(_GENERATING_SUFFIXES) and self._is_in_transformers):
                    candidates += _with_other_suffixes(name)
        if usual := self._usual_class_on_backend():
            candidates.append(usual)
        return next((name for name in candidates if self.release.has("architectures", name)), None)

    def _usual_class_on_backend(self) -> str | None:
        """The family's usual class, where the backend runs that and would build the same under any other name."""
        if not self.target.since(_BACKEND_BY_MODEL_TYPE_SINCE) or not self._is_in_transformers:
            return None
        usual = f"{self.model.config.family.class_prefix}ForCausalLM"
        return usual if self.release.get("architectures", usual) == "transformers" else None

    @property
    def has_own_config(self) -> bool:
        return self.release.has("own configs", self.model.model_type)

    @property
    def needs_remote_code(self) -> bool:
        """Whether the config's class or the model's comes from the checkpoint's own code."""
        config = self.model.config
        if self._is_in_transformers:
            return False
        if config.remote_class("AutoConfig") and not self.has_own_config:
            return True
        name = self.registered
        is_on_backend = name is None or self.release.get("architectures", name) == "transformers"
        return is_on_backend and config.remote_class("AutoModel") is not None

    @property
    def _is_in_transformers(self) -> bool:
        return oldest_has("model types", self.model.model_type, self.transformers_versions)

    def check(self) -> Iterator[Objection]:
        """Judge whether it finds the model's code, and then a class for its config."""
        if not self.model.config.architectures:
            yield self._without_a_name()
        elif (name := self.registered) is None:
            yield self._unregistered().from_table()
        elif self.release.get("architectures", name) == "draft":
            yield unknown(f"vLLM loads {name} only as another model's draft, which is not checked", _REGISTRY)
        else:
            yield from (objection.from_table() for objection in self._check_config_class())

    def _without_a_name(self) -> Objection:
        if self.target.since(_DEFAULT_ARCHITECTURE_SINCE) and self._is_in_transformers:
            reason = "the config has no `architectures`, so vLLM takes the model for one that only embeds text"
            return refused(ENGINE_CANNOT_LOAD, reason, _CONFIG_READER).unseen_by_load()
        return refused(ENGINE_CANNOT_LOAD, "vLLM needs `architectures` in the config, which has none", _REGISTRY)

    def _check_config_class(self) -> Iterator[Objection]:
        model_type = self.model.model_type
        if self.has_own_config or self._is_in_transformers or self.model.config.remote_class("AutoConfig"):
            return
        if allowed := first_with("model types", model_type, self.transformers_versions):
            reason = f"vLLM reads the model_type {model_type!r} only with transformers {_series(allowed)} or later"
            yield caution(ENGINE_LIBRARY_RELEASE, reason, _CONFIG_READER)
        elif releases := table_of("transformers").releases_with("model types", model_type):
            known = f"transformers {_series(releases[0])} to {_series(releases[-1])}"
            required = f"transformers{self.transformers_versions}"
            reason = f"the model_type {model_type!r} is in {known}, but vLLM requires {required}"
            yield refused(ENGINE_TOO_OLD, reason, _CONFIG_READER)
        else:
            reason = f"vLLM has no config class for the model_type {model_type!r}, and `auto_map` names none"
            yield refused(ENGINE_CANNOT_LOAD, reason, _CONFIG_READER)

    def _unregistered(self) -> Objection:
        """What comes of an architecture that the registry lacks."""
        name = self.model.config.architectures[0]
        releases = self.release.table.releases_with("architectures", name)
        later = [release for release in releases if release.version > self.release.version]
        if later:
            lack = f"vLLM has the architecture {name} only from {later[0].version} on"
        elif self.release.has("moved to plugins", name):
            lack = f"vLLM has the architecture {name} only through a plugin"
        elif releases:
            lack = f"vLLM dropped the architecture {name} after {releases[-1].version}"
        else:
            lack = f"vLLM has no architecture {name}"
        if self._may_use_backend(counts_on_upgrade=not later):
            return unknown(f"{lack}, and tries the transformers backend, which is not checked", _REGISTRY)
        return refused(ENGINE_TOO_OLD if later else ENGINE_CANNOT_LOAD, lack, _REGISTRY)

    def _may_use_backend(self, *, counts_on_upgrade: bool) -> bool:
        """Whether it could run transformers' code for the model, or the checkpoint's own."""
        if not self.target.since(_TRANSFORMERS_BACKEND_SINCE):
            return False
        if self._is_in_transformers:
            return True
        if counts_on_upgrade and first_with("model types", self.model.model_type, self.transformers_versions):
            return True
        return _remote_model_may_suit(self.model)


def _with_other_suffixes(name: str) -> list[str]:
    suffix = next((suffix for suffix in _SUFFIXES if name.endswith(suffix)), None)
    if suffix is None:
        return []
    return [name.removesuffix(suffix) + other for other in _SUFFIXES]


def _remote_model_may_suit(model: Model) -> bool:
    """Whether the checkpoint names model code that the backend could take. The code is searched, and never run."""
    reference = model.config.remote_class("AutoModel")
    if reference is None:
        return False
    if "--" in reference:
        return True  # it lies in another repository
    file = model.folder.files.get(f"{reference.rpartition('.')[0]}.py")
    if file is None:
        return False
    code = file.read(0, limits.JSON_BYTES)
    return bool(re.search(_ALLOWS_OTHER_ATTENTION, code)) or not re.search(_ATTENTION_CLASS, code)


def _series(release: Release) -> str:
    """The table of transformers holds one patch of each minor release."""
    return f"{release.version.major}.{release.version.minor}"
