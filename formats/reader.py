"""Open a checkpoint in any layout: find the layout whose own it is, and have that read it."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from gptqkit.formats.adapters.files import refuse_adapter_as_model
from gptqkit.formats.architectures import roles
from gptqkit.formats.config_files import completed, read_config
from gptqkit.formats.containers.weight_files import StoredWeights, read_weights
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, CheckpointError, Fault, unreadable
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.dialects import declared_format
from gptqkit.formats.layouts.reading import Contents, ReadOptions, Signs, StoredCheckpoint
from gptqkit.formats.layouts.registry import KERNEL_CODECS, PACKED_SUFFIXES, READABLE, SIGNS_OF_PACKING
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH
from gptqkit.formats.model import Model
from gptqkit.formats.parts_beside import with_parts_beside
from gptqkit.formats.renamed_quantization import with_rules_as_meant
from gptqkit.formats.sources.folder import Folder


def open_model(folder: Folder, options: ReadOptions = ReadOptions()) -> Model:  # noqa: B008 (it is frozen)
    """Read headers and configs. Faults go to `model.faults`; if nothing at all can be read, they are raised."""
    refuse_adapter_as_model(folder)
    model = _read(folder, options, beside=())
    if options.parts_beside:
        model = with_parts_beside(model, partial(_read, folder, options))
    return with_rules_as_meant(model)


def _read(folder: Folder, options: ReadOptions, beside: Collection[str]) -> Model:
    """Read the files that loaders read, and those in `beside`."""
    config, quantization, faults = read_config(folder)
    stored = StoredCheckpoint(folder, config, quantization, StoredWeights(), options, KERNEL_CODECS)
    for layout in READABLE:
        if layout.recognises_folder(folder):
            # Its engine reads none of the quantization configs, so their disagreements do not matter.
            return _model(stored, layout.read(stored), [])
    if options.zero_format:
        # The flag settles the one conflict between copies of the config that the tensors cannot.
        faults = [fault for fault in faults if fault.config_only]
    stored = _with_weights(stored, beside)
    faults = [*faults, *stored.weights.faults]
    try:
        contents = _recognise(stored).read(stored)
        _refuse_strays(contents)
    except CheckpointError as error:
        raise CheckpointError(*faults, *error.faults) from None
    return _model(stored, contents, faults)


def _with_weights(stored: StoredCheckpoint, beside: Collection[str]) -> StoredCheckpoint:
    """Read the headers of the weights files, and add what they say to the quantization config."""
    headers_only = stored.options.headers_only
    base_name = stored.quantization.settings.get("model_file_base_name")
    weights = read_weights(stored.folder, base_name if isinstance(base_name, str) else None, headers_only, beside)
    return replace(stored, weights=weights, quantization=completed(stored.quantization, weights, headers_only))


def _recognise(stored: StoredCheckpoint) -> Layout:
    """The first layout that knows the checkpoint for its own."""
    quantization = stored.quantization
    method, stated_format = declared_format(quantization)
    suffixes = {roles.leaf(name) for name in stored.weights.tensors}
    is_bare = method is None and not quantization.copies and suffixes.isdisjoint(SIGNS_OF_PACKING)
    signs = Signs(method, stated_format, suffixes, is_bare)
    for layout in READABLE:
        if layout.recognises(signs):
            return layout
    in_format = f" in the format {stated_format!r}" if stated_format else ""
    message = f"The config says `quant_method` {method!r}{in_format}, which gptqkit does not read."
    data = {"quant_method": method, "format": stated_format}
    raise unreadable(FORMAT_UNSUPPORTED, message, quantization.file, cause="unknown method", data=data)


def _refuse_strays(contents: Contents) -> None:
    """Raise if packed codes are left over, which would otherwise pass for an ordinary tensor."""
    layout = contents.layout.name
    for name, tensor in contents.tensors.items():
        if roles.leaf(name) in PACKED_SUFFIXES:
            stray = Fault(
                CONFIG_TENSOR_MISMATCH,
                f"This packed tensor belongs to another layout than the config's, which is {layout}.",
                tensor.file,
                name,
                fix="Restore the config that came with it.",
                fatal=True,
                cause="another layout's tensor",
                data={"layout": layout},
            )
            raise CheckpointError(*contents.faults, stray)


def _model(stored: StoredCheckpoint, contents: Contents, earlier_faults: list[Fault]) -> Model:
    return Model(
        stored.folder,
        contents.layout,
        stored.config,
        stored.quantization,
        linears=contents.linears,
        tensors=contents.tensors,
        faults=[*earlier_faults, *contents.faults],
        weight_files=stored.weights.metadata | {name: {} for name in contents.own_files},
        zero_rule=contents.zero_rule,
        unreadable=contents.unreadable,
        complete=stored.weights.complete,
    )
