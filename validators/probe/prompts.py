"""Cut texts into prompts of exact token counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.folder import Folder
from gptqkit.validators.probe.passages import BUNDLED

# 50 and 51 lie on either side of the point where vLLM's exllama kernel changes its arithmetic.
DEFAULT_LENGTHS = (8, 50, 51, 1024)
RANDOM_IDS = "random ids"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
_MOST_CHARACTERS_A_TOKEN, _FEWEST_TOKENS_A_PARAGRAPH = 64, 50


@dataclass(frozen=True)
class Prompt:
    text: str  # the name of the text that it was cut from
    ids: tuple[int, ...]
    spelled: str | None = None  # for a server that takes no token ids


def load_tokenizer(folder: Folder) -> Any:
    """None if the folder has none that loads without its own code."""
    if folder.path is None or not any(name in folder.files for name in _TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    for load in (
        partial(AutoTokenizer.from_pretrained, folder.path, trust_remote_code=False, local_files_only=True),
        partial(PreTrainedTokenizerFast, tokenizer_file=str(folder.path / "tokenizer.json")),
    ):
        try:
            tokenizer = load()
            if len(tokenizer.encode(BUNDLED["english"][0])) > DEFAULT_LENGTHS[0]:
                return tokenizer
        except Exception:  # tokenizer code raises what it likes on files that it dislikes
            continue
    return None


def make_prompts(tokenizer: Any, texts: Mapping[str, str], lengths: Sequence[int], vocabulary: int) -> list[Prompt]:
    """From `texts`, or else the bundled ones. A text that is too short for a length is taken whole."""
    if tokenizer is None:
        if texts:
            fix = "Copy the base model's tokenizer files into it, or drop --prompt and --text-file."
            raise CannotRunError("The checkpoint has no tokenizer that loads without remote code.", fix)
        random = np.random.default_rng(0)
        return [Prompt(RANDOM_IDS, tuple(random.integers(vocabulary, size=length).tolist())) for length in lengths]
    prompts = []
    for turn, length in enumerate(lengths):
        for name, text in (texts or _bundled(turn, length)).items():
            ids = tuple(tokenizer.encode(text[: length * _MOST_CHARACTERS_A_TOKEN])[:length])
            if len(ids) < 2:
                raise CannotRunError(f"There are fewer than 2 tokens in {name}.", "Give a longer text.")
            prompts.append(Prompt(name, ids))
    return sorted(dict.fromkeys(prompts), key=lambda prompt: len(prompt.ids))


def _bundled(turn: int, length: int) -> dict[str, str]:
    """Each length starts at another paragraph, so that a server cannot answer one from its cache of the last.

    The paragraphs come round again for a length that needs more of them.
    """
    count = length // _FEWEST_TOKENS_A_PARAGRAPH + 1
    return {
        name: "\n\n".join(paragraphs[(turn + step) % len(paragraphs)] for step in range(count))
        for name, paragraphs in BUNDLED.items()
    }
