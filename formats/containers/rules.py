"""The rules that reading a weights file or an index can raise."""

from gptqkit.formats.rule import FIX_BY_RELABELLING, InEngines, Rule, Topic

SHARD_CORRUPT = Rule(
    "shard-corrupt",
    "error",
    Topic.FILES,
    explanation="A weights file is cut short, has a damaged header, or is really a Git LFS pointer or a web page.",
    why=(
        "A safetensors file begins with a header that gives the place of every tensor in it. If the header cannot be"
        " read, or the file ends before the last tensor does, no loader can open it. Loaders then stop with an error"
        " such as HeaderTooLarge or MetadataIncompleteBuffer, which does not say that the download failed."
    ),
    example=(
        "A repository is cloned on a machine without Git LFS. Its model.safetensors is then three lines of text that"
        " point to the real file."
    ),
    fix="Download or copy the file again.",
)
SHARD_MISSING = Rule(
    "shard-missing",
    "error",
    Topic.FILES,
    explanation="The folder has no weights, or lacks one of the files (shards) that they are split over.",
    why=(
        "A large model is saved as numbered shards, with an index that says which shard holds each tensor. A loader"
        " that follows the index stops at the gap. One that reads whatever files it finds may start without those"
        " layers, and answer nonsense."
    ),
    example=(
        "The folder holds model-00001-of-00003.safetensors and model-00003-of-00003.safetensors. The download of the"
        " second shard never finished."
    ),
    fix="Fetch the missing file into the checkpoint's folder.",
)
INDEX_STALE = Rule(
    "index-stale",
    "error",
    Topic.FILES,
    explanation="The index, which says what each weights file holds, does not match those files.",
    why=(
        "Loaders trust model.safetensors.index.json to find each tensor. Where it is wrong, they ask for files that do"
        " not exist, or skip tensors that do."
    ),
    example=(
        "After quantizing, the small files of the original model are copied into the new folder, its index among them."
        " That index names four shards, and the quantized model has one."
    ),
    fix=FIX_BY_RELABELLING,
    in_engines=InEngines.REFUSED_EVEN_IF_CONFIG_ONLY,
)
DUPLICATE_TENSOR = Rule(
    "duplicate-tensor",
    "error",
    Topic.FILES,
    explanation="One tensor is stored twice, or one module is stored both quantized and unquantized.",
    why=(
        "An engine keeps whichever copy it reads last, and that depends on the order in which it lists the files. The"
        " same folder can then give different answers on two machines, with no error on either."
    ),
    example=(
        "A model is saved again into the folder of an earlier run. Two shards now hold model.norm.weight, with"
        " different values."
    ),
    fix="Remove the file that does not belong, or give the path of one weights file in place of the folder's.",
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
    why=(
        "Loaders disagree about which files make up a model. Some follow the index, and others read every weights file"
        " in the folder. So a stray file may overwrite good tensors in one engine, while another never sees the part of"
        " the model that it holds."
    ),
    example="A file named old.safetensors is left beside two shards, and the index does not name it.",
    fix="Move it out of the folder.",
)
PICKLE_UNSAFE = Rule(
    "pickle-unsafe",
    "error",
    Topic.FILES,
    explanation="Loading this pickle would run code. gptqkit reads only the tensors of a pickle, and runs nothing.",
    why=(
        "Weights files that end in .bin or .pt are Python pickles, and a pickle may call any function while it is"
        " loaded. One that asks for more than tensors could do anything with the rights of whoever loads it."
    ),
    example="A pytorch_model.bin from an unknown publisher calls os.system when it is opened.",
    fix="Ask the publisher for safetensors.",
)
