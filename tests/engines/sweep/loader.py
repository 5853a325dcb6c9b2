"""Ask vLLM's own loader about checkpoints, and keep its answers."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from support import SHARED, read_json

_LABEL_FILES = ("config.json", "quantize_config.json", "quantization_config.json")


class Question(NamedTuple):
    folder: Path
    gpu: str
    tp: int


class Load(NamedTuple):
    """What the loader did: its error, or else the parameters left unwritten and the packed tensors read in part."""

    error: str | None = None
    unwritten: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()

    @property
    def is_clean(self):
        return not (self.error or self.unwritten or self.unread)

    def __str__(self):
        if self.error:
            return self.error
        if self.unwritten:
            return f"leaves {self.unwritten[0]} unwritten"
        if self.unread:
            return f"reads only a part of {self.unread[0]}"
        return "loads cleanly"


class Loader:
    """vLLM's loader. Its answers are kept in `records`, under a hash of all that it looks at.

    Without `lab`, it gives only the answers that are already there.
    """

    def __init__(self, records, lab=None):
        self._records = records
        self._lab = lab
        records.mkdir(parents=True, exist_ok=True)

    def ask(self, questions):
        """The Load of each question that has an answer. vLLM starts once at most."""
        files = {question: self._records / f"{_key(question)}.json" for question in questions}
        unanswered = {file: question for question, file in files.items() if not file.exists()}
        if unanswered and self._lab:
            self._record(unanswered)
        return {question: Load(**read_json(file)) for question, file in files.items() if file.exists()}

    def _record(self, questions_by_file):
        cases = [[*question, file] for file, question in questions_by_file.items()]
        script = Path(__file__).with_name("record_loads.py")
        with tempfile.TemporaryDirectory() as scratch:
            cases_file = Path(scratch) / "cases.json"
            cases_file.write_text(json.dumps(cases, default=str))
            arguments = ("python", script, SHARED / "tools", cases_file)
            self._lab("vllm", *arguments, env={"VLLM_PLUGINS": "judge", "HF_HUB_OFFLINE": "1"}, timeout=None)


def _key(question):
    """A hash of the configs, the tensors' names, types and shapes, the GPU and the TP size."""
    paths = [question.folder / name for name in _LABEL_FILES]
    configs = {path.name: read_json(path) for path in paths if path.exists()}
    tensors = {}
    for path in question.folder.glob("*.safetensors"):
        for name, entry in _header(path).items():
            tensors[name] = [entry["dtype"], entry["shape"]]
    # The keys of a config keep their order, since the first rule that matches a module wins.
    text = json.dumps([configs, sorted(tensors.items()), question.gpu, question.tp])
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _header(path):
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return header
