"""Hold a receipt's claims against what the proof found."""

from collections.abc import Iterator

from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import RECEIPT, RECEIPT_MISMATCH, fingerprint
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.validators.proof.records import Proof, claims

_KINDS = {kind.value: kind for kind in RewriteKind}
# A later release may count settings or round errors in another way, so those claims do not bind.
_BINDING_CLAIMS = ("verdict", "modules", "weights", "tensors")
_SHOWN_CHARACTERS = 40


def was_made_from(receipt: Json | None, source: Model) -> bool:
    """Whether the receipt names this model as its conversion's source."""
    if receipt is None:
        return False
    recorded = as_object(receipt.get("source")).get("fingerprint")
    return bool(recorded == fingerprint(source.folder, source.weight_files))


def untrue_claims(receipt: Json, proof: Proof) -> Iterator[Fault]:
    """Where a receipt departs from the proof of its output against its source."""
    yield from _check_rewrites(receipt, proof)
    found = claims(proof)
    for key in _BINDING_CLAIMS:
        stated = receipt["compared"].get(key)
        # Whether the settings and files agree too depends on --ignore, and on what each release knows of them.
        if stated != found[key] and "tensors equal" not in (stated, found[key]):
            message = f"The receipt's `{key}` is {str(stated)[:_SHOWN_CHARACTERS]}; the proof finds {found[key]}."
            yield Fault(RECEIPT_MISMATCH, message, RECEIPT, cause=key)


def _check_rewrites(receipt: Json, proof: Proof) -> Iterator[Fault]:
    declared = {str(rewrite.get("kind")) for rewrite in receipt["rewrites"]}
    for name in sorted(declared ^ proof.rewrites.keys()):
        shown = repr(name[:_SHOWN_CHARACTERS])
        if name not in declared:
            message = f"The tensors show the rewrite {shown}, which the receipt omits."
        elif name not in _KINDS:
            message = f"The receipt declares the rewrite {shown}, which is unknown."
        elif _KINDS[name].leaves_a_trace:
            message = f"The receipt declares the rewrite {shown}, which the tensors do not show."
        else:
            continue
        yield Fault(RECEIPT_MISMATCH, message, RECEIPT, cause=f"rewrite {shown}")
