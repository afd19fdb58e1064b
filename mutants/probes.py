"""Probes: calls, added to a copy of the source, that record which statements a test runs."""

import ast
import shutil
from pathlib import Path

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
PROBE = "if {0} not in _recorder_.seen: _recorder_.reach({0})"
# Some modules also run as scripts that ignore PYTHONPATH.
IMPORT = """
if {0!r} not in __import__("sys").path: __import__("sys").path.append({0!r})
import mutant_recorder as _recorder_
"""


def statements(node, scope=(), in_function=False):
    """Each statement in a function, with its block, and its function's dotted name."""
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        scope, in_function = (*scope, node.name), in_function or isinstance(node, FUNCTIONS)
    for field in ("body", "handlers", "cases", "orelse", "finalbody"):
        for child in (block := getattr(node, field, [])):
            if in_function and isinstance(child, ast.stmt) and not _is_docstring(child):
                yield child, block, ".".join(scope)
            yield from statements(child, scope, in_function)


def _is_docstring(node):
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def address(path, function, statement):
    """Names a statement without its line number, so that the name outlasts edits around it."""
    return [path, function, ast.unparse(statement).partition("\n")[0]]


def insert_probes(package):
    """Rewrite the package. Returns the address of each probe, in the order of their numbers."""
    addresses = []
    for file in sorted(package.rglob("*.py")):
        tree, path = ast.parse(file.read_bytes()), file.relative_to(package).as_posix()
        found = list(statements(tree))
        first = len(addresses)
        addresses += [address(path, function, node) for node, _, function in found]
        for number, (node, block, _) in enumerate(found, first):
            block.insert(block.index(node), ast.parse(PROBE.format(number)).body[0])
        if found:
            top = sum(getattr(node, "module", "") == "__future__" for node in tree.body)
            top += _is_docstring(tree.body[0])
            tree.body[top:top] = ast.parse(IMPORT.format(str(package.parent))).body
            file.write_text(ast.unparse(tree))
    shutil.copy(Path(__file__).with_name("recorder.py"), package.parent / "mutant_recorder.py")
    return addresses
