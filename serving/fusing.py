"""Fuse a rank's pieces of stored modules into one layer for a kernel: sliced as stored, or else unpacked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import Array
from gptqkit.formats.kernels import plugin
from gptqkit.formats.layer import Layer, Spec, sorting_order
from gptqkit.formats.layouts import exllama, marlin
from gptqkit.formats.layouts.codec import PERM, KernelCodec
from gptqkit.formats.transforms import widen
from gptqkit.serving import packed, unpacked
from gptqkit.serving.compatibility import LoadError
from gptqkit.serving.errors import FOR_PLUGIN, TO_DENSE, Errors, tp_flag
from gptqkit.serving.kernels import Install, KernelFinder, stage_packed, stage_unpacked
from gptqkit.serving.loaded import LoadedModule
from gptqkit.serving.notes import log_unpacking, log_widening
from gptqkit.serving.packed import Window
from gptqkit.serving.receiver import TensorReceiver

# A conversion can pad these to suit a kernel, if their groups can be split to the smallest usual size.
_MLP = ("gate_proj", "up_proj", "gate_up_proj", "down_proj", "fc1", "fc2")
_SMALLEST_GROUP = 32


class Piece(NamedTuple):
    """The window of a stored module that one rank holds."""

    module: LoadedModule
    window: Window


class StagedLayer(NamedTuple):
    """A rank's layer, on the device and ready to install."""

    kernel: Any
    install: Install
    input_order: Array | None = None  # the input that each of the whole layer's rows takes, if they were sorted


@dataclass(frozen=True)
class Fuser:
    """Makes one rank's layer, of `inputs` x `outputs`."""

    errors: Errors
    receiver: TensorReceiver
    kernels: KernelFinder
    inputs: int
    outputs: int
    tp_size: int

    def stage(self, pieces: Sequence[Piece]) -> StagedLayer:
        """Set the pieces side by side, in the form of the best kernel that takes them."""
        self._require_alike(pieces)
        first = pieces[0].module
        if first.codec and (staged := self._stage_as_stored(first.codec, pieces)):
            return staged._replace(input_order=first.parts.get(PERM))
        staged = self._stage_unpacked(pieces)
        if first.spec.act_order:
            return staged._replace(input_order=sorting_order(first.g_idx))
        return staged

    def _require_alike(self, pieces: Sequence[Piece]) -> None:
        first = pieces[0].module
        for module, _ in pieces:
            if (module.spec.bits, module.spec.group_size) != (first.spec.bits, first.spec.group_size):
                cause = f"vLLM joins the module with {first.name}, which has other bits or another group size."
                raise self.errors.refusal(module.name, cause, FOR_PLUGIN + tp_flag(self.tp_size))
            if not np.array_equal(module.g_idx, first.g_idx):
                raise self.errors.orders_disagree(module.name, first.name, self.tp_size)

    # In a kernel's own layout

    def _stage_as_stored(self, codec: KernelCodec, pieces: Sequence[Piece]) -> StagedLayer | None:
        """Slice the stored tensors for their own kernel. None if that cannot be done."""
        spec = packed.rank_spec(pieces[0].module.spec, self.inputs, self.outputs)
        kernel = self.kernels.own(codec, spec)
        if kernel is None:
            log_unpacking(f"the {codec.name} kernel cannot run here")
            return None
        if not (_stored_alike(pieces) and self._can_cut(codec, pieces)):
            log_unpacking(f"the {codec.name} tensors cannot be cut or joined as needed")
            return None
        cuts = [packed.cut(codec, module.spec, module.parts, window) for module, window in pieces]
        # `B` and `s` are never padded, but a rank's share of them may have to be.
        joined_as = marlin.LINEAR if codec is marlin.ORIGINAL else codec
        return StagedLayer(kernel, stage_packed(self.receiver, kernel, packed.join(joined_as, spec, cuts)))

    def _can_cut(self, codec: KernelCodec, pieces: Sequence[Piece]) -> bool:
        # vLLM pads the head's vocabulary, and no slice of the stored tensors holds that padding.
        if sum(len(piece.window.outputs) for piece in pieces) != self.outputs:
            return False
        last = pieces[-1]
        return all(packed.can_cut(codec, piece.module.spec, piece.window, piece is last) for piece in pieces)

    # Unpacked

    def _stage_unpacked(self, pieces: Sequence[Piece]) -> StagedLayer:
        """Unpack and sort the pieces, and split their groups, for vLLM to choose a kernel."""
        first = pieces[0].module
        group_size = plugin.split_group_size(first.spec, self.inputs)
        if group_size is None or not plugin.fills_words(first.spec.bits, self.inputs, self.outputs):
            raise self._misfit(first)
        cuts = [unpacked.cut(module.layer(), window, group_size) for module, window in pieces]
        share = unpacked.join(cuts, self.outputs)
        spec = Spec(
            share.bits,
            self.inputs,
            self.outputs,
            group_size,
            share.scales.dtype,
            symmetric=share.zeros is None,
            zero_past_top=unpacked.has_zero_past_top(share),
        )
        if plugin.needs_exllama(spec):
            return self._stage_for_exllama(first.name, share, spec)
        return self._stage_for_chosen_kernel(first.name, share, spec)

    def _misfit(self, module: LoadedModule) -> LoadError:
        """The error for sizes that no kernel takes."""
        group_size = plugin.rank_group_size(module.spec, self.inputs)
        cause = f"No kernel takes a rank's {self.inputs} x {self.outputs} in groups of {group_size}."
        if roles.leaf(module.name) in _MLP and (group_size == -1 or group_size % _SMALLEST_GROUP == 0):
            return self.errors.refusal(module.name, cause, FOR_PLUGIN + tp_flag(self.tp_size), TO_DENSE)
        return self.errors.refusal(module.name, cause, TO_DENSE)

    def _stage_for_chosen_kernel(self, name: str, share: Layer, spec: Spec) -> StagedLayer:
        """Offer the share to vLLM's kernels at each width in turn."""
        for coding in plugin.codings(spec):
            kernel = self.kernels.chosen(coding)
            if kernel is None:
                continue
            if coding.bits > share.bits:
                log_widening(share.bits, coding.bits)
                share = widen(share, coding.bits)
            return StagedLayer(kernel, stage_unpacked(self.receiver, kernel, share, coding))
        cause = f"vLLM has no kernel here for a rank's {self.inputs} x {self.outputs} at {share.bits} bits."
        raise self.errors.refusal(name, cause, TO_DENSE)

    def _stage_for_exllama(self, name: str, share: Layer, spec: Spec) -> StagedLayer:
        """Pack an asymmetric 8-bit share for the one kernel that takes it."""
        only_exllama = "The module is asymmetric at 8 bits, which only the exllama kernel takes"
        kernel = self.kernels.own(exllama.CODEC, spec)
        if kernel is None:
            raise self.errors.refusal(name, f"{only_exllama}, on a GPU with `--dtype float16`.", TO_DENSE)
        if not share.zero_points().all():
            cause = f"{only_exllama}, and that kernel misreads a zero point of 0."
            raise self.errors.refusal(name, cause, f"--to exllama{tp_flag(self.tp_size)}")
        return StagedLayer(kernel, stage_packed(self.receiver, kernel, exllama.CODEC.pack(share, spec)))


def _stored_alike(pieces: Sequence[Piece]) -> bool:
    """Whether the modules have one codec, the same parts, and their rows in one order."""
    first = pieces[0].module
    for module, _ in pieces:
        if module.codec is not first.codec or module.spec.symmetric != first.spec.symmetric:
            return False
        if not np.array_equal(module.parts.get(PERM, ()), first.parts.get(PERM, ())):
            return False
    return True
