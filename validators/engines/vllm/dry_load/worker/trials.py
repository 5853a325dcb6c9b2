"""Answer a question by trials: the model, its draft model, and the controls that show whose fault an error is."""

import gc
import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.utils.argparse_utils import FlexibleArgumentParser

from .blame import describe, is_deliberate, is_own_fault
from .forking import in_child
from .loading import Loading
from .messages import Answer, Question
from .stand_ins import name_gpu, stand_in_for_streams, stand_in_for_torchvision

# None of these bears on which layers are built, or on how they are loaded.
_DRY_FLAGS = (
    *("--skip-tokenizer-init", "--enforce-eager", "--no-trust-remote-code"),
    *("--distributed-executor-backend", "mp", "--compilation-config", '{"custom_ops": ["none"]}'),
)
_DRAFT_FLAGS = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}')
_DRAFT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
# A draft model is handed these by the model that it drafts for.
_SHARED_WITH_DRAFT = ("embed_tokens.", "lm_head.", "shared_head.head.")
_PLAIN_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


class Trials:
    """The warm process, from which each trial is forked. Its working folder is a scratch folder."""

    def __init__(self) -> None:
        stand_in_for_torchvision()
        # vLLM looks at a model's class in a new Python, to keep CUDA out of this one.
        registry._run_in_subprocess = lambda inspect: inspect()
        self._parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(1, 0, Path("rendezvous").resolve().as_uri(), 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        stand_in_for_streams()

    def answer(self, question: Question) -> Answer:
        """Load the model, and then its draft model if it declares one."""
        has_draft = False
        # This imports the model's code once for all the children. They meet any error again, and report it.
        with suppress(Exception, SystemExit):
            has_draft = _declares_draft(self._config(question).model_config)
        gc.freeze()  # or each child's collector would copy all of this process's memory

        answer = in_child(partial(self._try_model, question), question.seconds)
        if answer.refusal and answer.failure:
            answer = self._settled(answer, question)
        if answer.refusal:
            return self._confirmed(answer, question)
        if answer.failure or not has_draft:
            return answer
        draft = in_child(partial(self._try_draft, question), question.seconds)
        if draft.failure:
            return answer
        return replace(answer, draft_loads=draft.problem is None, draft_problem=draft.problem)

    def _config(self, question: Question, *more_flags: str) -> Any:
        name_gpu(question.gpu)
        flags = ["--model", question.folder, *question.flags, *_DRY_FLAGS, *more_flags]
        # The others are flags of the web server.
        known, _ = self._parser.parse_known_args(flags)
        return EngineArgs.from_cli_args(known).create_engine_config()

    # Each of these runs in a child

    def _try_model(self, question: Question) -> Answer:
        try:
            config = self._config(question)
        except Exception as error:
            return _blame(error)
        return _build_and_load(config, config.model_config, question.gpu)

    def _try_draft(self, question: Question) -> Answer:
        config = self._config(question, *_DRAFT_FLAGS)
        answer = _build_and_load(config, config.speculative_config.draft_model_config, question.gpu)
        own = [name for name in answer.unfilled if not any(part in name for part in _SHARED_WITH_DRAFT)]
        return replace(answer, unfilled=own)

    def _build_only(self, question: Question) -> Answer:
        config = self._config(question)
        Loading(config, config.model_config, question.gpu).build()
        return Answer()

    # Controls

    def _settled(self, undecided: Answer, question: Question) -> Answer:
        """Code that trips over a model is vLLM's refusal only if the architecture itself can be built here."""
        control = in_child(lambda: self._build_only(_unquantized(question)), question.seconds)
        if control.failure:
            return Answer(failure=undecided.failure)
        return Answer(refusal=undecided.refusal)

    def _confirmed(self, refused: Answer, question: Question) -> Answer:
        """The refusal, unless this vLLM fails on the plainest of models too: then its internals are not ours."""
        control = in_child(partial(self._build_only, _control(question, "llama", _PLAIN_LLAMA)), question.seconds)
        if control.failure:
            return Answer(failure=f"even a plain Llama fails here, with {control.failure}")
        return refused


def _build_and_load(config: Any, model_config: Any, gpu: str) -> Answer:
    """An answer with both a failure and a refusal is undecided: a control must show which of the two it is."""
    loading = Loading(config, model_config, gpu)
    try:
        model = loading.build()
    except Exception as error:
        if is_own_fault(error) or is_deliberate(error):
            return _blame(error)
        return Answer(failure=describe(error), refusal=describe(error))
    try:
        return loading.load(model)
    except Exception as error:
        return _blame(error)


def _blame(error: Exception) -> Answer:
    if is_own_fault(error):
        return Answer(failure=describe(error))
    return Answer(refusal=describe(error))


def _declares_draft(model_config: Any) -> bool:
    levels = (model_config.hf_config, model_config.hf_text_config)
    return any(getattr(level, key, 0) for level in levels for key in _DRAFT_KEYS)


def _unquantized(question: Question) -> Question:
    """The same architecture, dense and on one rank."""

    def without_quantization(level: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in level.items() if key not in _QUANTIZATION_KEYS}

    written = Path(question.folder, "config.json").read_bytes()
    return _control(question, "dense", json.loads(written, object_hook=without_quantization))


def _control(question: Question, name: str, config: dict[str, Any]) -> Question:
    """A question about a model that is only this config, started with no flags."""
    folder = Path(f"{question.folder}-{name}")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return replace(question, folder=str(folder), flags=[])
