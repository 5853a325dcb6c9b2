"""Find a decoder, a head, a tower or draft layers that were saved under a wrong prefix.

No prefix is known in advance. A piece of the blueprint that is not in its place is looked for among the names that the
blueprint has no use for, and is moved only if exactly one prefix holds it in the right shapes.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import combinations, islice
from typing import NamedTuple, TypeAlias

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint, Part, Presence
from gptqkit.formats.architectures.builder import Builder, UnstatedError
from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.model import Linear
from gptqkit.formats.tensor import Tensor

# Modules and tensors by name, without `.weight`. None stands for a module that could not be read.
Stored: TypeAlias = Mapping[str, Linear | Tensor | None]

# A piece is still recognised with a few of its tensors gone, so that those are reported as missing.
_RECOGNISED_SHARE = 0.9
# These bound the search in a hostile file. No real checkpoint comes near them.
_MOST_PREFIXES = 8
_DEEPEST_NAME = 24


class Move(NamedTuple):
    """One piece of the model, from the prefix that it was saved under to the one that loaders expect."""

    title: str
    found: str
    expected: str
    names: dict[str, str]  # the new name of each module and tensor, without `.weight`


class _Piece(NamedTuple):
    """The decoder or a part, in one of its spellings."""

    title: str
    root: str  # with its last dot
    part: int | None  # its place in the blueprint's parts. None for the decoder


class _Reading(NamedTuple):
    move: Move
    share: float  # of the piece's missing names, which the move supplies


class _FirstLayers(Builder):
    """Describes one layer of each stack, which shows every prefix at a small share of the cost."""

    def layers(self, stack: str, *arguments: str, **options: str) -> Iterator[tuple[str, int]]:
        return islice(super().layers(stack, *arguments, **options), 1)


def may_be_misplaced(config: ModelConfig, names: Collection[str]) -> bool:
    """A quick look: whether some piece is not in its place, while names lie outside every piece."""
    build = config.family.build
    if build is None:
        return False
    # Experts are most of a large model's names, and show no prefix that their layers do not.
    sample = {name.removesuffix(".weight") for name in names if ".experts." not in name}
    builder = _FirstLayers(config, sample)
    try:
        build(builder)
    except UnstatedError:
        return False
    outline = builder.blueprint
    stacks = tuple(f"{stack}." for stack in outline.stacks)
    if all(name.startswith(stacks) for name in _unused(outline, sample)):
        return False
    if outline.head and not outline.tied and outline.head not in sample:
        return True
    if any(part.presence is Presence.ABSENT for part in outline.parts):
        return True
    pieces = [_decoder(outline), *(_part(outline, place) for place in range(len(outline.parts)))]
    return any(_is_lost(outline, piece, sample) for piece in pieces)


def find_moves(config: ModelConfig, stored: Stored) -> list[Move]:
    """The moves that put the pieces in their places. Each takes the names as those before it leave them."""
    blueprint = build_blueprint(config, stored)
    if blueprint is None:
        return []
    moves = []
    decoder = _decoder(blueprint)
    decoder_found = decoder.root
    if move := _find_piece(config, stored, blueprint, decoder):
        moves.append(move)
        decoder_found = move.found
        stored = _moved(stored, move)
        blueprint = build_blueprint(config, stored) or blueprint
    if move := _find_head(stored, blueprint, decoder_found, decoder_moved=bool(moves)):
        moves.append(move)
        stored = _moved(stored, move)
    for place, part in enumerate(blueprint.parts):
        if move := _find_part(config, stored, blueprint, part, place):
            moves.append(move)
            stored = _moved(stored, move)
            blueprint = build_blueprint(config, stored) or blueprint
    return moves


# The pieces


def _find_head(stored: Stored, blueprint: Blueprint, decoder_found: str, decoder_moved: bool) -> Move | None:
    """The head, if it lies in the decoder or in a module around it. One elsewhere may be some other model's."""
    head = blueprint.head
    if head is None or head in stored or (blueprint.tied and not decoder_moved):
        return None
    leaf = roles.leaf(head)
    around = {prefix for prefix, _ in _splits(decoder_found + leaf)}
    prefixes = [prefix for prefix in around if prefix + leaf in stored]
    if len(prefixes) != 1 or not _fits(blueprint, head, stored[prefixes[0] + leaf]):
        return None
    (found,) = prefixes
    expected = head.removesuffix(leaf)
    names = _renamed(stored, found, expected, {leaf})
    if not stored.keys().isdisjoint(names.values()):
        return None
    return Move("head", found, expected, names)


def _find_part(config: ModelConfig, stored: Stored, blueprint: Blueprint, part: Part, place: int) -> Move | None:
    """A tower, a projector or the draft layers."""
    if part.presence is Presence.NOT_DESCRIBED or not _unused(blueprint, stored):
        return None
    # A root among the stored names makes the blueprint call for the part.
    with_part = build_blueprint(config, {*stored, part.roots[0]})
    if with_part is None or with_part.parts[place].presence is not Presence.STORED:
        return None
    return _find_piece(config, stored, with_part, _part(with_part, place))


def _find_piece(config: ModelConfig, stored: Stored, blueprint: Blueprint, piece: _Piece) -> Move | None:
    """The one move that supplies a piece which is not in its place. A whole copy outranks one with gaps."""
    if not _is_lost(blueprint, piece, stored):
        return None
    unused = _unused(blueprint, stored)
    readings = []
    for found in _likely_prefixes(blueprint, piece, unused):
        if reading := _read_under(config, stored, blueprint, piece, found, unused):
            readings.append(reading)
    best = [reading for reading in readings if reading.share == 1] or readings
    return best[0].move if len(best) == 1 else None


def _is_lost(blueprint: Blueprint, piece: _Piece, stored: Collection[str]) -> bool:
    """Whether none of its layers is stored, or nothing at all if it has no layers.

    A few missing tensors are never looked for: another piece may well have some of the same names and shapes.
    """
    required = _required(blueprint, piece)
    stacks = tuple(f"{stack}." for stack in blueprint.stacks)
    in_layers = [name for name in required if name.startswith(stacks)]
    return bool(required) and not any(name in stored for name in in_layers or required)


def _likely_prefixes(blueprint: Blueprint, piece: _Piece, unused: Collection[str]) -> list[str]:
    """The prefixes under which the unused names end as the piece's do."""
    inner_names = {name.removeprefix(piece.root) for name in _required(blueprint, piece)}
    votes = Counter(prefix for name in unused for prefix, inner in _splits(name) if inner in inner_names)
    del votes[piece.root]
    prefixes = [prefix for prefix, _ in votes.most_common(_MOST_PREFIXES)]
    if piece.part is None:
        return prefixes

    # Parts can be alike in all but their own names, as two projectors of one matrix each are.
    own_name = _last_word(piece.root)
    if named := [prefix for prefix in prefixes if _last_word(prefix) == own_name]:
        return named
    has_layers = any(stack.startswith(piece.root) for stack in blueprint.stacks)
    return prefixes if has_layers else []


def _read_under(
    config: ModelConfig, stored: Stored, blueprint: Blueprint, piece: _Piece, found: str, unused: Collection[str]
) -> _Reading | None:
    """Take what lies under `found` for the piece, in the nearest spelling that the family knows."""
    required = _required(blueprint, piece)
    first_words = {name.removeprefix(piece.root).partition(".")[0] for name in required}
    for expected in dict.fromkeys([*_shortenings(found), piece.root]):
        names = _renamed(unused, found, expected, first_words)
        # Whatever wrapped the decoder as a whole wrapped all the rest too.
        if piece.part is None and expected and found.endswith(f".{expected}"):
            names = _renamed(unused, found.removesuffix(expected), "", None)
        move = Move(piece.title, found, expected, names)
        moved = _moved(stored, move)
        if not _is_spelling(config, moved, piece, expected):
            continue
        if len(moved) < len(stored):
            return None  # two names would become one
        target = build_blueprint(config, moved)
        if target is not None and (share := _share_supplied(target, piece._replace(root=expected), stored, moved)):
            return _Reading(move, share)
    return None


def _is_spelling(config: ModelConfig, moved: Stored, piece: _Piece, root: str) -> bool:
    """Whether the family, given these names, looks for the piece under this root."""
    builder = _FirstLayers(config, moved)
    assert config.family.build is not None
    config.family.build(builder)
    if piece.part is None:
        return _decoder(builder.blueprint).root == root
    return any(part.title == piece.title and f"{part.roots[0]}." == root for part in builder.blueprint.parts)


def _share_supplied(blueprint: Blueprint, piece: _Piece, before: Stored, after: Stored) -> float | None:
    """The share of the piece's missing names that a move supplies. None if that is too few, or a shape is wrong."""
    missing = [name for name in _required(blueprint, piece) if name not in before]
    supplied = [name for name in missing if name in after]
    if not supplied or len(supplied) < _RECOGNISED_SHARE * len(missing):
        return None
    if not all(_fits(blueprint, name, after[name]) for name in supplied):
        return None
    return len(supplied) / len(missing)


# The blueprint


def _decoder(blueprint: Blueprint) -> _Piece:
    """The decoder, whose root is the prefix that its embedding and its layers share."""
    stack = next(iter(blueprint.stacks), "")
    shared = [prefix for prefix, _ in _splits(stack) if blueprint.embedding.startswith(prefix)]
    return _Piece("decoder", shared[-1], None)


def _part(blueprint: Blueprint, place: int) -> _Piece:
    part = blueprint.parts[place]
    return _Piece(part.title, f"{part.roots[0]}.", place)


def _required(blueprint: Blueprint, piece: _Piece) -> list[str]:
    """The names that the piece cannot do without."""
    others = [f"{root}." for place, part in enumerate(blueprint.parts) if place != piece.part for root in part.roots]
    inside = tuple(root for root in others if not piece.root.startswith(root))
    required = []
    for name in (*blueprint.projections, *blueprint.tensors):
        is_own = name.startswith(piece.root) and not name.startswith(inside) and name != blueprint.head
        if is_own and name not in blueprint.optional and f"{name}.weight" not in blueprint.optional:
            required.append(name.removesuffix(".weight"))
    return required


def _unused(blueprint: Blueprint, names: Collection[str]) -> list[str]:
    """The names for which the blueprint has no use."""
    known = {name.removesuffix(".weight") for name in (*blueprint.tensors, *blueprint.optional)}
    return [name for name in names if name not in known and name.removesuffix(".bias") not in blueprint.projections]


def _fits(blueprint: Blueprint, name: str, module: Linear | Tensor | None) -> bool:
    """Whether a module or a tensor has the sizes that the blueprint gives this name."""
    if module is None:
        return True
    if projection := blueprint.projections.get(name):
        wanted: tuple[int, ...] = (projection.outputs, projection.inputs)
    else:
        wanted = blueprint.tensors.get(name) or blueprint.tensors.get(f"{name}.weight", ())
    sizes = (module.spec.outputs, module.spec.inputs) if isinstance(module, Linear) else module.shape
    # Vocabularies are often padded, and some families store a matrix the other way round.
    if name in (blueprint.head, blueprint.embedding.removesuffix(".weight")):
        return wanted[-1] in sizes
    return sorted(sizes) == sorted(wanted)


# Names


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name into a prefix, with its last dot, and the rest. The empty prefix comes first."""
    words = name.split(".")
    for count in range(min(len(words), _DEEPEST_NAME)):
        rest = ".".join(words[count:])
        yield name.removesuffix(rest), rest


def _shortenings(prefix: str) -> list[str]:
    """The prefix with one run of its words left out, the longest first."""
    words = [f"{word}." for word in prefix.split(".")[:-1]]
    runs = sorted(combinations(range(len(words) + 1), 2), key=lambda run: run[1] - run[0])
    shortened = ["".join(words[:start] + words[end:]) for start, end in runs]
    return [shorter for shorter in shortened if shorter]


def _last_word(prefix: str) -> str:
    return roles.leaf(prefix.removesuffix("."))


def _renamed(names: Collection[str], found: str, expected: str, first_words: Collection[str] | None) -> dict[str, str]:
    """New names for those under `found` that go on with one of these words, or with any if there are none."""
    renamed = {}
    for name in names:
        inner = name.removeprefix(found)
        if name.startswith(found) and (first_words is None or inner.partition(".")[0] in first_words):
            renamed[name] = expected + inner
    return renamed


def _moved(stored: Stored, move: Move) -> Stored:
    return {move.names.get(name, name): module for name, module in stored.items()}
