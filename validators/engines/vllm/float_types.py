"""The float types that a release of vLLM allows for a model on a card, and the one that `--dtype auto` gives."""

from collections import Counter
from dataclasses import dataclass

from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from gptqkit.formats.model import Model
from gptqkit.validators.engines.tables import Release
from gptqkit.validators.engines.target import Target

_BFLOAT16_CAPABILITY = 80
_FALLS_BACK_SINCE = "0.9"  # until then, a type that the card lacks is an error
_PREFERS_BFLOAT16_SINCE = "0.9.1"  # in place of float32
_READS_HEADERS_SINCE = "0.18"  # for a config that names no type
_GEMMA_LOSES_BFLOAT16 = "0.8.1"  # until then, a Gemma gets bfloat16 in place of float32
_GEMMAS = ("gemma2", "gemma3", "gemma3_text")


@dataclass(frozen=True)
class FloatTypes:
    """The facts of `_get_and_verify_dtype` in config/model.py, and of each platform's `supported_dtypes`."""

    model: Model
    target: Target
    release: Release

    @property
    def forbids_float16(self) -> bool:
        return self.release.has("no float16", self.model.model_type)

    @property
    def allowed(self) -> list[DType]:
        """The types that both the card and the family take, in the order in which vLLM prefers them."""
        gpu = self.target.gpu
        types = []
        if gpu.rocm or gpu.capability >= _BFLOAT16_CAPABILITY:
            types.append(BFLOAT16)
        if not self.forbids_float16:
            types.append(FLOAT16)
        return [*types, FLOAT32]

    @property
    def automatic(self) -> DType:
        """The type that it takes when the command names none. An old release may take one that the card lacks."""
        wanted = self.model.config.stated_dtype or self._unstated()
        if wanted == FLOAT32:
            wanted = self._in_place_of_float32()
        if wanted not in self.allowed and self.target.since(_FALLS_BACK_SINCE):
            return self.allowed[0]
        return wanted

    def _unstated(self) -> DType:
        """The widest float type among the tensors, or the commoner of two that are equally wide."""
        if not self.target.since(_READS_HEADERS_SINCE):
            return FLOAT32
        stored = Counter(tensor.dtype for tensor in self.model.tensors.values())
        if FLOAT32 in stored:
            return FLOAT32
        return max((FLOAT16, BFLOAT16), key=lambda dtype: stored[dtype])

    def _in_place_of_float32(self) -> DType:
        if self.target.since(_PREFERS_BFLOAT16_SINCE):
            return self.allowed[0]
        if self.model.model_type in _GEMMAS and not self.target.since(_GEMMA_LOSES_BFLOAT16):
            return BFLOAT16
        return FLOAT16
