"""Choose the sweep's cases, and build the checkpoints that they need."""

import random
import runpy
import tempfile
from pathlib import Path
from typing import NamedTuple

from engines.sweep.architectures import ARCHITECTURES
from engines.sweep.checkpoints import write_dense, write_packed
from engines.sweep.recipes import SCHEMES, SCHEMES_BY_LABEL, Recipe
from support import SHARED, shared_names

# An architecture has one case for each of these. They are paired at random.
_GPUS = ("sm75", "sm80", "sm80", "sm90", "gfx942", "gfx1100")
_TP_SIZES = (1, 1, 2, 2, 2, 4)
_GROUP_SIZES = (32, 64, 128, 128, 128, 128)
_FAMILY_TARGETS = (("sm80", 1), ("sm80", 2), ("gfx942", 2))
_PUBLISHED_TARGETS = (("sm80", 2), ("gfx942", 1))
_PUBLISHED_LAYERS = 4  # enough for each kind of layer in a hybrid


class Case(NamedTuple):
    """A checkpoint on a GPU at a TP size. `kind` is "tiny", "family" or "published"."""

    kind: str
    model: str
    folder: Path
    gpu: str
    tp: int
    dense_folder: Path | None = None

    def __str__(self):
        return f"{self.folder.name} {self.gpu} tp{self.tp}"


def every_model():
    return [*ARCHITECTURES, *shared_names("families"), *shared_names("published")]


def cases_of(model, root, seed):
    """A model's cases. Those of its checkpoints that `root` lacks are built there."""
    if model in ARCHITECTURES:
        return _tiny_cases(model, root, seed)
    if model in shared_names("families"):
        return [Case("family", model, SHARED / "families" / model, gpu, tp) for gpu, tp in _FAMILY_TARGETS]
    folder = _built(root / model, _write_published, model)
    return [Case("published", model, folder, gpu, tp) for gpu, tp in _PUBLISHED_TARGETS]


def _tiny_cases(model, root, seed):
    chance = random.Random(f"{seed} {model}")
    dense_folder = _built(root / f"{model}-dense", write_dense, model)
    choices = [chance.sample(values, len(values)) for values in (_GPUS, _TP_SIZES, _GROUP_SIZES)]
    cases = []
    for (label, scheme), gpu, tp, group_size in zip(_covering_pairs(chance), *choices, strict=True):
        recipe = Recipe(label, scheme, group_size)
        folder = _built(root / f"{model}-{recipe}", write_packed, dense_folder, recipe)
        cases.append(Case("tiny", model, folder, gpu, tp, dense_folder))
    return cases


def _covering_pairs(chance):
    """Pairs of a label and a scheme, among which are every label and every scheme."""
    possible = [(label, scheme) for label, schemes in SCHEMES_BY_LABEL.items() for scheme in schemes]
    while True:
        pairs = chance.sample(possible, len(_GPUS))
        labels, schemes = zip(*pairs, strict=True)
        if set(labels) == set(SCHEMES_BY_LABEL) and set(schemes) == set(SCHEMES):
            return pairs


def _write_published(path, model):
    """The first layers of a published model, at full width over holes."""
    skeleton = runpy.run_path(SHARED / "cases" / "skeleton.py")["skeleton"]
    skeleton(SHARED / "published" / model, path, layers=_PUBLISHED_LAYERS)


def _built(path, write, *arguments):
    """The folder, which `write` makes if it is not there. An interrupted run leaves no part of one."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(Path(scratch) / "model", *arguments)
            (Path(scratch) / "model").rename(path)
    return path
