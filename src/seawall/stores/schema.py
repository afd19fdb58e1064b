"""`Schema`: how a feature declares its tables, and how they change between releases.

A *feature* is a part of seawall that has its own tables, such as queues or elections.
`migrations.py` applies its schema to the database. `{notes}` below stands for a table's full name.

    SCHEMA = Schema("notes", [
        ["CREATE TABLE {notes} (id TEXT PRIMARY KEY)"],
        AdditiveMigration(["ALTER TABLE {notes} ADD author TEXT"]),
        [EngineStatement("sqlite", "..."), EngineStatement("postgresql", "...")],
    ])

A migration is a list of statements, and the version is the number of migrations. A released
migration never changes: append one. A migration locks out the releases that do not know it, unless
it is `AdditiveMigration`. So that a later release can add a column, every statement names its
columns: no `SELECT *`, and no `INSERT` without a list of columns.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias


class EngineStatement(NamedTuple):
    """A statement that one engine runs and the other skips."""

    engine: Literal["sqlite", "postgresql"]
    sql: str


Migration: TypeAlias = Sequence[str | EngineStatement]


class AdditiveMigration(tuple[str | EngineStatement, ...]):
    """A migration after which the previous release still works, beside the new one.

    It may add a table, an index, or a column that is nullable or has a default. The previous
    release must also do no harm to the rows that the new one writes.
    """

    __slots__ = ()


class Schema(NamedTuple):
    """The tables of one feature."""

    feature: str
    migrations: Sequence[Migration]

    @property
    def version(self) -> int:
        """The version of the tables after all migrations."""
        return len(self.migrations)

    @property
    def oldest_compatible(self) -> int:
        """The lowest version that a release must know to use these tables."""
        breaking = (
            n for n, each in enumerate(self.migrations, 1) if type(each) is not AdditiveMigration
        )
        return max(breaking, default=1)

    def statements(self, engine: str, stored: int) -> list[str]:
        """The statements that bring the tables from the version `stored` up to date."""
        return [
            each if isinstance(each, str) else each.sql
            for migration in self.migrations[stored:]
            for each in migration
            if isinstance(each, str) or each.engine == engine
        ]
