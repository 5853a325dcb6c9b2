"""SGLang's own names for a checkpoint's modules, and what a quantization config says under those names."""

import re
from functools import cached_property
from typing import Literal, NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.fragments import NameParts
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.quantization_schemes import Scheme, names_in
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.sglang.features import Features
from gptqkit.validators.engines.towers import is_in_tower

# How the names of a wrapped decoder's layers begin, in checkpoints and in engines.
_DECODER_SPELLINGS = ("model.language_model.layers.", "language_model.model.layers.", "model.layers.")
_LAYER_NUMBER = re.compile(r"\.layers\.(\d+)\.")
_DRAFT = re.compile(r"(?:^|\.)mtp[._]")


class _Wrapper(NamedTuple):
    """How one of its multimodal classes names and builds its parts."""

    decoder: str
    tower: Literal["dense", "as configured", "not read"]


_QWEN2_VL = _Wrapper("model.layers.", "as configured")
_QWEN3_VL = _Wrapper("model.language_model.layers.", "dense")
# By the file of the class.
_WRAPPERS = {
    "qwen2_vl.py": _QWEN2_VL,
    "qwen2_5_vl.py": _QWEN2_VL,
    "kimi_k25.py": _Wrapper("model.layers.", "dense"),
    "glm4v.py": _Wrapper("model.layers.", "not read"),
    "qwen3_vl.py": _QWEN3_VL,
    "qwen3_vl_moe.py": _QWEN3_VL,
    "qwen3_5.py": _QWEN3_VL,
    "gemma3_mm.py": _Wrapper("language_model.model.layers.", "as configured"),
    "mllama4.py": _Wrapper("language_model.model.layers.", "as configured"),
    "llava.py": _Wrapper("language_model.model.layers.", "as configured"),
    "mistral.py": _Wrapper("language_model.model.layers.", "as configured"),
}


class Names:
    """Reads the profile's quantization config as SGLang does while it builds the model."""

    def __init__(self, profile: Profile, features: Features, is_auto_round: bool) -> None:
        self._profile = profile
        self._features = features
        self._is_auto_round = is_auto_round
        self._quantization = profile.model.quantization
        self._architecture = profile.model.config.architecture or ""
        self._wrapper = _WRAPPERS.get(profile.release.get("architectures", self._architecture))

    # What it builds

    def is_draft(self, module: str) -> bool:
        """Whether the module is in a multi-token prediction layer, which it builds only for speculative decoding."""
        if _DRAFT.search(module):
            return True
        config = self._profile.model.config
        number = _LAYER_NUMBER.search(module)
        if number is None or config.layers is None or is_in_tower(module):
            return False
        return config.draft_layers > 0 and int(number[1]) >= config.layers

    def is_always_dense(self, module: str) -> bool:
        """Whether it builds the module without a look at the quantization config."""
        return is_in_tower(module) and self._wrapper is not None and self._wrapper.tower == "dense"

    def is_known_to_follow_config(self, module: str) -> bool:
        """Whether the code that builds the module was seen to ask the quantization config."""
        if is_in_tower(module):
            return self._wrapper is not None and self._wrapper.tower == "as configured"
        return roles.split_of(module) != "none" or self._profile.joins(module)

    def spellings(self, module: str) -> list[str]:
        """Its name for the module, before any fusion. There are several if the wrapper's code was not read."""
        if is_in_tower(module):
            if self._wrapper is None:
                return [module]
            return [re.sub(r"\.attn\.qkv$", ".attn.qkv_proj", module.removeprefix("model."))]
        stored = next((start for start in _DECODER_SPELLINGS if module.startswith(start)), None)
        if stored is None:
            return [module]
        rest = module.removeprefix(stored)
        if self._wrapper is not None:
            return [self._wrapper.decoder + rest]
        if "language_model" in stored:
            return [start + rest for start in _DECODER_SPELLINGS]
        return [module]

    # What the config tells it

    def schemes(self, module: str) -> list[Scheme | None]:
        """The module's settings under each of its spellings. None stands for dense."""
        layout = self._profile.layout
        if self._is_auto_round:
            return [self._auto_round_scheme(module)]
        if layout is COMPRESSED_TENSORS:
            return self._compressed_tensors_schemes(module)
        if layout is AWQ:
            return [None if self._awq_skips(module, name) else Scheme() for name in self.spellings(module)]
        return [self._gptq_scheme(module, name) for name in self.spellings(module)]

    def _auto_round_scheme(self, module: str) -> Scheme | None:
        """It strips the wrappers from the config's names and from its own, so the stored name will do."""
        if self._quantization.listed(module) is False:
            return None
        return self._quantization.scheme(module)

    def _compressed_tensors_schemes(self, module: str) -> list[Scheme | None]:
        # A class with renamings applies them to the config's lists, which then fit its own names.
        if self._profile.release.has("renamings", self._architecture):
            return [self._quantization.scheme(module)]
        return [self._quantization.scheme(name) for name in self.spellings(module)]

    def _gptq_scheme(self, module: str, name: str) -> Scheme | None:
        if roles.expert_of(module):
            return self._quantization.base  # no rule is tried on experts
        tried = [self._layer_name(module, name)]
        if self._features.matches_parts:
            tried.append(name)
        found = [rule for each in tried if (rule := self._quantization.dynamic_rule(each, exclusions_first=False))]
        if not found:
            return self._quantization.base
        return min(found, key=lambda rule: self._rule_positions[rule.key]).scheme

    @cached_property
    def _rule_positions(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(self._quantization.settings["dynamic"])}

    def _awq_skips(self, module: str, name: str) -> bool:
        """Whether `modules_to_not_convert` has a piece of the layer's name. No renaming is applied to that list."""
        if roles.expert_of(module) and not self._features.skips_awq_experts:
            return False
        tried = [self._layer_name(module, name)]
        if self._features.matches_parts and self._knows_parts(roles.leaf(tried[0])):
            tried.append(name)
        return any(map(self._not_converted.matches, tried))

    @cached_property
    def _not_converted(self) -> NameParts:
        return NameParts(names_in(self._quantization.settings.get("modules_to_not_convert")))

    def _knows_parts(self, fused: str) -> bool:
        """Whether its AWQ method can learn which modules a fused layer joins."""
        tabled = self._profile.release.get("fused", self._architecture) or {}
        return fused in ("qkv_proj", "gate_up_proj", "fused_qkv_a_proj_with_mqa") or fused in tabled

    def _layer_name(self, module: str, name: str) -> str:
        """Its name for the layer that holds the module, which it calls `name`."""
        if not self._profile.joins(module):
            return name
        return roles.names_in_engines(roles.served_name(name))[-1]
