"""What a report says of the adapter that a conversion carried."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gptqkit.converter.adapters.carry import Carried
from gptqkit.formats.adapters.files import CARRIED_FOLDER
from gptqkit.validators.engines.adapters import served_name, serving_flags, vllm_takes
from gptqkit.validators.engines.target import Target
from gptqkit.validators.proof.adapter import AdapterProof


@dataclass(frozen=True, kw_only=True)
class CarriedAdapter:
    """Where the adapter went, and how it is served. `proof` is None in a dry run.

    `changed` counts the tensors that follow a move of channels, and `renamed` the modules with a new name.
    `vllm_flags` is None if vLLM refuses such an adapter.
    """

    source: str
    destination: str
    name: str
    tensors: int
    changed: int
    renamed: int
    vllm_flags: str | None
    proof: AdapterProof | None


def record_of(carried: Carried, destination: Path) -> CarriedAdapter:
    adapter = carried.original
    path = str(destination / CARRIED_FOLDER)
    return CarriedAdapter(
        source=adapter.folder.title,
        destination=path,
        name=served_name(adapter),
        tensors=len(adapter.entries),
        changed=carried.changed,
        renamed=carried.renamed,
        vllm_flags=serving_flags("vllm", adapter, path) if vllm_takes(adapter) else None,
        proof=carried.proof,
    )


def with_adapter_flags(
    commands: Sequence[str], targets: Sequence[Target], carried: Carried, destination: Path
) -> tuple[str, ...]:
    """Each target's command, with what makes it serve the adapter too."""
    flags = [serving_flags(target.engine, carried.original, str(destination / CARRIED_FOLDER)) for target in targets]
    return tuple(f"{command} {own}".rstrip() for command, own in zip(commands, flags, strict=True))
