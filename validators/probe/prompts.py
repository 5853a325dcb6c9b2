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
SHORTEST_PROMPT = 2  # one token to show, and one to predict
BROKEN_CHARACTER = "\ufffd"  # what a part of a character decodes to
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
_MOST_CHARACTERS_A_TOKEN = 64
_FEWEST_TOKENS_A_PARAGRAPH = 50


@dataclass(frozen=True)
class Prompt:
    """The tokens to run a model on."""

    name: str  # of the text that it was cut from
    ids: tuple[int, ...]
    is_random: bool = False  # there was no tokenizer, so the ids mean nothing
    text: str | None = None  # for a server that takes no token ids


def load_tokenizer(folder: Folder) -> Any:
    """The folder's tokenizer, or None if it has none that loads without its own code."""
    if folder.path is None or not any(name in folder.files for name in _TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    loaders = (
        partial(AutoTokenizer.from_pretrained, folder.path, trust_remote_code=False, local_files_only=True),
        partial(PreTrainedTokenizerFast, tokenizer_file=str(folder.path / "tokenizer.json")),
    )
    for load in loaders:
        try:
            tokenizer = load()
            paragraph = tokenizer.encode(BUNDLED["english"][0])
        except Exception:  # tokenizer code raises what it likes on files that it dislikes
            continue
        if len(paragraph) > min(DEFAULT_LENGTHS):  # one that found no vocabulary loads too, and gives next to nothing
            return tokenizer
    return None


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of some tokens as a server gives it: without special tokens, and with every space."""
    return str(tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))


def make_prompts(tokenizer: Any, texts: Mapping[str, str], lengths: Sequence[int], vocabulary: int) -> list[Prompt]:
    """Cut `texts`, or else the bundled ones, to each length. A text that is too short is taken whole."""
    if tokenizer is None:
        if texts:
            fix = "Copy the base model's tokenizer files into it, or drop --prompt and --text-file."
            raise CannotRunError("The checkpoint has no tokenizer that loads without remote code.", fix)
        return _random_prompts(lengths, vocabulary)
    prompts = []
    for turn, length in enumerate(lengths):
        for name, text in (texts or _bundled_texts(turn, length)).items():
            prompts.append(_cut(tokenizer, name, text, length))
    distinct = dict.fromkeys(prompts)
    return sorted(distinct, key=lambda prompt: len(prompt.ids))


def _cut(tokenizer: Any, name: str, text: str, length: int) -> Prompt:
    enough = text[: length * _MOST_CHARACTERS_A_TOKEN]
    ids = tuple(tokenizer.encode(enough)[:length])
    if len(ids) < SHORTEST_PROMPT:
        raise CannotRunError(f"There are fewer than {SHORTEST_PROMPT} tokens in {name}.", "Give a longer text.")
    return Prompt(name, ids)


def _random_prompts(lengths: Sequence[int], vocabulary: int) -> list[Prompt]:
    random = np.random.default_rng(0)
    prompts = []
    for length in lengths:
        ids = random.integers(vocabulary, size=length).tolist()
        prompts.append(Prompt("random ids", tuple(ids), is_random=True))
    return prompts


def _bundled_texts(first_paragraph: int, length: int) -> dict[str, str]:
    """A text in each language with at least `length` tokens. The paragraphs come round again if need be.

    Each length starts at another paragraph, so that a server cannot answer one from its cache of the last.
    """
    count = length // _FEWEST_TOKENS_A_PARAGRAPH + 1
    numbers = range(first_paragraph, first_paragraph + count)
    texts = {}
    for language, paragraphs in BUNDLED.items():
        texts[language] = "\n\n".join(paragraphs[number % len(paragraphs)] for number in numbers)
    return texts
