"""Reads all the configuration sources of a registry, in Spring Boot's order of precedence.

A `Registry` calls `Sources.read` at its first load and at each reload, and passes the result to
`Configuration`. `loader.py` reads the files, and `server.py` asks the config servers.

A *source* is a file, a mapping or a config server that the user gave to a registry.

See `entries.py` for *entry*, `profiles.py` for *profile*, and `placeholders.py` for *placeholder*.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from seawall.config.entries import MAPPING, Document, canonical, flatten, has_settings
from seawall.config.environment import application_json, spring_variables
from seawall.config.files import FORMATS
from seawall.config.loader import LoadContext, LoadedDocuments, Loader
from seawall.config.locations import File, Folder
from seawall.config.placeholders import UNFILTERED, Placeholders
from seawall.config.problems import ConfigProblem, InvalidConfigError, Origin, relaxed
from seawall.config.profiles import active_profiles, needs_profile, parse_profiles, spring_keys
from seawall.config.server import ConfigServer
from seawall.config.snapshots import FileReader, FileSnapshot, Stamp, losses, no_settings
from seawall.core.errors import ConfigError

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | ConfigServer


@dataclass
class SourceContents:
    """The contents of all sources at one moment.

    Environment variables override `documents`, and `overrides` overrides both. `unused` has the
    sources with no settings, and `consulted` those that filled a placeholder.
    `server_file_counts` has, for each server with settings, how many of its files have some.
    """

    environ: Mapping[str, str] = field(default_factory=dict)
    profiles: list[str] = field(default_factory=list)
    documents: list[Document] = field(default_factory=list)
    overrides: Document = field(default_factory=list)
    problems: list[ConfigProblem] = field(default_factory=list)
    unused: list[Origin] = field(default_factory=list)
    consulted: set[str] = field(default_factory=set)
    files: dict[Path, FileSnapshot] = field(default_factory=dict)
    server_file_counts: dict[ConfigServer, int] = field(default_factory=dict)

    def losses_since(self, last: "SourceContents") -> Iterator[ConfigProblem]:
        """Yields an error for each source that may have lost settings by accident."""
        yield from losses(last.files, self.files, last.consulted)
        for server, count in self.server_file_counts.items():
            if count < last.server_file_counts.get(server, 0) and self.profiles == last.profiles:
                message = "a file with settings has disappeared from its reply"
                fix = "If that is intended, call reload() or restart."
                yield ConfigProblem(Origin(repr(server)), "", message, fix)


class Sources:
    """The sources of one registry. `stamps` has the files that the last read looked for."""

    def __init__(self, given: Iterable[Source], profiles: str | Iterable[str] | None) -> None:
        self._given = [_checked(source) for source in given]
        self._profiles = None if profiles is None else parse_profiles(profiles)
        self._paths = [each.path for each in self._given if isinstance(each, File)]
        self._servers = [each for each in self._given if isinstance(each, ConfigServer)]
        self._working_folder: Folder | None = None
        self.stamps: dict[Path, Stamp] = {}

    @property
    def has_server(self) -> bool:
        return bool(self._servers)

    def forget(self) -> None:
        """Make the files look changed, so that the watcher repeats a reload that was cut short."""
        self.stamps = dict.fromkeys(self._paths, ())

    def read(self, last: SourceContents | None = None) -> SourceContents:
        """Read all sources. `last` is the contents in use, to detect what has disappeared.

        If a source cannot be read, that is recorded as a problem and the others are still read.
        """
        contents, last = SourceContents(dict(os.environ)), last or SourceContents()
        reader = FileReader(last.files)
        self.stamps, contents.files = reader.stamps, reader.snapshots
        context = self._context(reader, contents)
        mappings = self._flatten_mappings(contents)

        # As in Spring, one pass finds the profiles, and a second what they select.
        first = Loader(context, None)
        parts = self._load(first, mappings)
        try:
            replies = self._choose_profiles(parts, first, context, contents, last)
        except InvalidConfigError as error:
            contents.problems += [*first.problems, *error.problems]
            return contents
        second = Loader(context, contents.profiles, [it for each in parts for it in each.common])
        parts = self._load(second, mappings)
        contents.problems += second.problems
        contents.consulted |= second.consulted

        for source, part in zip([*self._given, None], parts, strict=True):
            reply = replies.get(source, []) if isinstance(source, ConfigServer) else []
            if _has_lowest_precedence(reply):
                contents.documents[:0] = reply
            else:
                contents.documents += [*part.selected, *reply]
        self._report_unused(parts, replies, contents)
        return contents

    def _context(self, reader: FileReader, contents: SourceContents) -> LoadContext:
        """Read Spring's environment variables, and return what both passes share."""
        try:
            contents.overrides = application_json(contents.environ)
        except InvalidConfigError as error:
            contents.problems += error.problems
        # Kept from the first read, because the working directory may change.
        self._working_folder = self._working_folder or Folder(_working_directory(), Path())
        variables = [spring_variables(contents.environ), contents.overrides]
        return LoadContext(
            reader, contents.environ, variables, self._working_folder, self._paths, self.has_server
        )

    def _flatten_mappings(self, contents: SourceContents) -> dict[int, Document]:
        documents = {}
        for index, source in enumerate(self._given):
            if isinstance(source, Mapping) and source:
                try:
                    documents[index] = flatten(source, MAPPING)
                except InvalidConfigError as error:
                    contents.problems += error.problems
        return documents

    def _load(self, loader: Loader, mappings: Mapping[int, Document]) -> list[LoadedDocuments]:
        """Return one part for each source, and a last one for what the environment imports."""
        parts = []
        for index, source in enumerate(self._given):
            if isinstance(source, File):
                parts.append(loader.load_file(source))
            elif index in mappings:
                parts.append(loader.load_mapping(mappings[index]))
            else:  # A server is asked later, once the profiles are known.
                parts.append(LoadedDocuments())
        return [*parts, loader.load_variables()]

    def _choose_profiles(
        self,
        parts: list[LoadedDocuments],
        first: Loader,
        context: LoadContext,
        contents: SourceContents,
        last: SourceContents,
    ) -> dict[ConfigServer, list[Document]]:
        """Set `contents.profiles`, and return what the servers have for them."""

        def profiles_with(replies: Mapping[ConfigServer, list[Document]]) -> list[str]:
            documents: list[Document] = []
            for source, part in zip([*self._given, None], parts, strict=True):
                documents += part.common
                if isinstance(source, ConfigServer):
                    documents += _common_to_profiles(replies.get(source, []), contents.profiles)
            documents += context.variables
            placeholders = Placeholders(documents, contents.environ, contents.consulted)
            return active_profiles(self._profiles, documents, placeholders)

        try:
            contents.profiles = profiles_with({})
        except InvalidConfigError as error:
            # A key that chooses profiles has a placeholder with no value. That is an error only if
            # the settings may depend on the profiles.
            is_unset = error.problems[0].message != UNFILTERED
            if not is_unset or self.has_server or _may_depend_on_profiles(parts, first.files):
                raise
            contents.profiles = list(self._profiles or ["default"])
        if not self._servers:
            return {}
        answers = {server: _fetch(server, contents.profiles) for server in self._servers}
        # A server may name the profiles too. It is then asked again, for those.
        chosen = profiles_with({server: each[0] for server, each in answers.items()})
        if chosen != contents.profiles:
            contents.profiles = chosen
            answers = {server: _fetch(server, chosen) for server in self._servers}
        for server, (documents, problems) in answers.items():
            _record_reply(server, documents, problems, contents, last)
        return {server: each[0] for server, each in answers.items()}

    def _report_unused(
        self,
        parts: list[LoadedDocuments],
        replies: Mapping[ConfigServer, object],
        contents: SourceContents,
    ) -> None:
        """Only the whole set needs settings. One source without any gets at most a warning."""
        failed = {each.origin.source for each in contents.problems if each.severity == "error"}
        without_settings: list[tuple[Origin, LoadedDocuments]] = []
        for source, part in zip(self._given, parts, strict=False):
            if isinstance(source, ConfigServer) or part.has_settings or not source:
                continue
            origin = Origin(str(source.shown)) if isinstance(source, File) else MAPPING
            if manifest := _kubernetes_manifest(part.common):
                contents.problems.append(manifest)
                failed.add(origin.source)
            elif origin.source not in failed:
                without_settings.append((origin, part))
        has_any = any(part.has_settings for part in parts) or has_settings([contents.overrides])
        if contents.server_file_counts or failed:
            # Beside a server, a file often holds only the profile and the server's address.
            return
        if has_any:
            contents.unused = [
                origin for origin, part in without_settings if not _selects_sources(part.common)
            ]
            return
        empty_servers = [Origin(repr(server)) for server in replies if not server.optional]
        contents.problems += map(
            no_settings, [*(origin for origin, _ in without_settings), *empty_servers]
        )


def _fetch(
    server: ConfigServer, profiles: Sequence[str]
) -> tuple[list[Document], Sequence[ConfigProblem]]:
    try:
        return server._fetch(profiles), ()
    except InvalidConfigError as error:
        return [], error.problems


def _record_reply(
    server: ConfigServer,
    documents: list[Document],
    problems: Sequence[ConfigProblem],
    contents: SourceContents,
    last: SourceContents,
) -> None:
    """Note that a server has settings, or else add an error or a warning to `contents`."""
    if count := sum(has_settings([each]) for each in documents):
        contents.server_file_counts[server] = count
    elif server in last.server_file_counts:
        # The server's values are in use, so continuing without them would change settings.
        contents.problems += problems or [no_settings(Origin(repr(server)))]
    elif not problems:
        contents.problems.append(replace(no_settings(Origin(repr(server))), severity="warning"))
    elif server.optional:
        fix = "It is optional, so it was left out."
        contents.problems += [replace(each, fix=fix, severity="warning") for each in problems]
    else:
        contents.problems += problems


def _common_to_profiles(reply: list[Document], profiles: Sequence[str]) -> list[Document]:
    """Returns the documents of a server's reply that no profile has selected."""
    names = "|".join(map(re.escape, profiles))
    of_a_profile = re.compile(rf"-({names})(\.\w+\b|\)$)")
    return [
        each
        for each in reply
        if not of_a_profile.search(each[0].origin.source.rpartition("/")[2])
        and not needs_profile(each)
    ]


def _has_lowest_precedence(reply: list[Document]) -> bool:
    """Whether a server's reply asks that every local source win over it."""
    flags = {k: str(v[0].value).lower() for each in reply for k, v in spring_keys(each).items()}
    return (
        flags.get(relaxed("spring.cloud.config.override-none")) == "true"
        and flags.get(relaxed("spring.cloud.config.allow-override")) != "false"
    )


def _may_depend_on_profiles(parts: Iterable[LoadedDocuments], files: Iterable[File]) -> bool:
    skipped = [document for part in parts for document in part.skipped]
    has_variants = any(any(each.path.parent.glob(f"{each.path.stem}-*")) for each in files)
    has_imports = any(relaxed("spring.config.import") in spring_keys(each) for each in skipped)
    return has_variants or has_imports or has_settings(skipped)


def _selects_sources(documents: Iterable[Document]) -> bool:
    """Whether the documents choose profiles or other files."""
    keys = [key for each in documents for key in spring_keys(each)]
    return any(key.startswith(("springprofiles", "springconfig")) for key in keys)


def _kubernetes_manifest(documents: Iterable[Document]) -> ConfigProblem | None:
    for entry in (entry for document in documents for entry in document):
        is_kind = re.fullmatch(r"(items\.\d+\.)?kind", canonical(entry.key))
        if is_kind and entry.value in ("ConfigMap", "Secret"):
            message = f"it is a Kubernetes {entry.value}, whose settings are text under data"
            fix = "Pass the file that Kubernetes mounts from it, such as application.yml."
            return ConfigProblem(entry.origin, "", message, fix)
    return None


def _working_directory() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:  # A deploy has deleted it. Absolute paths still work.
        return Path()


def _checked(source: object) -> File | Mapping[str, Any] | ConfigServer:
    """Return a user's source, with a path turned into a `File`, or raise `ConfigError`."""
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
        raise Origin(str(path)).invalid("it is not a known kind of file", fix)
    return File(path.absolute(), path, path.suffix.lower())
