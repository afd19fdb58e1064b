"""Reads all the sources of a registry into documents, weakest first."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from seawall.config.entries import Document, flatten
from seawall.config.files import FORMATS, parse, read_text
from seawall.config.problems import InvalidConfigError, Origin, Problem, invalid
from seawall.config.profiles import active_profiles, is_conditional, is_selected, parse_profiles
from seawall.config.server import ConfigServer
from seawall.core.errors import ConfigError

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | ConfigServer
Stamp: TypeAlias = tuple[int, ...] | None


class _File(NamedTuple):
    """`path` is absolute, so a change of directory loses nothing, and keeps its symlinks."""

    path: Path
    shown: Path


@dataclass
class Reading:
    """What the sources said at one moment.

    `idle` has the sources with no settings, which are a mistake unless a placeholder needs them.
    `silent` has the servers with none, which are a mistake if no other source has any.
    `files` has the text and the number of settings of each file.
    """

    environ: Mapping[str, str] = field(default_factory=dict)
    profiles: list[str] = field(default_factory=list)
    documents: list[Document] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    idle: list[Origin] = field(default_factory=list)
    silent: list[Origin] = field(default_factory=list)
    files: dict[Path, tuple[str, int]] = field(default_factory=dict)
    answered: set[ConfigServer] = field(default_factory=set)


class Sources:
    """The sources of one registry. `stamps` has the files that the last reading looked for."""

    def __init__(self, given: Iterable[Source], profiles: str | Iterable[str] | None) -> None:
        self._given = [_checked(source) for source in given]
        self._profiles = None if profiles is None else parse_profiles(profiles)
        self.stamps: dict[Path, Stamp] = {}

    @property
    def has_server(self) -> bool:
        return any(isinstance(source, ConfigServer) for source in self._given)

    def forget(self) -> None:
        """Make the files look changed, for when the last reading may never take effect."""
        self.stamps = {each.path: () for each in self._given if isinstance(each, _File)}

    def read(self, last: Reading | None = None) -> Reading:
        """Read everything again. `last` is the reading in force, to notice what has gone missing.

        A source that cannot be read adds to the reading's problems, and the rest are still read.
        """
        reading, last = Reading(dict(os.environ)), last or Reading()
        self.stamps = {}
        local = [self._read_local(source, reading, last) for source in self._given]
        try:
            self._choose_profiles([each for documents in local for each in documents], reading)
            for source, documents in zip(self._given, local, strict=True):
                self._select(source, documents, reading, last)
        except InvalidConfigError as error:
            reading.problems += error.problems
        if reading.answered:
            # Beside a server, a file often holds only the profile and the server's address.
            reading.idle = []
        elif not _has_settings(reading.documents):
            reading.idle += reading.silent
        return reading

    def _read_local(self, source: object, reading: Reading, last: Reading) -> list[Document]:
        try:
            if isinstance(source, _File):
                return self._read_file(source, reading, last)
            if isinstance(source, Mapping) and source:
                return [flatten(source, Origin("mapping"))]
        except InvalidConfigError as error:
            reading.problems += error.problems
        return []

    def _read_file(self, file: _File, reading: Reading, last: Reading) -> list[Document]:
        origin, suffix = Origin(str(file.shown)), file.path.suffix.lower()
        stamp = self.stamps[file.path] = stamp_of(file.path)
        text = read_text(file.path, origin)
        if stamp != stamp_of(file.path) and file.path in last.files:
            raise invalid(Problem(origin, "", "it changed while it was being read"))
        documents = parse(text, suffix, origin) or [[]]
        count = sum(entry.is_ours and entry.value is not None for it in documents for entry in it)
        before, had = last.files.get(file.path, ("", 0))
        if had and not count:
            raise invalid(no_settings(origin))
        # The first part of a file is often valid by itself. JSON shows where it ends.
        if suffix != ".json" and _is_cut_off(text, before, has_fewer=count < had):
            message = (
                "it looks half-written: it has lost settings and stops in the middle of a line"
            )
            raise invalid(Problem(origin, "", message, "If it is whole, end it with a line break."))
        reading.files[file.path] = text, count
        return documents

    def _choose_profiles(self, documents: Sequence[Document], reading: Reading) -> None:
        try:
            reading.profiles = active_profiles(self._profiles, documents, reading.environ)
        except InvalidConfigError:
            # A placeholder there has no value, which matters only if profiles could.
            files = [source.path for source in self._given if isinstance(source, _File)]
            has_variants = any(any(path.parent.glob(f"{path.stem}-*")) for path in files)
            conditional = [each for each in documents if is_conditional(each)]
            if self.has_server or has_variants or _has_settings(conditional):
                raise
            reading.profiles = list(self._profiles or ["default"])

    def _select(
        self, source: object, documents: list[Document], reading: Reading, last: Reading
    ) -> None:
        if isinstance(source, ConfigServer):
            _fetch(source, reading, last)
            return
        if isinstance(source, _File) and documents:
            for variant in _variants(source, reading.profiles):
                self.stamps[variant.path] = stamp_of(variant.path)
                if self.stamps[variant.path]:
                    documents += self._read_local(variant, reading, last)
        if documents and not _has_settings(documents):
            shown = str(source.shown) if isinstance(source, _File) else "mapping"
            reading.idle.append(Origin(shown))
        reading.documents += [
            each for each in documents if is_selected(each, reading.profiles, reading.environ)
        ]


def stamp_of(path: Path) -> Stamp:
    """Changes when the file does, or when a symlink on the way leads to another."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_cut_off(text: str, before: str, *, has_fewer: bool) -> bool:
    if text.endswith("\n"):
        return False
    missing = before[len(text) :] if before.startswith(text) else ""
    if before.endswith("\n"):
        return has_fewer or bool(missing.strip())
    # This file is saved without a last line break, so the lack of one says nothing by itself.
    rest_of_line, _, later_lines = missing.partition("\n")
    return bool(rest_of_line.strip() and later_lines)


def no_settings(origin: Origin) -> Problem:
    fix = "They belong under a top-level key, resilience4j or seawall."
    return Problem(origin, "", "it has no resilience settings", fix)


def _fetch(server: ConfigServer, reading: Reading, last: Reading) -> None:
    # Once a server's values are in force, going on without them would be a change.
    may_be_absent = server.optional and server not in last.answered
    try:
        documents = server._fetch(reading.profiles)
        if not _has_settings(documents) and server in last.answered:
            raise invalid(no_settings(Origin(repr(server))))
    except InvalidConfigError as error:
        skipped = "It is optional, so it was left out."
        reading.problems += [
            Problem(each.origin, each.key, each.message, skipped, "warning")
            if may_be_absent
            else each
            for each in error.problems
        ]
        return
    reading.documents += documents
    if _has_settings(documents):
        reading.answered.add(server)
        return
    origin = Origin(repr(server))
    reading.problems.append(replace(no_settings(origin), severity="warning"))
    reading.silent += [] if server.optional else [origin]


def _variants(file: _File, profiles: Sequence[str]) -> list[_File]:
    """Where `application-<profile>.yml` and its like would be."""
    safe = [profile for profile in profiles if re.fullmatch(r"[\w.+@-]+", profile)]
    names = [f"{file.path.stem}-{profile}{suffix}" for profile in safe for suffix in FORMATS]
    return [_File(file.path.with_name(name), file.shown.with_name(name)) for name in names]


def _has_settings(documents: Iterable[Document]) -> bool:
    return any(entry.is_ours for document in documents for entry in document)


def _checked(source: object) -> _File | Mapping[str, Any] | ConfigServer:
    if isinstance(source, Mapping | ConfigServer):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"a source is a path, a mapping or a ConfigServer, not a {type(source).__name__}"
        )
    # Neither message quotes the source, which in both cases may hold a password.
    if re.search(r"://|[\n\0]", str(source)):
        raise ConfigError(
            "a source given as text is a path. For a URL, use ConfigServer(url, app)."
        )
    path = Path(source)
    if path.suffix.lower() not in FORMATS:
        fix = f"Its name must end in one of {', '.join(FORMATS)}."
        raise invalid(Problem(Origin(str(path)), "", "it is not a known kind of file", fix))
    return _File(path.absolute(), path)
