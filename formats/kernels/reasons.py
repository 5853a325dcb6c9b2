"""Why a layout, a kernel or an engine declines a layer. Code asks for the limit; only people read the words."""

from dataclasses import dataclass
from enum import Enum, auto

from gptqkit.formats.dtypes import FLOAT16, DType, name_of
from gptqkit.formats.layer import Spec


class Limit(Enum):
    """The property of a layer that stands in the way."""

    BITS = auto()
    GROUP_SIZE = auto()
    SHORT_LAST_GROUP = auto()
    UNEQUAL_GROUPS = auto()
    INPUTS = auto()
    OUTPUTS = auto()
    ASYMMETRIC = auto()
    ZERO_AT_FLOOR = auto()
    ZERO_PAST_TOP = auto()
    ACT_ORDER = auto()
    SCALE_DTYPE = auto()
    CUT_BY_RANKS = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Reason:
    """A limit, with a clause that says what is required and what was found. Whoever requires it is named before."""

    limit: Limit
    text: str

    def __str__(self) -> str:
        return self.text


class SpecCheck:
    """Collects the reasons for declining a spec, worded alike for every layout and engine. Its methods chain."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.reasons: list[Reason] = []

    def require(self, holds: bool, text: str, limit: Limit = Limit.OTHER) -> "SpecCheck":
        """Add a reason unless the condition holds."""
        if not holds:
            self.reasons.append(Reason(limit, text))
        return self

    def bits(self, *allowed: int) -> "SpecCheck":
        bits = self.spec.bits
        return self.require(bits in allowed, f"the bit width must be {_either(allowed)}, not {bits}", Limit.BITS)

    def group_size(self, *allowed: int) -> "SpecCheck":
        size = self.spec.group_size
        text = f"the group size must be {_either(allowed)}, not {size}"
        return self.require(size in allowed, text, Limit.GROUP_SIZE)

    def stated_groups(self) -> "SpecCheck":
        """Require a group size other than -1."""
        text = "the group size must not be -1 (one group for all inputs)"
        return self.require(self.spec.group_size != -1, text, Limit.GROUP_SIZE)

    def full_groups(self) -> "SpecCheck":
        """Require that every group but the last has the same number of rows."""
        return self.require(self.spec.full_groups, "g_idx must make groups of one size", Limit.UNEQUAL_GROUPS)

    def whole_groups(self) -> "SpecCheck":
        """Require that the last group has as many rows too."""
        spec = self.spec
        text = f"the number of inputs must be a multiple of the group size {spec.group_size}, not {spec.inputs}"
        return self.full_groups().require(not spec.short_last_group, text, Limit.SHORT_LAST_GROUP)

    def multiples(self, inputs: int = 1, outputs: int = 1) -> "SpecCheck":
        """Require that the layer's sizes are multiples of these."""
        spec = self.spec
        text = f"the number of inputs must be a multiple of {inputs}, not {spec.inputs}"
        self.require(spec.inputs % inputs == 0, text, Limit.INPUTS)
        text = f"the number of outputs must be a multiple of {outputs}, not {spec.outputs}"
        return self.require(spec.outputs % outputs == 0, text, Limit.OUTPUTS)

    def symmetric(self) -> "SpecCheck":
        return self.require(self.spec.symmetric, "the zero points must be symmetric, not asymmetric", Limit.ASYMMETRIC)

    def in_order(self) -> "SpecCheck":
        return self.require(not self.spec.act_order, "the rows must not be in act-order", Limit.ACT_ORDER)

    def zeros_fit_fields(self) -> "SpecCheck":
        """Require zero points that can be stored as they are."""
        text = f"the zero points must fit {self.spec.bits} bits, but one is {1 << self.spec.bits}"
        return self.require(not self.spec.zero_past_top, text, Limit.ZERO_PAST_TOP)

    def zeros_fit_v1(self) -> "SpecCheck":
        """Require zero points that can be stored less one."""
        text = "the zero points must be 1 or more to be stored as v1's z - 1, but one is 0"
        return self.require(not self.spec.zero_at_floor, text, Limit.ZERO_AT_FLOOR)

    def scales(self, dtypes: tuple[DType, ...] = (FLOAT16,)) -> "SpecCheck":
        own = name_of(self.spec.scale_dtype)
        allowed = tuple(name_of(dtype) for dtype in dtypes)
        return self.require(own in allowed, f"the scales must be {_either(allowed)}, not {own}", Limit.SCALE_DTYPE)


def scheme_in_words(spec: Spec) -> str:
    """A layer's bits and groups, as reasons name them."""
    return f"{spec.bits} bits and group size {spec.group_size}"


def joined(reasons: list[Reason]) -> str:
    """The reasons as one clause."""
    return "; ".join(reason.text for reason in reasons)


def _either(options: tuple[object, ...]) -> str:
    *others, last = map(str, options)
    if not others:
        return last
    return f"{', '.join(others)} or {last}"
