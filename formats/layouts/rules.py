"""The rules that reading or writing any layout can raise."""

from gptqkit.formats.rule import FIX_BY_FETCHING, FIX_BY_RELABELLING, InEngines, Rule, Topic

CONFIG_TENSOR_MISMATCH = Rule(
    "config-tensor-mismatch",
    "error",
    Topic.CONFIG,
    explanation=(
        "A setting disagrees with the tensors. Engines trust the setting, and either fail or misread the weights."
    ),
    why=(
        "An engine builds the model from the config, and only then copies the tensors into it. A wrong size stops the"
        " load with a shape error. A setting that changes no shape is worse: with a wrong `sym` (whether all zero"
        " points sit mid-range) or `desc_act` (whether rows were quantized out of order), the model may load and answer"
        " nonsense."
    ),
    example=(
        "An engine refuses `desc_act: true`, so someone sets it to false. The tensors still have their rows out of"
        " order, and the engine now decodes most weights with another group's scale."
    ),
    fix=f"Set the field to the value that the tensors imply. Or else, {FIX_BY_RELABELLING}",
)
PACKING_MISMATCH = Rule(
    "packing-mismatch",
    "error",
    Topic.PACKED_VALUES,
    explanation="The tensors that make up one quantized module have shapes or types that do not fit together.",
    why=(
        "A quantized module is stored as up to four tensors. qweight holds each weight as a small integer, its code."
        " scales and qzeros hold a step size and an offset for each group of rows, and g_idx says which group each row"
        " is in. Unless their sizes agree, the weights cannot be rebuilt."
    ),
    example=(
        "A script casts every tensor to float16 to save space. That includes qweight, whose integers each held eight"
        " 4-bit codes."
    ),
    fix=FIX_BY_FETCHING,
    in_engines=InEngines.REFUSED_EVEN_IF_CONFIG_ONLY,
)
ZERO_CONVENTION = Rule(
    "zero-convention",
    "error",
    Topic.PACKED_VALUES,
    explanation=(
        "The config names one version of the GPTQ format, v1 or v2, and the zero points are stored as in the other."
    ),
    why=(
        "Each weight is rebuilt as scale * (code - zero point). v1 stores each zero point minus one, and v2 stores it"
        " as it is. Under the wrong label every weight is one step off, so the model loads without an error and answers"
        " nonsense. A symmetric model, whose zero points are all mid-range, shows for certain which version it is. An"
        " asymmetric one only suggests it."
    ),
    example=(
        'A symmetric 4-bit model stores 8 for every zero point, as v2 does, but its `checkpoint_format` is "gptq",'
        " which means v1. A loader adds one and computes with 9."
    ),
    fix=FIX_BY_RELABELLING,
    in_engines=InEngines.MISREAD,
)
G_IDX_INVALID = Rule(
    "g-idx-invalid",
    "error",
    Topic.PACKED_VALUES,
    explanation=(
        "g_idx, which says what group each row of weights is in, is out of range, makes groups of unequal size, or is"
        " needed and absent."
    ),
    why=(
        "The rows of a quantized module are divided into groups, and each group has its own scales. With act-order"
        " (`desc_act: true`) the quantizer takes the most important rows first, so a group's rows are scattered and"
        " only g_idx records where. With a wrong g_idx, rows get another group's scales, or the kernel reads outside"
        " its memory and crashes."
    ),
    example="A module has two groups, numbered 0 and 1, but g_idx puts row 5 in group 2.",
    fix=FIX_BY_FETCHING,
    in_engines=InEngines.MISREAD,
)
PADDING_NOT_ZERO = Rule(
    "padding-not-zero",
    "error",
    Topic.PACKED_VALUES,
    explanation="The padding that was added to fit a kernel must be zero, and is not.",
    why=(
        "Some kernels take only matrices of certain sizes, so gptqkit fills a smaller one out with zeros. Any other"
        " value there was not written by gptqkit: the file has been changed or damaged, and the kernel computes with"
        " that value."
    ),
    example=(
        "A module in the Marlin layout is padded to a whole number of tiles, and one scale in the added columns is not"
        " zero."
    ),
    fix="Convert again from the source.",
    in_engines=InEngines.MISREAD,
)
WORKSPACE_INVALID = Rule(
    "workspace-invalid",
    "error",
    Topic.PACKED_VALUES,
    explanation="A TurboMind workspace disagrees with itself, or holds something that lmdeploy 0.7.3 would skip.",
    why=(
        "A workspace is the folder that lmdeploy's TurboMind engine loaded up to release 0.7.3: a config.yaml and one"
        " raw file for each tensor. Raw files carry no shape or type, so the engine relies on the config and the file"
        " names alone, and cannot notice that they are wrong."
    ),
    example="A workspace states the base of its position encoding, `rope_theta`, twice: as 50000 and as 10000.",
    fix="Convert again from the original checkpoint. For a current lmdeploy, do so with `--for lmdeploy`.",
    in_engines=InEngines.MISREAD,
)
MISSING_TENSOR = Rule(
    "missing-tensor",
    "error",
    Topic.ARCHITECTURE,
    explanation=(
        "The model needs a tensor that the files lack. Most loaders leave it uninitialised and start normally."
    ),
    why=(
        "Loaders often skip their check for absent tensors when a model is quantized. The server starts, that part of"
        " the model keeps whatever values it was created with, and the only sign is wrong answers."
    ),
    example="The config describes a Llama model, and no file holds its last normalization, model.norm.weight.",
    fix="Download the checkpoint again. An unquantized tensor can be copied from the base model.",
    in_engines=InEngines.MISREAD,
)
LAYOUT_UNSUPPORTED = Rule(
    "layout-unsupported",
    "error",
    Topic.CONVERSION,
    explanation="The layout cannot hold a layer or a model, and no exact rewrite makes it fit.",
    why=(
        "A layout is the arrangement of bytes that one kernel reads, and each takes only some bit widths, group sizes"
        " and shapes. gptqkit first tries rewrites that leave the weights equal, such as splitting groups or padding."
        " If none is enough, it writes nothing rather than change the model."
    ),
    example="An 8-bit model is converted to AWQ, which holds only 4 bits a weight.",
    fix="Choose another layout: `--to gptq-v2` and `--to dense` hold nearly anything.",
)
LAYOUT_CAVEAT = Rule(
    "layout-caveat",
    "warning",
    Topic.CONVERSION,
    explanation="The output is right, but some version of its kernel or engine would not read it correctly.",
    why=(
        "The proof shows that the output holds the same weights as the source. It cannot make every program read them"
        " correctly, since some releases and builds of an engine lack a feature or have a defect."
    ),
    example=(
        "A model whose attention has a sliding window is written as a TurboMind workspace. TurboMind has no such"
        " window, so its answers depart from the model's once a prompt is longer than that."
    ),
    fix="Keep it from the version that the message names.",
)
