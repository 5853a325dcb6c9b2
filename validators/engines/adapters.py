"""How engines are given an adapter, and which adapters vLLM refuses."""

import re
from collections.abc import Iterator, Sequence

from gptqkit.formats.adapters.reader import Adapter
from gptqkit.formats.adapters.settings import AdapterSettings
from gptqkit.formats.architectures import roles
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.rule import InEngines, Rule, Topic
from gptqkit.validators.engines.target import Target
from gptqkit.validators.pasting import quoted

ADAPTER_UNSERVED = Rule(
    "adapter-unserved",
    "warning",
    Topic.ADAPTERS,
    explanation="The adapter uses a feature for which vLLM refuses to load it.",
    why=(
        "PEFT can do more than an engine that keeps many adapters beside one model. The adapter may be sound and fit"
        " the model, and vLLM still stops when it is given that adapter. The model alone is served as before."
    ),
    example="The adapter was trained with `use_dora`, and vLLM 0.35 has no DoRA.",
    fix="Run it with PEFT. Or merge the adapter into its base model, and quantize that.",
    in_engines=InEngines.NO_EFFECT,
)

_WITH_PLUGIN = "vllm+gptqkit"
_VLLM = ("vllm", _WITH_PLUGIN)
# The facts below are from vLLM 0.35's config/lora.py and lora/peft_helper.py.
_RELEASE_READ = "vLLM 0.35"
_DEFAULT_MAX_RANK = 16
_LARGER_MAX_RANKS = (32, 64, 128, 256, 320, 512)
_REQUIRED_KEYS = ("r", "lora_alpha", "target_modules")
_REFUSED_KEYS = ("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora")
_SAVED_HEADS = ("classifier", "score")


def serving_flags(engine: str, adapter: Adapter, path: str) -> str:
    """What the engine's command needs to serve the adapter from `path`. Empty if it takes none by flags."""
    named = quoted(f"{served_name(adapter)}={path}")
    if engine == "sglang":
        return f"--lora-paths {named}"
    if engine not in _VLLM:
        return ""
    flags = f"--enable-lora --lora-modules {named}"
    rank = adapter.settings.rank.largest
    if rank > _DEFAULT_MAX_RANK:
        flags += f" --max-lora-rank {next((limit for limit in _LARGER_MAX_RANKS if limit >= rank), rank)}"
    return flags


def vllm_takes(adapter: Adapter) -> bool:
    """Whether vLLM would accept the adapter's config."""
    return not any(_refusals(adapter.settings))


def served_name(adapter: Adapter) -> str:
    """The name by which requests ask for the adapter: its folder's, or its repository's."""
    folder = adapter.folder
    name = folder.path.resolve().name if folder.path and not folder.revision else folder.title.rpartition("/")[2]
    # vLLM takes a value with a comma for JSON, and splits any other at "=".
    return re.sub(r"[^\w.]+", "-", name).strip("-") or "adapter"


def unserved(adapter: Adapter, targets: Sequence[Target], model: Model) -> Iterator[Fault]:
    """A warning if vLLM is among the targets, and would refuse the adapter on this model."""
    engines = {target.engine for target in targets}
    if engines.isdisjoint(_VLLM):
        return
    if reasons := list(_refusals(adapter.settings)):
        message = f"{_RELEASE_READ} refuses {adapter.folder.title}, whose config {' and '.join(reasons)}."
        yield Fault(ADAPTER_UNSERVED, message, cause="config", data={"reasons": reasons})
    has_act_order_experts = any(
        linear.spec.act_order and roles.expert_of(name) for name, linear in model.linears.items()
    )
    if _WITH_PLUGIN in engines and has_act_order_experts:
        message = "gptqkit's plugin for vLLM does not serve act-order experts with --enable-lora."
        fix = "Convert with `--act-order dense` or `--act-order requantize`, which need no plugin."
        yield Fault(ADAPTER_UNSERVED, message, fix=fix, cause="act-order experts")


def _refusals(settings: AdapterSettings) -> Iterator[str]:
    """Each completes "whose config ..."."""
    stated = settings.stated
    if settings.kind != "LORA":
        yield f"is for {settings.kind}"
        return
    yield from (f"lacks `{key}`" for key in _REQUIRED_KEYS if key not in stated)
    yield from (f"sets `{key}`" for key in _REFUSED_KEYS if stated.get(key))
    if stated.get("bias", "none") != "none":
        yield "sets `bias`"
    if "init_lora_weights" in settings.unknown_keys:
        yield "has an `init_lora_weights` that changes the base model"
    saved = stated.get("modules_to_save")
    if isinstance(saved, list) and any(module not in _SAVED_HEADS for module in saved):
        yield "sets `modules_to_save`"
    if settings.rank.largest > _LARGER_MAX_RANKS[-1]:
        yield f"has a rank over {_LARGER_MAX_RANKS[-1]}"
