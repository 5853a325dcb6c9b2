"""The rules under which a change since the last release is reported."""

from gptqkit.formats.rule import InEngines, Rule, Topic

BASELINE_STOPS_SERVING = Rule(
    "baseline-stops-serving",
    "error",
    Topic.PUBLISHING,
    explanation="A target that served the last release refuses this one, or answers wrongly with it.",
    fix="Cure what the engine objects to, or take this target off your list.",
    in_engines=InEngines.NO_EFFECT,
    why="Whoever serves the model from its repository gets the new release at the next restart, and it fails there.",
    example="The last release had no act-order. This one has, and vLLM 0.35 refuses it.",
)
BASELINE_LOSS = Rule(
    "baseline-loss",
    "warning",
    Topic.PUBLISHING,
    explanation=(
        "Something that the last release had is gone or is less: a file, a chat template, a token, a stop token, a"
        " setting, context length, a tower, a draft layer or bits."
    ),
    fix="Restore what the last release had, unless the loss is deliberate.",
    in_engines=InEngines.NO_EFFECT,
    why="The checkpoint is sound in itself, so no other check objects, but its users rely on what it used to have.",
    example="`eos_token_id` was [2, 7] and is 2, so a chat no longer stops at the end of a turn.",
)
BASELINE_CHANGED = Rule(
    "baseline-changed",
    "info",
    Topic.PUBLISHING,
    explanation="Something differs from the last release, and nothing is lost by it.",
    fix="None needed, if the change is deliberate.",
    in_engines=InEngines.NO_EFFECT,
    why="Saving a model with another tool changes things that nobody chose, and they belong in the release's notes.",
    example="`temperature` in generation_config.json was 0.6 and is 0.7.",
)
