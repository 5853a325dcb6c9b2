"""Run the commands that the README and the walk-throughs show. As a script, it rewrites the output that they show.

A page's `console` blocks are one shell session, in a folder that is laid out as its text says.
"""

import os
import re
import runpy
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from support import ROOT, SHARED, copy_of, edit_json

SESSION = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)
TABLE_ROW = re.compile(r"\S  +\S")
WIDTH = 116
NO_BREAK = "\N{NO-BREAK SPACE}"
CARD = "---\nlicense: apache-2.0\nbase_model: my-org/my-model\n---\n# my-model-GPTQ\n"


def _checkpoint(name, path):
    copy_of(SHARED / "checkpoints" / name, path)
    (path / "expected.json").unlink()
    return path


def _asymmetric_model(folder):
    _checkpoint("gptqmodel-llama-4bit-g128-asym-zero0-v2", folder / "model")


def _models_to_serve(folder):
    _checkpoint("gptqmodel-llama-4bit-g32-sym-actorder", folder / "model")
    skeleton = runpy.run_path(str(SHARED / "cases" / "skeleton.py"))["skeleton"]
    skeleton(SHARED / "published" / "Qwen2-72B-Instruct-GPTQ-Int4", folder / "qwen2-72b")


def _model_to_upload(folder):
    _checkpoint("gptqmodel-mixtral-4bit-g128-sym", folder / "model")
    (folder / "card.md").write_text(CARD)


def _two_releases(folder):
    (folder / "gptqkit.toml").write_text('targets = [{ engine = "vllm@0.35", gpu = "h100", tp = 2 }]\nstrict = true\n')
    with edit_json(_checkpoint("gptqmodel-llama-4bit-g128-sym", folder / "v1") / "tokenizer_config.json") as settings:
        settings["chat_template"] = "{% for message in messages %}{{ message.content }}{% endfor %}"
    _checkpoint("gptqmodel-llama-4bit-g128-sym", folder / "v2")


# Each page, with what fills its folder.
PAGES = {
    "README.md": _asymmetric_model,
    "docs/before-serving.md": _models_to_serve,
    "docs/before-upload.md": _model_to_upload,
    "docs/in-ci.md": _two_releases,
}


def rerun(page, folder):
    """The page's text, with the output that its commands give today."""
    PAGES[page](folder)
    text = (ROOT / page).read_text(encoding="utf-8")
    return SESSION.sub(lambda block: _run_block(block[0], folder), text)


def _run_block(block, folder):
    lines = []
    exit_code = 0
    for command in re.findall(r"^\$ (.*)", block, re.MULTILINE):
        # The subshell restores `$?`, so that a page can show an exit code.
        script = f'gptqkit() {{ "{sys.executable}" -m gptqkit "$@"; }}; (exit {exit_code}); {command}'
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        done = subprocess.run(["sh", "-c", script], cwd=folder, env=environment, capture_output=True, text=True)
        exit_code = done.returncode
        lines.append(f"$ {command}")
        lines += map(_wrapped, (done.stdout + done.stderr).splitlines())
    return "".join(f"{line}\n" for line in lines)


def _wrapped(line):
    """A sentence, broken to fit the page. A table's row and a quoted command stay whole."""
    if TABLE_ROW.search(line):
        return line
    joined = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", NO_BREAK), line)
    broken = textwrap.fill(joined, WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return broken.replace(NO_BREAK, " ")


if __name__ == "__main__":
    for name in PAGES:
        with tempfile.TemporaryDirectory() as scratch:
            (ROOT / name).write_text(rerun(name, Path(scratch)), encoding="utf-8")
