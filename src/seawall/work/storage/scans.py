"""Reads of an index whose cost does not grow with the table."""


def distinct(column: str, table: str, where: str) -> str:
    """Return a query for the different values of `column`, which takes one step for each value.

    An index must give the rows that fit `where` in the order of `column`.
    """
    first = f"SELECT {column} FROM {table} WHERE {where}"
    return f"""SELECT value FROM (WITH RECURSIVE found (value) AS (
            SELECT ({first} ORDER BY {column} LIMIT 1)
            UNION ALL SELECT ({first} AND {column} > found.value ORDER BY {column} LIMIT 1)
            FROM found WHERE found.value IS NOT NULL)
        SELECT value FROM found WHERE value IS NOT NULL) AS different"""
