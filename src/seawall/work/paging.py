"""Pagination and argument checks, for the searches of jobs and of workflow runs.

`jobs/search.py` and `workflow/search.py` build sections and call `read_page`. Users get a `Page`. A
condition that no index serves is checked in Python, so it means the same in every database.

- A *scan* reads a part of one index in order. A row's *key* is its position in that order.
- A *section* is a few scans whose rows are merged. A search reads its sections one after another.
- A *cursor* is text that names the section and the key at which a page ended.
"""

import base64
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError
from seawall.core.settings import Choice, Integer, Number
from seawall.stores.sql import SqlStore
from seawall.work.storage.scans import MAX_INTEGER, MIN_INTEGER, Key, Row, Scan, merged

T = TypeVar("T")
E = TypeVar("E", bound=StrEnum)

#: A `datetime` with a time zone, or seconds since the epoch.
Time: TypeAlias = datetime | float

MAX_LIMIT = 100_000
_MAX_SECONDS = 9e9
_BAD_CURSOR = "cursor must be the `next` of a page of the same search"


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    """One page of a search. Iterating over it gives its `items`.

    If `next` is not `None`, there may be more: repeat the search with `cursor=page.next`. `partial`
    means that the search stopped at its `max_scanned` before the page was full, so even an empty
    page is not the end. `scanned` is how many jobs or runs were examined.
    """

    items: list[T]
    next: str | None = None
    partial: bool = False
    scanned: int = 0

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def with_items(self, items: Iterable[Any]) -> "Page[Any]":
        """Return a page that ends where this one does, and has other items."""
        return Page(list(items), self.next, self.partial, self.scanned)


class Position(NamedTuple):
    """Where a page ended: after `key` in `section`, or before that section if `key` is empty."""

    section: tuple[str, ...] = ()
    key: Key = ()

    def encode(self) -> str:
        """Return the position as a cursor, which is safe in a URL."""
        text = json.dumps(self, separators=(",", ":"))
        return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")

    @classmethod
    def decode(cls, cursor: str | None) -> "Position":
        """Return the position of a cursor, or the beginning. Raises `ConfigError`."""
        if cursor is None:
            return cls()
        try:
            section, key = map(tuple, json.loads(base64.urlsafe_b64decode(cursor + "==")))
        except (ValueError, TypeError, RecursionError):
            raise ConfigError(_BAD_CURSOR) from None
        if not (all(map(_is_text, section)) and all(_is_text(it) or _is_integer(it) for it in key)):
            raise ConfigError(_BAD_CURSOR)
        return cls(section, key)

    def key_like(self, *example: object) -> Key:
        """Return `key`, which must have the types of `example`. Raises `ConfigError`."""
        if list(map(type, self.key)) != list(map(type, example)):
            raise ConfigError(_BAD_CURSOR)
        return self.key


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()


def _is_integer(value: object) -> bool:
    return type(value) is int and MIN_INTEGER <= value <= MAX_INTEGER


class Section(NamedTuple):
    """Scans that share one order. A search's sections are in the order of their names."""

    name: tuple[str, ...]
    scans: Sequence[Scan]
    #: Whether a row fits the search.
    fits: Callable[[Row], bool]


def read_page(
    store: SqlStore,
    sections: Iterable[Section],
    start: Position,
    limit: int,
    max_scanned: int | None,
    encode: Callable[[Position], str] = Position.encode,
) -> Page[Row]:
    """Return the first `limit` rows after `start` that fit, among the next `max_scanned` rows."""
    limit = Integer(1, MAX_LIMIT).check("limit", limit)
    if max_scanned is not None:
        Integer(1, MAX_INTEGER).check("max_scanned", max_scanned)
    found: list[Row] = []
    scanned, last = 0, start
    for name, scans, fits in sections:
        if name < start.section or not scans:
            continue
        resumes = name == start.section and start.key
        after = start.key_like(*scans[0].start, "") if resumes else None
        for row in merged(store, scans, after, limit - len(found)):
            is_full = len(found) == limit
            # After a full page, reading goes on to the next row that fits, so that `next` leads to
            # one. A long search for it is left to the next page.
            is_match = fits(row)
            if scanned == max_scanned or (is_full and (is_match or scanned > 4 * limit)):
                return Page(found, encode(last), not is_full, scanned)
            scanned, last = scanned + 1, Position(name, scans[0].key_of(row))
            if is_match:
                found.append(row)
    return Page(found, None, False, scanned)


def check_names(given: Iterable[str], known: Iterable[str]) -> None:
    """Raise `ConfigError` for an unknown condition, which must not be ignored."""
    if unknown := sorted(set(given) - set(known)):
        raise ConfigError(f"there is no condition {unknown[0]!r}, only {', '.join(known)}")


def check_choices(name: str, value: object, choices: type[E]) -> list[E]:
    """Return the members of `choices` that `value` names: one, several, or all for `None`."""
    if value is None:
        return list(choices)
    given = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    chosen = {Choice(*choices).check(name, each) for each in given}
    return [each for each in choices if each in chosen]


def check_action(action: object, applies_to: Mapping[str, T]) -> T:
    """Return the entry of `applies_to` for a user's action, or raise `ConfigError`."""
    if not isinstance(action, str) or action not in applies_to:
        raise ConfigError(f"action must be one of {', '.join(applies_to)}")
    return applies_to[action]


def check_period(since: Time | None, until: Time | None) -> tuple[int, int]:
    """Return a period in nanoseconds since the epoch. It includes its start, and not its end."""
    return (
        MIN_INTEGER if since is None else _nanoseconds("since", since),
        MAX_INTEGER if until is None else _nanoseconds("until", until),
    )


def _nanoseconds(name: str, time: Time) -> int:
    if isinstance(time, datetime):
        if time.utcoffset() is None:
            raise ConfigError(f"{name} needs a time zone, as in 2030-01-31T08:00:00Z")
        time = min(max(time.timestamp(), 0), _MAX_SECONDS)
    # Seconds as a float are exact only to about a quarter of a microsecond.
    return int(Number(0, _MAX_SECONDS).check(name, time) * SECOND) - 500
