"""Probes: calls, added to a copy of the source, that record which tests reach each mutant.

A line in a function gets a probe of its own. A line that runs once (a constant, a default, a cached
function) is reached wherever its name is used, directly or through other constants. A Lua or SQL
file is reached by any call in the module that sends it to the server.
"""

import ast
import functools
from collections import defaultdict

from mutants.operators import Source

SCRIPT_RUNNERS = {"lua": "stores/redis/store.py", "sql": "stores/shared_postgres.py"}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

# Child processes inherit the variable that names the test.
RECORDER = """
import os

seen = set()

def reach(*numbers):
    test = os.environ.get("PYTEST_CURRENT_TEST")
    if test and (test, numbers) not in seen:
        seen.add((test, numbers))
        try:
            with open({log!r}, "a") as log:
                log.write(" ".join(map(str, numbers)) + "|" + test.rpartition(" ")[0] + "\\n")
        except OSError:
            pass
"""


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


class Probes:
    """Finds the places for probes in the package at `root`."""

    def __init__(self, root):
        self.root = root
        self.texts = {
            file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*.py")
        }
        self.parse = functools.cache(lambda path: Source(self.texts[path]))
        self.parents = functools.cache(lambda path: dict(self.parse(path).walk()))

    def places(self, mutant):
        """The path and node of each probe that `mutant` needs."""
        if runner := SCRIPT_RUNNERS.get(mutant.path.rpartition(".")[2]):
            nodes = self.parse(runner).walk()
            calls = (each for each in nodes if isinstance(each[0], ast.Call))
            return [(runner, node) for node, parents in calls if _in_function(parents)]
        source = self.parse(mutant.path)
        *_, (node, parents) = (
            (node, parents)
            for node, parents in source.walk()
            if isinstance(node, ast.expr | ast.stmt)
            and source.span(node)[0] <= mutant.start < mutant.end <= source.span(node)[1]
        )
        if not _in_function(parents):
            return self._uses(mutant.path, _names_defined(parents))
        places, outermost = [(mutant.path, node)], parents[1]
        if isinstance(outermost, ast.FunctionDef):
            is_cached = any("cache" in ast.unparse(each) for each in outermost.decorator_list)
            places += self._uses(mutant.path, {outermost.name}, direct=is_cached)
        return places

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
                        places.append((path, node))
        return places

    def _at_run_time(self, path, node):
        """`node`, or if it is part of a parameter's default, where the function reads that."""
        parents = self.parents(path)[node]
        for function, arguments, default in zip(
            parents, parents[1:], (*parents[2:], node), strict=False
        ):
            if isinstance(arguments, ast.arguments):
                positional = [*arguments.posonlyargs, *arguments.args]
                pairs = zip(reversed(arguments.defaults), reversed(positional), strict=False)
                owners = dict(
                    [*pairs, *zip(arguments.kw_defaults, arguments.kwonlyargs, strict=True)]
                )
                inside = self.parse(path).walk(function)
                return [each for each, _ in inside if _name_read_by(each) == owners[default].arg]
        return [node]

    def insert(self, mutants, log):
        """Rewrite the package, so that a test that reaches a mutant is recorded in `log`."""
        files = defaultdict(lambda: defaultdict(set))
        for number, mutant in enumerate(mutants):
            for path, node in self.places(mutant):
                for each in self._at_run_time(path, node):
                    files[path][each].add(number)
        for path, nodes in files.items():
            insertions = []
            for node, numbers in nodes.items():
                start, end = self.parse(path).span(node)
                probe = f"__import__('mutant_probe').reach{tuple(sorted(numbers))}"
                if isinstance(node, ast.stmt):
                    insertions.append((start, -end - 1, f"{probe}; "))
                else:
                    insertions += [(start, -end, f"({probe} or ("), (end, -end - 2, "))")]
            text = self.texts[path]
            for at, _, added in sorted(insertions, reverse=True):
                text = text[:at] + added.encode() + text[at:]
            compile(text, path, "exec")
            (self.root / path).write_bytes(text)
        (self.root.parent / "mutant_probe.py").write_text(RECORDER.format(log=str(log)))
