"""vLLM with our plugin."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.layer import Spec
from gptqkit.validators.engines.profile import Objection
from gptqkit.validators.engines.vllm import Vllm


class VllmWithPlugin(Vllm):
    oldest = (0, 35)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        sorted_at_load = self.layout.startswith("gptq") and not roles.expert_of(name)
        yield from super().check_layer(name, spec._replace(act_order=False) if sorted_at_load else spec)

    def kernel(self, name: str, spec: Spec) -> str | None:
        return super().kernel(name, spec._replace(act_order=False))
