"""The changes that can be made to a file, and the seeded choice among them.

Python: a comparison moves its boundary or is negated; a condition becomes a constant or loses a
part; `and`, `+`, `*`, `min`, `any` and the like become their opposites; a number grows by one; a
boolean flips; a statement is dropped; a function returns `None`. SQL, PL/pgSQL and Lua get the same
by regular expressions. Annotations, decorators, assertions and the wording of texts do not change.
"""

import ast
import copy
import itertools
import random
import re
from collections import defaultdict
from typing import NamedTuple


class Mutant(NamedTuple):
    """`new` in place of the bytes from `start` to `end` of the file at `path`."""

    path: str
    line: int
    start: int
    end: int
    new: str

    def applied_to(self, source):
        return source[: self.start] + self.new.encode() + source[self.end :]


def _both_ways(*pairs):
    return {**dict(pairs), **{second: first for first, second in pairs}}


OPPOSITE = _both_ways(
    *[(ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Eq, ast.NotEq), (ast.Is, ast.IsNot)],
    *[(ast.In, ast.NotIn), (ast.And, ast.Or), (ast.Add, ast.Sub), (ast.Mult, ast.Div)],
    *[("min", "max"), ("any", "all")],
) | {ast.FloorDiv: ast.Mult}

OPPOSITE_TEXT = _both_ways(
    *[(" < ", " <= "), (" > ", " >= "), (" == ", " ~= "), (" + ", " - "), (" * ", " / ")],
    *[(" AND ", " OR "), (" and ", " or "), (" IS NULL", " IS NOT NULL"), ("true", "false")],
    *[("min(", "max("), ("least", "greatest")],
) | {" <> ": " = ", " DESC": ""}

TEXT_OPERATORS = [
    ("|".join(map(re.escape, OPPOSITE_TEXT)), lambda text: OPPOSITE_TEXT[text]),
    # A lock clause. In an f-string, its braces are doubled.
    (r"\{+(for_update|for_share|skip_locked)\}+", lambda text: ""),
    (r"\b(WHERE|AND|OR|WHEN|ON|IF|ELSIF) [\w.\[\]]+ = ", lambda text: text[:-2] + "<> "),
    (r"(?<![\w.$])(?<!SELECT )\d+(?![\w.])", lambda text: str(int(text) + 1)),
    # A statement on one line: an assignment or a call, in PL/pgSQL and then in Lua.
    (r"(?<=  )([\w.\[\]]+ :=|PERFORM) [^;\n]*;", lambda text: "NULL;"),
    (r"(?m)(?<=  )([\w, \[\]]+ = .*[\w)\]}]|[\w.]+\(.*\))$", lambda text: ""),
]
IS_SQL = re.compile(r"\b(SELECT|UPDATE|INSERT|DELETE|WHERE|AND|CASE|IS (NOT )?NULL|ORDER BY)\b")


class Source:
    """A Python file, with its syntax tree."""

    def __init__(self, text):
        self.tree = ast.parse(text)
        self._starts = [0, 0, *itertools.accumulate(map(len, text.splitlines(keepends=True)))]

    def span(self, node):
        start = self._starts[node.lineno] + node.col_offset
        return start, self._starts[node.end_lineno] + node.end_col_offset

    def walk(self, node=None, parents=()):
        """Each node that has behaviour, with the nodes around it, outermost first."""
        node = node or self.tree
        if _has_no_behaviour(node):
            return
        yield node, parents
        if isinstance(node, ast.JoinedStr):
            return
        for field, value in ast.iter_fields(node):
            if field not in ("annotation", "returns", "decorator_list", "bases", "pattern"):
                for child in value if isinstance(value, list) else [value]:
                    if isinstance(child, ast.AST):
                        yield from self.walk(child, (*parents, node))


def _has_no_behaviour(node):
    match node:
        case ast.Assert() | ast.Expr(ast.Constant()) | ast.If(ast.Name("TYPE_CHECKING")):
            return True
        case ast.AnnAssign(annotation=ast.Name("TypeAlias")):
            return True
        case ast.FunctionDef(body=[*_, ast.Expr(ast.Constant(value))]):
            return value is ...
    return False


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return ast.unparse(changed)


def _replacements(node, parent):
    """The texts that can take the place of `node`."""
    if node is getattr(parent, "test", None) or node in getattr(parent, "ifs", ()):
        yield from ["False"] if isinstance(parent, ast.While) else ["True", "False"]
    if isinstance(parent, ast.Return) and ast.unparse(node) not in ("None", "False"):
        yield "None"
    match node:
        case ast.Compare(ops=ops):
            for at, op in enumerate(ops):
                yield _with(node, ops=[*ops[:at], OPPOSITE[type(op)](), *ops[at + 1 :]])
        case ast.BoolOp(op, values):
            yield _with(node, op=OPPOSITE[type(op)]())
            for at in range(len(values)):
                yield _with(node, values=values[:at] + values[at + 1 :])
        case ast.BinOp(op=op) | ast.AugAssign(op=op) if type(op) in OPPOSITE:
            yield _with(node, op=OPPOSITE[type(op)]())
        case ast.UnaryOp(ast.Not() | ast.USub(), operand):
            yield ast.unparse(operand)
        case ast.Call(ast.Name(name)) if name in OPPOSITE:
            yield _with(node, func=ast.Name(OPPOSITE[name]))
        case ast.Constant(bool(value)):
            yield str(not value)
        case ast.Constant(int(value) | float(value)):
            yield str(value + 1)
    match node:
        case ast.Expr() | ast.AugAssign() | ast.Raise() | ast.Delete() | ast.Return(None):
            yield "pass"
        case ast.Break() | ast.Continue() | ast.Assign([ast.Attribute() | ast.Subscript()]):
            yield "pass"


def _text_changes(source, start, end):
    # Latin-1 keeps one character to a byte. Comments become blanks, so that nothing matches there.
    text = source[start:end].decode("latin-1")
    text = re.sub(r"(--|# ).*", lambda comment: "\0" * len(comment[0]), text)
    for pattern, change in TEXT_OPERATORS:
        for found in re.finditer(pattern, text):
            yield start + found.start(), start + found.end(), change(found[0])


def _python_changes(source):
    parsed = Source(source)
    for node, parents in parsed.walk():
        if not isinstance(node, ast.expr | ast.stmt):
            continue
        start, end = parsed.span(node)
        for new in _replacements(node, parents[-1]):
            yield start, end, f"({new})" if isinstance(node, ast.expr) else new
        if isinstance(node, ast.Constant | ast.JoinedStr) and IS_SQL.search(ast.unparse(node)):
            yield from _text_changes(source, start, end)


def mutants_of(path, source):
    """Every mutant of one file."""
    is_python = path.endswith(".py")
    changes = _python_changes(source) if is_python else _text_changes(source, 0, len(source))
    for start, end, new in sorted(set(changes)):
        # Lua's statements look like parts of SQL's.
        if new or path.endswith(".lua") or source[start:end].startswith((b"{", b" DESC")):
            yield Mutant(path, source.count(b"\n", 0, start) + 1, start, end, new)


def sample(root, targets, seed, count):
    """One mutant from each of `count` lines, and the number of lines that have any."""
    lines = defaultdict(list)
    for file in sorted(file for target in targets for file in (root / target).rglob("*")):
        if file.suffix in (".py", ".sql", ".lua"):
            for mutant in mutants_of(file.relative_to(root).as_posix(), file.read_bytes()):
                lines[mutant.path, mutant.line].append(mutant)
    chance = random.Random(seed)
    chosen = chance.sample(list(lines.values()), min(count, len(lines)))
    return [chance.choice(mutants) for mutants in chosen], len(lines)
