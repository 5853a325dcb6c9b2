"""What the two sides of a dry load say to each other, each message as one line of JSON."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Question:
    """One checkpoint, started in one way."""

    folder: str  # its configs, and its weights files with nothing but their headers
    gpu: str  # an architecture, such as sm80 or gfx942
    flags: list[str]  # those of `vllm serve`
    seconds: int  # how long one model may take


@dataclass(frozen=True)
class Answer:
    """What came of loading one model. With a `failure`, the rest says nothing."""

    failure: str | None = None  # why the dry load itself broke, which is no fault of the checkpoint
    refusal: str | None = None  # vLLM's own error
    unfilled: list[str] = field(default_factory=list)  # parameters that the checkpoint did not fill
    partly_read: list[str] = field(default_factory=list)  # packed tensors of which a rank took less than its share
    kernels: list[str] = field(default_factory=list)  # by vLLM's names
    float_type: str | None = None
    draft_loads: bool | None = None  # None if no draft model is declared, or it could not be tried
    draft_problem: str | None = None

    @property
    def problem(self) -> str | None:
        """What vLLM did wrong with the checkpoint, as a clause. None if it loaded whole."""
        if self.refusal:
            return f"vLLM's loader stops with {self.refusal}"
        if self.unfilled:
            return f"vLLM's loader leaves {_some_of(self.unfilled)} unfilled"
        if self.partly_read:
            return f"vLLM's loader reads only part of {_some_of(self.partly_read)}"
        return None


def _some_of(names: list[str]) -> str:
    first, *others = names
    if others:
        return f"{first} and {len(others):,} more"
    return first
