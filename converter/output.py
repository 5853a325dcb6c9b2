"""The files that a plan comes to, each with its size known before any is written."""

from dataclasses import dataclass
from functools import cached_property

from gptqkit.converter.adapters.steps import steps_of, warn_of
from gptqkit.converter.carried_files import carry_files
from gptqkit.converter.plan import Plan
from gptqkit.converter.request import Request
from gptqkit.converter.shards import Shard, lay_out
from gptqkit.converter.unchanged import encode_as_stored, form_files, header_metadata
from gptqkit.formats.adapters.history import Step, recorded_steps
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.sources.folder import File, HeldFile
from gptqkit.formats.sources.suffixes import SAFETENSORS_SUFFIX


@dataclass(frozen=True)
class Output:
    """Every file of the output but its receipt, with what the layout says about them."""

    shards: list[Shard]
    documents: dict[str, bytes]  # configs and the index, by name
    copies: dict[str, File]  # the source's files that are carried over
    loaded_by: tuple[str, ...]
    warnings: tuple[Fault, ...]
    history: tuple[Step, ...] = ()  # of its hidden channels, with what earlier conversions did

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Each file's size in bytes."""
        sizes = {name: file.size for name, file in self.copies.items()}
        sizes |= {name: len(content) for name, content in self.documents.items()}
        for shard in self.shards:
            sizes |= shard.sizes
        return sizes


def lay_out_output(source: Model, plan: Plan, request: Request, receipt: Json | None = None) -> Output:
    """Give every tensor its file and offset, and choose the source's files that go along. `receipt` is the source's."""
    if plan.unchanged:
        encoding = encode_as_stored(source, request.tp)
        metadata = header_metadata(source)
    else:
        encoding = plan.layout.encode(plan.draft.model, request.tp)
        metadata = {}
    rewrites = {rewrite.kind for rewrite in plan.draft.rewrites}
    carried = carry_files(source, rewrites, raw_output=bool(encoding.raw_folder))
    # Without an index, engines load every safetensors file at the top as part of the model.
    has_neighbours = any("/" not in name and name.endswith(SAFETENSORS_SUFFIX) for name in carried.copies)
    shards, index = lay_out(encoding, request.max_shard_bytes, always_index=has_neighbours, metadata=metadata)
    files = plan.draft.model.folder.files
    rewritten = {name: file.content for name, file in files.items() if isinstance(file, HeldFile)}
    documents = rewritten | encoding.documents | index
    copies = {name: file for name, file in carried.copies.items() if name not in documents}
    if plan.unchanged:
        copies |= form_files(source)
    steps = steps_of(plan.draft.moves, source, request.dry_run)
    warnings = request.policy.apply([*encoding.warnings, *carried.warnings, *warn_of(steps, bool(request.adapter))])
    history = (*recorded_steps(receipt), *steps)
    return Output(shards, documents, copies, tuple(encoding.loaded_by), tuple(warnings), history)
