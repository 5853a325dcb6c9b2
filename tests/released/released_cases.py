"""The checkpoints that each release is given, what it writes from them, and the commands that it runs."""

import json
from dataclasses import dataclass

from support import LLAMA, MIXTRAL, QWEN2, SHARED, edit_tensors, make_checkpoint
from tokenizers import Tokenizer, models

SOURCES = {
    "symmetric": {},
    "other-weights": {"seed": 1},
    "asymmetric": {"sym": False},
    "act-order": {"act_order": True},
    "experts": {"config": MIXTRAL},
    "biases": {"config": QWEN2},
    "3-bit": {"bits": 3, "sym": False},
    "8-bit": {"bits": 8},
    "per-channel": {"group_size": -1},
    "odd-width": {"config": LLAMA | {"intermediate_size": 488}},
}
SIDE_FILES = {
    "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}),
    "generation_config.json": json.dumps({"max_new_tokens": 8}),
    "chat_template.jinja": "{% for message in messages %}{{ message.content }}{% endfor %}",
    "README.md": "# A model card\n",
}
# Enough to overflow the float16 sums of exllama's kernel, and too little to overflow an activation.
OVERFLOW_FACTOR = 4096

KERNEL_LAYOUTS = ("marlin", "exllama", "rocm", "rocm-rdna3", "rocm-hybrid")
ENGINE_LAYOUTS = ("gptq", "gptq-v2", "awq", "compressed-tensors", "dense")
LAYOUTS = (*KERNEL_LAYOUTS, *ENGINE_LAYOUTS, "turbomind")
# The layouts that cannot hold each of these sources.
REFUSING = {
    "symmetric": (),
    "asymmetric": ("rocm-rdna3", "rocm-hybrid"),
    "act-order": ("turbomind", "awq"),
    "experts": (),
}


@dataclass(frozen=True)
class Write:
    """One conversion. `rewrite` and `stored` prove that the output has the feature that it is here for.

    `rewrite` is a kind in its receipt, and `stored` is the end of a file's or a tensor's name.
    """

    source: str
    flags: str
    rewrite: str | None = None
    stored: str | None = None

    @property
    def name(self):
        """A name for the test and for the output's folder."""
        words = f"{self.source} {self.flags}".replace("--", "").replace("/", " ").split()
        return "-".join(words)

    @property
    def is_real(self):
        """Whether the source is a real quantizer's, from the conformance data."""
        return self.source.startswith("real/")

    @property
    def command(self):
        return f"convert sources/{self.source} outputs/{self.name} {self.flags} --format json"


def in_every_layout():
    """Each kind of source, in each layout that holds it."""
    for source, refusing in REFUSING.items():
        for layout in LAYOUTS:
            if layout not in refusing:
                yield Write(source, f"--to {layout}")


INDEX = "model.safetensors.index.json"
WRITES = (
    *in_every_layout(),
    *(
        Write("symmetric", f"--to {layout} --max-shard-size 200KB", stored=INDEX)
        for layout in ("marlin", "gptq", "awq")
    ),
    Write("act-order", "--to exllama --max-shard-size 200KB", stored=INDEX),
    # The first Marlin format, and ours.
    Write("per-channel", "--to marlin", stored="q_proj.B"),
    Write("biases", "--to marlin", stored="q_proj.s"),
    Write("8-bit", "--to marlin", stored="q_proj.marlin_qweight"),
    Write("3-bit", "--to exllama"),
    Write("symmetric", "--to turbomind --tp 2", stored="w_qkv.1.qweight"),
    Write("biases", "--to turbomind --tp 2", stored="w_qkv.1.bias"),
    Write("experts", "--to turbomind --tp 2"),
    Write("symmetric", "--to gptq --dtype bfloat16", rewrite="cast"),
    Write("symmetric", "--for vllm@0.35.0"),
    Write("asymmetric", "--for lmdeploy@0.18.0"),
    Write("3-bit", "--for vllm@0.35.0", rewrite="widen"),
    Write("per-channel", "--for lmdeploy@0.18.0", rewrite="split-groups"),
    Write("odd-width", "--for vllm@0.35.0 --tp 2", rewrite="pad"),
    Write("act-order", "--for vllm@0.35.0 --act-order plugin", rewrite="fold"),
    Write("act-order", "--for vllm@0.35.0 --act-order dense", rewrite="store-dense"),
    Write("act-order", "--for vllm@0.35.0 --act-order requantize", rewrite="requantize"),
    Write("overflowing", "--for vllm@0.6.4 --gpu v100 --rescale-from probe.json", rewrite="rescale"),
    Write("real/gptqmodel-llama-4bit-g128-sym", "--to turbomind", stored="tokenizer.json"),
    Write("real/gptqmodel-llama-4bit-g128-asym-zero0", "--to gptq", rewrite="mirror"),
    Write("real/gptqmodel-llama-4bit-g64-asym-actorder-sharded", "--to marlin", stored="tokenizer.json"),
    Write("real/gptqmodel-llama-dynamic-mixedbits", "--to exllama"),
    Write("real/gptqmodel-llama-4bit-g128-sym-lmhead", "--for lmdeploy@0.18.0", rewrite="store-dense"),
    Write("real/gptqmodel-qwen2-4bit-g128-sym-bf16", "--to rocm"),
    Write("real/gptqmodel-qwen3_moe-4bit-g64-sym-actorder", "--to rocm"),
    Write("real/gptqmodel-mixtral-4bit-g128-sym", "--for vllm@0.35.0", rewrite="rename"),
    Write("real/autogptq0.7.1-mistral-4bit-g32-sym-actorder", "--for vllm@0.35.0 --act-order plugin", rewrite="fold"),
    Write("real/autoround-qwen3-4bit-g64-asym-zero0", "--for vllm@0.35.0"),
    Write("real/llmcompressor-llama-w4a16-g64-asym", "--to marlin"),
)

OLD_VLLM = "--for vllm@0.6.4 --gpu v100"
PROBE = f"probe sources/overflowing --length 8 {OLD_VLLM}"
# Between them they end in every exit code, and fill every list of every report.
REPORTING = {
    "a conversion": "convert sources/symmetric converted --to marlin",
    "a lossy conversion": "convert sources/act-order lossy --for vllm@0.35.0 --act-order requantize",
    "a conversion that needs a choice": "convert sources/act-order refused --for vllm@0.35.0",
    "a dry run": "convert sources/3-bit planned --for vllm@0.35.0 --dry-run",
    "a destination that exists": "convert sources/symmetric converted --to marlin",
    "equal checkpoints": "verify sources/symmetric converted",
    "a lossy copy": "verify sources/act-order lossy",
    "different checkpoints": "verify sources/symmetric sources/other-weights",
    "a sound checkpoint": "validate sources/symmetric --for vllm@0.35.0 --gpu a100 --tp 1 --tp 2",
    "a damaged checkpoint": "validate sources/damaged",
    "an ignored rule": "validate sources/damaged --ignore missing-tensor",
    "a refused checkpoint": "validate sources/act-order --for vllm@0.35.0",
    "headers alone": "validate sources/symmetric --headers-only",
    "a project's settings": "validate sources/act-order --settings settings.toml",
    "a missing path": "validate ./nowhere",
    "an unknown flag": "validate sources/symmetric --no-such-flag",
    "an unknown rule": "validate sources/symmetric --select no-such-rule",
    "an interruption": "validate sources/interrupted",
    "a description": "inspect sources/experts --gpu mi300x --tp 2",
    "a description of damage": "inspect sources/damaged",
    "an overflow": f"{PROBE} --against sources/symmetric",
    "an upload's dry run": "upload sources/symmetric owner/model --for vllm@0.35.0 --dry-run",
    "a refused upload": "upload sources/damaged owner/model --dry-run",
    "an upload that an engine refuses": "upload sources/act-order owner/model --for vllm@0.35.0 --dry-run",
    "the rules": "explain",
    "the demo": "demo",
}
SETTINGS = """
targets = [{ engine = "vllm@0.35.0", gpu = "a100", tp = 1 }]
ignore = ["desc-act-needless"]
select = []
strict = true
"""


def reporting_commands():
    """The commands that both a release and today's code run, by name."""
    return {name: f"{line} --format json".split() for name, line in REPORTING.items()}


def writing_commands():
    """The commands that leave a release's outputs on disk, by name."""
    commands = {"a probe's report": f"{PROBE} --format json --output probe.json".split()}
    for write in WRITES:
        if not write.is_real or (SHARED / "checkpoints").is_dir():
            commands[write.name] = write.command.split()
    return commands


def make_sources(folder):
    """Write the checkpoints that the commands name."""
    for name, settings in SOURCES.items():
        add_side_files(make_checkpoint(folder / name, **settings))
    make_checkpoint(folder / "interrupted")
    with edit_tensors(make_checkpoint(folder / "damaged")) as tensors:
        del tensors["model.norm.weight"]
    with edit_tensors(make_checkpoint(folder / "overflowing")) as tensors:
        tensors["model.layers.1.mlp.up_proj.scales"] *= OVERFLOW_FACTOR
    (folder / "real").symlink_to(SHARED / "checkpoints")


def add_side_files(checkpoint):
    """Give a checkpoint a tokenizer, and the other files that travel with a model."""
    vocabulary = {f"word{number}": number for number in range(LLAMA["vocab_size"])}
    Tokenizer(models.WordLevel(vocabulary, unk_token="word0")).save(str(checkpoint / "tokenizer.json"))
    for name, content in SIDE_FILES.items():
        (checkpoint / name).write_text(content)


def make_workplace(folder, sources):
    """Fill the folder in which one version of gptqkit runs the commands."""
    (folder / "outputs").mkdir()
    (folder / "sources").symlink_to(sources)
    (folder / "settings.toml").write_text(SETTINGS)
    return folder
