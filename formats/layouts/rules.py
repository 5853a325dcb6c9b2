"""The rules that reading or writing any layout can raise."""

from gptqkit.formats.rule import FIX_BY_FETCHING, FIX_BY_RELABELLING, InEngines, Rule, Topic

CONFIG_TENSOR_MISMATCH = Rule(
    "config-tensor-mismatch",
    "error",
    Topic.CONFIG,
    explanation=(
        "A setting disagrees with the tensors. Engines trust the setting, and either fail or misread the weights."
    ),
    fix=f"Set the field to the value that the tensors imply. For a quantization setting, {FIX_BY_RELABELLING}",
)
PACKING_MISMATCH = Rule(
    "packing-mismatch",
    "error",
    Topic.PACKED_VALUES,
    explanation="A module's qweight, qzeros, scales and g_idx have shapes or dtypes that no one layer could have.",
    fix=FIX_BY_FETCHING,
    in_engines=InEngines.REFUSED_EVEN_IF_CONFIG_ONLY,
)
ZERO_CONVENTION = Rule(
    "zero-convention",
    "error",
    Topic.PACKED_VALUES,
    explanation=(
        "v1 stores each zero point minus one and v2 stores it as it is. Under the wrong label every weight is one"
        " step off. Symmetric tensors show which they are; asymmetric ones only suggest it."
    ),
    fix=FIX_BY_RELABELLING,
    in_engines=InEngines.MISREAD,
)
G_IDX_INVALID = Rule(
    "g-idx-invalid",
    "error",
    Topic.PACKED_VALUES,
    explanation=(
        "g_idx is out of range, makes groups of unequal size, or is absent although the rows are in act-order."
    ),
    fix=FIX_BY_FETCHING,
    in_engines=InEngines.MISREAD,
)
PADDING_NOT_ZERO = Rule(
    "padding-not-zero",
    "error",
    Topic.PACKED_VALUES,
    explanation="Padding that a layout adds must be zero, and is not.",
    fix="Convert again from the source.",
    in_engines=InEngines.MISREAD,
)
WORKSPACE_INVALID = Rule(
    "workspace-invalid",
    "error",
    Topic.PACKED_VALUES,
    explanation="A TurboMind workspace disagrees with itself, or holds something that lmdeploy 0.7.3 would skip.",
    fix="Convert again from the source, or serve the source with `gptqkit convert SRC DST --for lmdeploy`.",
    in_engines=InEngines.MISREAD,
)
MISSING_TENSOR = Rule(
    "missing-tensor",
    "error",
    Topic.ARCHITECTURE,
    explanation=(
        "The model needs a tensor that the files lack. Most loaders leave it uninitialised and start normally."
    ),
    fix="Download the checkpoint again. An unquantized tensor can be copied from the base model.",
    in_engines=InEngines.MISREAD,
)
LAYOUT_UNSUPPORTED = Rule(
    "layout-unsupported",
    "error",
    Topic.CONVERSION,
    explanation="The layout cannot hold a layer or a model, and no exact rewrite makes it fit.",
    fix="Choose another layout: gptq-v2 and dense hold nearly anything.",
)
LAYOUT_CAVEAT = Rule(
    "layout-caveat",
    "warning",
    Topic.CONVERSION,
    explanation="The output is right, but some version of its kernel or engine would not read it correctly.",
    fix="Keep it from the version that the message names.",
)
