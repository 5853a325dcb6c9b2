"""Rules about the files beside the weights."""

from collections.abc import Collection, Iterator, Mapping

from gptqkit.formats.faults import Fault
from gptqkit.formats.file_kinds import FileKind, tensors_in
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.rule import Rule, Topic
from gptqkit.formats.sources.folder import File, Folder

FILE_LEFT_OUT = Rule(
    "file-left-out",
    "warning",
    Topic.CONVERSION,
    explanation="A file or folder of the source is neither converted nor copied. The message says why.",
    fix="None needed, unless you use it: then keep the source.",
)
ADAPTER_MISFIT = Rule(
    "adapter-misfit",
    "warning",
    Topic.CONVERSION,
    explanation="An adapter was trained on MLP channels that a conversion has since moved, padded or rescaled.",
    fix="Serve the adapter with the source only. Or merge it into the base model, and quantize that.",
    withholds_proof=True,
)
TOKENIZER_DIFFERS = Rule(
    "tokenizer-differs",
    "error",
    Topic.CONVERSION,
    explanation="The two tokenizers differ in their ids, merges, special tokens or handling of text.",
    fix="Restore the tokenizer's files from the source.",
)
FILE_DIFFERS = Rule(
    "file-differs",
    "error",
    Topic.CONVERSION,
    explanation="Both checkpoints have an adapter, extra weights, remote code or a processor's config, and it differs.",
    fix="Restore the file from the source.",
)
FILE_UNSETTLED = Rule(
    "file-unsettled",
    "warning",
    Topic.CONVERSION,
    explanation="A file that may bear on the model is on one side only, or differs with an unknown effect.",
    fix="Copy it from the source, or check that nothing loads it.",
    withholds_proof=True,
)
GENERATION_DIFFERS = Rule(
    "generation-differs",
    "warning",
    Topic.CONVERSION,
    explanation="A chat template or a generation default differs. The same input ids still give the same logits.",
    fix="Restore it from the source, unless you changed it on purpose.",
)

_CHANNEL_REWRITES = (RewriteKind.FOLD, RewriteKind.PAD, RewriteKind.RESCALE)
# No rewrite changes the inputs or the outputs of a module under one of these names.
_OUTSIDE_THE_MLP = frozenset({"self_attn", "self_attention", "attn", "attention", "embed_tokens", "lm_head"})


def adapter_misfits(folder: Folder, kinds: Mapping[str, FileKind], rewrites: Collection[str]) -> Iterator[Fault]:
    """A fault for each adapter that fitted the model only before these rewrites."""
    done = [kind.value for kind in _CHANNEL_REWRITES if kind.value in rewrites]
    if not done:
        return
    for name, kind in kinds.items():
        if kind is FileKind.ADAPTER and _may_adapt_an_mlp(folder.files[name]):
            message = f"This adapter no longer fits: the MLPs' hidden channels were rewritten ({', '.join(done)})."
            yield Fault(ADAPTER_MISFIT, message, name, cause="channels rewritten", data={"rewrites": done})


def _may_adapt_an_mlp(adapter: File) -> bool:
    tensors = tensors_in(adapter)
    return tensors is None or any(_OUTSIDE_THE_MLP.isdisjoint(name.split(".")) for name in tensors)
