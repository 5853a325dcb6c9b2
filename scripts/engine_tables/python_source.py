"""Work out the constants of a Python package from its syntax alone."""

import ast
import email
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement


class UnreadableError(Exception):
    """A value is computed in a way that only running the code would show."""


@dataclass(frozen=True)
class Class:
    """A class statement, and the module that it stands in."""

    module: str
    node: ast.ClassDef

    @property
    def name(self) -> str:
        return self.node.name


class Call(dict[str, Any]):
    """A call of a class with keyword arguments only. `|` merges each argument, as the engines' name mappers do."""

    def __or__(self, other: Any) -> "Call":
        merged = Call(self)
        for name, value in other.items():
            if name not in merged:
                merged[name] = value
            elif isinstance(value, list):
                merged[name] = merged[name] + value
            else:
                merged[name] = merged[name] | value
        return merged


class PythonSource:
    """An unpacked wheel or sdist. Modules are named as they would be imported."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._trees: dict[str, ast.Module] = {}

    # Files

    def path(self, module: str) -> Path | None:
        """The module's file, or None if the release has no such module."""
        stem = self.root.joinpath(*module.split("."))
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file():
                return path
        return None

    def first_of(self, *modules: str) -> str:
        """The first of these modules that the release has, for code that has moved between releases."""
        for module in modules:
            if self.path(module):
                return module
        raise UnreadableError(f"{self.root} has none of {', '.join(modules)}")

    def tree(self, module: str) -> ast.Module:
        if module not in self._trees:
            path = self.path(module)
            if path is None:
                raise UnreadableError(f"{self.root} has no module {module}")
            self._trees[module] = ast.parse(path.read_bytes())
        return self._trees[module]

    @functools.cached_property
    def requirements(self) -> dict[str, str]:
        """The versions that it asks of each package that it always needs."""
        path = next(self.root.glob("*.dist-info/METADATA"), self.root / "PKG-INFO")
        lines = email.message_from_bytes(path.read_bytes()).get_all("Requires-Dist", [])
        needed = [Requirement(line) for line in lines if "extra ==" not in line]
        return {requirement.name: str(requirement.specifier) for requirement in needed}

    # Names

    def defines(self, module: str, name: str) -> bool:
        """Whether the release has this module, with a statement that binds this name."""
        return self.path(module) is not None and _binding(self.tree(module).body, name) is not None

    def constant(self, module: str, name: str) -> Any:
        """The value of a module's name, followed through imports. A class statement gives a Class."""
        statement = _binding(self.tree(module).body, name)
        match statement:
            case ast.ClassDef():
                return Class(module, statement)
            case ast.ImportFrom():
                original = next(alias.name for alias in statement.names if (alias.asname or alias.name) == name)
                return self.constant(self._imported_module(module, statement), original)
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                return self.evaluate(module, value)
        raise UnreadableError(f"{module} does not plainly define {name}")

    def _imported_module(self, module: str, statement: ast.ImportFrom) -> str:
        if not statement.level:
            return str(statement.module)
        path = self.path(module)
        is_package = path is not None and path.name == "__init__.py"
        package = module.split(".") if is_package else module.split(".")[:-1]
        base = package[: len(package) - statement.level + 1]
        return ".".join([*base, statement.module] if statement.module else base)

    # Classes

    def ancestry(self, owner: Class) -> list[Class]:
        """The class and those of its ancestors that the release defines, in the order of attribute lookup."""
        found = [owner]
        for base in owner.node.bases:
            try:
                parent = self.evaluate(owner.module, base.value if isinstance(base, ast.Subscript) else base)
            except UnreadableError:
                continue  # a class of another package, such as nn.Module
            if isinstance(parent, Class):
                # A shared ancestor comes after every class that descends from it.
                ancestors = self.ancestry(parent)
                found = [known for known in found if known not in ancestors] + ancestors
        return found

    def attribute(self, owner: Class, name: str) -> Any:
        """The value of a class attribute, inherited or not. None if no class states it."""
        for ancestor in self.ancestry(owner):
            match _binding(ancestor.node.body, name):
                case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                    return self.evaluate(ancestor.module, value)
                case ast.FunctionDef():
                    raise UnreadableError(f"{ancestor.name}.{name} is computed")
        return None

    # Expressions

    def evaluate(self, module: str, node: ast.expr) -> Any:
        """The value of an expression made of literals, names, unions and the plainest calls."""
        match node:
            case ast.Constant(value=value):
                return value
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                return self._sequence(module, items)
            case ast.Dict():
                return self._mapping(module, node)
            case ast.Name(id=name):
                return self.constant(module, name)
            case ast.Attribute(value=holder, attr=name):
                owner = self.evaluate(module, holder)
                if isinstance(owner, Class):
                    return self.attribute(owner, name)
            case ast.Subscript(value=ast.Name(id="Literal"), slice=choices):
                return self.evaluate(module, choices)
            case ast.BinOp(left=left, op=ast.BitOr(), right=right):
                return self.evaluate(module, left) | self.evaluate(module, right)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return self.evaluate(module, left) + self.evaluate(module, right)
            case ast.Call():
                return self._call(module, node)
        raise UnreadableError(f"{module}: {ast.unparse(node)}")

    def _sequence(self, module: str, items: Sequence[ast.expr]) -> list[Any]:
        values = []
        for item in items:
            if isinstance(item, ast.Starred):
                values += self.evaluate(module, item.value)
            else:
                values.append(self.evaluate(module, item))
        return values

    def _mapping(self, module: str, node: ast.Dict) -> dict[Any, Any]:
        values = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                values.update(self.evaluate(module, value))
            else:
                values[self.evaluate(module, key)] = self.evaluate(module, value)
        return values

    def _call(self, module: str, node: ast.Call) -> Any:
        function = ast.unparse(node.func)
        if function in ("re.compile", "list", "tuple", "set", "frozenset", "get_args") and len(node.args) == 1:
            return self.evaluate(module, node.args[0])
        if function in ("dict", "OrderedDict") and len(node.args) == 1:
            return dict(self.evaluate(module, node.args[0]))
        if isinstance(node.func, ast.Attribute) and node.func.attr == "copy":
            return self.evaluate(module, node.func.value)
        if node.args or not function[0].isupper() or any(keyword.arg is None for keyword in node.keywords):
            raise UnreadableError(f"{module}: a call of {function}")
        return Call({keyword.arg: self.evaluate(module, keyword.value) for keyword in node.keywords})

    def expression(self, module: str, name: str) -> ast.expr:
        """The expression that a module assigns to a name, for a value that `evaluate` cannot give whole."""
        match _binding(self.tree(module).body, name):
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                return value
        raise UnreadableError(f"{module} does not assign {name}")


def strings_in(node: ast.AST) -> Iterator[str]:
    """Every string literal in a piece of code."""
    for child in ast.walk(node):
        if isinstance(child, ast.Constant) and isinstance(child.value, str):
            yield child.value


def _binding(body: Sequence[ast.stmt], name: str) -> ast.stmt | None:
    """The first statement that binds a name. Of the branches of an `if`, the first that binds it counts."""
    for statement in body:
        match statement:
            case ast.ClassDef(name=bound) | ast.FunctionDef(name=bound) if bound == name:
                return statement
            case ast.ImportFrom(names=names) if any((alias.asname or alias.name) == name for alias in names):
                return statement
            case ast.Assign(targets=[ast.Name(id=bound)]) if bound == name:
                return statement
            case ast.AnnAssign(target=ast.Name(id=bound), value=ast.expr()) if bound == name:
                return statement
            case ast.If() | ast.Try():
                if found := _binding([*statement.body, *statement.orelse], name):
                    return found
    return None
