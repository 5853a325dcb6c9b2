"""Rules about the files beside the weights."""

from collections.abc import Collection, Iterator, Mapping

from gptqkit.formats.faults import Fault
from gptqkit.formats.file_kinds import FileKind, tensors_in
from gptqkit.formats.rewrite_kinds import MOVES_CHANNELS
from gptqkit.formats.rule import Rule, Topic
from gptqkit.formats.sources.folder import File, Folder

FILE_LEFT_OUT = Rule(
    "file-left-out",
    "warning",
    Topic.CONVERSION,
    explanation="A file or folder of the source is neither converted nor copied. The message says why.",
    why=(
        "A conversion writes new weights, and copies the files that go with them, such as the tokenizer. It leaves out"
        " what would be stale or misleading beside the new weights, and names each such file so that nothing goes"
        " missing unnoticed."
    ),
    example=(
        "The source's folder also holds a second copy of the weights, in another format. The output has only the"
        " converted ones."
    ),
    fix="None needed, unless you use it: then keep the source.",
)
ADAPTER_MISFIT = Rule(
    "adapter-misfit",
    "warning",
    Topic.CONVERSION,
    explanation=(
        "A LoRA adapter was trained on the source, and a conversion has since moved, padded or rescaled the MLP"
        " channels that it acts on."
    ),
    why=(
        "An adapter adds a small correction to each channel of a module, by position. A conversion may reorder or"
        " rescale the channels inside an MLP without changing the model's answers, but the adapter's corrections then"
        " land on the wrong channels. If the shapes still fit, an engine loads it without a word."
    ),
    example=(
        "A conversion sorts the rows of down_proj to remove act-order. vLLM loads the source's adapter on the output,"
        " and its answers are off by nearly as much as the adapter's whole effect."
    ),
    fix="Serve this copy with the source only. `convert` writes one that fits if --adapter names its folder.",
    withholds_proof=True,
)
CHANNELS_MOVED = Rule(
    "channels-moved",
    "warning",
    Topic.CONVERSION,
    explanation="The conversion reorders, pads or rescales MLPs' hidden channels, so the source's adapters do not fit.",
    why=(
        "Nothing outside an MLP sees its hidden channels, so a conversion may change them to suit an engine, and the"
        " model's answers stay the same. A LoRA adapter does see them. vLLM loads the source's adapter on a reordered"
        " output without a word, and answers wrongly."
    ),
    example="`convert --for vllm` removes down_proj's act-order by sorting its inputs, and the outputs that feed them.",
    fix=(
        "None needed, unless you use adapters. Then give --adapter an adapter's folder, to carry it into the output."
        " Or add --keep-channels, which forbids these rewrites."
    ),
)
TOKENIZER_DIFFERS = Rule(
    "tokenizer-differs",
    "error",
    Topic.CONVERSION,
    explanation="The two tokenizers differ in their ids, merges, special tokens or handling of text.",
    why=(
        "The tokenizer turns text into the ids that the model reads. If two tokenizers give one text different ids,"
        " the two models answer it differently, however equal their weights are."
    ),
    example="The copy's tokenizer.json was saved again with an added token, and splits some prompts differently.",
    fix="Restore the tokenizer's files from the source.",
)
FILE_DIFFERS = Rule(
    "file-differs",
    "error",
    Topic.CONVERSION,
    explanation="Both checkpoints have an adapter, extra weights, remote code or a processor's config, and it differs.",
    why=(
        "Some files beside the weights take part in what the model computes: its own Python code, an adapter, or the"
        " settings by which images are prepared. Equal weights do not make equal models if those differ."
    ),
    example="preprocessor_config.json scales images to another size in the copy than in the source.",
    fix="Restore the file from the source.",
)
FILE_UNSETTLED = Rule(
    "file-unsettled",
    "warning",
    Topic.CONVERSION,
    explanation="A file that may bear on the model is on one side only, or differs with an unknown effect.",
    why=(
        'gptqkit says "Proved equal" only when it has accounted for every file. If it cannot tell whether a loader'
        " reads this one, or what its difference does, it reports the weights as equal and withholds the rest."
    ),
    example="The source has a Python file of model code, and the copy does not.",
    fix="Copy it from the source, or check that nothing loads it.",
    withholds_proof=True,
)
GENERATION_DIFFERS = Rule(
    "generation-differs",
    "warning",
    Topic.CONVERSION,
    explanation="The two checkpoints have different chat templates or defaults for generation.",
    why=(
        "The chat template turns a conversation into the model's input, and generation_config.json gives defaults such"
        " as the temperature and the tokens that end an answer. The model is the same, and gives the same scores for"
        " the same token ids. Its users may still see different answers."
    ),
    example="The copy's generation_config.json lacks one of the source's end tokens, so its answers run on.",
    fix="Restore it from the source, unless you changed it on purpose.",
)

# No rewrite changes the inputs or the outputs of a module under one of these names.
_OUTSIDE_THE_MLP = frozenset({"self_attn", "self_attention", "attn", "attention", "embed_tokens", "lm_head"})


def adapter_misfits(folder: Folder, kinds: Mapping[str, FileKind], rewrites: Collection[str]) -> Iterator[Fault]:
    """A fault for each adapter that fitted the model only before these rewrites."""
    done = [kind.value for kind in MOVES_CHANNELS if kind.value in rewrites]
    if not done:
        return
    for name, kind in kinds.items():
        if kind is FileKind.ADAPTER and _may_adapt_an_mlp(folder.files[name]):
            message = f"This adapter no longer fits: the MLPs' hidden channels were rewritten ({', '.join(done)})."
            yield Fault(ADAPTER_MISFIT, message, name, cause="channels rewritten", data={"rewrites": done})


def _may_adapt_an_mlp(adapter: File) -> bool:
    tensors = tensors_in(adapter)
    return tensors is None or any(_OUTSIDE_THE_MLP.isdisjoint(name.split(".")) for name in tensors)
