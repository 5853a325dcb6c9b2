"""What stops a sound checkpoint from being published. Each edit follows `damage.ready_to_publish`."""

import os

import damage as d
import numpy as np
from rule_cases.case import CONFIG, Damage, Sound
from safetensors.numpy import save_file
from support import load

CARD = "README.md"
TOKEN = "hf_" + "a" * 34
# The size of the pieces in which files are searched.
CHUNK_BYTES = 4 << 20
PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"
WRAPPER = d.config(architectures=["LlavaForConditionalGeneration"])
VISION_CONFIG = d.config(vision_config={"hidden_size": 4})
VISION_TOWER = d.add("vision_tower.norm.weight", np.ones(4, np.float16))


def published(edit):
    return d.together(d.ready_to_publish, edit)


def card(text):
    return published(d.write(CARD, text))


def seeing(*edits):
    return published(d.together(WRAPPER, VISION_CONFIG, VISION_TOWER, *edits))


def hearing(*edits):
    tower = d.add("audio_tower.norm.weight", np.ones(4, np.float16))
    return published(d.together(WRAPPER, d.config(audio_config={"hidden_size": 4}), tower, *edits))


def link_from_outside(folder):
    (folder.parent / "private.txt").write_text("mine")
    os.symlink(folder.parent / "private.txt", folder / "notes.txt")


def token_in_the_header(folder):
    save_file(load(folder), folder / d.FILE, {"format": "pt", "note": TOKEN})


def sparse_file_of_51_gb(folder):
    with (folder / "extra.gguf").open("wb") as file:
        file.truncate(51 * 10**9)


DAMAGE = {
    "no card": Damage(published(d.remove(CARD)), "card-missing", "absent", file=CARD),
    "a card without metadata": Damage(card(b"# A model"), "card-missing", "no metadata", file=CARD),
    "metadata that never ends": Damage(card(b"---\nlicense: mit\n"), "card-missing", "no metadata", file=CARD),
    "metadata with aliases": Damage(card(b"---\na: &x 1\nb: *x\n---\n"), "card-missing", "aliases", file=CARD),
    "metadata that is not YAML": Damage(card(b"---\na: [\n---\n"), "card-missing", "invalid YAML", file=CARD),
    "metadata that is a list": Damage(card(b"---\n- mit\n---\n"), "card-missing", "not a mapping", file=CARD),
    "no licence": Damage(card(d.CARD.replace(b"license", b"other")), "license-missing", file=CARD),
    "no base model": Damage(card(d.CARD.replace(b"base_model", b"other")), "base-model-missing", file=CARD),
    "no tokenizer": Damage(published(d.remove("tokenizer.json")), "tokenizer-missing", file=None),
    "no image processor": Damage(seeing(), "processor-missing", "images", file=PREPROCESSOR),
    "no feature extractor": Damage(hearing(), "processor-missing", "sound", file=PREPROCESSOR),
    "a processor without its image processor": Damage(
        seeing(d.write(PROCESSOR, {"patch_size": 14})), "processor-missing", "images", file=PREPROCESSOR
    ),
    "a processor that is cut short": Damage(
        seeing(d.write(PREPROCESSOR, b"{")), "processor-missing", "unreadable", file=PREPROCESSOR
    ),
    "a huge file": Damage(
        published(sparse_file_of_51_gb), "shard-oversized", file="extra.gguf", data={"bytes": 51 * 10**9}
    ),
    "a pickle": Damage(
        published(d.write("training_args.bin", b"\x80\x02")), "publish-pickle", file="training_args.bin"
    ),
    "a log": Damage(published(d.write("quantize.log", b"done")), "publish-clutter", file="quantize.log"),
    "a token in a script": Damage(
        published(d.write("run.sh", f"export HF_TOKEN={TOKEN}".encode())),
        "secret-exposed",
        "a Hugging Face token",
        file="run.sh",
    ),
    "a token across two chunks": Damage(
        published(d.write("notes.txt", b" " * (CHUNK_BYTES - 10) + TOKEN.encode())),
        "secret-exposed",
        "a Hugging Face token",
        file="notes.txt",
    ),
    "a token in the weights' header": Damage(published(token_in_the_header), "secret-exposed", "a Hugging Face token"),
    "a link from outside": Damage(published(link_from_outside), "secret-exposed", "link", file="notes.txt"),
    "a path of this machine": Damage(
        published(d.config(_name_or_path="/home/user/base")),
        "local-path",
        file=CONFIG,
        data={"path": "/home/user/base"},
    ),
}

SOUND = {
    "a card and a tokenizer": Sound(d.ready_to_publish),
    "a card saved on Windows": Sound(card(b"\xef\xbb\xbf" + d.CARD.replace(b"\n", b"\r\n"))),
    "a path in a vocabulary": Sound(published(d.write("tokenizer.json", {"model": {"vocab": {"/home/user/": 1}}}))),
    "a text-only export that kept the tower's settings": Sound(published(VISION_CONFIG)),
    "a path in a URL": Sound(card(d.CARD + b"https://example.org/data/set")),
    "a token in a hidden file": Sound(published(d.write(".env", TOKEN.encode()))),
}
