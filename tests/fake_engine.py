"""A program that answers as a Python with vLLM would, so that the dry load's own side is tested without an engine."""

import json
import sys

LOADED = {"kernels": ["MacheteLinearKernel", "NewLinearKernel"], "float_type": "float16"}

_PROGRAM = """#!{python} -S
import json, os, sys, time
from pathlib import Path

if sys.argv[1] == "-c":
    print({version!r})
    sys.exit()

def log(**entry):
    with open({log!r}, "a") as file:
        print(json.dumps(entry), file=file)

log(pid=os.getpid(), cwd=os.getcwd(), environment=dict(os.environ))
{start}
for line in sys.stdin:
    question = json.loads(line)
    folder = Path(question["folder"])
    config = json.loads((folder / "config.json").read_text())
    method = config.get("quantization_config", {{}}).get("quant_method")
    flags = question["flags"]
    log(method=method, flags=flags, gpu=question["gpu"], files=sorted(os.listdir(folder)))
    LOADED = {loaded!r}
    print(json.dumps({answer}), flush=True)
"""


class FakeEngine:
    """`start` is a statement. `answer` is an expression, which may use `method`, `flags` and `LOADED`."""

    def __init__(self, folder, answer="LOADED", start='print("{}", flush=True)', version="0.35.0"):
        self.python = folder / "python"
        self._log = folder / "engine.log"
        self._log.write_text("")
        parts = {"answer": answer, "start": start, "version": version, "loaded": LOADED}
        self.python.write_text(_PROGRAM.format(python=sys.executable, log=str(self._log), **parts))
        self.python.chmod(0o755)

    @property
    def starts(self):
        return self._entries_with("pid")

    @property
    def questions(self):
        return self._entries_with("flags")

    def _entries_with(self, key):
        entries = [json.loads(line) for line in self._log.read_text().splitlines()]
        return [entry for entry in entries if key in entry]
