"""Finds the statements that a test must run in order to notice a mutant.

For a line in a function, that is its own statement. A line that runs once (a constant, a setting's
default, a cached function) matters wherever its name is used, directly or through other constants.
A Lua or SQL file matters in the module that sends it to the server.
"""

import ast
import functools

from mutants.operators import Source
from mutants.probes import FUNCTIONS, address, statements

SCRIPT_RUNNERS = {"lua": "stores/redis/store.py", "sql": "stores/shared_postgres.py"}


def _in_function(parents):
    return any(isinstance(each, FUNCTIONS) for each in parents)


def _name_read_by(node):
    match node:
        case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
            return name


def _names_defined(parents):
    """The names that the innermost definition among `parents` sets."""
    for node in reversed(parents):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                return {name}
            case ast.Assign([target, *_]) | ast.AnnAssign(target):
                return {each.id for each in ast.walk(target) if isinstance(each, ast.Name)}
    return set()


class Places:
    """Searches the package at `root`."""

    def __init__(self, root):
        self.texts = {
            file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*.py")
        }
        self.parse = functools.cache(lambda path: Source(self.texts[path]))
        self.parents = functools.cache(lambda path: dict(self.parse(path).walk()))
        self.functions = functools.cache(
            lambda path: {node: name for node, _, name in statements(self.parse(path).tree)}
        )

    def of(self, mutant):
        """The addresses of statements. A shorter address stands for a whole function or file."""
        if runner := SCRIPT_RUNNERS.get(mutant.path.rpartition(".")[2]):
            return [[runner]]
        source = self.parse(mutant.path)
        *_, (node, parents) = (
            (node, parents)
            for node, parents in source.walk()
            if isinstance(node, ast.expr | ast.stmt)
            and source.span(node)[0] <= mutant.start < mutant.end <= source.span(node)[1]
        )
        if not _in_function(parents):
            return self._uses(mutant.path, _names_defined(parents)) or [[mutant.path]]
        places, outermost = [self._address(mutant.path, node)], parents[1]
        if isinstance(outermost, ast.FunctionDef):
            is_cached = any("cache" in ast.unparse(each) for each in outermost.decorator_list)
            places += self._uses(mutant.path, {outermost.name}, direct=is_cached)
        return places

    def _address(self, path, node):
        parents, functions = self.parents(path)[node], self.functions(path)
        for each in (node, *reversed(parents)):
            if each in functions:
                return address(path, functions[each], each)
        # A parameter's default.
        return [path, ".".join(each.name for each in parents if hasattr(each, "name"))]

    def _uses(self, home, names, direct=True):
        """Where functions read these names of the file `home`, or constants made from them."""
        places, pending = [], [(home, name, direct) for name in sorted(names)]
        seen = set(pending)
        while pending:
            home, name, direct = pending.pop()
            folder, _, file = home.rpartition("/")
            for path, text in self.texts.items():
                is_near = path.startswith(folder) or file.removesuffix(".py").encode() in text
                is_visible = path == home or (is_near and not name.startswith("_"))
                if not is_visible or name.encode() not in text:
                    continue
                for node, parents in self.parents(path).items():
                    parts = ast.walk(node) if isinstance(node, ast.JoinedStr) else [node]
                    if name not in map(_name_read_by, parts):
                        continue
                    if not _in_function(parents):
                        found = {(path, each, True) for each in _names_defined(parents)} - seen
                        seen |= found
                        pending += found
                    elif direct:
                        places.append(self._address(path, node))
        return places
