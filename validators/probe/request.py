"""What a probe is asked to do, once its arguments are checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.validators.engines.target import Target
from gptqkit.validators.findings import Policy
from gptqkit.validators.probe.endpoint import Endpoint
from gptqkit.validators.probe.records import Thresholds


@dataclass(frozen=True)
class ProbeRequest:
    """The settings of one probe. Without a `target` or an `endpoint`, that job is left out."""

    options: ReadOptions
    policy: Policy
    texts: Mapping[str, str]  # by name; empty for the bundled ones
    lengths: Sequence[int]  # of the prompts, in tokens
    thresholds: Thresholds
    target: Target | None
    endpoint: Endpoint | None
