"""What can be wrong with an adapter's own files."""

from gptqkit.formats.rule import InEngines, Rule, Topic

ADAPTER_INVALID = Rule(
    "adapter-invalid",
    "error",
    Topic.ADAPTERS,
    explanation="The adapter is incomplete, contradicts its own config, or holds a NaN or an infinity.",
    why=(
        "A LoRA adapter is a config and, for each module, two thin matrices whose product is added to the weight."
        " If one is missing or has another rank than the config states, loaders stop or scale it wrongly. One value"
        " that is not finite spoils every answer."
    ),
    example="Training diverged in float16, and the saved lora_B of one down_proj is all NaN.",
    fix="Download or save the adapter again, from a checkpoint of its training that was sound.",
    in_engines=InEngines.NO_EFFECT,
)
ADAPTER_AS_SOURCE = Rule(
    "adapter-as-source",
    "error",
    Topic.ADAPTERS,
    explanation="The folder given as the model holds a PEFT adapter, and no model.",
    why=(
        "An adapter holds only small corrections to another model's weights. It cannot be checked, converted or"
        " served alone, so each command takes the model as its source and the adapter by --adapter."
    ),
    example="`gptqkit validate ./my-lora`, where that folder has adapter_config.json and adapter_model.safetensors.",
    fix="Give the model as the source, and this folder by --adapter.",
)
