"""Ways to damage a checkpoint from `make_checkpoint`, and harmless changes that look like them.

Each function here is an edit or returns one. An edit takes the checkpoint's folder.
"""

import json
import pickle

import numpy as np
from safetensors.numpy import save_file
from support import dequantize, edit_json, edit_tensors, load, quantize, save, set_config, set_label

import gptqkit

FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
PARTS = ("qweight", "qzeros", "scales", "g_idx")
CARD = b"---\nlicense: apache-2.0\nbase_model: org/base\n---\n# A model\n"


def together(*edits):
    def edit(folder):
        for each in edits:
            each(folder)

    return edit


def config(**changes):
    return lambda folder: set_config(folder, **changes)


def label(**changes):
    """Change the quantization settings."""
    return lambda folder: set_label(folder, **changes)


def write(name, content):
    """Write a file from bytes, or from anything else as JSON."""
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    return lambda folder: (folder / name).write_bytes(data)


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def remove(name):
    return lambda folder: (folder / name).unlink()


def tensors(change):
    """Let `change` alter the dict of stored tensors."""

    def edit(folder):
        with edit_tensors(folder) as stored:
            change(stored)

    return edit


def assign(name, index, value):
    return tensors(lambda stored: stored[name].__setitem__(index, value))


def replace(name, change):
    return tensors(lambda stored: stored.update({name: change(stored.get(name))}))


def add(name, values):
    return replace(name, lambda _: values)


def drop(prefix):
    """Remove every tensor whose name starts so."""
    return _drop_where(lambda name: name.startswith(prefix))


def _drop_where(is_unwanted):
    def change(stored):
        for name in list(filter(is_unwanted, stored)):
            del stored[name]

    return tensors(change)


def rename(*pairs):
    """Replace each (old, new) piece of the tensors' names, in turn."""

    def change(stored):
        for old, new in pairs:
            stored.update({name.replace(old, new): stored.pop(name) for name in list(stored) if old in name})

    return tensors(change)


def unpacked(module):
    """Store a packed module as floats."""

    def change(stored):
        stored[f"{module}.weight"] = dequantize(stored, module).T.astype(np.float16)
        for part in PARTS:
            del stored[f"{module}.{part}"]

    return tensors(change)


def packed(module, **settings):
    """Quantize a dense module, or a packed one again."""

    def change(stored):
        dense = stored.pop(f"{module}.weight", None)
        weight = dequantize(stored, module) if dense is None else dense.T.astype(np.float32)
        stored.update({f"{module}.{part}": values for part, values in quantize(weight, **settings).items()})

    return tensors(change)


def sharded(folder):
    """Every module is split across the two shards."""
    stored = load(folder)
    weight_map = {}
    (folder / FILE).unlink()
    for number, file in enumerate(SHARDS):
        names = sorted(stored)[number::2]
        save({name: stored[name] for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    write(INDEX, {"metadata": {}, "weight_map": weight_map})(folder)


def index(changes):
    """After `sharded`: add entries to the index."""

    def edit(folder):
        with edit_json(folder / INDEX) as content:
            content["weight_map"].update(changes)

    return edit


def label_in_own_file(keep, **changes):
    """Write the quantization settings to quantize_config.json, and keep those in config.json or not."""

    def edit(folder):
        with edit_json(folder / "config.json") as content:
            settings = content["quantization_config"] if keep else content.pop("quantization_config")
            write("quantize_config.json", settings | changes)(folder)

    return edit


def pickled(folder):
    import torch

    torch.save({name: torch.from_numpy(values) for name, values in load(folder).items()}, folder / "pytorch_model.bin")
    (folder / FILE).unlink()


def pickle_that_runs_code(folder):
    """Replace the weights with a pickle that makes the file `ran` if it is loaded."""

    class Marker:
        def __reduce__(self):
            return open, (str(folder / "ran"), "w")

    (folder / FILE).unlink()
    write("pytorch_model.bin", pickle.dumps({"weight": Marker()}, protocol=2))(folder)


def tokenizer(highest, added=None):
    """Write a tokenizer.json whose vocabulary ends at the id `highest`."""
    tokens = [{"id": number, "content": text} for text, number in (added or {}).items()]
    return write("tokenizer.json", {"model": {"vocab": {"a": 0, "z": highest}}, "added_tokens": tokens})


GPTQMODEL_NAMES = rename(
    ("block_sparse_moe", "mlp"), (".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj.")
)


def unchanged(folder):
    """The edit that does nothing."""


def move(old, new):
    return lambda folder: (folder / old).rename(folder / new)


def drop_part(suffix):
    """Remove one part, such as `g_idx`, from every module."""
    return _drop_where(lambda name: name.endswith(suffix))


def converted(layout):
    """Replace the checkpoint with its conversion, so that later edits damage what gptqkit wrote."""

    def edit(folder):
        source = folder.rename(folder.with_name("unconverted"))
        assert gptqkit.convert(source, folder, to=layout).ok

    return edit


def without_metadata(folder):
    save_file(load(folder), folder / FILE)


def stored_in_both_shards(name):
    """After `sharded`: give the tensor a copy with other values in the shard that lacks it."""

    def edit(folder):
        values = load(folder)[name] + 1
        for file in SHARDS:
            stored = load(folder / file)
            if name not in stored:
                save(stored | {name: values}, folder / file)

    return edit


def flip_last_bit(name):
    """Flip the lowest bit of a file's last 16-bit value, which leaves a float finite."""
    return rewrite(name, lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


def without_quantization_settings(folder):
    with edit_json(folder / "config.json") as content:
        del content["quantization_config"]


def ready_to_publish(folder):
    """Add the model card and the tokenizer that `upload` asks for."""
    write("README.md", CARD)(folder)
    tokenizer(127)(folder)
