"""Reads and changes a job's *metadata*: a small JSON object that is stored beside its arguments.

Tracing puts its context there, and the `django.tasks` backend keeps the history of a job's attempts
there. Only that backend uses these functions. They block.
"""

from seawall.stores.sql import SqlStore
from seawall.work.payloads import decode, encode

_READ = "SELECT metadata FROM {jobs} WHERE id = :id"
_WRITE = """UPDATE {jobs} SET metadata = :metadata
    WHERE id = :id AND fence = :fence AND state = 'running'"""


def read(store: SqlStore, job: str) -> dict[str, str]:
    """Return the metadata of `job`, which is empty if there is no such job."""
    rows = store.read(_READ, {"id": job})
    metadata: dict[str, str] = decode(rows[0][0]) if rows and rows[0][0] else {}
    return metadata


def write(store: SqlStore, job: str, fence: int, metadata: dict[str, str]) -> None:
    """Replace the metadata of `job`, unless the claim with this fence has ended."""
    store.execute(_WRITE, {"id": job, "fence": fence, "metadata": encode(metadata, "metadata")})
