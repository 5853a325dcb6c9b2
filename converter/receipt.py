"""What a conversion says of itself in gptqkit.json. formats/receipt.py reads it back."""

from pathlib import Path

from gptqkit import __version__
from gptqkit.converter.adapters.carry import Carried
from gptqkit.converter.output import Output
from gptqkit.converter.pipeline import Written
from gptqkit.converter.plan import Plan
from gptqkit.converter.request import Request
from gptqkit.converter.unknown_keys import dropped_keys
from gptqkit.formats.adapters.files import CARRIED_FOLDER
from gptqkit.formats.adapters.history import RECEIPT_KEY, as_entries
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.expert_halves import has_expert_halves
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import FORMAT_VERSION, fingerprint
from gptqkit.validators.engines.adapters import served_name
from gptqkit.validators.findings import as_json
from gptqkit.validators.proof.records import claims


def make_receipt(
    source: Model, request: Request, plan: Plan, output: Output, written: Written, carried: Carried | None = None
) -> Json:
    """Where the output came from, what was done, what was proved, and each file's checksum."""
    targets = [{"name": str(target), "gpu": target.gpu.name, "tp": target.tp} for target in plan.targets]
    engine = {"name": targets[0]["name"], "gpu": targets[0]["gpu"]} if targets else None
    files = {name: {"size": size, "sha256": written.digests[name]} for name, size in sorted(output.sizes.items())}
    return {
        "format_version": FORMAT_VERSION,
        "gptqkit": __version__,
        "source": _describe_source(source),
        "layout": plan.layout.name,
        "tp": request.tp,
        "engine": engine,
        "targets": targets,
        "zero_rule": source.zero_rule,
        "zero_format": request.options.zero_format,
        "ignore": request.ignored_rules,
        "dropped_keys": {key.name: key.value for key in dropped_keys(plan, source)},
        "rewrites": as_json(plan.draft.rewrites),
        RECEIPT_KEY: as_entries(output.history),
        "adapter": _describe_adapter(carried) if carried else None,
        "compared": claims(written.proof) | {"losses": as_json(written.proof.losses)},
        "files": files,
    }


def _describe_adapter(carried: Carried) -> Json:
    return {
        "name": served_name(carried.original),
        "revision": carried.original.folder.revision,
        "folder": CARRIED_FOLDER,
        "compared": as_json(carried.proof),
    }


def _describe_source(source: Model) -> Json:
    folder = source.folder
    # A local path would travel with an upload, so only its last part is kept.
    name = folder.title if folder.revision else Path(folder.title).resolve().name
    return {
        "name": name,
        "revision": folder.revision,
        "layout": source.layout.name,
        "fingerprint": fingerprint(folder, source.weight_files),
        "expert_halves": has_expert_halves(source),
    }
