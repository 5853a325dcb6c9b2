"""Fuse, interleave, replicate, pad and split a model into a workspace's files.

A `stem` is the start of a file's name in the workspace. A `name` or a `module` is the model's own.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gptqkit.formats.bands import band_reader
from gptqkit.formats.dtypes import FLOAT16, Array, rounded
from gptqkit.formats.gathering import gather_columns
from gptqkit.formats.layer import BandReader, Layer, Spec, in_order
from gptqkit.formats.layouts.base import Job, outline_of
from gptqkit.formats.layouts.codec import Outline, cuts_of
from gptqkit.formats.layouts.turbomind.codec import BITS, CODEC, CODES_PER_WORD, GROUP_SIZE, matrix_spec
from gptqkit.formats.layouts.turbomind.geometry import Geometry
from gptqkit.formats.model import Model

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
Blocks = Iterator[tuple[str, Array]]
Pieces = Iterator[tuple[int, Layer]]  # a rank, and the next of its share's inputs


def workspace_jobs(model: Model, geometry: Geometry) -> list[Job]:
    """The jobs that write every file but config.yaml, for a model that the layout does not refuse."""
    writer = _Writer(model, geometry)
    jobs = [writer.embedding(), writer.head(), writer.vector("norm.weight", "model.norm.weight")]
    for number in range(geometry.layers):
        jobs += writer.decoder_layer(number)
    return jobs


class _QkvColumns(NamedTuple):
    """Which columns of q, k and v a rank holds, in its order."""

    query: Array
    key: Array
    value: Array

    def fuse(self, arrays: list[Array]) -> Array:
        """The rank's columns of these three arrays, side by side."""
        return gather_columns(arrays, self)

    def fuse_layers(self, layers: list[Layer]) -> Layer:
        """The same for three layers with the same inputs."""
        codes = self.fuse([layer.codes for layer in layers])
        scales = self.fuse([layer.scales for layer in layers])
        symmetric = all(layer.zeros is None for layer in layers)
        zeros = None if symmetric else self.fuse([layer.zero_points() for layer in layers])
        return Layer(BITS, codes, scales, zeros, layers[0].g_idx)


def _qkv_columns(geometry: Geometry, rank: int) -> _QkvColumns:
    size = geometry.head_dim
    query_heads = np.arange(geometry.heads).reshape(geometry.tp, -1)[rank]
    kv_heads = np.arange(geometry.kv_heads).repeat(geometry.kv_copies).reshape(geometry.tp, -1)[rank]
    straight = np.arange(size)
    # The model rotates column i of a head with i + d/2, and the engine rotates neighbours.
    interleaved = straight.reshape(2, -1).T.ravel()
    return _QkvColumns(
        query=(size * query_heads[:, None] + interleaved).ravel(),
        key=(size * kv_heads[:, None] + interleaved).ravel(),
        value=(size * kv_heads[:, None] + straight).ravel(),
    )


class _Writer:
    """Makes the job for each file, or for each set of files that the ranks share out."""

    def __init__(self, model: Model, geometry: Geometry) -> None:
        self._model = model
        self._geometry = geometry
        self._ranks = range(geometry.tp)
        self._qkv_columns = [_qkv_columns(geometry, rank) for rank in self._ranks]

    def decoder_layer(self, number: int) -> list[Job]:
        geometry = self._geometry
        stem = f"layers.{number}"
        block = f"model.layers.{number}"
        jobs = [
            self.vector(f"{stem}.attention_norm.weight", f"{block}.input_layernorm.weight"),
            self.vector(f"{stem}.ffn_norm.weight", f"{block}.post_attention_layernorm.weight"),
            self._fused_qkv(f"{stem}.attention.w_qkv", f"{block}.self_attn"),
            self._split_by_inputs(f"{stem}.attention.wo", f"{block}.self_attn.o_proj", geometry.query_width),
        ]
        if geometry.attention_bias:
            jobs.append(self._attention_biases(f"{stem}.attention", f"{block}.self_attn"))
        if geometry.experts:
            jobs.append(self._router(f"{stem}.moe_ffn.gate.weight", f"{block}.block_sparse_moe.gate.weight"))
        for mlp in geometry.mlps(number):
            jobs.append(self._split_by_outputs(f"{mlp.stem}.w1", mlp.gate, geometry.padded_width))
            jobs.append(self._split_by_outputs(f"{mlp.stem}.w3", mlp.up, geometry.padded_width))
            jobs.append(self._split_by_inputs(f"{mlp.stem}.w2", mlp.down, geometry.padded_width))
        return jobs

    # Floats

    def _as_float16(self, name: str) -> Array:
        return rounded(self._model.tensors[name].read(), FLOAT16)

    def vector(self, file: str, name: str) -> Job:
        """A norm's weight, which all ranks read from one file."""

        def produce() -> Blocks:
            yield file, self._as_float16(name)

        return Job({file: (FLOAT16, self._model.tensors[name].shape)}, produce, (name,))

    def _router(self, file: str, name: str) -> Job:
        """A router's weight, stored with its inputs first."""

        def produce() -> Blocks:
            yield file, self._as_float16(name).T

        return Job({file: (FLOAT16, (self._geometry.hidden, self._geometry.experts))}, produce, (name,))

    def _padded_vocabulary_blocks(self, name: str) -> Iterator[Array]:
        geometry = self._geometry
        for block in self._model.tensors[name].blocks():
            yield rounded(block, FLOAT16)
        yield np.zeros((geometry.padded_vocabulary - geometry.vocabulary, geometry.hidden), FLOAT16)

    def embedding(self) -> Job:
        """The embedding, split by columns."""
        geometry = self._geometry
        files = [f"tok_embeddings.{rank}.weight" for rank in self._ranks]
        share = geometry.hidden // geometry.tp

        def produce() -> Blocks:
            for block in self._padded_vocabulary_blocks(_EMBEDDING):
                for rank, file in enumerate(files):
                    yield file, block[:, rank * share : (rank + 1) * share]

        return Job(dict.fromkeys(files, (FLOAT16, (geometry.padded_vocabulary, share))), produce, (_EMBEDDING,))

    def head(self) -> Job:
        """The head, split by rows. A tied one is a copy of the embedding."""
        geometry = self._geometry
        files = [f"output.{rank}.weight" for rank in self._ranks]
        share = geometry.padded_vocabulary // geometry.tp
        source = _EMBEDDING if geometry.config.ties_embeddings else _HEAD

        def produce() -> Blocks:
            block_start = 0
            for block in self._padded_vocabulary_blocks(source):
                for rank, file in enumerate(files):
                    start = max(rank * share - block_start, 0)
                    stop = max((rank + 1) * share - block_start, 0)
                    yield file, block[start:stop]
                block_start += len(block)

        return Job(dict.fromkeys(files, (FLOAT16, (share, geometry.hidden))), produce, (_HEAD,))

    def _attention_biases(self, stem: str, attention: str) -> Job:
        """The fused bias of q, k and v, and for every rank a whole copy of o_proj's."""
        geometry = self._geometry
        qkv_names = [f"{attention}.{letter}_proj.bias" for letter in "qkv"]
        output_name = f"{attention}.o_proj.bias"

        def produce() -> Blocks:
            qkv = [self._as_float16(name) for name in qkv_names]
            if output_name in self._model.tensors:
                output = self._as_float16(output_name)
            else:
                output = np.zeros(geometry.hidden, FLOAT16)
            for rank in self._ranks:
                yield f"{stem}.w_qkv.{rank}.bias", self._qkv_columns[rank].fuse(qkv)
                yield f"{stem}.wo.{rank}.bias", output

        outline: Outline = {}
        for rank in self._ranks:
            outline[f"{stem}.w_qkv.{rank}.bias"] = (FLOAT16, (geometry.rank_qkv,))
            outline[f"{stem}.wo.{rank}.bias"] = (FLOAT16, (geometry.hidden,))
        return Job(outline, produce, (*qkv_names, output_name))

    # Packed matrices

    def _matrix(self, stem: str, spec: Spec, pieces: Callable[[], Pieces], holds: tuple[str, ...]) -> Job:
        """The files of one matrix. `spec` describes each rank's share."""

        def produce() -> Blocks:
            for rank, piece in pieces():
                for part, values in CODEC.pack(piece, spec._replace(inputs=piece.inputs)).items():
                    yield f"{stem}.{rank}.{CODEC.suffixes[part]}", values

        outline: Outline = {}
        for rank in self._ranks:
            for part, form in outline_of(CODEC, spec).items():
                outline[f"{stem}.{rank}.{CODEC.suffixes[part]}"] = form
        held = sum(self._model.linears[module].spec.packed_bytes for module in holds)
        return Job(outline, produce, holds, held)

    def _split_by_outputs(self, stem: str, module: str, padded_outputs: int) -> Job:
        linear = self._model.linears[module]
        share = matrix_spec(linear.spec.inputs, padded_outputs // self._geometry.tp)

        def pieces() -> Pieces:
            for band in map(band_reader(linear), _runs_of_inputs(share)):
                for rank in self._ranks:
                    yield rank, _share_of_outputs(band, rank, share.outputs)

        return self._matrix(stem, share, pieces, (module,))

    def _split_by_inputs(self, stem: str, module: str, padded_inputs: int) -> Job:
        linear = self._model.linears[module]
        share = matrix_spec(padded_inputs // self._geometry.tp, linear.spec.outputs)

        def pieces() -> Pieces:
            read = band_reader(linear)
            for rank in self._ranks:
                first = rank * share.inputs
                for run in _runs_of_inputs(share):
                    yield rank, _padded_band(read, linear.spec, first + run.start, first + run.stop)

        return self._matrix(stem, share, pieces, (module,))

    def _fused_qkv(self, stem: str, attention: str) -> Job:
        modules = tuple(f"{attention}.{letter}_proj" for letter in "qkv")
        share = matrix_spec(self._geometry.hidden, self._geometry.rank_qkv)

        def pieces() -> Pieces:
            readers = [band_reader(self._model.linears[module]) for module in modules]
            for run in _runs_of_inputs(share):
                bands = [read(run) for read in readers]
                for rank, columns in enumerate(self._qkv_columns):
                    yield rank, columns.fuse_layers(bands)

        return self._matrix(stem, share, pieces, modules)


def _runs_of_inputs(share: Spec) -> list[slice]:
    """The inputs of each piece in which a rank's share is packed."""
    return [cut.inputs for cut in cuts_of(CODEC, share)] or [slice(0, share.inputs)]


def _share_of_outputs(layer: Layer, rank: int, outputs: int) -> Layer:
    """A rank's columns of a layer. Padding has zero points of 0, so a padded share is never symmetric."""
    zeros = None
    if layer.zeros is not None or (rank + 1) * outputs > layer.outputs:
        zeros = _columns(layer.zero_points(), rank, outputs)
    return Layer(BITS, _columns(layer.codes, rank, outputs), _columns(layer.scales, rank, outputs), zeros, layer.g_idx)


def _padded_band(read: BandReader, module: Spec, start: int, stop: int) -> Layer:
    """A run of a module's inputs. Those past its end are padded likewise."""
    if stop <= module.inputs:
        return read(slice(start, stop))
    inputs = stop - start
    codes = np.zeros((inputs // CODES_PER_WORD, module.outputs), np.uint32)
    scales = np.zeros((inputs // GROUP_SIZE, module.outputs), FLOAT16)
    zeros = np.zeros(scales.shape, np.int16)
    if start < module.inputs:
        band = read(slice(start, module.inputs))
        for padded, values in ((codes, band.codes), (scales, band.scales), (zeros, band.zero_points())):
            padded[: len(values)] = values
    return Layer(BITS, codes, scales, zeros, in_order(inputs, GROUP_SIZE))


def _columns(values: Array, rank: int, count: int) -> Array:
    """A rank's `count` columns, with zeros for those past the end."""
    share = values[:, rank * count : (rank + 1) * count]
    missing = count - share.shape[1]
    return np.pad(share, ((0, 0), (0, missing))) if missing else share
