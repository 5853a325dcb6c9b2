"""Read a workspace as the engine would, and present it under the model's usual names."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gptqkit.formats.containers.json_file import Json, as_int, as_object
from gptqkit.formats.containers.rules import SHARD_CORRUPT
from gptqkit.formats.dtypes import FLOAT16, INT32, Array, DType, Shape, raw_bits, same_bits
from gptqkit.formats.faults import CONFIG_INVALID, CheckpointError, Fault, unreadable
from gptqkit.formats.layer import Groups, Layer
from gptqkit.formats.layouts.codec import DecodeError
from gptqkit.formats.layouts.rules import MISSING_TENSOR, PADDING_NOT_ZERO, WORKSPACE_INVALID
from gptqkit.formats.layouts.turbomind.codec import CODEC, GROUP_SIZE, matrix_spec
from gptqkit.formats.layouts.turbomind.geometry import CONFIG_YAML, WEIGHTS, Geometry, architecture_refusal
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import ComputedTensor, StoredTensor, computed_whole, row_ranges

_YAML_BYTES = 1 << 20
# The operator's choices. Every other key of config.yaml follows from the model.
_FREE_KEYS = {"model_name", "chat_template", "model_format", "session_len", "cache_block_seq_len", "tune_layer_num"}


def read_workspace(model: Model) -> None:
    """Fill `model`, whose folder is a workspace and whose config is the config.json at its root."""
    stated = _read_yaml(model)
    if reason := architecture_refusal(model.config):
        raise unreadable(WORKSPACE_INVALID, reason, CONFIG_YAML)
    tp = stated_tp(model)
    if tp is None or not 0 < tp <= 1024:
        raise unreadable(WORKSPACE_INVALID, "It has no valid `tp`, as lmdeploy 0.7.3 needs.", CONFIG_YAML)
    geometry = Geometry.of(model.config, tp)
    if reasons := geometry.refusals():
        raise unreadable(WORKSPACE_INVALID, f"The engine cannot run it: {'; '.join(reasons)}.", CONFIG_YAML)
    for section, expected in geometry.config_yaml("", True).items():
        for key in sorted(expected.keys() - _FREE_KEYS):
            value = as_object(stated.get(section)).get(key)
            if value != expected[key] and not (
                isinstance(value, float) and math.isclose(value, expected[key] or 0, rel_tol=1e-12)
            ):
                message = f"`{key}` is {str(value)[:60]}, but the model's config.json calls for {expected[key]}."
                model.faults.append(Fault(WORKSPACE_INVALID, message, CONFIG_YAML))
    symmetric = as_object(stated.get("model_config")).get("model_format") == "gptq"
    _Reader(model, geometry, symmetric).read()


def stated_tp(model: Model) -> int | None:
    return as_int(as_object(_read_yaml(model).get("model_config")).get("tp"))


def _read_yaml(model: Model) -> Json:
    import yaml

    text = bytes(model.folder.files[CONFIG_YAML].read(0, _YAML_BYTES))
    try:
        # Aliases can expand without bound, and lmdeploy writes none.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.SafeLoader)):
            raise yaml.YAMLError("it uses aliases")
        return as_object(yaml.safe_load(text))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise unreadable(CONFIG_INVALID, f"The file is not plain YAML: {error}", CONFIG_YAML) from None


class _Reader:
    def __init__(self, model: Model, geometry: Geometry, symmetric: bool) -> None:
        self.model, self.geometry, self.symmetric = model, geometry, symmetric
        self.faults: list[Fault] = []

    def read(self) -> None:
        model, geometry = self.model, self.geometry
        self.embeddings()
        self.plain("model.norm.weight", "norm.weight")
        for number in range(geometry.layers):
            name, place = f"model.layers.{number}", f"layers.{number}"
            self.plain(f"{name}.input_layernorm.weight", f"{place}.attention_norm.weight")
            self.plain(f"{name}.post_attention_layernorm.weight", f"{place}.ffn_norm.weight")
            self.attention(f"{name}.self_attn", f"{place}.attention")
            if geometry.experts:
                router = self.stored(f"{place}.moe_ffn.gate.weight", FLOAT16, (geometry.hidden, geometry.experts))
                model.tensors[f"{name}.block_sparse_moe.gate.weight"] = computed_whole(
                    FLOAT16, router.shape[::-1], router.file, partial(_transposed, router)
                )
            share = geometry.padded_width // geometry.tp
            for block, (gate, up, down) in geometry.mlps(number):
                for module, stem in ((gate, "w1"), (up, "w3")):
                    ranks = self.matrices(f"{block}.{stem}", geometry.hidden, share)
                    self.linear(module, geometry.hidden, geometry.width, ranks, partial(_joined, 1, geometry.width))
                ranks = self.matrices(f"{block}.w2", share, geometry.hidden)
                self.linear(down, geometry.width, geometry.hidden, ranks, partial(_joined, 0, geometry.width))
            if len(self.faults) > 1000:
                break
        if self.faults:
            raise CheckpointError(*self.faults)
        model.faults += [
            Fault(WORKSPACE_INVALID, "lmdeploy 0.7.3 never reads this file, so the model would run without it.", name)
            for name in model.folder.files
            if name.startswith(f"{WEIGHTS}/") and name not in model.weight_files and name != CONFIG_YAML
        ]

    def stored(self, name: str, dtype: DType, shape: Shape) -> StoredTensor:
        path, size = f"{WEIGHTS}/{name}", math.prod(shape) * dtype.itemsize
        file = self.model.folder.files.get(path)
        self.model.weight_files[path] = {}
        if file is None:
            message = "The workspace lacks this file. lmdeploy would only log a warning, and run without it."
            self.faults.append(Fault(MISSING_TENSOR, message, path, name, fatal=True))
        elif file.size != size:
            message = f"The file has {file.size:,} bytes, but {dtype} {list(shape)} takes {size:,}."
            self.faults.append(Fault(SHARD_CORRUPT, message, path, name, fatal=True))
        return StoredTensor(dtype, shape, file or self.model.folder.files[CONFIG_YAML], 0)

    def per_rank(self, stem: str, suffix: str, dtype: DType, *shape: int) -> list[StoredTensor]:
        return [self.stored(f"{stem}.{rank}.{suffix}", dtype, shape) for rank in range(self.geometry.tp)]

    def plain(self, name: str, file: str) -> None:
        self.model.tensors[name] = self.stored(file, FLOAT16, (self.geometry.hidden,))

    def embeddings(self) -> None:
        geometry = self.geometry
        shape, padded = (geometry.vocabulary, geometry.hidden), geometry.padded_vocabulary
        columns = self.per_rank("tok_embeddings", "weight", FLOAT16, padded, geometry.hidden // geometry.tp)
        share = padded // geometry.tp
        rows = self.per_rank("output", "weight", FLOAT16, share, geometry.hidden)

        def embedding_rows(start: int, stop: int) -> Array:
            return _concatenated([rank.rows(start, stop) for rank in columns], 1)

        def output_rows(start: int, stop: int) -> Array:
            spans = ((rank, max(start - n * share, 0), min(stop - n * share, share)) for n, rank in enumerate(rows))
            return _concatenated([rank.rows(first, last) for rank, first, last in spans if first < last], 0)

        def blocks(read: Callable[[int, int], Array], file: str | None) -> Iterator[Array]:
            if padded > geometry.vocabulary and raw_bits(read(geometry.vocabulary, padded)).any():
                raise unreadable(PADDING_NOT_ZERO, "The rows that pad the vocabulary are not all zero.", file)
            yield from (read(start, stop) for start, stop in row_ranges(shape))

        for name, read, file in (
            ("model.embed_tokens.weight", embedding_rows, columns[0].file),
            ("lm_head.weight", output_rows, rows[0].file),
        ):
            self.model.tensors[name] = ComputedTensor(FLOAT16, shape, file, partial(blocks, read, file))

    def matrices(self, stem: str, inputs: int, outputs: int) -> dict[str, list[StoredTensor]]:
        return {
            "codes": self.per_rank(stem, "qweight", INT32, inputs, outputs // 8),
            "scales": self.per_rank(stem, "scales", FLOAT16, inputs // GROUP_SIZE, outputs),
            "zeros": self.per_rank(stem, "zeros", FLOAT16, inputs // GROUP_SIZE, outputs),
        }

    def linear(
        self,
        name: str,
        inputs: int,
        outputs: int,
        ranks: dict[str, list[StoredTensor]],
        join: Callable[[list[StoredTensor], bool], Array],
        rotary: bool = False,
    ) -> None:
        spec = matrix_spec(inputs, outputs)._replace(symmetric=self.symmetric)
        if inputs % GROUP_SIZE or outputs % 8:
            raise unreadable(WORKSPACE_INVALID, f"{name} is not made of whole groups and words.", "config.json")
        restore: Callable[[Array], Array] = self.halves_apart if rotary else np.asarray

        def places(part: str) -> tuple[str | None, str] | None:
            return (ranks[part][0].file, name) if part in ranks else None

        def groups() -> Groups:
            try:
                found = CODEC.unpack_groups(
                    {part: restore(join(ranks[part], False)) for part in ("scales", "zeros")}, spec
                )
            except DecodeError as error:
                raise unreadable(error.rule, error.message, ranks[error.part][0].file, name) from None
            return found

        def layer() -> Layer:
            found = groups()
            codes = restore(CODEC.unpack_codes({"codes": join(ranks["codes"], True)}, spec))
            return Layer(4, codes, found.scales, found.zeros, found.g_idx)

        self.model.linears[name] = Linear(name, spec, groups, layer, places)

    def halves_apart(self, values: Array) -> Array:
        """The engine rotates neighbouring columns together, where the model rotates column i with i + d/2."""
        column = np.arange(values.shape[-1])
        size = self.geometry.head_dim
        within = column % size
        stored_at: Array = column - within + 2 * (within % (size // 2)) + within // (size // 2)
        return np.asarray(values.take(stored_at, axis=-1))

    def attention(self, name: str, place: str) -> None:
        geometry = self.geometry
        query, kv = (count * geometry.head_dim // geometry.tp for count in (geometry.heads, geometry.stored_kv_heads))
        copies = geometry.stored_kv_heads // geometry.kv_heads
        fused = self.matrices(f"{place}.w_qkv", geometry.hidden, query + 2 * kv)
        biases = self.per_rank(f"{place}.w_qkv", "bias", FLOAT16, query + 2 * kv) if geometry.attention_bias else None
        for letter, start, width, repeats in (
            ("q", 0, query, 1),
            ("k", query, kv, copies),
            ("v", query + kv, kv, copies),
        ):
            module, outputs = f"{name}.{letter}_proj", width * geometry.tp // repeats
            join = partial(_section, start, start + width, repeats)
            self.linear(module, geometry.hidden, outputs, fused, join, rotary=letter != "v")
            if biases:
                restore: Any = self.halves_apart if letter != "v" else np.asarray
                self.model.tensors[f"{module}.bias"] = computed_whole(
                    FLOAT16, (outputs,), biases[0].file, partial(_then, partial(join, biases, False), restore)
                )
        ranks = self.matrices(f"{place}.wo", query, geometry.hidden)
        self.linear(
            f"{name}.o_proj", query * geometry.tp, geometry.hidden, ranks, partial(_joined, 0, query * geometry.tp)
        )
        if geometry.attention_bias:
            copies_of_bias = self.per_rank(f"{place}.wo", "bias", FLOAT16, geometry.hidden)
            self.model.tensors[f"{name}.o_proj.bias"] = computed_whole(
                FLOAT16,
                (geometry.hidden,),
                copies_of_bias[0].file,
                partial(_section, 0, geometry.hidden, geometry.tp, copies_of_bias, False),
            )


def _then(read: Callable[[], Array], change: Callable[[Array], Array]) -> Array:
    return change(read())


def _transposed(tensor: StoredTensor) -> Array:
    return tensor.read().T


def _concatenated(parts: list[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _joined(axis: int, size: int, ranks: list[StoredTensor], codes: bool) -> Array:
    """The ranks' slices side by side, less the padding, which must be zero."""
    whole = _concatenated([rank.read() for rank in ranks], axis)
    unit = (1 if codes else GROUP_SIZE) if axis == 0 else (8 if codes else 1)
    real, padding = np.split(whole, [size // unit], axis)
    if raw_bits(padding).any():
        raise unreadable(PADDING_NOT_ZERO, "The MLP's padding holds a value that is not zero.", ranks[-1].file)
    return real


def _section(start: int, stop: int, repeats: int, ranks: list[StoredTensor], codes: bool) -> Array:
    """These columns of every rank, where each run of `repeats` ranks must hold the same values."""
    unit = 8 if codes else 1
    parts = [rank.read()[..., start // unit : stop // unit].copy() for rank in ranks]
    for number, part in enumerate(parts):
        first = number - number % repeats
        if not same_bits(part, parts[first]):
            message = f"It must repeat values of {ranks[first].file}, and does not."
            raise unreadable(WORKSPACE_INVALID, message, ranks[number].file)
    return _concatenated(parts[::repeats], -1)
