"""The rules that the proof raises."""

from gptqkit.formats.rule import Rule, Topic

WEIGHTS_DIFFER = Rule(
    "weights-differ",
    "error",
    Topic.CONVERSION,
    explanation="The two checkpoints hold different numbers.",
    why=(
        "`verify`, and the proof that ends each conversion, decode both checkpoints and compare every weight. A change"
        " of layout must not change one of them, so any difference means damage, or that the two are not the same"
        " model."
    ),
    example=(
        "A byte of qweight is damaged in a copy. Two 4-bit weights differ, and the finding gives the row and column of"
        " the first."
    ),
    fix="Do not serve the copy. Convert again from the source.",
)
TENSOR_UNACCOUNTED = Rule(
    "tensor-unaccounted",
    "error",
    Topic.CONVERSION,
    explanation="One checkpoint has a tensor that the other lacks, and it may affect the model's answers.",
    why=(
        "Two models are equal only if all of their tensors are accounted for. A few can be shown to have no effect,"
        " such as a bias of zeros, and may be dropped. Any other that is on one side only breaks the proof."
    ),
    example="The source has a bias for q_proj that is not zero, and the copy has none.",
    fix="Do not serve the copy. Convert again from the source.",
)
SETTING_DIFFERS = Rule(
    "setting-differs",
    "error",
    Topic.CONVERSION,
    explanation="A config setting that changes the model's function differs between the two checkpoints.",
    why=(
        "The weights are only part of a model. The config also decides how positions are encoded, which activation"
        " function is used and much else, so equal tensors under different settings give different answers."
    ),
    example=(
        "The tensors are equal, but `rope_theta`, the base of the position encoding, is 10000 in one config and"
        " 1000000 in the other."
    ),
    fix="Restore the setting, or convert again from the source.",
)
SETTING_ONE_SIDED = Rule(
    "setting-one-sided",
    "warning",
    Topic.CONVERSION,
    explanation="The configs disagree on a setting whose default is unknown, or that only some engines act on.",
    why=(
        "A setting that a config leaves out takes its default, and gptqkit does not know the default of every setting"
        ' of every model. It cannot tell whether the two configs mean the same, so it does not say "Proved equal".'
    ),
    example="A model with its own code has a setting in one config that the other config does not mention.",
    fix="State the same value in both configs, or check that your engine takes the two alike.",
    withholds_proof=True,
)
CAST_OVERFLOW = Rule(
    "cast-overflow",
    "error",
    Topic.CONVERSION,
    explanation="A value is too large for the float type that the output must use.",
    why=(
        "float16 holds nothing above 65,504, while bfloat16 and float32 reach far beyond. A larger value would be"
        " written as infinity and turn the model's output into NaN, so the conversion stops."
    ),
    example="A bfloat16 tensor holds 100,000, and the output was asked for in float16.",
    fix="Choose a wider type with `--dtype`, or a layout that keeps the source's.",
)
LOSSY_CONVERSION = Rule(
    "lossy-conversion",
    "warning",
    Topic.CONVERSION,
    explanation="Modules were requantized on request. The output is close to the source, and not equal to it.",
    why=(
        "A conversion normally keeps every weight. Some engines cannot run act-order modules, whose groups are made of"
        " scattered rows, and not all of those can be put in order exactly. `--act-order requantize` regroups the rows"
        " and rounds the weights a second time, which costs some accuracy."
    ),
    example=(
        "An act-order model is converted with `--for vllm --act-order requantize`. The report gives the error of the"
        " worst module."
    ),
    fix="To measure the effect, run `probe` on the output, with `--against` and the source's path.",
)
