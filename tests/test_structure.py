"""No file is on an import cycle, and no package uses another's private names.

A package is a folder of `src/seawall`, at any depth.
"""

import ast
import functools
import graphlib
import importlib
from collections import defaultdict
from pathlib import Path

import pytest

import seawall

ROOT = Path(seawall.__file__).parent
# Named tuples and enums have public members that begin with an underscore.
STANDARD = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# Adapters for other libraries read a few of their private names. These are spelt like one of ours.
FOREIGN = {"headers._list", "request._timer"}


@functools.cache
def modules():
    """Each module's name, its package and its syntax tree."""
    found = {}
    for path in sorted(ROOT.rglob("*.py")):
        package = ".".join(path.parent.relative_to(ROOT.parent).parts)
        name = package if path.stem == "__init__" else f"{package}.{path.stem}"
        found[name] = package, ast.parse(path.read_text())
    return found


def imports_of(tree):
    """Every module of seawall that `tree` imports, late and `TYPE_CHECKING` imports included."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if each.name in modules())
        elif isinstance(node, ast.ImportFrom) and node.module in modules():
            for each in node.names:
                submodule = f"{node.module}.{each.name}"
                yield submodule if submodule in modules() else node.module


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in STANDARD


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()", "type(self)")


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and is_self(node.value):
            yield from [node.attr] if isinstance(node.ctx, ast.Store) else []


@functools.cache
def private_names_of(cls):
    """The private names that a class of seawall defines, or uses on itself."""
    _, tree = modules().get(cls.__module__, (None, ast.Module([], [])))
    names = set(getattr(cls, "__dict__", {}).get("__slots__", ())) if tree.body else set()
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
            for member in node.body:
                if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                    names.add(member.name)
                else:
                    names.update(names_defined_in(member))
            attributes = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
            names.update(each.attr for each in attributes if is_self(each.value))
    return set(filter(is_private, names))


def private_uses():
    owners = defaultdict(set)
    for package, tree in modules().values():
        for name in filter(is_private, names_defined_in(tree)):
            owners[name].add(package)
    for module, (package, tree) in modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module in modules():
                if modules()[node.module][0] != package:
                    names = (each.name for each in node.names)
                    yield from (f"{module} imports {name}" for name in filter(is_private, names))
            elif isinstance(node, ast.Attribute) and not is_self(node.value):
                is_ours = node.attr in owners and ast.unparse(node) not in FOREIGN
                if is_ours and package not in owners[node.attr]:
                    yield f"{module}:{node.lineno} uses {ast.unparse(node)}"
        yield from inherited_private_uses(module, package, tree)


def inherited_private_uses(module, package, tree):
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.bases:
            cls = getattr(importlib.import_module(module), node.name)
            for base in cls.__mro__[1:]:
                if modules().get(base.__module__, [package])[0] != package:
                    for name in sorted(private_names_of(cls) & private_names_of(base)):
                        yield f"{module}.{node.name} uses {base.__name__}.{name}"


def test_no_file_is_on_an_import_cycle():
    graph = {name: set(imports_of(tree)) - {name} for name, (_, tree) in modules().items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_package_uses_the_private_names_of_another():
    assert sorted(private_uses()) == []
