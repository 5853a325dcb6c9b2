"""The rules that every engine's profile raises."""

from gptqkit.formats.rule import FIX_FOR_ENGINE, Rule, Topic

TP_MISALIGNED = Rule(
    "tp-misaligned",
    "error",
    Topic.ENGINES,
    explanation="Tensor parallelism would cut a quantization group, a packed word or an attention head.",
    fix="Use a TP size that works, or `gptqkit convert SRC DST --for ENGINE --tp N` to split groups or pad.",
)
ACT_ORDER_UNSUPPORTED = Rule(
    "act-order-unsupported",
    "error",
    Topic.ENGINES,
    explanation="The engine refuses act-order, or ignores g_idx and computes with the wrong groups.",
    fix="`gptqkit convert SRC DST --for ENGINE` lists the ways to serve it. Never clear `desc_act` by hand.",
)
SCHEME_UNSUPPORTED = Rule(
    "scheme-unsupported",
    "error",
    Topic.ENGINES,
    explanation="The engine refuses or misreads this bit width, group size, shape or kind of zero point.",
    fix=FIX_FOR_ENGINE,
)
ENGINE_CANNOT_LOAD = Rule(
    "engine-cannot-load",
    "error",
    Topic.ENGINES,
    explanation="The engine does not know this layout, architecture, file name, module name or GPU.",
    fix=FIX_FOR_ENGINE,
)
ENGINE_DEFECT = Rule(
    "engine-defect",
    "error",
    Topic.ENGINES,
    explanation="A known defect makes this engine version compute wrong values from a sound checkpoint.",
    fix=FIX_FOR_ENGINE,
)
ENGINE_SUSPECT = Rule(
    "engine-suspect",
    "warning",
    Topic.ENGINES,
    explanation="The engine's source suggests that it fails on this checkpoint and GPU. No GPU has confirmed it.",
    fix="If it does, `gptqkit convert SRC DST --to compressed-tensors` writes a symmetric model without `qzeros`.",
)
ENGINE_TOO_OLD = Rule(
    "engine-too-old",
    "error",
    Topic.ENGINES,
    explanation="The config needs a newer transformers or engine than the one named or installed.",
    fix="Upgrade it. For `rope_parameters`, `gptqkit convert SRC DST --for ENGINE@VERSION` adds the old keys.",
)
ENGINE_VERSION_UNKNOWN = Rule(
    "engine-version-unknown",
    "warning",
    Topic.ENGINES,
    explanation=(
        "The version lies outside those that gptqkit has facts for. What stops the nearest one is taken to stop it too."
        " Otherwise the verdict is unknown."
    ),
    fix="Upgrade gptqkit, or confirm on the running server with `gptqkit probe SRC --endpoint URL`.",
)
ENGINE_VERDICT_UNKNOWN = Rule(
    "engine-verdict-unknown",
    "warning",
    Topic.ENGINES,
    explanation="gptqkit knows of no objection, but lacks a fact that it needs before it can say served.",
    fix="Start the engine on it, and compare the two with `gptqkit probe SRC --endpoint URL`.",
)
ENGINE_LIBRARY_RELEASE = Rule(
    "engine-library-release",
    "warning",
    Topic.ENGINES,
    explanation="The engine allows several releases of a library, and only some of them read this checkpoint.",
    fix="Beside the engine, install a release of that library which reads it. The message says which.",
)
DRY_LOAD_FAILED = Rule(
    "dry-load-failed",
    "warning",
    Topic.ENGINES,
    explanation=(
        "The installed engine could not be asked: the dry load crashed, timed out, or needs a package, remote code or"
        " a real GPU. That is no fault of the checkpoint, and the verdict comes from the tables."
    ),
    fix="Name a Python with a whole vLLM in --engine-python, or give --no-dry-load.",
)
DRAFT_CANNOT_LOAD = Rule(
    "draft-cannot-load",
    "warning",
    Topic.ENGINES,
    explanation="The config declares draft layers for multi-token prediction, and the engine does not load them whole.",
    fix="Start the engine without speculative decoding. The model itself does not need these layers.",
)
FP16_OVERFLOW = Rule(
    "fp16-overflow",
    "warning",
    Topic.ENGINES,
    explanation=(
        "The exllama kernel sums unscaled products in float16 for short inputs. Large activations overflow there,"
        " and a sound model answers `!!!!!`."
    ),
    fix="`gptqkit probe SRC --for ENGINE --gpu G` measures the headroom.",
)
