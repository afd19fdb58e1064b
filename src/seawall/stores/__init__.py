"""Where shared state and durable work are kept: SQLite, PostgreSQL and Redis."""

__all__: list[str] = []
