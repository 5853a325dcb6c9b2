"""A whole rule in one file, to copy from. It refuses weights files that their producer marked as drafts.

test_toy_rule.py adds it to a copy of the package as validators/rules/drafts.py, with one line in catalogue.py.
"""

from collections.abc import Iterator

from gptqkit.formats.faults import Fault
from gptqkit.formats.rule import InEngines, Rule, Topic
from gptqkit.validators.rules.subject import Subject

DRAFT_WEIGHTS = Rule(
    "draft-weights",
    "error",
    Topic.FILES,
    explanation="A weights file's metadata says that it is a draft.",
    fix="Ask its producer for the finished file.",
    in_engines=InEngines.NO_EFFECT,
)


def check_drafts(subject: Subject) -> Iterator[Fault]:
    """Report each weights file whose metadata has `status: draft`."""
    for name, metadata in subject.model.weight_files.items():
        if metadata.get("status") == "draft":
            yield Fault(DRAFT_WEIGHTS, "The file is marked as a draft.", name)


CHECKS = (check_drafts,)
