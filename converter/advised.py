"""`validate` and `inspect` as users get them: with the planner at hand, to say which conversion cures a refusal."""

from collections.abc import Sequence

from gptqkit.formats.faults import Fault
from gptqkit.validators import inspect as inspecting
from gptqkit.validators import validate as validating
from gptqkit.validators.advice import Advice, advice_from
from gptqkit.validators.audit import Audit
from gptqkit.validators.engines.target import Target
from gptqkit.validators.findings import Policy


def _ask_planner(audit: Audit, faults: Sequence[Fault], policy: Policy, target: Target) -> Advice:
    from gptqkit.converter.remedies import find_remedies  # slow to import, and most runs meet no refusal

    return find_remedies(audit, faults, policy, target)


with_remedies = advice_from(_ask_planner)

validate = with_remedies(validating.validate)
inspect = with_remedies(inspecting.inspect)
