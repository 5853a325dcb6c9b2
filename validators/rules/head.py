"""Check that `tie_word_embeddings`, the `lm_head` switch and the stored head agree."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.dtypes import Array, widened
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rule import FIX_BY_RELABELLING, InEngines, Rule, Topic
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.rules.inventory import listing_file
from gptqkit.validators.rules.subject import Subject

LM_HEAD_TIE = Rule(
    "lm-head-tie",
    "error",
    Topic.ARCHITECTURE,
    explanation=(
        "The config and the tensors disagree about the output head: whether it is the embedding over again"
        " (`tie_word_embeddings`), or whether it is quantized (`lm_head`)."
    ),
    why=(
        "The head is the last layer, which gives each token its score. A model may store a head of its own, or reuse"
        " its input embedding as one, which is called tying. When the config says one thing and the files another, some"
        " engines go by the config, some by the files, and some stop with a KeyError."
    ),
    example=(
        "Fine-tuning gave the model a head of its own, but `tie_word_embeddings` is still true. An engine that obeys"
        " it never reads the trained head."
    ),
    fix="Set `tie_word_embeddings` to false if the stored head is the true one, and to true if there is none.",
    in_engines=InEngines.MISREAD,
)


def check_packed_head_is_declared(model: Model, head: Linear) -> Iterator[Fault]:
    """Loaders expect a dense head unless `lm_head` is true."""
    if not model.quantization.settings.get("lm_head"):
        message = "The head is packed, but `lm_head` is not true."
        fix = f"Set `lm_head` to true. Or else, {FIX_BY_RELABELLING}"
        yield head.fault(LM_HEAD_TIE, message, fix=fix, config_only=True, cause="packed but not declared")


def check_declared_head_is_packed(model: Model) -> Iterator[Fault]:
    """Loaders expect a packed head if `lm_head` is true."""
    quantization = model.quantization
    if not quantization.settings.get("lm_head"):
        return
    if not any(roles.is_head(name) for name in [*model.linears, *model.unreadable]):
        message = "`lm_head` is true, but the head is not packed."
        fix = f"Set `lm_head` to false. Or else, {FIX_BY_RELABELLING}"
        yield Fault(LM_HEAD_TIE, message, quantization.file, fix=fix, config_only=True, cause="declared but not packed")


def check_tie(subject: Subject, blueprint: Blueprint) -> Iterator[Fault]:
    """An untied head must be stored. A tied one may be, if it is a copy of the embedding."""
    model = subject.model
    if blueprint.head is None or blueprint.head in model.unreadable:
        return
    head = model.module(blueprint.head)
    name = f"{blueprint.head}.weight"
    if not blueprint.tied:
        if head is None and model.complete:
            message = "There is no head, and `tie_word_embeddings` is false."
            yield Fault(LM_HEAD_TIE, message, listing_file(model), name, cause="untied but absent")
    elif isinstance(head, Linear):
        message = "The head is packed, but `tie_word_embeddings` says that it is the embedding."
        yield head.fault(LM_HEAD_TIE, message, cause="tied but packed")
    elif head is not None and not subject.options.headers_only:
        embedding = model.tensors.get(blueprint.embedding)
        if embedding is not None and not _same_values(head, embedding):
            message = "`tie_word_embeddings` is true, but the stored head differs from the embedding."
            yield Fault(LM_HEAD_TIE, message, head.file, name, cause="tied but different")


def _same_values(head: Tensor, embedding: Tensor) -> bool:
    if head.shape != embedding.shape:
        return False
    return all(_same_block(left, right) for left, right in zip(head.blocks(), embedding.blocks(), strict=True))


def _same_block(left: Array, right: Array) -> bool:
    if left.dtype == right.dtype:
        return left.tobytes() == right.tobytes()
    return bool((widened(left) == widened(right)).all())
