"""Only `core/threads` starts threads, so that each is a daemon and has a name."""

import ast
from pathlib import Path

import seawall

ROOT = Path(seawall.__file__).parent
STARTERS = {
    "threading.Thread",
    "threading.Timer",
    "_thread.start_new_thread",
    "concurrent.futures.ThreadPoolExecutor",
}
ALLOWED = {
    "core/threads/": "it is the one place for this",
    "demo/": "it plays the part of an application",
    "django/under_test.py": "asgiref requires this class for the thread of a job's queries",
    "simulation/runner.py": "it waits for its one thread, and needs the result or the error",
    "work/execution/thread_calls.py": "asyncio requires the base class, whose threads are unused",
}


def starts_threads(source):
    """Whether `source` calls or subclasses one of `STARTERS`, under any name."""
    nodes, imported, used = list(ast.walk(ast.parse(source))), {}, []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported.update((each.asname or each.name, prefix + each.name) for each in node.names)
        elif isinstance(node, ast.Call):
            used.append(node.func)
        elif isinstance(node, ast.ClassDef):
            used += node.bases
    names = (ast.unparse(each).partition(".") for each in used)
    return any(imported.get(first, first) + dot + rest in STARTERS for first, dot, rest in names)


def test_nothing_else_starts_a_thread():
    found = [
        path.relative_to(ROOT).as_posix()
        for path in sorted(ROOT.rglob("*.py"))
        if starts_threads(path.read_text())
    ]

    assert [path for path in found if not path.startswith(tuple(ALLOWED))] == []
    # An exception that is not needed must be removed.
    assert [each for each in ALLOWED if not any(path.startswith(each) for path in found)] == []
