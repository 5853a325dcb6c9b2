"""The rules that the proof raises."""

from gptqkit.formats.rule import Rule, Topic

WEIGHTS_DIFFER = Rule(
    "weights-differ",
    "error",
    Topic.CONVERSION,
    explanation="The two checkpoints hold different numbers.",
    fix="Do not serve the copy. Convert again from the source.",
)
TENSOR_UNACCOUNTED = Rule(
    "tensor-unaccounted",
    "error",
    Topic.CONVERSION,
    explanation="One checkpoint has a tensor that the other lacks, and it is not provably inert.",
    fix="Do not serve the copy. Convert again from the source.",
)
SETTING_DIFFERS = Rule(
    "setting-differs",
    "error",
    Topic.CONVERSION,
    explanation="A config setting that changes the model's function differs between the two checkpoints.",
    fix="Restore the setting, or convert again from the source.",
)
SETTING_ONE_SIDED = Rule(
    "setting-one-sided",
    "warning",
    Topic.CONVERSION,
    explanation="The configs disagree on a setting whose default is unknown, or that only some engines act on.",
    fix="State the same value in both configs, or check that your engine takes the two alike.",
    withholds_proof=True,
)
CAST_OVERFLOW = Rule(
    "cast-overflow",
    "error",
    Topic.CONVERSION,
    explanation="A value is too large for the float type that the output must use.",
    fix="Choose a wider type with --dtype, or a layout that keeps the source's.",
)
LOSSY_CONVERSION = Rule(
    "lossy-conversion",
    "warning",
    Topic.CONVERSION,
    explanation="Modules were requantized on request. The output is close to the source, and not equal to it.",
    fix="Measure the effect with `gptqkit probe DST --against SRC`.",
)
