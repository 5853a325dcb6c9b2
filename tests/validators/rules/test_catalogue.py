"""A file of rules or checks that lacks its line in catalogue.py is noticed."""

import ast
import pkgutil
from importlib import import_module

from support import ROOT

from gptqkit.validators import rules
from gptqkit.validators.rules.catalogue import CHECKS, RULES


def rules_defined_in(source):
    """The name in each call of `Rule(...)`."""
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Rule":
            yield ast.literal_eval(node.args[0])


def test_every_rule_in_the_source_is_in_the_catalogue():
    defined = []
    for folder in ("converter", "formats", "serving", "validators"):
        for source in (ROOT / folder).rglob("*.py"):
            defined += rules_defined_in(source)
    assert sorted(defined) == sorted(RULES)


def test_every_rule_says_why_and_gives_an_example():
    assert [rule for rule in RULES.values() if not (rule.why and rule.example)] == []


def test_every_check_is_run_once():
    declared = []
    for found in pkgutil.walk_packages(rules.__path__, f"{rules.__name__}."):
        if not found.name.endswith(".catalogue"):
            declared += getattr(import_module(found.name), "CHECKS", ())
    assert set(CHECKS) == set(declared)
    assert len(CHECKS) == len(declared)
