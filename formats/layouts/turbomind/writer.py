"""Fuse, interleave, replicate, pad and split a model into a workspace."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.json_file import Json, as_int, dump
from gptqkit.formats.dtypes import FLOAT16, Array, rounded
from gptqkit.formats.faults import Fault
from gptqkit.formats.layer import Layer, Spec, in_order
from gptqkit.formats.layouts.base import Encoding, Job, Layout, outline_of
from gptqkit.formats.layouts.codec import Codec, Outline
from gptqkit.formats.layouts.gptq_config import gptq_config
from gptqkit.formats.layouts.rules import LAYOUT_CAVEAT, LAYOUT_UNSUPPORTED
from gptqkit.formats.layouts.turbomind.codec import CODEC, GROUP_SIZE, matrix_spec
from gptqkit.formats.layouts.turbomind.geometry import CONFIG_YAML, WEIGHTS, Geometry, architecture_refusal
from gptqkit.formats.model import Model

_HF_ROUTE = "Use `gptqkit convert SRC DST --for lmdeploy`: current lmdeploy loads an ordinary checkpoint."
Blocks = Iterator[tuple[str, Array]]


class TurboMind(Layout):
    name = "turbomind"
    is_workspace = True
    dense_head = True

    def codec(self, module: str, spec: Spec) -> Codec:
        return CODEC

    def model_refusals(self, model: Model, tp: int) -> list[Fault]:
        if reason := architecture_refusal(model.config):
            return [Fault(LAYOUT_UNSUPPORTED, reason, CONFIG, fix=_HF_ROUTE, fatal=True)]
        geometry = Geometry.of(model.config, tp)
        faults = [
            Fault(LAYOUT_UNSUPPORTED, f"A workspace cannot hold this model: {reason}.", CONFIG, fatal=True)
            for reason in geometry.refusals()
        ]
        return faults + _unplaced(model, geometry)

    def quantization_config(self, model: Model) -> Json:
        """The engine reads config.yaml. config.json stays as the record of the unpadded model."""
        if model.layout.name in ("gptq", "awq", "turbomind") and CONFIG in model.quantization.copies:
            return model.quantization.copies[CONFIG]
        return gptq_config(model, "gptq")

    def loaded_by(self, model: Model) -> list[str]:
        return [
            "lmdeploy 0.7.3, the last release that reads a workspace: `lmdeploy serve api_server DST --tp N`, with"
            " `--chat-template NAME` for a chat model. 0.8 and 0.9 start on it without loading the weights."
        ]

    def warnings(self, model: Model) -> list[Fault]:
        settings, rope = model.config.effective, model.config.rope
        window, context = (as_int(settings.get(key)) for key in ("sliding_window", "max_position_embeddings"))
        messages = []
        if window and context and window < context:
            messages.append(f"TurboMind has no sliding window, so it departs from the model past {window} tokens.")
        if rope["rope_type"] == "yarn" and rope.get("original_max_position_embeddings", context) != context:
            messages.append("config.yaml has no place for YaRN's original_max_position_embeddings.")
        return [Fault(LAYOUT_CAVEAT, message, CONFIG, fix=_HF_ROUTE) for message in messages]

    def encode(self, model: Model, tp: int) -> Encoding:
        import yaml

        geometry = Geometry.of(model.config, tp)
        symmetric = all(linear.spec.symmetric for linear in model.linears.values())
        name = model.folder.title.rstrip("/").rpartition("/")[2]
        documents = {
            CONFIG: dump(model.config.to_json(self.quantization_config(model))),
            CONFIG_YAML: yaml.safe_dump(geometry.config_yaml(name, symmetric)).encode(),
        }
        jobs = list(_Jobs(model, geometry))
        return Encoding(jobs, documents, self.loaded_by(model), self.warnings(model), raw_folder=WEIGHTS)


def _unplaced(model: Model, geometry: Geometry) -> list[Fault]:
    """What the architecture needs, the source has and the workspace holds must be one and the same."""
    blueprint = build_blueprint(model.config)
    assert blueprint is not None
    needed = dict(blueprint.tensors)
    faults = []

    def refuse(message: str, name: str, file: str | None = None) -> None:
        faults.append(Fault(LAYOUT_UNSUPPORTED, message, file, name, _HF_ROUTE, fatal=True))

    packed = set()
    for name, (inputs, outputs, *_) in blueprint.projections.items():
        linear = model.linears.get(name)
        if name == "lm_head" or name.endswith(".gate"):
            if name != "lm_head" or not blueprint.tied or "lm_head.weight" in model.tensors:
                needed[f"{name}.weight"] = (outputs, inputs)
            continue
        packed.add(name)
        if linear is None:
            refuse("A workspace needs every projection packed, and this one is not.", name)
        elif (linear.spec.inputs, linear.spec.outputs) != (inputs, outputs):
            refuse(f"The config gives this module {inputs} inputs and {outputs} outputs, and it has not.", name)
        if (
            geometry.attention_bias
            and ".self_attn." in name
            and (f"{name}.bias" in model.tensors or "o_proj" not in name)
        ):
            needed[f"{name}.bias"] = (outputs,)
    for name, shape in needed.items():
        if name not in model.tensors or model.tensors[name].shape != shape:
            refuse(f"A workspace needs this tensor, with shape {list(shape)}.", name)
    for name in [*(model.linears.keys() - packed), *(model.tensors.keys() - needed.keys())]:
        file = model.tensors[name].file if name in model.tensors else None
        refuse("The workspace has no file for this, and the engine would run without it.", name, file)
    return faults


class _Jobs:
    def __init__(self, model: Model, geometry: Geometry) -> None:
        self.model, self.geometry = model, geometry
        self.ranks = range(geometry.tp)

    def __iter__(self) -> Iterator[Job]:
        geometry = self.geometry
        yield from self.embeddings()
        yield self.whole("norm.weight", "model.norm.weight")
        for number in range(geometry.layers):
            source, place = f"model.layers.{number}", f"layers.{number}"
            yield self.whole(f"{place}.attention_norm.weight", f"{source}.input_layernorm.weight")
            yield self.whole(f"{place}.ffn_norm.weight", f"{source}.post_attention_layernorm.weight")
            yield from self.attention(f"{place}.attention", f"{source}.self_attn")
            if geometry.experts:
                yield self.whole(f"{place}.moe_ffn.gate.weight", f"{source}.block_sparse_moe.gate.weight", True)
            for block, (gate, up, down) in geometry.mlps(number):
                yield self.split(f"{block}.w1", gate, geometry.padded_width, by_rows=False)
                yield self.split(f"{block}.w3", up, geometry.padded_width, by_rows=False)
                yield self.split(f"{block}.w2", down, geometry.padded_width, by_rows=True)

    def half(self, name: str) -> Array:
        return rounded(self.model.tensors[name].read(), FLOAT16)

    def whole(self, file: str, name: str, transpose: bool = False) -> Job:
        shape = self.model.tensors[name].shape
        outline = {file: (FLOAT16, shape[::-1] if transpose else shape)}
        return Job(outline, lambda: iter([(file, self.half(name).T if transpose else self.half(name))]), (name,))

    def embeddings(self) -> Iterator[Job]:
        geometry, embedding = self.geometry, "model.embed_tokens.weight"
        rows, columns = geometry.padded_vocabulary // geometry.tp, geometry.hidden // geometry.tp
        head = embedding if geometry.config.effective["tie_word_embeddings"] else "lm_head.weight"

        def padded_blocks(name: str) -> Iterator[Array]:
            yield from (rounded(block, FLOAT16) for block in self.model.tensors[name].blocks())
            yield np.zeros((geometry.padded_vocabulary - geometry.vocabulary, geometry.hidden), FLOAT16)

        def by_columns() -> Blocks:
            for block in padded_blocks(embedding):
                for rank in self.ranks:
                    yield f"tok_embeddings.{rank}.weight", block[:, rank * columns : (rank + 1) * columns]

        def by_rows() -> Blocks:
            start = 0
            for block in padded_blocks(head):
                for rank in self.ranks:
                    yield (
                        f"output.{rank}.weight",
                        block[max(rank * rows - start, 0) : max((rank + 1) * rows - start, 0)],
                    )
                start += len(block)

        shape = (geometry.padded_vocabulary, columns)
        yield Job({f"tok_embeddings.{rank}.weight": (FLOAT16, shape) for rank in self.ranks}, by_columns, (embedding,))
        outline: Outline = {f"output.{rank}.weight": (FLOAT16, (rows, geometry.hidden)) for rank in self.ranks}
        yield Job(outline, by_rows, ("lm_head.weight",))

    def matrix(self, place: str, spec: Spec, shards: Callable[[], Iterator[Layer]], holds: tuple[str, ...]) -> Job:
        def produce() -> Blocks:
            for rank, shard in enumerate(shards()):
                for part, values in CODEC.pack(shard, spec).items():
                    yield f"{place}.{rank}.{CODEC.suffixes[part]}", values

        forms = outline_of(CODEC, spec).items()
        return Job(
            {f"{place}.{rank}.{CODEC.suffixes[part]}": form for rank in self.ranks for part, form in forms},
            produce,
            holds,
        )

    def split(self, place: str, module: str, padded: int, by_rows: bool) -> Job:
        linear, share = self.model.linears[module], padded // self.geometry.tp
        spec = matrix_spec(share, linear.spec.outputs) if by_rows else matrix_spec(linear.spec.inputs, share)

        def shards() -> Iterator[Layer]:
            layer = linear.layer()
            for rank in self.ranks:
                cut = partial(_slice_padded, rank=rank, axis=0 if by_rows else 1)
                words, groups = (share // 8, share // GROUP_SIZE) if by_rows else (share, share)
                unpadded = (rank + 1) * share <= (layer.inputs if by_rows else layer.outputs)
                zeros = None if layer.zeros is None and unpadded else cut(layer.zero_points(), groups)
                yield Layer(
                    4, cut(layer.codes, words), cut(layer.scales, groups), zeros, in_order(spec.inputs, GROUP_SIZE)
                )

        return self.matrix(place, spec, shards, (module,))

    def attention(self, place: str, source: str) -> Iterator[Job]:
        geometry = self.geometry
        modules = tuple(f"{source}.{name}_proj" for name in "qkv")
        columns = [self.rank_columns(rank) for rank in self.ranks]

        def fused(arrays: list[Array], rank: int) -> Array:
            return np.concatenate(
                [a.take(index, axis=-1) for a, index in zip(arrays, columns[rank], strict=True)], axis=-1
            )

        def shards() -> Iterator[Layer]:
            layers = [self.model.linears[module].layer() for module in modules]
            for rank in self.ranks:
                codes, scales = fused([x.codes for x in layers], rank), fused([x.scales for x in layers], rank)
                symmetric = all(layer.zeros is None for layer in layers)
                zeros = None if symmetric else fused([layer.zero_points() for layer in layers], rank)
                yield Layer(4, codes, scales, zeros, layers[0].g_idx)

        def biases() -> Blocks:
            parts, output = [self.half(f"{module}.bias") for module in modules], f"{source}.o_proj.bias"
            whole = self.half(output) if output in self.model.tensors else np.zeros(geometry.hidden, FLOAT16)
            for rank in self.ranks:
                yield f"{place}.w_qkv.{rank}.bias", fused(parts, rank)
                yield f"{place}.wo.{rank}.bias", whole

        yield self.matrix(f"{place}.w_qkv", matrix_spec(geometry.hidden, geometry.rank_qkv), shards, modules)
        yield self.split(f"{place}.wo", f"{source}.o_proj", geometry.heads * geometry.head_dim, by_rows=True)
        if geometry.attention_bias:
            sizes = {"w_qkv": geometry.rank_qkv, "wo": geometry.hidden}
            outline: Outline = {
                f"{place}.{name}.{r}.bias": (FLOAT16, (size,)) for r in self.ranks for name, size in sizes.items()
            }
            yield Job(outline, biases, tuple(f"{source}.{name}_proj.bias" for name in "qkvo"))

    def rank_columns(self, rank: int) -> tuple[Array, Array, Array]:
        """Which source columns of q, k and v a rank holds, in its order."""
        geometry, size = self.geometry, self.geometry.head_dim
        heads = np.arange(geometry.heads).reshape(geometry.tp, -1)[rank]
        kv_heads = np.arange(geometry.kv_heads).repeat(geometry.stored_kv_heads // geometry.kv_heads)
        kv_heads = kv_heads.reshape(geometry.tp, -1)[rank]
        straight = np.arange(size)
        interleaved = straight.reshape(2, -1).T.ravel()
        query, key = ((size * numbers[:, None] + interleaved).ravel() for numbers in (heads, kv_heads))
        return query, key, (size * kv_heads[:, None] + straight).ravel()


def _slice_padded(values: Array, share: int, rank: int, axis: int) -> Array:
    part = values[rank * share : (rank + 1) * share] if axis == 0 else values[:, rank * share : (rank + 1) * share]
    missing = share - part.shape[axis]
    return np.pad(part, ((0, missing), (0, 0)) if axis == 0 else ((0, 0), (0, missing))) if missing else part


TURBOMIND = TurboMind()
