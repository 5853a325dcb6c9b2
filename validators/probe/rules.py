"""The rules that the probe raises. They stand apart from its checks, which import torch."""

from gptqkit.formats.rule import Rule, Topic

PROBE_NON_FINITE = Rule(
    "probe-non-finite",
    "error",
    Topic.PROBE,
    explanation="The reference run, in float32, produced NaN or infinity. No engine can do better.",
    fix="Run `gptqkit validate`, and `gptqkit probe --against BASE` to find the module.",
)
PROBE_PERPLEXITY = Rule(
    "probe-perplexity",
    "error",
    Topic.PROBE,
    explanation="The model predicts ordinary text far worse than a working model does.",
    fix="Run `gptqkit probe SRC --against BASE` to find the module.",
)
PROBE_REPETITION = Rule(
    "probe-repetition",
    "error",
    Topic.PROBE,
    explanation="The model predicts the same token whatever it is shown.",
    fix="Run `gptqkit probe SRC --against BASE` to find the module.",
)
PROBE_UNTRAINED = Rule(
    "probe-untrained",
    "warning",
    Topic.PROBE,
    explanation=(
        "The model predicts no better than chance, as one with random weights does. The run cannot vouch for it."
    ),
    fix="Expected of a test model. Otherwise run `gptqkit probe SRC --against BASE`.",
)
ACTIVATION_RANGE = Rule(
    "activation-range",
    "warning",
    Topic.PROBE,
    explanation="Activations exceed float16's range, so the model needs bfloat16.",
    fix="Serve it with `--dtype bfloat16`, on a kernel that has it.",
)
KERNEL_OVERFLOW = Rule(
    "kernel-overflow",
    "error",
    Topic.PROBE,
    explanation="With real activations, the engine's kernel overflows float16 although the weights are sound.",
    fix="Save the report with `--format json`, and give it to `gptqkit convert --for ENGINE --rescale-from`.",
)
KERNEL_HEADROOM = Rule(
    "kernel-headroom",
    "warning",
    Topic.PROBE,
    explanation="The kernel's float16 sums come close to overflowing. Another prompt may tip them over.",
    fix="Prefer a kernel that sums in float32, such as Marlin.",
)
WEIGHT_ERROR = Rule(
    "weight-error",
    "error",
    Topic.PROBE,
    explanation="A module is much further from the base model than its bit width explains, as scrambled weights are.",
    fix="Check that BASE is the model that was quantized. If it is, quantize or download again.",
)
BASE_DIVERGENCE = Rule(
    "base-divergence",
    "error",
    Topic.PROBE,
    explanation="The model's predictions are further from the base model's than the thresholds allow.",
    fix="Quantize with more bits, smaller groups or better calibration data, or change the threshold.",
)
SERVER_DEPARTS = Rule(
    "server-departs",
    "error",
    Topic.PROBE,
    explanation="The server's answers depart from the reference run of the same checkpoint.",
    fix="Look at the engine: `gptqkit validate SRC --for ENGINE@VERSION --gpu G --tp N` lists known causes.",
)
