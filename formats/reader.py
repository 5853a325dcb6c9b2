"""Open a checkpoint in any layout."""

from dataclasses import dataclass
from functools import partial

from gptqkit.formats.architectures import roles
from gptqkit.formats.config_files import complete_label, read_config
from gptqkit.formats.containers.weight_files import read_weights
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, CheckpointError, unreadable
from gptqkit.formats.layouts import awq, compressed_tensors, gptq, marlin, prepacked
from gptqkit.formats.layouts.base import claim_modules
from gptqkit.formats.layouts.registry import KERNEL_CODECS, LAYOUTS
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH
from gptqkit.formats.layouts.turbomind.geometry import CONFIG_YAML
from gptqkit.formats.layouts.turbomind.reader import read_workspace
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_config import QuantizationConfig
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.zero_points import ZeroRule

_GPTQ_FORMATS = {None: "gptq", "gptq": "gptq", "exllama": "gptq", "gptq_v2": "gptq-v2", "marlin": "marlin"}
_PACKED_SUFFIXES = {"qweight", "weight_packed", *(codec.suffixes["codes"] for codec in KERNEL_CODECS.values())}


@dataclass(frozen=True)
class ReadOptions:
    zero_rule: ZeroRule | None = None
    zero_format: str | None = None
    headers_only: bool = False


def open_model(folder: Folder, options: ReadOptions = ReadOptions()) -> Model:  # noqa: B008 (it is frozen)
    """Read headers and configs. Faults go to `model.faults`; if nothing at all can be read, they are raised."""
    config, label, faults = read_config(folder)
    if CONFIG_YAML in folder.files and not folder.chosen:
        model = Model(folder, LAYOUTS["turbomind"], config, label)
        read_workspace(model)
        return model
    if options.zero_format:
        faults = [fault for fault in faults if fault.config_only]
    base_name = label.settings.get("model_file_base_name")
    weights = read_weights(folder, base_name if isinstance(base_name, str) else None, options.headers_only)
    complete_label(label, weights, options.headers_only)
    model = Model(folder, LAYOUTS["dense"], config, label, tensors=weights.tensors, faults=faults + weights.faults)
    model.weight_files, model.complete = weights.metadata, weights.complete
    try:
        model.layout = LAYOUTS[_layout(label, {roles.leaf(name) for name in model.tensors})]
        if model.layout.name == "marlin" and label.method != prepacked.METHOD:
            model.layout = marlin.ORIGINAL_MARLIN
        _claim(model, options)
    except CheckpointError as error:
        raise CheckpointError(*model.faults, *error.faults) from None
    if model.layout.name != "gptq":
        model.zero_rule = None
    return model


def _layout(label: QuantizationConfig, suffixes: set[str]) -> str:
    method, stated = label.method, label.format
    if method in ("auto-round", "auto_round"):
        packing = str(label.settings.get("packing_format") or label.settings.get("backend"))
        method, stated = (
            ("gptq", None) if "auto_gptq" in packing else ("awq", None) if "awq" in packing else (method, packing)
        )
    if method == prepacked.METHOD:
        layout = label.settings.get("layout")
        if isinstance(layout, str) and isinstance(LAYOUTS.get(layout), prepacked.Prepacked):
            return layout
        stated = str(layout)
    elif method == "compressed-tensors":
        compressed_tensors.check_label(label)
        return method
    elif method == "awq" and stated in (None, "gemm", "gptq"):
        return "awq"
    elif method is None and not label.copies and not suffixes & {*_PACKED_SUFFIXES, "qzeros"}:
        return "marlin" if {"B", "s"} <= suffixes else "dense"
    elif method == "marlin":
        return "marlin"
    elif method in (None, "gptq") and stated in _GPTQ_FORMATS:
        return _GPTQ_FORMATS[stated]
    form = f" in the format {stated!r}" if stated else ""
    message = f"The config says `quant_method` {method!r}{form}, which gptqkit does not read."
    raise unreadable(FORMAT_UNSUPPORTED, message, label.file)


def _claim(model: Model, options: ReadOptions) -> None:
    if model.quantization.method == prepacked.METHOD:
        prepacked.claim(model, KERNEL_CODECS)
    elif model.layout.name == "marlin":
        claim_modules(model, marlin.ORIGINAL.suffixes, partial(marlin.describe_original, model), ("codes", "scales"))
    elif model.layout.name == "awq":
        claim_modules(model, awq.CODEC.suffixes, partial(awq.describe, model))
    elif model.layout.name == "compressed-tensors":
        describe = partial(compressed_tensors.describe, model, headers_only=options.headers_only)
        claim_modules(model, compressed_tensors.CODEC.suffixes, describe, ("codes", "zeros", "shape"))
    elif model.layout.name != "dense":
        reader = gptq.GptqReader(model, options.zero_rule, options.zero_format)
        claim_modules(model, gptq.SUFFIXES, partial(reader.describe, headers_only=options.headers_only))
    for name, tensor in model.tensors.items():
        if roles.leaf(name) in _PACKED_SUFFIXES:
            message = f"This packed tensor belongs to another layout than the config's, which is {model.layout.name}."
            raise unreadable(
                CONFIG_TENSOR_MISMATCH, message, tensor.file, name, "Restore the config that came with it."
            )
