"""What the user asked of `convert`, checked and parsed before any checkpoint is opened."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gptqkit.converter.options import ACT_ORDER_MODES
from gptqkit.converter.rewrites.rescale import Exponents, read_exponents
from gptqkit.converter.shards import parse_size
from gptqkit.formats.dtypes import FLOATS, DType
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.formats.sources.resolve import Source
from gptqkit.validators.arguments import check_choice, read_options
from gptqkit.validators.engines.choice import with_plugin
from gptqkit.validators.engines.target import TABLES_ONLY, EngineOptions, Target
from gptqkit.validators.findings import Policy, rules_named
from gptqkit.validators.project_settings import read_settings
from gptqkit.validators.requirements import Names, as_list, every_combination

_ONE_GOAL = "Exactly one of --to and --for is needed."
_GOAL_EXAMPLES = "For example, `--to marlin` or `--for vllm`."


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of one conversion."""

    destination: Path
    goal: Layout | tuple[Target, ...]  # --to or --for
    tp: int  # the largest, if the targets have several
    dtype: DType | None
    act_order: str | None
    adapter: Source | None
    keep_channels: bool
    exponents: Exponents
    options: ReadOptions
    policy: Policy
    max_shard_bytes: int
    overwrite: bool
    dry_run: bool

    @property
    def layout(self) -> Layout | None:
        """The layout that --to names."""
        return self.goal if isinstance(self.goal, Layout) else None

    @property
    def targets(self) -> tuple[Target, ...]:
        """The engines that are all to serve the output."""
        return () if isinstance(self.goal, Layout) else self.goal

    @property
    def corrects_config(self) -> bool:
        """Whether the conversion is a repair, which accepts sound tensors under a wrong config."""
        return self.layout is None or self.layout.is_gptq

    @property
    def ignored_rules(self) -> list[str]:
        return sorted(rule.name for rule in self.policy.ignored)

    @property
    def recipe(self) -> str:
        """Every argument that bears on the output's bytes, spelled alike in every process."""
        goal = self.goal.name if isinstance(self.goal, Layout) else self.goal
        rewriting = (goal, self.tp, self.dtype, self.act_order, self.keep_channels, self.exponents)
        return repr((rewriting, self.options, self.ignored_rules, self.max_shard_bytes))


def parse_request(
    destination: Source,
    *,
    to: str | None,
    engine: Names,
    gpu: Names,
    tp: int | Sequence[int] | None,
    dtype: str | None,
    act_order: str | None,
    rescale_from: Source | None,
    zero_rule: str | None,
    zero_format: str | None,
    ignore: Iterable[str],
    max_shard_size: int | str,
    overwrite: bool,
    dry_run: bool,
    adapter: Source | None = None,
    keep_channels: bool = False,
    settings: Source | None = None,
    engine_options: EngineOptions = TABLES_ONLY,
) -> Request:
    """Check the arguments of `convert`, each alone and against the others. Raises CannotRunError."""
    if to is not None and engine:
        raise CannotRunError(_ONE_GOAL, _GOAL_EXAMPLES)
    check_choice("--to", to, LAYOUTS)
    check_choice("--dtype", dtype, FLOATS)
    check_choice("--act-order", act_order, ACT_ORDER_MODES)
    if keep_channels and rescale_from:
        raise CannotRunError("--rescale-from scales the channels that --keep-channels keeps.", "Drop one of the two.")
    goal: Layout | tuple[Target, ...]
    if to is not None:
        if engine_options.need_a_target:
            message = "--engine-python and --expert-parallel go with --for, not --to."
            raise CannotRunError(message, "Drop them, or name an engine.")
        goal = _parse_layout(to, gpu, as_list(tp), dtype, act_order)
        tp_sizes = as_list(tp)
    else:
        goal = _parse_targets(engine, gpu, tp, act_order, engine_options, settings)
        tp_sizes = [target.tp for target in goal]
    return Request(
        destination=Path(destination),
        goal=goal,
        tp=max(tp_sizes, default=1),
        dtype=FLOATS[dtype] if dtype else None,
        act_order=act_order,
        adapter=adapter,
        keep_channels=keep_channels,
        options=read_options(zero_rule, zero_format),
        policy=Policy(ignored=rules_named(ignore)),
        exponents=read_exponents(Path(rescale_from)) if rescale_from else {},
        max_shard_bytes=parse_size(max_shard_size),
        overwrite=overwrite,
        dry_run=dry_run,
    )


def _parse_layout(name: str, gpu: Names, tp_sizes: list[int], dtype: str | None, act_order: str | None) -> Layout:
    """The layout of --to, if the other flags go with it."""
    layout = LAYOUTS[name]
    if gpu or act_order:
        raise CannotRunError("--gpu and --act-order go with --for, not --to.", "Drop them, or name an engine.")
    if layout.is_workspace and dtype not in (None, "float16"):
        raise CannotRunError("A TurboMind workspace is always float16.", "Drop --dtype.")
    if len(set(tp_sizes)) > 1:
        raise CannotRunError("--to takes one --tp.", "Give the largest, or name an engine with --for.")
    if tp_sizes and tp_sizes[0] < 1:
        raise CannotRunError(f"--tp is {tp_sizes[0]}.", "Give 1 or more.")
    return layout


def _parse_targets(
    engine: Names,
    gpu: Names,
    tp: int | Sequence[int] | None,
    act_order: str | None,
    options: EngineOptions,
    settings: Source | None,
) -> tuple[Target, ...]:
    """The targets of --for, or else the project's, if the other flags go with them."""
    targets: Sequence[Target] = every_combination(engine, gpu, tp, options)
    if not targets and settings:
        targets = read_settings(Path(settings), options).targets
    if not targets:
        raise CannotRunError(_ONE_GOAL, _GOAL_EXAMPLES)
    if act_order == "plugin" and not any(with_plugin(target) for target in targets):
        raise CannotRunError("The plugin is for vLLM.", "Use `--act-order dense`, or `--for vllm`.")
    return tuple(dict.fromkeys(targets))
