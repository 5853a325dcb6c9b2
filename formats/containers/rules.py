"""The rules that reading a weights file or an index can raise."""

from gptqkit.formats.rule import FIX_BY_RELABELLING, InEngines, Rule, Topic

SHARD_CORRUPT = Rule(
    "shard-corrupt",
    "error",
    Topic.FILES,
    explanation="A weights file is truncated, has a damaged header, or is really an LFS pointer or a web page.",
    fix="Download or copy the file again.",
)
SHARD_MISSING = Rule(
    "shard-missing",
    "error",
    Topic.FILES,
    explanation="There are no weights, or a shard that the index or the numbering calls for is absent.",
    fix="Fetch the missing file into the checkpoint's folder.",
)
INDEX_STALE = Rule(
    "index-stale",
    "error",
    Topic.FILES,
    explanation="The index does not describe the shards. Loaders trust it, and skip or fail on what it gets wrong.",
    fix=f"If a tensor is lost, fetch the shards again. Otherwise {FIX_BY_RELABELLING}",
    in_engines=InEngines.REFUSED_EVEN_IF_CONFIG_ONLY,
)
DUPLICATE_TENSOR = Rule(
    "duplicate-tensor",
    "error",
    Topic.FILES,
    explanation="One name is stored twice. Which copy an engine uses depends on the order in which it lists files.",
    fix="Remove the file that does not belong, or name one weights file as SRC.",
    in_engines=InEngines.MISREAD,
)
FILE_STRAY = Rule(
    "file-stray",
    "warning",
    Topic.FILES,
    explanation=(
        "A weights file lies beside those that loaders read. Engines that load every file may pick it up, and the"
        " others go without a tower or draft layers that it holds."
    ),
    fix="Move it out of the folder.",
)
PICKLE_UNSAFE = Rule(
    "pickle-unsafe",
    "error",
    Topic.FILES,
    explanation="Loading the pickle would run code. gptqkit reads only tensors from one.",
    fix="Ask the publisher for safetensors.",
)
