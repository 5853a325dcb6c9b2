"""The worker's process, as gptqkit sees it: started once, asked many times, and ended with the command."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from gptqkit.validators.engines.vllm.dry_load.outline import Outline
from gptqkit.validators.engines.vllm.dry_load.worker.messages import Answer, Question

# These are far beyond the usual times, since a cold network disk or a busy machine is no reason to give up.
START_SECONDS = 300
MODEL_SECONDS = 120
_TENSORS_A_SECOND = 200
_MOST_TRIALS = 3  # for one question: the model and two controls

_WORKER = Path(__file__).with_name("worker") / "launch.py"
_READ_BYTES = 1 << 16
_LONGEST_LAST_WORDS = 200
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_FORKABLE = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "TORCHDYNAMO_DISABLE": "1"}


class _WorkerError(Exception):
    """The worker is of no more use. The message says why, as a clause."""


class WorkerProcess:
    """One Python that has imported vLLM. Once it has broken, every answer is that failure."""

    def __init__(self, python: str) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="gptqkit-dry-load-", ignore_cleanup_errors=True)
        self._root = Path(self._scratch.name)
        self._log = self._root / "log"
        self._answers: dict[tuple[str, ...], Answer] = {}
        self._unread = b""
        self._is_ready = False
        self._failure: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._process = self._start(python)
        except OSError as error:
            self._failure = f"{python} could not be started: {error.strerror}"

    def ask(self, outline: Outline, gpu: str, flags: list[str]) -> Answer:
        """What vLLM does with the checkpoint. No question is put twice."""
        key = (outline.digest, gpu, *flags)
        if key not in self._answers and self._failure is None:
            try:
                self._answers[key] = self._put(outline, gpu, flags)
            except _WorkerError as error:
                self._failure = str(error)
                self._stop()
        return self._answers.get(key) or Answer(failure=self._failure)

    def close(self) -> None:
        self._stop()
        self._scratch.cleanup()

    def _start(self, python: str) -> "subprocess.Popen[bytes]":
        # Stock vLLM is asked: none of the user's settings for it, and no plugin, not even ours.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        stock = {"VLLM_PLUGINS": "", "VLLM_CACHE_ROOT": str(self._root / "cache"), "VLLM_LOGGING_LEVEL": "ERROR"}
        with self._log.open("wb") as log:
            return subprocess.Popen(
                [python, str(_WORKER)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                cwd=self._root,
                env=inherited | stock | _OFFLINE | _NO_GPU | _LOOPBACK | _FORKABLE,
                start_new_session=True,  # so that its children can be ended with it
            )

    def _stop(self) -> None:
        if self._process is None:
            return
        with self._process, suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process = None

    def _put(self, outline: Outline, gpu: str, flags: list[str]) -> Answer:
        assert self._process is not None and self._process.stdin is not None
        if not self._is_ready:
            if failure := self._receive(START_SECONDS).failure:
                raise _WorkerError(failure)
            self._is_ready = True
        # vLLM remembers what it has read from a path, so each question has its own.
        folder = self._root / f"checkpoint{len(self._answers)}"
        seconds = MODEL_SECONDS + outline.tensors // _TENSORS_A_SECOND
        question = Question(str(folder), gpu, flags, seconds)
        outline.write(folder)
        with suppress(BrokenPipeError):  # reading then says how it ended
            self._process.stdin.write(json.dumps(asdict(question)).encode() + b"\n")
        line = self._read_line(_MOST_TRIALS * seconds)
        return _parse(line.replace(os.fsencode(folder), b"<checkpoint>"))

    def _receive(self, seconds: float) -> Answer:
        return _parse(self._read_line(seconds))

    def _read_line(self, seconds: float) -> bytes:
        assert self._process is not None and self._process.stdout is not None
        deadline = time.monotonic() + seconds
        waiting = select.poll()
        waiting.register(self._process.stdout, select.POLLIN)
        while b"\n" not in self._unread:
            milliseconds_left = (deadline - time.monotonic()) * 1000
            if milliseconds_left <= 0 or not waiting.poll(milliseconds_left):
                raise _WorkerError(f"vLLM gave no answer in {seconds:g} seconds")
            more = self._process.stdout.read(_READ_BYTES)
            if not more:
                raise _WorkerError(f"vLLM's process ended early{self._last_words()}")
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def _last_words(self) -> str:
        lines = self._log.read_text(errors="replace").strip().splitlines()
        if not lines:
            return ""
        return f", saying {lines[-1][:_LONGEST_LAST_WORDS]!r}"


def _parse(line: bytes) -> Answer:
    try:
        return Answer(**json.loads(line))
    except (ValueError, TypeError):
        raise _WorkerError("vLLM's process wrote something that is no answer") from None
