"""The bytes of weights that the fullest rank holds once they are loaded."""

import math
import re

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import is_float
from gptqkit.formats.fields import divide_up
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.packed_embedding import is_embedding
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.engines.memory.habits import habits_of
from gptqkit.validators.engines.memory.inventory import Piece, inventory_of, is_beside_the_decoder
from gptqkit.validators.engines.profile import Profile

_G_IDX_BYTES = 4
_FUSED_QKV = ("qkv_proj", "query_key_value", "c_attn", "wqkv", "Wqkv", "W_pack")
# What ranks divide, beyond the modules that `roles` knows: those of mixers, and of families that it does not list.
_ALSO_COLUMN_SPLIT = ("in_proj", "conv1d", "dt_proj", "fc_in", "Wqkv", "qkv", "input_linear", "g_proj")
_ALSO_ROW_SPLIT = ("fc_out", "x_proj", "output_linear")
_STACKED_EXPERTS = re.compile(r"\.experts\.[a-z]|_moe\.(?:in|out)put_linear")
_WITH_REPLICATED_TOWERS = ("gemma4",)


def weight_bytes(profile: Profile) -> int:
    """The size of the parameters on one of the target's ranks, in the float type that the engine serves."""
    pieces = inventory_of(profile.summary).pieces
    if habits_of(profile.target).embeds_on_cpu and not profile.model.config.ties_embeddings:
        pieces = [piece for piece in pieces if not is_embedding(piece.module)]
    return math.ceil(sum(_copies_on_rank(profile, piece) * _bytes_on_rank(profile, piece) for piece in pieces))


def is_unpacked_in_memory(profile: Profile) -> bool:
    """Whether the engine holds this checkpoint's packed modules as dense weights."""
    return habits_of(profile.target).unpacks_compressed_tensors and profile.layout is COMPRESSED_TENSORS


def _copies_on_rank(profile: Profile, piece: Piece) -> int:
    if profile.target.expert_parallel:
        return divide_up(piece.copies, profile.target.tp)
    return piece.copies


def _bytes_on_rank(profile: Profile, piece: Piece) -> float:
    split, share = _share_of(profile, piece)
    if isinstance(piece.form, Tensor):
        dtype = profile.float_type if is_float(piece.form.dtype) else piece.form.dtype
        # The bias of a row-split module is added once, after the ranks' sum.
        is_whole = split == "row" and piece.name.endswith(".bias")
        return math.prod(piece.shape) * dtype.itemsize * (1 if is_whole else share)
    if is_unpacked_in_memory(profile):
        return math.prod(piece.shape) * profile.float_type.itemsize * share
    return _packed_bytes(profile, piece.form, split, share)


def _packed_bytes(profile: Profile, spec: Spec, split: roles.Split, share: float) -> float:
    """The codes, scales, zero points and g_idx of one rank's share of a module."""
    inputs = spec.inputs * (share if split == "row" else 1)
    outputs = spec.outputs * (1 if split == "row" else share)
    # A rank's shuffled rows may belong to any group.
    groups = spec.groups if spec.act_order else math.ceil(spec.groups * inputs / max(spec.inputs, 1))
    code_bytes = spec.bits / 8
    group_bytes: float = profile.float_type.itemsize
    if not spec.symmetric or profile.layout is not COMPRESSED_TENSORS:  # the others load even unused zero points
        group_bytes += code_bytes
    g_idx_bytes = inputs * _G_IDX_BYTES if spec.act_order else 0
    return outputs * (inputs * code_bytes + groups * group_bytes) + g_idx_bytes


def _share_of(profile: Profile, piece: Piece) -> tuple[roles.Split, float]:
    """How the ranks divide the piece, and the part of it that the fullest of them gets."""
    tp = profile.target.tp
    module = piece.module
    if tp == 1:
        return "none", 1
    if _STACKED_EXPERTS.search(module) and len(piece.shape) > 1:
        experts = max(piece.shape[0], 1)
        return "column", divide_up(experts, tp) / experts if profile.target.expert_parallel else 1 / tp
    split = _split_of(profile, module)
    if split == "none":
        return split, 1
    if is_beside_the_decoder(module):
        return split, 1 if profile.model.model_type in _WITH_REPLICATED_TOWERS else 1 / tp
    return split, _share_with_repeated_heads(profile, roles.leaf(module))


def _split_of(profile: Profile, module: str) -> roles.Split:
    leaf = roles.leaf(module)
    if is_embedding(module) or roles.is_head(module) or profile.splits_outputs(module) or leaf in _ALSO_COLUMN_SPLIT:
        return "column"
    return "row" if leaf in _ALSO_ROW_SPLIT else profile.split_of(module)


def _share_with_repeated_heads(profile: Profile, leaf: str) -> float:
    """A rank's part of a split module of the decoder. With fewer kv heads than ranks, each rank has a whole one."""
    tp = profile.target.tp
    heads = profile.model.config.text.heads or 0
    kv_heads = profile.model.config.text.kv_heads or 0
    if 0 < kv_heads < min(tp, heads + 1):
        if leaf in ("k_proj", "v_proj"):
            return 1 / kv_heads
        if leaf in _FUSED_QKV:
            return (heads / tp + 2) / (heads + 2 * kv_heads)
    return 1 / tp
