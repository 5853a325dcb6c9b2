"""Read a release of exllamav2."""

import ast
from collections.abc import Iterator

from engine_tables.history import Facts
from engine_tables.python_source import PythonSource, strings_in

_ARCHITECTURE = "exllamav2.architecture"
_CLASS_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def read_release(source: PythonSource) -> Facts:
    """The release's facts, by topic. `Release.get(topic, key)` gives them back."""
    facts: Facts = {
        "architectures": {},
        # The modules that each layer must have, each as a list of the names that will do.
        "layer modules": {},
        # What comes before `model.` in the decoder's names.
        "prefixes": {},
        "renames tensors": {},
    }
    for architecture, branch in _branches(source):
        assigned = _assignments(branch)
        facts["architectures"][architecture] = True
        facts["layer modules"][architecture] = source.evaluate(_ARCHITECTURE, assigned["self.lm.layer_keys"])
        if "self.lm_prefix" in assigned:
            facts["prefixes"][architecture] = source.evaluate(_ARCHITECTURE, assigned["self.lm_prefix"])
        if "self.keymap" in assigned:
            facts["renames tensors"][architecture] = True
    return facts


def _branches(source: PythonSource) -> Iterator[tuple[str, ast.If]]:
    """Each architecture, with the `if` that lists its modules. Llama's is the one for all that are not recognised."""
    for node in ast.walk(source.tree(_ARCHITECTURE)):
        if isinstance(node, ast.If) and "self.lm.layer_keys" in _assignments(node):
            named = [name for name in strings_in(node.test) if name.endswith(_CLASS_ENDINGS)]
            for architecture in named or ["LlamaForCausalLM"]:
                yield architecture, node


def _assignments(branch: ast.If) -> dict[str, ast.expr]:
    """What the branch's own statements assign or add to each target."""
    assigned = {}
    for statement in branch.body:
        match statement:
            case ast.Assign(targets=[target], value=value) | ast.AugAssign(target=target, value=value):
                assigned[ast.unparse(target)] = value
    return assigned
