"""Translates one SQL text for both SQLite and PostgreSQL.

Queues, workflows and elections write each statement once, with the macros below. The store
translates it on first use, and caches the result. A *namespace* is the prefix that separates
applications in one database.

Write what SQLite 3.35 and PostgreSQL share (`RETURNING`, `ON CONFLICT`, `UPDATE ... FROM`, partial
indexes, `BIGINT`, `TEXT`, `DOUBLE PRECISION`), with these for the rest:

| Text | Meaning |
|---|---|
| `:name` | a parameter: `int`, `float`, `str` or `None`. Keep flags as 0 and 1 |
| `{now}` | the store's time, in nanoseconds since the epoch; fixed within a statement |
| `{for_update}`, `{for_share}`, `{skip_locked}` | row locks; SQLite has one writer anyway |
| `{greatest}(a, b)`, `{least}(a, b)` | of values that are not null |
| `{string_agg}(a, separator)` | the texts of a group, joined in no fixed order |
| `{bytes payload}` | the size of that text column in bytes |
| `id {bytewise}` | text that compares as in Python, whatever the database's locale |
| `{serial}` | the type of a primary key that counts up by itself |
| `{without_rowid}` | after `CREATE TABLE (...)`, for small rows with a text or compound key |
| `{often_vacuumed}` | after that, for a table whose rows keep changing |
| `{each jobs(id BIGINT, note TEXT)}` | a subquery over `:jobs`, a list of tuples; add `AS j` |
| `id {among jobs}` | beside a join with `{each jobs(id TEXT, ...)}`: find the rows by index |
| `id {in chosen}` | `id IN (SELECT id FROM chosen)`, likewise |
| `id {unlocked free}` | in place of `among`, if `free` selects those ids with `{skip_locked}` |
| `{has_row_locks}` | false on SQLite, to leave out work that only row locks need |
| `{ended xid}` | whether the PostgreSQL transaction in that column is over, for this statement |
| `{anything_else}` | the table or index of that name, in the store's namespace |

PostgreSQL cannot tell the type of a lone `None`: write `CAST(:x AS BIGINT) IS NULL`. SQLite needs
a `WHERE` between `INSERT ... SELECT` and `ON CONFLICT`. In a join with a table that it last saw
empty, PostgreSQL reads the whole table, which `among` and `in` prevent.

`column || ''` has the column's value, but keeps the planner from using an index on that column.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from seawall.stores.base import DEFAULT_NAMESPACE

Parameters: TypeAlias = Mapping[str, Any]
Rows: TypeAlias = list[tuple[Any, ...]]
Statement: TypeAlias = tuple[str, Parameters]
#: Runs one statement inside a transaction.
Execute: TypeAlias = Callable[[str, Parameters], Rows]

NO_PARAMETERS: Parameters = {}

# Names in these statements get no schema prefix, because a new index's name cannot have one. A
# migration sets its search path instead.
_DEFINITION = re.compile(r"\s*(CREATE|ALTER|DROP)\b")
_TOKEN = re.compile(r"'[^']*'|\{each (\w+)\(([^)]*)\)\}|\{(\w+)(?: (\w+))?\}|(?<![:\w]):(\w+)")
_MAX_NAME_LENGTH = 29  # With the longest prefix, PostgreSQL's 63 bytes.

_encode_rows = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class Dialect(NamedTuple):
    """How one engine writes the macros, the parameters and the lists of rows."""

    # `{}` stands for the macro's argument.
    macros: Mapping[str, str]
    # Takes the parameter's number, from 1.
    parameter: str
    # Takes a parameter that holds JSON, and the name and type of each column.
    rows: Callable[[str, list[list[str]]], str]


class CompiledStatement(NamedTuple):
    """A statement in an engine's own SQL, and the names of its parameters in order."""

    text: str
    names: tuple[str, ...]
    # The indexes of the parameters that are lists of rows.
    lists: tuple[int, ...]

    def values(self, parameters: Mapping[str, Any], now: int = 0) -> list[Any]:
        """Return the values in order. `now` is for an engine whose time is a parameter."""
        values = [now if name == "_now" else parameters[name] for name in self.names]
        for index in self.lists:
            values[index] = _encode_rows(values[index])
        return values


def table_name(namespace: str, name: str) -> str:
    """Return a table's full name. It is unique, because a namespace never contains `__`."""
    if len(name) > _MAX_NAME_LENGTH:
        raise ValueError(f"the name {name!r} is too long for a table or an index")
    return f"seawall_{name}" if namespace == DEFAULT_NAMESPACE else f"seawall_{namespace}__{name}"


def quoted(identifier: str) -> str:
    """Return `identifier` as a quoted SQL name."""
    return '"' + identifier.replace('"', '""') + '"'


def translate(
    sql: str, dialect: Dialect, namespace: str, schema: str | None = None
) -> CompiledStatement:
    """Translate `sql` into `dialect`. Table names get the PostgreSQL `schema`, if there is one."""
    prefix = "" if schema is None or _DEFINITION.match(sql) else f"{quoted(schema)}."
    names: list[str] = []
    lists: set[str] = set()

    def parameter(name: str) -> str:
        if name not in names:
            names.append(name)
        return dialect.parameter.format(names.index(name) + 1)

    def replace(match: re.Match[str]) -> str:
        list_name, columns, macro, argument, name = match.groups()
        if list_name:
            lists.add(list_name)
            typed = [column.split(None, 1) for column in columns.split(",")]
            return dialect.rows(parameter(list_name), typed)
        if macro in dialect.macros:
            return _TOKEN.sub(replace, dialect.macros[macro].format(argument))
        if macro:
            return prefix + quoted(table_name(namespace, macro))
        return parameter(name) if name else match[0]

    text = _TOKEN.sub(replace, sql)
    return CompiledStatement(text, tuple(names), tuple(map(names.index, lists)))


class Translator:
    """Translates and caches one store's statements. It is shared with its `dedicated` stores."""

    def __init__(self, dialect: Dialect, namespace: str) -> None:
        self._dialect, self._namespace = dialect, namespace
        # Replaced as one, so that no thread caches a statement under the wrong schema. Bounded by
        # the source code: values go in parameters, never in the text.
        self._state: tuple[str | None, dict[str, CompiledStatement]] = None, {}

    @property
    def schema(self) -> str | None:
        """The PostgreSQL schema of the tables, once it is known."""
        return self._state[0]

    def use_schema(self, schema: str | None) -> None:
        """Use this PostgreSQL schema in all later statements."""
        if schema != self.schema:
            self._state = schema, {}

    def compile(self, sql: str) -> CompiledStatement:
        """Return the translation of `sql`."""
        schema, cache = self._state
        compiled = cache.get(sql)
        if compiled is None:
            compiled = cache[sql] = translate(sql, self._dialect, self._namespace, schema)
        return compiled
