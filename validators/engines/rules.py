"""The rules that every engine's profile raises. A finding's own fix names its target: see `wording.py`."""

from gptqkit.formats.rule import Rule, Topic

_ASK_CONVERT = (
    "`gptqkit convert SRC DST --for vllm --dry-run` shows whether a conversion cures this. `--for` takes other engines"
    " too."
)
_ASK_THE_SERVER = (
    "Start the engine on the checkpoint. `gptqkit probe SRC --endpoint http://127.0.0.1:8000/v1` then compares the"
    " server's answers with those that the weights give."
)

TP_MISALIGNED = Rule(
    "tp-misaligned",
    "error",
    Topic.ENGINES,
    explanation="Tensor parallelism would cut a quantization group, a packed word or an attention head.",
    why=(
        "Tensor parallelism (TP) gives each GPU, called a rank, an equal slice of every layer. Weights are stored in"
        " groups that share one scale, and a kernel needs whole groups in its slice. Most engines stop at start-up when"
        " a slice ends inside a group, and some use the wrong scales without a word. A conversion can split the groups"
        " or pad the MLP, but none can make attention heads divide among the ranks."
    ),
    example=(
        "`down_proj` has 29,568 inputs in groups of 128. At TP 2 each rank gets 14,784 of them, which is 115.5 groups."
    ),
    fix=f"Serve at one of the TP sizes that the verdict lists. Otherwise, {_ASK_CONVERT}",
)
ACT_ORDER_UNSUPPORTED = Rule(
    "act-order-unsupported",
    "error",
    Topic.ENGINES,
    explanation="The engine refuses act-order, or ignores g_idx and computes with the wrong groups.",
    why=(
        "With act-order (`desc_act`), the quantizer groups a layer's inputs by importance and not by position. The"
        " tensor g_idx records which group each input belongs to. An engine that does not follow g_idx must refuse the"
        " checkpoint, or else it pairs the weights with other groups' scales and answers nonsense."
    ),
    example=(
        "vLLM 0.30 and later refuse a checkpoint whose `desc_act` is true. With the key cleared by hand, the checkpoint"
        " loads and the answers are wrong."
    ),
    fix=f"Never clear `desc_act` by hand. {_ASK_CONVERT}",
)
SCHEME_UNSUPPORTED = Rule(
    "scheme-unsupported",
    "error",
    Topic.ENGINES,
    explanation="The engine refuses or misreads this bit width, group size, shape or kind of zero point.",
    why=(
        "Each GPU kernel is written for a few bit widths, group sizes and tile shapes, and many take only symmetric"
        " zero points. An engine that checks these limits stops at start-up. One that does not check computes with"
        " wrong weights. The same weights can often be stored in a form that a kernel takes, with no loss."
    ),
    example=(
        "exllamav2's GPTQ kernel takes only 4 bits, so a 3-bit checkpoint is refused. Every 3-bit code fits in 4 bits,"
        " so a conversion can widen the codes exactly."
    ),
    fix=_ASK_CONVERT,
)
ENGINE_CANNOT_LOAD = Rule(
    "engine-cannot-load",
    "error",
    Topic.ENGINES,
    explanation="The engine does not know this layout, architecture, file name, module name or GPU.",
    why=(
        "An engine builds the model from the config with its own code, and then looks for each tensor by name. A sound"
        " checkpoint fails if the engine has no code for the model or the GPU, or expects other files or names. Most"
        " engines then stop, but some leave the weights that they did not find at random values."
    ),
    example="An old checkpoint keeps its weights in a pickled .bin file, and exllamav2 reads only .safetensors files.",
    fix=_ASK_CONVERT,
)
ENGINE_DEFECT = Rule(
    "engine-defect",
    "error",
    Topic.ENGINES,
    explanation="A known defect makes this engine version compute wrong values from a sound checkpoint.",
    why=(
        "The server starts and logs no error, so the defect shows only as worse answers. Such defects depend on the"
        " release, the kernel and the layer's sizes, so another release or another form of the same weights may avoid"
        " them."
    ),
    example="A mixture of experts has biases, and vLLM runs it on the Triton expert kernel, which drops them.",
    fix=_ASK_CONVERT,
)
ENGINE_SUSPECT = Rule(
    "engine-suspect",
    "warning",
    Topic.ENGINES,
    explanation="The engine's source suggests that it fails on this checkpoint and GPU. No GPU has confirmed it.",
    why=(
        "gptqkit judges kernels by their source code, and runs none on a GPU. Where the code looks wrong for a layer,"
        " or the only kernel for the layer has limits that are not known, the verdict stays served and this warning"
        " asks for a trial before you rely on it."
    ),
    example="Of vLLM's kernels, only Humming takes a 3-bit layer, and that kernel's own limits have not been checked.",
    fix=_ASK_THE_SERVER,
)
ENGINE_TOO_OLD = Rule(
    "engine-too-old",
    "error",
    Topic.ENGINES,
    explanation="The config needs a newer transformers or engine than the one named or installed.",
    why=(
        "Architectures and config keys are added release by release. An older engine stops at an architecture that it"
        " lacks. It passes over a key that it does not know, so the model loads with a default in that key's place and"
        " answers worse."
    ),
    example=(
        "transformers 5 saves the rotary base under `rope_parameters`. An engine from before that looks for"
        " `rope_theta`, finds none, and uses 10,000 for a model that was trained with 1,000,000."
    ),
    fix=f"Upgrade the engine. Otherwise, {_ASK_CONVERT}",
)
ENGINE_VERSION_UNKNOWN = Rule(
    "engine-version-unknown",
    "warning",
    Topic.ENGINES,
    explanation=(
        "The version lies outside those that gptqkit has facts for. What stops the nearest one is taken to stop it too."
        " Otherwise the verdict is unknown."
    ),
    why=(
        "Verdicts rest on facts that were read from each release's source. Engines add and drop kernels from one"
        " release to the next, so gptqkit does not vouch for a release that it has not seen."
    ),
    example="You upgrade vLLM to a release that came out after your copy of gptqkit, and validate for it.",
    fix=f"For a new release of the engine, upgrade gptqkit. {_ASK_THE_SERVER}",
)
ENGINE_VERDICT_UNKNOWN = Rule(
    "engine-verdict-unknown",
    "warning",
    Topic.ENGINES,
    explanation="gptqkit knows of no objection, but lacks a fact that it needs before it can say served.",
    why=(
        "Some outcomes depend on code that gptqkit has no facts for, such as a model's own remote code or an engine's"
        " fallback. A guess could hide wrong answers, so the verdict is unknown and the message names the missing fact."
        " The checkpoint may well be served."
    ),
    example="vLLM has no code for the architecture and tries its transformers backend, which is not checked.",
    fix=_ASK_THE_SERVER,
)
ENGINE_LIBRARY_RELEASE = Rule(
    "engine-library-release",
    "warning",
    Topic.ENGINES,
    explanation="The engine allows several releases of a library, and only some of them read this checkpoint.",
    why=(
        "An engine leaves the config and the tokenizer to libraries such as transformers, and accepts a range of their"
        " releases. Two machines with the same engine can therefore differ: one serves the checkpoint, and the other"
        " stops at start-up."
    ),
    example="The model_type was added to transformers after the oldest release that the engine accepts.",
    fix="Beside the engine, install a release of that library which reads the checkpoint. The message says which.",
)
DRY_LOAD_FAILED = Rule(
    "dry-load-failed",
    "warning",
    Topic.ENGINES,
    explanation=(
        "The installed engine could not be asked: the dry load crashed, timed out, or needs a package, remote code or"
        " a real GPU. That is no fault of the checkpoint, and the verdict comes from the tables."
    ),
    why=(
        "In a dry load, the installed vLLM builds the model and loads tensors that have the checkpoint's names and"
        " shapes, with no GPU. That finds refusals which gptqkit's tables do not know. Without a dry load, the verdict"
        " covers only what the tables hold."
    ),
    example="vLLM is installed, but a package that the model's code imports is not.",
    fix="Name a Python with a whole vLLM in `--engine-python`, or give `--no-dry-load`.",
)
DRAFT_CANNOT_LOAD = Rule(
    "draft-cannot-load",
    "warning",
    Topic.ENGINES,
    explanation="The config declares draft layers for multi-token prediction, and the engine does not load them whole.",
    why=(
        "Draft layers guess the next few tokens, so that speculative decoding can run faster. The engine loads them"
        " only when that is turned on. Quantizers often drop these layers, or leave them dense without saying so in the"
        " config, and the server then fails only under that option."
    ),
    example="The config has `num_nextn_predict_layers` 1, and the quantizer did not save that layer's tensors.",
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
    why=(
        "The kernel multiplies activations by the integer codes and adds them up before it applies the small scale."
        " float16 ends at 65,504, so the sum can overflow although the true output is small. Long inputs take another"
        " path. Whether a model's activations are that large shows only in a run."
    ),
    example=(
        "One input of `down_proj` reaches 10,000 and its code lies 7 from the zero point. The product is 70,000, which"
        " float16 holds as infinity."
    ),
    fix="`gptqkit probe SRC --for vllm --gpu v100` measures the headroom. Give your own engine and GPU.",
)
