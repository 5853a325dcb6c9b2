"""Do no harm: a source that its engine serves keeps its configs byte for byte, and its tensors as they are stored."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from gptqkit.converter.plan import Plan, all_served, none_refuses
from gptqkit.converter.plan_verdict import judge_source
from gptqkit.converter.request import Request
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.source import AuditedSource
from gptqkit.formats.containers.pickle_file import read_pickle
from gptqkit.formats.containers.safetensors_file import read_header
from gptqkit.formats.dtypes import Array
from gptqkit.formats.file_names import is_form_file
from gptqkit.formats.layouts.base import Encoding, Job, copy_job
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import RECEIPT
from gptqkit.formats.sources.folder import File
from gptqkit.formats.sources.suffixes import PICKLE_SUFFIXES
from gptqkit.formats.tensor import Tensor


def unchanged_or_rewritten(source: AuditedSource, request: Request, rewrite: Callable[[], Plan]) -> Plan:
    """The source as it is, if its engine serves it or no rewrite is known to do better. Otherwise the rewrite."""
    if not request.targets or _asks_for_a_change(request) or not source.is_whole:
        return rewrite()
    verdicts, faults = judge_source(source, request.targets)
    draft = Draft(source.model, source.audit.blueprint)
    unchanged = Plan(draft, source.model.layout, faults, request.targets, verdicts, unchanged=True)
    if all_served(verdicts):
        return unchanged
    rewritten = rewrite()
    if none_refuses(verdicts) and not rewritten.is_served:
        return unchanged
    return rewritten


def _asks_for_a_change(request: Request) -> bool:
    """Whether a flag changes values, or how they are read. --act-order only says what to do about a refusal."""
    options = request.options
    return bool(request.dtype or request.exponents or options.zero_format or options.zero_rule)


def form_files(model: Model) -> dict[str, File]:
    """The files that describe the stored weights: config.json and the label's copies."""
    return {name: file for name, file in model.folder.files.items() if is_form_file(name) and name != RECEIPT}


def header_metadata(model: Model) -> dict[str, str]:
    """What the headers of the weights files say besides tensors. Some producers leave their mark only there."""
    metadata: dict[str, str] = {}
    for entries in model.weight_files.values():
        metadata |= entries
    return metadata


def encode_as_stored(model: Model, tp: int) -> Encoding:
    """The jobs that copy every stored tensor under its own name. There are no documents, as `form_files` go along."""
    if model.layout.is_workspace:
        # Its files have no headers, so only its layout can list them.
        encoding = model.layout.encode(model, tp)
        kept = form_files(model)
        documents = {name: content for name, content in encoding.documents.items() if name not in kept}
        return replace(encoding, documents=documents, warnings=[])

    jobs = []
    parts_by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in _stored_tensors(model).items():
        module = _packed_module_of(name, model)
        if module is None:
            # The model's own tensor is checked as it is read.
            jobs.append(copy_job(name, model.tensors.get(name, tensor)))
        else:
            parts_by_module[module][name] = tensor
    for module, parts in parts_by_module.items():
        outline = {name: (tensor.dtype, tensor.shape) for name, tensor in parts.items()}
        jobs.append(Job(outline, partial(_named_blocks, parts), (module,)))
    return Encoding(jobs, documents={}, loaded_by=[])


def _stored_tensors(model: Model) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in model.weight_files:
        file = model.folder.files[name]
        if name.endswith(PICKLE_SUFFIXES):
            tensors |= read_pickle(file)
        else:
            tensors |= read_header(file).tensors
    return tensors


def _packed_module_of(tensor: str, model: Model) -> str | None:
    """The packed module that a stored tensor is a part of, if any. A bias is a tensor of its own."""
    if tensor in model.tensors:
        return None
    holder = tensor.rpartition(".")[0]
    while holder and holder not in model.linears:
        holder = holder.rpartition(".")[0]
    return holder or None


def _named_blocks(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Array]]:
    for name, tensor in tensors.items():
        for block in tensor.blocks():
            yield name, block
