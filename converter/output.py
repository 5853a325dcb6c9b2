"""The files that a plan comes to, each with its size known before any is written."""

from dataclasses import dataclass
from functools import cached_property

from gptqkit.converter.plan import Plan
from gptqkit.converter.request import Request
from gptqkit.converter.shards import Shard, lay_out
from gptqkit.formats.config_files import QUANTIZATION_FILES
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import RECEIPT
from gptqkit.formats.sources.folder import File
from gptqkit.formats.sources.suffixes import WEIGHT_SUFFIXES

# These describe the source's form, and would be untrue of the output. recipe.yaml is llm-compressor's.
_STALE_FILES = (*QUANTIZATION_FILES, RECEIPT, "recipe.yaml")
_WORKSPACE_FOLDER = "triton_models/"


@dataclass(frozen=True)
class Output:
    """Every file of the output but its receipt, with what the layout says about them."""

    shards: list[Shard]
    documents: dict[str, bytes]  # configs and the index, by name
    copies: dict[str, File]  # the source's files that are carried over
    loaded_by: tuple[str, ...]
    warnings: tuple[Fault, ...]

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Each file's size in bytes."""
        sizes = {name: file.size for name, file in self.copies.items()}
        sizes |= {name: len(content) for name, content in self.documents.items()}
        for shard in self.shards:
            sizes |= shard.sizes
        return sizes


def lay_out_output(source: Model, plan: Plan, request: Request) -> Output:
    """Give every tensor its file and offset, and choose the source's files that go along."""
    encoding = plan.layout.encode(plan.draft.model, request.tp)
    shards, index = lay_out(encoding, request.max_shard_bytes)
    documents = encoding.documents | index
    copies = {}
    for name, file in source.folder.files.items():
        if name not in documents and _is_carried_over(name, source, raw_output=bool(encoding.raw_folder)):
            copies[name] = file
    warnings = request.policy.apply(encoding.warnings)
    return Output(shards, documents, copies, tuple(encoding.loaded_by), tuple(warnings))


def _is_carried_over(name: str, source: Model, raw_output: bool) -> bool:
    """Everything is, but the weights, the files that describe their old form, and hidden files."""
    if name in source.weight_files or name.endswith(WEIGHT_SUFFIXES) or name.startswith(_WORKSPACE_FOLDER):
        return False
    if name in _STALE_FILES:
        return False
    _, _, base_name = name.rpartition("/")
    if base_name.startswith("."):
        return name == ".gitattributes"
    if name.endswith(".index.json"):
        return raw_output  # lmdeploy's own converter keeps the index, and nothing reads it there
    return True
