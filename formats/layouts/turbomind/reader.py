"""Read a workspace as the engine would, and present it under the model's usual names.

A `stem` is the start of a file's name in the workspace. A `name` is the model's own.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gptqkit.formats.config import CONFIG, ModelConfig
from gptqkit.formats.containers.rules import SHARD_CORRUPT
from gptqkit.formats.dtypes import FLOAT16, INT32, Array, DType, Shape
from gptqkit.formats.faults import CheckpointError, Fault, unreadable
from gptqkit.formats.layer import Groups, Layer
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.codec import DecodeError, cuts_of
from gptqkit.formats.layouts.reading import Contents, StoredCheckpoint
from gptqkit.formats.layouts.rules import MISSING_TENSOR, WORKSPACE_INVALID
from gptqkit.formats.layouts.stored_linear import StripReader
from gptqkit.formats.layouts.strips import Cut
from gptqkit.formats.layouts.turbomind import config_yaml
from gptqkit.formats.layouts.turbomind.codec import BITS, CODEC, CODES_PER_WORD, GROUP_SIZE, matrix_spec
from gptqkit.formats.layouts.turbomind.geometry import CONFIG_YAML, WEIGHTS, Geometry, Mlp, architecture_obstacle
from gptqkit.formats.layouts.turbomind.joins import (
    AlongInputs,
    AlongOutputs,
    Join,
    Section,
    VocabularyMatrix,
    halves_apart,
)
from gptqkit.formats.model import Linear, Model, Place
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.tensor import ComputedTensor, StoredTensor, Tensor, computed_whole

_MAX_TP = 1024
_ENOUGH_FAULTS = 1000  # a config can call for far more files than it is worth listing as absent

MatrixFiles = dict[str, list[StoredTensor]]  # each part's file on every rank
Reorder = Callable[[Array], Array]


def read_workspace(layout: Layout, stored: StoredCheckpoint) -> Contents:
    """Describe a workspace, whose model's config is the config.json at its root."""
    stated = config_yaml.read_config_yaml(stored.folder)
    geometry = _runnable_geometry(stored.config, config_yaml.tp_in(stated))
    disagreements = config_yaml.disagreements(stated, geometry)
    contents = _Reader(stored.folder, geometry, config_yaml.claims_symmetry(stated)).read(layout)
    return replace(contents, faults=[*disagreements, *contents.faults])


def stated_tp(model: Model) -> int | None:
    """The number of ranks that a workspace was split for."""
    return config_yaml.tp_in(config_yaml.read_config_yaml(model.folder))


def _runnable_geometry(config: ModelConfig, tp: int | None) -> Geometry:
    """The workspace's sizes. Raises if the engine could not run it."""
    if family := architecture_obstacle(config):
        raise unreadable(WORKSPACE_INVALID, family.text, CONFIG_YAML, cause=family.cause)
    if tp is None or not 0 < tp <= _MAX_TP:
        raise unreadable(
            WORKSPACE_INVALID, "The file has no valid `tp`, which lmdeploy needs.", CONFIG_YAML, cause="tp"
        )
    geometry = Geometry.of(config, tp)
    if obstacles := geometry.obstacles():
        message = f"TurboMind cannot run the workspace: {'; '.join(obstacle.text for obstacle in obstacles)}."
        data = {"obstacles": [obstacle.cause for obstacle in obstacles]}
        raise unreadable(WORKSPACE_INVALID, message, CONFIG_YAML, cause="engine's limits", data=data)
    return geometry


class _Files:
    """A workspace's files as tensors. It remembers which were asked for, and which of those were absent or cut."""

    def __init__(self, folder: Folder, tp: int) -> None:
        self._folder = folder
        self._tp = tp
        self.asked_for: list[str] = []
        self.faults: list[Fault] = []

    def tensor(self, file_name: str, dtype: DType, shape: Shape) -> StoredTensor:
        path = f"{WEIGHTS}/{file_name}"
        self.asked_for.append(path)
        file = self._folder.files.get(path)
        size = math.prod(shape) * dtype.itemsize
        if file is None:
            message = "The workspace lacks this file. lmdeploy would only log a warning, and run without it."
            self.faults.append(Fault(MISSING_TENSOR, message, path, file_name, fatal=True, cause="workspace file"))
            # A stand-in lets the search for more faults go on. It is never read.
            file = self._folder.files[CONFIG_YAML]
        elif file.size != size:
            message = f"The file has {file.size:,} bytes, but {dtype} {list(shape)} takes {size:,}."
            data = {"size": file.size, "expected": size}
            self.faults.append(Fault(SHARD_CORRUPT, message, path, file_name, fatal=True, cause="raw size", data=data))
        return StoredTensor(dtype, shape, file, 0)

    def per_rank(self, stem: str, suffix: str, dtype: DType, shape: Shape) -> list[StoredTensor]:
        return [self.tensor(f"{stem}.{rank}.{suffix}", dtype, shape) for rank in range(self._tp)]

    def matrix(self, stem: str, inputs: int, outputs: int) -> MatrixFiles:
        """The files of a packed matrix, of which each rank holds so many inputs and outputs."""
        return {
            "codes": self.per_rank(stem, "qweight", INT32, (inputs, outputs // CODES_PER_WORD)),
            "scales": self.per_rank(stem, "scales", FLOAT16, (inputs // GROUP_SIZE, outputs)),
            "zeros": self.per_rank(stem, "zeros", FLOAT16, (inputs // GROUP_SIZE, outputs)),
        }

    def surplus(self) -> list[Fault]:
        """A fault for each file among the weights that nothing asked for."""
        known = {CONFIG_YAML, *self.asked_for}
        unread = [path for path in self._folder.files if path.startswith(f"{WEIGHTS}/") and path not in known]
        message = "lmdeploy 0.7.3 never reads this file, so the model would run without it."
        return [Fault(WORKSPACE_INVALID, message, path, cause="unread file") for path in unread]


class _Reader:
    """Walks the files that the engine would load, and collects the modules and tensors that they make."""

    def __init__(self, folder: Folder, geometry: Geometry, symmetric: bool) -> None:
        self._files = _Files(folder, geometry.tp)
        self._geometry = geometry
        self._symmetric = symmetric
        self._linears: dict[str, Linear] = {}
        self._tensors: dict[str, Tensor] = {}

    def read(self, layout: Layout) -> Contents:
        files = self._files
        self._add_embedding_and_head()
        self._add_norm("model.norm.weight", "norm.weight")
        for number in range(self._geometry.layers):
            self._add_decoder_layer(number)
            if len(files.faults) > _ENOUGH_FAULTS:
                break
        if files.faults:
            raise CheckpointError(*files.faults)
        return Contents(layout, self._linears, self._tensors, files.surplus(), own_files=files.asked_for)

    def _add_decoder_layer(self, number: int) -> None:
        block = f"model.layers.{number}"
        stem = f"layers.{number}"
        self._add_norm(f"{block}.input_layernorm.weight", f"{stem}.attention_norm.weight")
        self._add_norm(f"{block}.post_attention_layernorm.weight", f"{stem}.ffn_norm.weight")
        self._add_qkv(f"{block}.self_attn", f"{stem}.attention.w_qkv")
        self._add_attention_output(f"{block}.self_attn.o_proj", f"{stem}.attention.wo")
        if self._geometry.experts:
            self._add_router(f"{block}.block_sparse_moe.gate.weight", f"{stem}.moe_ffn.gate.weight")
        for mlp in self._geometry.mlps(number):
            self._add_mlp(mlp)

    def _add_norm(self, name: str, file_name: str) -> None:
        self._tensors[name] = self._files.tensor(file_name, FLOAT16, (self._geometry.hidden,))

    def _add_router(self, name: str, file_name: str) -> None:
        geometry = self._geometry
        stored = self._files.tensor(file_name, FLOAT16, (geometry.hidden, geometry.experts))
        shape = (geometry.experts, geometry.hidden)
        self._tensors[name] = computed_whole(FLOAT16, shape, stored.file, lambda: stored.read().T)

    def _add_embedding_and_head(self) -> None:
        geometry = self._geometry
        rows = geometry.padded_vocabulary
        embedding = self._files.per_rank("tok_embeddings", "weight", FLOAT16, (rows, geometry.hidden // geometry.tp))
        head = self._files.per_rank("output", "weight", FLOAT16, (rows // geometry.tp, geometry.hidden))
        self._add_vocabulary_matrix("model.embed_tokens.weight", embedding, split_by_rows=False)
        self._add_vocabulary_matrix("lm_head.weight", head, split_by_rows=True)

    def _add_vocabulary_matrix(self, name: str, ranks: list[StoredTensor], split_by_rows: bool) -> None:
        geometry = self._geometry
        matrix = VocabularyMatrix(
            ranks, split_by_rows, geometry.vocabulary, geometry.padded_vocabulary, geometry.hidden
        )
        shape = (geometry.vocabulary, geometry.hidden)
        self._tensors[name] = ComputedTensor(FLOAT16, shape, ranks[0].file, matrix.blocks)

    def _add_mlp(self, mlp: Mlp) -> None:
        hidden = self._geometry.hidden
        width = self._geometry.width
        share = self._geometry.padded_width // self._geometry.tp
        gate = self._files.matrix(f"{mlp.stem}.w1", hidden, share)
        up = self._files.matrix(f"{mlp.stem}.w3", hidden, share)
        down = self._files.matrix(f"{mlp.stem}.w2", share, hidden)
        self._add_linear(mlp.gate, hidden, width, gate, AlongOutputs(width))
        self._add_linear(mlp.up, hidden, width, up, AlongOutputs(width))
        self._add_linear(mlp.down, width, hidden, down, AlongInputs(width))

    def _add_qkv(self, attention: str, stem: str) -> None:
        """Take q, k and v, and any biases, out of the matrix that fuses them."""
        geometry = self._geometry
        query = geometry.query_width // geometry.tp
        kv = geometry.stored_kv_heads * geometry.head_dim // geometry.tp
        fused_outputs = query + 2 * kv
        fused = self._files.matrix(stem, geometry.hidden, fused_outputs)
        biases = self._files.per_rank(stem, "bias", FLOAT16, (fused_outputs,)) if geometry.attention_bias else None
        rotary = partial(halves_apart, head_dim=geometry.head_dim)

        def add(name: str, section: Section, reorder: Reorder) -> None:
            outputs = (section.stop - section.start) * geometry.tp // section.copies
            self._add_linear(name, geometry.hidden, outputs, fused, section, reorder)
            if biases:
                self._add_bias(name, outputs, biases, section, reorder)

        add(f"{attention}.q_proj", Section(0, query, copies=1), rotary)
        add(f"{attention}.k_proj", Section(query, query + kv, geometry.kv_copies), rotary)
        add(f"{attention}.v_proj", Section(query + kv, fused_outputs, geometry.kv_copies), _as_stored)

    def _add_attention_output(self, name: str, stem: str) -> None:
        geometry = self._geometry
        inputs = geometry.query_width
        files = self._files.matrix(stem, inputs // geometry.tp, geometry.hidden)
        self._add_linear(name, inputs, geometry.hidden, files, AlongInputs(inputs))
        if geometry.attention_bias:
            copies = self._files.per_rank(stem, "bias", FLOAT16, (geometry.hidden,))
            self._add_bias(name, geometry.hidden, copies, Section(0, geometry.hidden, geometry.tp), _as_stored)

    def _add_bias(self, module: str, outputs: int, ranks: list[StoredTensor], join: Join, reorder: Reorder) -> None:
        bias = computed_whole(FLOAT16, (outputs,), ranks[0].file, lambda: reorder(join("bias", ranks)))
        self._tensors[f"{module}.bias"] = bias

    def _add_linear(
        self, name: str, inputs: int, outputs: int, files: MatrixFiles, join: Join, reorder: Reorder | None = None
    ) -> None:
        """Add a packed module. `join` puts each part's files together, and `reorder` then moves its columns."""
        if inputs % GROUP_SIZE or outputs % CODES_PER_WORD:
            message = f"{name} is not made of whole groups and words."
            raise unreadable(WORKSPACE_INVALID, message, CONFIG, cause="partial groups")
        spec = matrix_spec(inputs, outputs, self._symmetric)
        restore = reorder or _as_stored

        def places(part: str) -> Place | None:
            return Place(files[part][0].file, name) if part in files else None

        def groups() -> Groups:
            parts = {part: restore(join(part, files[part])) for part in ("scales", "zeros")}
            try:
                return CODEC.unpack_groups(parts, spec)
            except DecodeError as error:
                raise error.at(Place(files[error.part][0].file, name)) from None

        def layer() -> Layer:
            found = groups()
            codes = restore(CODEC.unpack_codes({"codes": join("codes", files["codes"])}, spec))
            return Layer(BITS, codes, found.scales, found.zeros, found.g_idx)

        def codes_of(cut: Cut) -> Array:
            ranks = [rank.part(cut.stored_rows) for rank in files["codes"]]
            return restore(CODEC.unpack_codes({"codes": join("codes", ranks)}, cut.spec))

        # A strip is the same rows of every rank's file, unless the ranks share out the inputs or pad them.
        stored_rows = sum(rank.shape[0] for rank in files["codes"])
        rows_line_up = not isinstance(join, AlongInputs) or (len(files["codes"]) == 1 and stored_rows == inputs)
        strips = None
        if rows_line_up and cuts_of(CODEC, spec):
            strips = StripReader(CODEC, spec, codes_of, None, groups).one_by_one
        self._linears[name] = Linear(name, spec, groups, layer, places, strips=strips)


def _as_stored(values: Array) -> Array:
    return values
