"""The rule that a rank's weights do not fit its card."""

from gptqkit.formats.rule import Rule, Topic

WEIGHTS_DO_NOT_FIT = Rule(
    "weights-do-not-fit",
    "warning",
    Topic.ENGINES,
    explanation="One rank's share of the weights is larger than the named card, less the engine's overhead.",
    fix="Serve the model on more cards or on larger ones.",
    why=(
        "The engine runs out of memory while it loads the weights, or finds no room for a cache and stops."
        " The checkpoint itself is sound. gptqkit sets a tenth of the card aside for the runtime and activations,"
        " and at least 1.5 GiB. The rule never fires when `--gpu` names only an architecture, such as sm80."
    ),
    example=(
        "A 4-bit model of 72 billion parameters has 41.6 GB of weights, and an RTX 4090 has 25.8 GB."
        " Two ranks hold 20.8 GB each, which fits."
    ),
)
