"""`convert --adapter`: plan the adapter's files in the output, and prove them once they are written."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gptqkit.converter.adapters.names import new_names, renamed_settings
from gptqkit.converter.adapters.stacks import followed_stack, stack_obstacle
from gptqkit.converter.adapters.tensors import followed, moves_of, obstacle
from gptqkit.converter.output import Output
from gptqkit.converter.plan import Plan
from gptqkit.converter.request import Request
from gptqkit.converter.rewrites.moves import ChannelMove
from gptqkit.converter.source import AuditedSource
from gptqkit.formats import file_names
from gptqkit.formats.adapters.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARRIED_FOLDER, WEIGHTS_NAMES
from gptqkit.formats.adapters.history import Step, mark
from gptqkit.formats.adapters.reader import Adapter, Entry, Part, open_adapter
from gptqkit.formats.adapters.sites import Sites
from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.json_file import dump
from gptqkit.formats.containers.tensor_file import TensorFile
from gptqkit.formats.faults import CheckpointError, Fault, errors_among
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.model import Model
from gptqkit.formats.reader import open_model
from gptqkit.formats.sources.folder import File, Folder, HeldFile, LocalFile, open_folder
from gptqkit.formats.sources.resolve import is_remote
from gptqkit.formats.sources.weight_names import is_training_state
from gptqkit.formats.tensor import Tensor
from gptqkit.formats.workers import Workers
from gptqkit.validators.engines.adapters import unserved
from gptqkit.validators.proof.adapter import AdapterProof, prove_adapter
from gptqkit.validators.rules.adapters import ADAPTER_UNCARRIED, misfits, own_faults
from gptqkit.validators.rules.side_files import FILE_LEFT_OUT
from gptqkit.validators.scan import check_unchanged


@dataclass(frozen=True)
class Carried:
    """An adapter as the output will hold it."""

    original: Adapter
    files: dict[str, File]  # by their names in the adapter's folder
    changed: int  # how many tensors follow a move of channels
    renamed: int  # how many modules have a new name
    faults: tuple[Fault, ...]  # none is an error
    proof: AdapterProof | None = None


def plan_carrying(
    folder: Folder, source: AuditedSource, plan: Plan, history: Sequence[Step], request: Request
) -> Carried:
    """Check the adapter against the source, and work out its files. `history` is the output's.

    Raises CheckpointError if it does not fit the source, or cannot follow the plan's rewrites.
    """
    adapter = open_adapter(folder)
    found = [*own_faults(adapter, is_remote(folder)), *misfits(adapter, source.audit.model, source.audit.receipt)]
    faults = request.policy.apply([*found, *unserved(adapter, plan.targets, plan.draft.model), *_left_out(folder)])
    if errors_among(faults):
        raise CheckpointError(*faults)
    if unsound := [fault for fault in errors_among(found) if fault.tensor]:
        # Tensors that do not fit have no channels to follow, whatever is ignored.
        raise CheckpointError(*(replace(fault, fatal=True) for fault in unsound))

    before = Sites(source.audit.model)
    after = Sites(plan.draft.model)
    names = new_names(adapter, before, after)
    moves = _moves_by_module(adapter, before, plan.draft.moves)
    if obstacles := [*_obstacles(adapter, source.model, before, moves), *_lost_modules(adapter, names, before, after)]:
        raise CheckpointError(*obstacles, *faults)

    tensors: dict[str, Tensor] = {}
    changed = 0
    for entry in adapter.entries:
        tensor = _followed(entry, adapter, before, moves.get(entry.module, ()))
        changed += tensor is not entry.tensor
        tensors[entry._replace(module=names.get(entry.module, entry.module)).name] = tensor
    settings = renamed_settings(adapter, names)
    if changed or names:
        # PEFT fetches the base model that is named here, which the adapter no longer fits.
        settings = settings | {"base_model_name_or_path": request.destination.resolve().name, "revision": None}

    files = {name: file for name, file in folder.files.items() if _goes_along(name, folder)}
    files[ADAPTER_CONFIG] = HeldFile(ADAPTER_CONFIG, dump(settings))
    files[ADAPTER_WEIGHTS] = TensorFile(ADAPTER_WEIGHTS, tensors, adapter.metadata | mark(history))
    return Carried(adapter, files, changed, len(names), tuple(faults))


def _followed(entry: Entry, adapter: Adapter, sites: Sites, moves: Sequence[ChannelMove]) -> Tensor:
    """The tensor after the moves of its module."""
    site = sites.find(entry.module) if moves else None
    if site is None:
        return entry.tensor
    if site.experts:
        by_mlp = _by_mlp(sites, moves)
        return followed_stack(entry, site, [by_mlp[mlp] for mlp in site.mlps])
    return followed(entry, site, moves, Part.MAGNITUDE in adapter.modules[entry.module])


def _by_mlp(sites: Sites, moves: Sequence[ChannelMove]) -> dict[str, list[ChannelMove]]:
    by_mlp = defaultdict(list)
    for move in moves:
        by_mlp[sites.key(move.down)].append(move)
    return by_mlp


def _moves_by_module(adapter: Adapter, sites: Sites, moves: Sequence[ChannelMove]) -> dict[str, list[ChannelMove]]:
    """The moves that each module of the adapter must follow, for those that have any."""
    by_mlp = _by_mlp(sites, moves)
    by_module = {}
    for module, parts in adapter.modules.items():
        site = sites.around(module) if Part.UNKNOWN in parts else sites.find(module)
        if site is None:
            # What lies in no module may depend on any channel. A head of the adapter's own does not.
            by_module[module] = list(moves) if Part.UNKNOWN in parts else []
        else:
            by_module[module] = moves_of(site, [move for mlp in site.mlps for move in by_mlp[mlp]])
    return {module: own for module, own in by_module.items() if own}


def _obstacles(
    adapter: Adapter, model: Model, sites: Sites, moves: Mapping[str, Sequence[ChannelMove]]
) -> Iterator[Fault]:
    """A fault for each module that cannot follow its moves."""
    unknown_keys = ", ".join(f"`{key}`" for key in adapter.settings.unknown_keys)
    stacking = model.config.decoder_family.naming.stacking
    is_interleaved = stacking is not None and stacking.interleaved
    for module, own in moves.items():
        parts = adapter.modules[module]
        site = sites.around(module)
        why = stack_obstacle(parts, is_interleaved) if site and site.experts else obstacle(parts, site, own)
        if unknown_keys and not why:
            why = f"gptqkit does not know the effect of its {unknown_keys}"
        if why:
            kinds = ", ".join(dict.fromkeys(move.kind.value for move in own))
            message = f"The adapter cannot follow the change of hidden channels ({kinds}), since {why}."
            yield Fault(ADAPTER_UNCARRIED, message, tensor=next(iter(parts.values())).name, fatal=True, cause=why)


def _lost_modules(adapter: Adapter, names: Mapping[str, str], before: Sites, after: Sites) -> Iterator[Fault]:
    """A fault for each module that the output no longer has, as when gate and up are joined."""
    for module, parts in adapter.modules.items():
        if before.find(module) and not after.find(names.get(module, module)):
            message = f"The adapter acts on {module}, which the output does not keep as a module of its own."
            fix = "Train the adapter on the base model, under the names that transformers gives its modules."
            name = next(iter(parts.values())).name
            yield Fault(ADAPTER_UNCARRIED, message, tensor=name, fix=fix, fatal=True, cause="module gone")


def _goes_along(name: str, folder: Folder) -> bool:
    """Whether it is the adapter's own tokenizer, chat template or licence. Beside a model, those are the model's."""
    if CONFIG in folder.files:
        return False
    is_licence = name.upper().startswith(("LICENSE", "NOTICE"))
    return is_licence or file_names.is_tokenizer_file(name) or file_names.is_generation_file(name)


def _left_out(folder: Folder) -> Iterator[Fault]:
    """Name the files of the adapter's folder that a loader might want, and that are not copied."""
    if CONFIG in folder.files:
        return
    harmless = (file_names.is_document, file_names.is_tool_file, is_training_state)
    others = [name for name in folder.files if name not in (ADAPTER_CONFIG, *WEIGHTS_NAMES)]
    names = [name for name in others if not _goes_along(name, folder) and not any(test(name) for test in harmless)]
    if names:
        message = f"Not copied from {folder.title}, since they are no part of a PEFT adapter: {', '.join(names)}."
        fix = "None needed, unless a loader uses them: then copy them yourself."
        yield Fault(FILE_LEFT_OUT, message, fix=fix, cause="beside the adapter", data={"files": names})


def with_adapter(output: Output, carried: Carried) -> Output:
    """The output with the adapter's files, in the place of any that the source has there."""
    displaced = [name for name in output.copies if _is_in_its_place(name)]
    copies = {name: file for name, file in output.copies.items() if name not in displaced}
    copies |= {f"{CARRIED_FOLDER}/{name}": file for name, file in carried.files.items()}
    warnings = [fault for fault in output.warnings if fault.file not in displaced]
    if displaced and not _is_the_same_adapter(output.copies, carried.original):
        message = f"Not copied: {', '.join(displaced)}. The adapter that --adapter names takes their place."
        warnings.append(Fault(FILE_LEFT_OUT, message, displaced[0], cause="displaced", data={"files": displaced}))
    return replace(output, copies=copies, warnings=tuple(warnings))


def _is_in_its_place(name: str) -> bool:
    return name.partition("/")[0] == CARRIED_FOLDER


def _is_the_same_adapter(copies: Mapping[str, File], adapter: Adapter) -> bool:
    """Whether --adapter names the source's own folder of that name."""
    own = copies.get(f"{CARRIED_FOLDER}/{adapter.weights_file}")
    given = adapter.folder.files[adapter.weights_file]
    return isinstance(own, LocalFile) and isinstance(given, LocalFile) and own.path.samefile(given.path)


def confirm_carried(carried: Carried, source: Model, root: Path, plan: Plan, workers: Workers) -> Carried:
    """Prove the written adapter on the written model. Raises CheckpointError unless it is the original's equal."""
    zero_format = plan.layout.zero_format if plan.unchanged else None
    written_model = open_model(open_folder(root), ReadOptions(headers_only=True, zero_format=zero_format))
    written = open_adapter(open_folder(root / CARRIED_FOLDER))
    proof, faults = prove_adapter(source, written_model, carried.original, written, workers, plan.draft.lossy)
    faults += check_unchanged(carried.original.folder)
    if faults:
        raise CheckpointError(*faults)
    return replace(carried, proof=proof)
