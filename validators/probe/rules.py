"""The rules that the probe raises. They stand apart from its checks, which import torch."""

from gptqkit.formats.rule import Rule, Topic

_FIND_THE_MODULE = "To find the damaged module, probe again with `--against` and the path of the unquantized model."

PROBE_NON_FINITE = Rule(
    "probe-non-finite",
    "error",
    Topic.PROBE,
    explanation="The model produced NaN or infinity when `probe` ran it in float32. No engine can do better.",
    why=(
        "`probe` runs the model on the CPU in a float type with ample range, and without any engine's kernel. A NaN"
        ' there comes from the checkpoint itself. In a server it shows as a run of "!!!!", or as an error about'
        " probabilities that contain inf or nan."
    ),
    example=(
        "One scale of a down_proj is infinite. That module's output is not finite, and neither is anything after it."
    ),
    fix="Run `gptqkit validate SRC`, which names any stored value that is NaN or infinite.",
)
PROBE_PERPLEXITY = Rule(
    "probe-perplexity",
    "error",
    Topic.PROBE,
    explanation="The model predicts ordinary text far worse than a working model does.",
    why=(
        "Perplexity measures how surprised a model is by a text: roughly, among how many tokens it hesitates at each"
        " step. Weights can have the right shapes and plausible values and still be wrong, and then only running the"
        " model shows it."
    ),
    example=(
        "A packer wrote the codes of each module in the wrong order. `validate` passes, but the perplexity on plain"
        " English is in the thousands."
    ),
    fix=_FIND_THE_MODULE,
)
PROBE_REPETITION = Rule(
    "probe-repetition",
    "error",
    Topic.PROBE,
    explanation="The model predicts the same token whatever it is shown.",
    why=(
        "A working model's prediction depends on the text so far. When some module wipes out or swamps that"
        " information, one token wins at every position, and a server repeats it without end."
    ),
    example="The weights of the last normalization are all zero, so every prompt gets the same prediction.",
    fix=_FIND_THE_MODULE,
)
PROBE_UNTRAINED = Rule(
    "probe-untrained",
    "warning",
    Topic.PROBE,
    explanation=(
        "The model predicts no better than chance, as one with random weights does. The run cannot vouch for it."
    ),
    why=(
        "`probe` recognises damage by the harm that it does to predictions. A model that never predicted well gives it"
        " nothing to go by: from the outside, random weights and thoroughly scrambled ones look alike."
    ),
    example=(
        "A tiny model with random weights is made for a unit test. Its perplexity is about the size of its vocabulary."
    ),
    fix=f"A test model needs no fix. {_FIND_THE_MODULE}",
)
ACTIVATION_RANGE = Rule(
    "activation-range",
    "warning",
    Topic.PROBE,
    explanation=(
        "The values that pass between the model's layers (activations) exceed float16's range, so it needs bfloat16."
    ),
    why=(
        "float16 holds nothing above 65,504, while bfloat16 has the range of float32. A model trained in bfloat16 may"
        ' rely on larger values. Served in float16, those become infinite, and the answer turns into "!!!!". The'
        " weights are not at fault."
    ),
    example="One MLP's output reaches 90,000 on ordinary text. The model works in bfloat16 and gives NaN in float16.",
    fix="Serve it with `--dtype bfloat16`, on a kernel that has it.",
)
KERNEL_OVERFLOW = Rule(
    "kernel-overflow",
    "error",
    Topic.PROBE,
    explanation="With real activations, the engine's kernel overflows float16 although the weights are sound.",
    why=(
        "A kernel is the GPU routine that multiplies by the quantized weights. Some add up their products in float16,"
        " which holds nothing above 65,504, and apply the small scales only afterwards. The sum can then overflow"
        " though the true result is modest. An engine may use such a kernel only for short inputs, so the fault seems"
        " to come and go."
    ),
    example='A server answers long prompts well and short ones with "!!!!", because it changes kernel above 50 tokens.',
    fix=(
        "Save the probe's report with `--format json -o probe.json`. Then"
        " `gptqkit convert SRC DST --for vllm --rescale-from probe.json` moves the sums into range, exactly."
    ),
)
KERNEL_HEADROOM = Rule(
    "kernel-headroom",
    "warning",
    Topic.PROBE,
    explanation="The kernel's float16 sums come close to overflowing. Another prompt may tip them over.",
    why=(
        "Some kernels, the GPU routines that multiply by the quantized weights, add up their products in float16,"
        " which holds nothing above 65,504. `probe` tries only a few texts. If those come near the limit, real traffic"
        " may pass it, and those requests get NaN."
    ),
    example="A partial sum in one down_proj reaches 50,000 on the built-in text.",
    fix="Prefer a kernel that sums in float32, such as Marlin.",
)
WEIGHT_ERROR = Rule(
    "weight-error",
    "error",
    Topic.PROBE,
    explanation="A module is much further from the base model than its bit width explains, as scrambled weights are.",
    why=(
        "Rounding to a few bits moves each weight by an amount that can be predicted. `probe --against` compares each"
        " module with the original model's. One that is several times further off than predicted was not merely"
        " rounded: it was packed wrongly, damaged, or made from another model."
    ),
    example="Every 4-bit module is about 10% from the original, except one k_proj, which is 140% from it.",
    fix="Check that `--against` names the model that was quantized. If it does, quantize or download again.",
)
BASE_DIVERGENCE = Rule(
    "base-divergence",
    "error",
    Topic.PROBE,
    explanation="The model's predictions are further from the base model's than the thresholds allow.",
    why=(
        "Small errors in each module can add up to a model that answers differently. `probe --against` runs both"
        " models on the same text. It measures how far their probabilities differ (the KL divergence, limited by"
        " `--max-kl`) and how often they pick the same next token (limited by `--min-agreement`)."
    ),
    example="A 2-bit model picks the same token as the original at 40% of positions, and `--min-agreement` is 0.8.",
    fix="Quantize with more bits, smaller groups or better calibration data, or change the threshold.",
)
SERVER_DEPARTS = Rule(
    "server-departs",
    "error",
    Topic.PROBE,
    explanation="The server's answers depart from the reference run of the same checkpoint.",
    why=(
        "`probe --endpoint` gives the same tokens to a running server and to its own float32 run on the CPU. If the"
        " two differ by more than rounding explains, the server is not computing this checkpoint's function. Its"
        " kernel, its settings or the model that it loaded is at fault."
    ),
    example=(
        "The CPU run predicts the text well, and a server that splits the same files over two GPUs answers nonsense."
    ),
    fix="Check that the server runs this checkpoint. `gptqkit inspect SRC` lists the faults known in each engine.",
)
