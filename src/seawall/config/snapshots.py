"""Reads each file once per load, and detects files that were truncated or deleted by accident.

A registry with `watch=True` reloads a file as soon as it changes. If the file is only half written,
that reload would silently remove policies. So each load keeps a *snapshot* of each file's text and
keys, and the next load compares with it. A *stamp* is a file's identity, size and times, which the
watcher polls.

See `entries.py` for *entry*, and `placeholders.py` for *placeholder*.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

from seawall.config.entries import ConfigEntry, Document, canonical
from seawall.config.files import parse, read_text
from seawall.config.locations import File
from seawall.config.problems import ConfigProblem, InvalidConfigError, Origin, invalid

Stamp: TypeAlias = tuple[int, ...] | None

_SPRING_KEYS = ("spring.profiles", "spring.config")
_END_MARK = "# end"


class FileSnapshot(NamedTuple):
    """What a file held when it was read.

    `keys` counts the keys that have a value, and `settings` those of them that policies or the
    choice of profiles and files depend on. `last_key` is the one nearest to the end.
    """

    origin: Origin
    format: str
    text: str
    keys: Counter[str]
    settings: Counter[str]
    last_key: str


class FileReader:
    """Reads the files for one load. `before` has the snapshots from the last successful load.

    `stamps` collects every path that was checked, so that the watcher can check them again.
    """

    def __init__(self, before: Mapping[Path, FileSnapshot]) -> None:
        self._before = before
        self._results: dict[File, list[Document] | InvalidConfigError] = {}
        self.stamps: dict[Path, Stamp] = {}
        self.snapshots: dict[Path, FileSnapshot] = {}

    def exists(self, path: Path) -> bool:
        """Whether `path` exists. Its stamp is recorded, so the watcher notices a change."""
        if path not in self.stamps:
            self.stamps[path] = stamp_of(path)
        return self.stamps[path] is not None

    def read(self, file: File) -> list[Document]:
        """Returns the documents of `file`, or raises `ConfigError`."""
        if file not in self._results:
            try:
                self._results[file] = self._read(file)
            except InvalidConfigError as error:
                self._results[file] = error
        result = self._results[file]
        if isinstance(result, InvalidConfigError):
            raise invalid(*result.problems)
        return result

    def read_value(self, file: File, key: str) -> ConfigEntry:
        """Returns the entry for a file that holds one value, as in a `configtree:` import."""
        origin = Origin(str(file.shown))
        self.exists(file.path)
        text = read_text(file.path, origin)
        entry = ConfigEntry((key,), text.rstrip("\r\n") or None, origin)
        self.snapshots[file.path] = _snapshot(origin, "", "", [[entry]])
        return entry

    def _read(self, file: File) -> list[Document]:
        """Read and parse `file`. On a reload, raise if it looks half written."""
        origin, before = Origin(str(file.shown)), self._before.get(file.path)
        self.exists(file.path)
        text = read_text(file.path, origin)
        if before and self.stamps[file.path] != stamp_of(file.path):
            raise origin.invalid("it changed while it was being read")
        documents = parse(text, file.format, origin)
        now = _snapshot(origin, file.format, text, documents)
        if before and before.settings and not now.keys:
            raise invalid(no_settings(origin))
        if before and _is_truncated_mid_line(before, now):
            message = (
                "it looks half-written: it has lost settings and stops in the middle of a line"
            )
            raise origin.invalid(message, "If it is complete, end it with a line break.")
        self.snapshots[file.path] = now
        return documents


def stamp_of(path: Path) -> Stamp:
    """Return a value that changes when the file changes, or a symlink to it is redirected."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def no_settings(origin: Origin) -> ConfigProblem:
    """Return the problem for a source that has no resilience settings."""
    fix = "They belong under a top-level key, resilience4j or seawall."
    return ConfigProblem(origin, "", "it has no resilience settings", fix)


def losses(
    before: Mapping[Path, FileSnapshot],
    now: Mapping[Path, FileSnapshot],
    consulted: Collection[str],
) -> Iterator[ConfigProblem]:
    """Yield an error for each file that was deleted or truncated.

    A full disk or an interrupted copy looks the same as a deliberate edit, so a person must
    confirm the change. `consulted` has the sources that filled a placeholder. In those, any key
    may matter.
    """
    for path, old in before.items():
        needed = old.keys if old.origin.source in consulted else old.settings
        new = now.get(path)
        if new is None and needed and stamp_of(path) is None:
            fix = "If that is intended, call reload() or restart."
            yield ConfigProblem(old.origin, "", "the file had settings and has disappeared", fix)
        elif new is not None and _is_truncated(old, new, needed):
            fix = f"If intended, call reload() or restart, or end it with the line {_END_MARK!r}."
            yield ConfigProblem(
                old.origin, "", "it looks cut off: the settings at its end are gone", fix
            )


def _snapshot(origin: Origin, format: str, text: str, documents: list[Document]) -> FileSnapshot:
    """Count the keys of a file that has just been parsed."""
    keys, settings, last_key, last_line = Counter[str](), Counter[str](), "", 0
    for entry in (entry for document in documents for entry in document):
        key = canonical(entry.key)
        # `pay: {}` lists an instance, while a bare `resilience4j:` says nothing.
        if entry.value is None and key.count(".") != 3:
            continue
        keys[key] += 1
        if entry.is_ours or key.startswith(_SPRING_KEYS):
            settings[key] += 1
        if (entry.origin.line or 0) >= last_line:
            last_key, last_line = key, entry.origin.line or 0
    return FileSnapshot(origin, format, text, keys, settings, last_key)


def _is_truncated(old: FileSnapshot, new: FileSnapshot, needed: Counter[str]) -> bool:
    """Whether `new` looks like `old` without its end, and a `needed` key was affected."""
    # JSON shows where it ends.
    if new.format == ".json" or new.text.rstrip().endswith(f"\n{_END_MARK}") or not needed:
        return False
    lost = needed - new.keys
    # A key that became a list, or an empty instance that gained settings, is still there.
    has_grown = any(key.startswith(f"{old.last_key}.") for key in new.keys - old.keys)
    if lost and new.keys[old.last_key] < old.keys[old.last_key] and not has_grown:
        return True
    # A value may go on over several lines, so that a cut shortens it and keeps its key.
    if new.format == ".properties" and new.last_key in needed and new.text.rstrip().endswith("\\"):
        return new.text != old.text
    removed = old.text[len(new.text) :] if old.text.startswith(new.text) else ""
    has_lost_text = any(line.strip()[:1] not in "#!" for line in removed.splitlines())
    return has_lost_text and (bool(lost) or (new.last_key in needed and old.keys == new.keys))


def _is_truncated_mid_line(old: FileSnapshot, new: FileSnapshot) -> bool:
    """Whether `new` has lost text and does not end with a line break, as if still being written."""
    if new.format == ".json" or new.text.endswith("\n"):
        return False
    missing = old.text[len(new.text) :] if old.text.startswith(new.text) else ""
    if old.text.endswith("\n"):
        return new.settings.total() < old.settings.total() or bool(missing.strip())
    # This file is saved without a last line break, so the lack of one says nothing by itself.
    rest_of_line, _, later_lines = missing.partition("\n")
    return bool(rest_of_line.strip() and later_lines)
