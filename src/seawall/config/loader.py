"""Loads local configuration files, and the further files that Spring Boot would load with them.

`Sources.read` uses a `Loader`. For `application.yml`, the further files are:
- its *siblings*, which have the same name in another format, such as `application.properties`;
- its *imports*, which are the *locations* that its key `spring.config.import` lists;
- the files of the active *profiles*, such as `application-prod.yml` for the profile `prod`.

A *document* is a flat list of keys and values, such as one part of a YAML file between `---` lines.
Documents are returned in Spring's order of precedence, lowest first.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from seawall.config.entries import MAX_DEPTH, ConfigEntry, Document, has_settings
from seawall.config.files import FORMATS, parse
from seawall.config.locations import (
    File,
    Folder,
    Location,
    config_tree,
    profile_files,
    with_siblings,
)
from seawall.config.placeholders import Placeholders
from seawall.config.problems import ConfigProblem, InvalidConfigError, Origin, relaxed
from seawall.config.profiles import (
    is_on_platform,
    late_profile_keys,
    matches_profiles,
    needs_profile,
    spring_keys,
)
from seawall.config.snapshots import FileReader

MAX_TREE_FILES = 10_000

_SUPPORTED_SCHEMES = ("", "classpath", "file", "configtree", "env")
_IMPORT = relaxed("spring.config.import")
_ADDITIONAL = relaxed("spring.config.additional-location")
_ON_NOT_FOUND = relaxed("spring.config.on-not-found")


@dataclass(slots=True)
class LoadedDocuments:
    """The documents of some files, lowest precedence first.

    Documents from profile-specific files are kept apart, because they override all the others.
    `skipped` has the documents that a profile or platform did not select.
    """

    common: list[Document] = field(default_factory=list)
    profiled: list[Document] = field(default_factory=list)
    skipped: list[Document] = field(default_factory=list)

    @property
    def selected(self) -> list[Document]:
        return [*self.common, *self.profiled]

    @property
    def has_settings(self) -> bool:
        return has_settings([*self.selected, *self.skipped])

    def extend(self, other: "LoadedDocuments") -> None:
        self.common += other.common
        self.profiled += other.profiled
        self.skipped += other.skipped


@dataclass(frozen=True, slots=True)
class LoadContext:
    """The inputs that both passes over the sources share.

    `variables` are the documents of the environment, and `given` the files that the user named.
    """

    reader: FileReader
    environ: Mapping[str, str]
    variables: Sequence[Document]
    working_folder: Folder
    given: Sequence[Path]
    has_server: bool


class Loader:
    """One pass over the local sources. `Sources.read` makes two.

    The first pass has `profiles=None`. It loads only the documents that need no profile, which
    decide the active profiles. The second pass loads what those profiles select. `known` has the
    documents of the first pass, which can fill placeholders.
    """

    def __init__(
        self, context: LoadContext, profiles: Sequence[str] | None, known: Sequence[Document] = ()
    ) -> None:
        self._context = context
        self._profiles = profiles
        self._known = list(known)
        # A file is imported once, however often it is named, which also ends cycles.
        self._imported: set[object] = {
            *context.given,
            *(Path(os.path.normpath(each)) for each in context.given),
        }
        self._root = context.working_folder
        self.files: list[File] = []
        self.problems: list[ConfigProblem] = []
        self.consulted: set[str] = set()

    def load_file(self, file: File) -> LoadedDocuments:
        """Loads a file that the user named."""
        self._root = Folder.of(file)
        siblings = [each for each in with_siblings(file) if each == file or self._is_new(each.path)]
        # If the user named two formats of one name, the profiles' files come after both.
        stem = file.path.with_suffix("")
        last = [path for path in self._context.given if path.with_suffix("") == stem][-1]
        bases = siblings if last == file.path else []
        return self._load_group(siblings, bases, depth=0, via_profile=False)

    def load_mapping(self, document: Document) -> LoadedDocuments:
        """Load a mapping that the user passed as a source, and what it imports."""
        self._root = self._context.working_folder
        return self._load_documents([document], self._root, depth=0, via_profile=False)

    def load_variables(self) -> LoadedDocuments:
        """Loads what the environment imports. Relative names start at the first file."""
        start = self._root = Folder.of(self.files[0]) if self.files else self._root
        keys = {k: v for each in self._context.variables for k, v in spring_keys(each).items()}
        for ignored in ("spring.config.location", "spring.config.name"):
            for entry in keys.get(relaxed(ignored), [])[:1]:
                fix = "Pass the files as sources, or use SPRING_CONFIG_IMPORT."
                self.problems.append(
                    entry.warning("it does not choose the files that seawall reads", fix)
                )
        entries = [*keys.get(_ADDITIONAL, ()), *keys.get(_IMPORT, ())]
        return self._load_imports(entries, start, depth=0, via_profile=False)

    def _is_new(self, path: Path) -> bool:
        """Whether `path` exists and has not been loaded. From then on it counts as loaded."""
        if path in self._imported or not self._context.reader.exists(path):
            return False
        self._imported.add(path)
        return True

    def _load_group(
        self, files: Sequence[File], bases: Sequence[File], depth: int, via_profile: bool
    ) -> LoadedDocuments:
        """Load `files`, and the profile files of `bases`.

        `via_profile` is true if an active profile caused these files to be loaded.
        """
        plain, loaded = LoadedDocuments(), LoadedDocuments()
        for file in files:
            plain.extend(self._load_one(file, depth, via_profile))
        for file in profile_files(bases, self._profiles or ()):
            if self._is_new(file.path):
                variant = self._load_one(file, depth, via_profile=True)
                loaded.extend(LoadedDocuments([], variant.selected, variant.skipped))
        # The profiles' files of an import win over those of the file that imports it.
        loaded.extend(plain)
        return loaded

    def _load_one(self, file: File, depth: int, via_profile: bool) -> LoadedDocuments:
        self.files.append(file)
        try:
            documents = self._context.reader.read(file)
        except InvalidConfigError as error:
            self.problems += error.problems
            return LoadedDocuments()
        return self._load_documents(documents, Folder.of(file), depth, via_profile)

    def _load_documents(
        self, documents: Sequence[Document], start: Folder, depth: int, via_profile: bool
    ) -> LoadedDocuments:
        """Keep the documents that apply, and load their imports, relative to `start`."""
        loaded = LoadedDocuments()
        self._known += [each for each in documents if not needs_profile(each)]
        for document in documents:
            if not self._is_selected(document):
                loaded.skipped.append(document)
                continue
            is_profiled = via_profile or needs_profile(document)
            if is_profiled:
                self._known.append(document)
                self.problems += late_profile_keys(document)
            loaded.common.append(document)
            imports = spring_keys(document).get(_IMPORT, [])
            loaded.extend(self._load_imports(imports, start, depth + 1, is_profiled))
        return loaded

    def _is_selected(self, document: Document) -> bool:
        """Whether the document applies on this platform, and under the active profiles."""
        if not is_on_platform(document, self._context.environ):
            return False
        if self._profiles is None or not needs_profile(document):
            return not needs_profile(document)
        try:
            return matches_profiles(document, self._profiles, self._placeholders())
        except InvalidConfigError as error:
            if has_settings([document]) or _IMPORT in spring_keys(document):
                self.problems += error.problems
            return False

    def _load_imports(
        self, entries: Iterable[ConfigEntry], start: Folder, depth: int, via_profile: bool
    ) -> LoadedDocuments:
        """Load each location that `entries` list, and report required ones that are missing."""
        loaded, missing = LoadedDocuments(), list[tuple[ConfigEntry, Location]]()
        for entry in entries:
            try:
                if depth > MAX_DEPTH:
                    message = f"imports are nested more than {MAX_DEPTH} deep"
                    raise entry.invalid(message)
                for location in self._locations(entry):
                    found = self._load_location(entry, location, start, depth, via_profile)
                    if found is not None:
                        loaded.extend(found)
                    elif not location.optional:
                        missing.append((entry, location))
            except InvalidConfigError as error:
                self.problems += error.problems
        for entry, location in missing:
            self._report_missing(entry, location, has_others=loaded.has_settings)
        return loaded

    def _locations(self, entry: ConfigEntry) -> list[Location]:
        try:
            text = self._placeholders().text_of(entry)
        except InvalidConfigError:
            # A placeholder has no value. That is no error if each location is optional, or is of a
            # kind that seawall does not load.
            text = str(entry.value)
            written = [Location.parse(each.strip()) for each in text.split(",")]
            if any(each.scheme in _SUPPORTED_SCHEMES and not each.optional for each in written):
                raise
        return [Location.parse(each.strip()) for each in re.split("[,;]", text) if each.strip()]

    def _load_location(
        self, entry: ConfigEntry, location: Location, start: Folder, depth: int, via_profile: bool
    ) -> LoadedDocuments | None:
        """Returns `None` if there is nothing at `location`."""
        if location.scheme not in _SUPPORTED_SCHEMES:
            self._report_unsupported(entry, location)
            return LoadedDocuments()
        if location.scheme == "env":
            return self._load_variable(entry, location, start, depth, via_profile)
        # Spring starts `classpath:` at the root of the resources, and `file:` where it runs.
        starts = {
            "": [start],
            "classpath": [self._root, start],
        }.get(location.scheme, [start, self._context.working_folder])
        exists = self._context.reader.exists
        for folder in starts:
            if "*/" in location.name:
                exists(folder.file(location.name.partition("*/")[0]).path)
            places = [folder.file(name) for name in location.expand(folder)]
            is_found = bool([each for each in places if exists(each.path)])
            if location.scheme == "configtree":
                if is_found:
                    return LoadedDocuments([self._read_tree(entry, each) for each in places])
                continue
            files = location.files(folder)
            if is_found and any(file.format not in FORMATS for file in files):
                raise _unknown_format(entry)
            has_variant = location.optional and any(
                exists(each.path) for each in profile_files(files, self._profiles or ())
            )
            if is_found or has_variant:
                new = [file for file in files if self._is_new(file.path)]
                bases = [file for file in files if file.path not in self._context.given]
                return self._load_group(new, bases, depth, via_profile)
        return None

    def _load_variable(
        self, entry: ConfigEntry, location: Location, start: Folder, depth: int, via_profile: bool
    ) -> LoadedDocuments | None:
        """Load an `env:` import, whose file content is in an environment variable."""
        text, format = self._context.environ.get(location.name), location.format or ".properties"
        if text is None:
            return None
        if format not in FORMATS:
            raise _unknown_format(entry)
        if location.name in self._imported:
            return LoadedDocuments()
        self._imported.add(location.name)
        documents = parse(text, format, Origin(f"environment variable {location.name}"))
        return self._load_documents(documents, start, depth, via_profile)

    def _read_tree(self, entry: ConfigEntry, root: File) -> Document:
        """Reads a folder whose files' names are keys."""
        paths = list(islice(config_tree(root.path), MAX_TREE_FILES + 1))
        if len(paths) > MAX_TREE_FILES:
            message = f"the folder holds more than {MAX_TREE_FILES:,} files"
            raise entry.invalid(message)
        document: Document = []
        for path in paths:
            name = path.relative_to(root.path)
            if self._context.reader.exists(path) and path.is_file():
                file, key = File(path, root.shown / name, ""), ".".join(name.parts)
                try:
                    document.append(self._context.reader.read_value(file, key))
                except InvalidConfigError:
                    # Such a folder also has secrets that are meant for other readers.
                    if ConfigEntry((key,), None, entry.origin).is_ours:
                        raise
        self._known.append(document)
        return document

    def _report_missing(self, entry: ConfigEntry, location: Location, has_others: bool) -> None:
        """Add the problem for a missing import, unless Spring is set to ignore those."""
        documents = [*self._known, *self._context.variables]
        actions = [
            it.value for each in documents for it in spring_keys(each).get(_ON_NOT_FOUND, ())
        ]
        if actions and relaxed(str(actions[-1])) == "ignore":
            return
        # What a placeholder gave may be a secret.
        shown = repr(location.name) if location.name in str(entry.value) else "what it names"
        message = f"{shown} was not found"
        if location.scheme == "classpath" and has_others:
            # Only a warning: other locations of this import list have supplied the settings, and
            # this file may be inside a Java library.
            self.problems.append(
                entry.warning(message, "If it holds resilience settings, put it beside this file.")
            )
        else:
            fix = (
                "A relative name starts at this file. If it may be missing, write optional: first."
            )
            self.problems.append(entry.problem(message, fix))

    def _report_unsupported(self, entry: ConfigEntry, location: Location) -> None:
        if location.scheme != "configserver":
            fix = "If it holds resilience settings, pass them as another source."
        elif self._context.has_server:
            return
        else:
            fix = "If the server holds resilience settings, pass a ConfigServer as a source."
        self.problems.append(
            entry.warning(f"an import from {location.scheme}: is not followed", fix)
        )

    def _placeholders(self) -> Placeholders:
        documents = [*self._known, *self._context.variables]
        return Placeholders(documents, self._context.environ, self.consulted)


def _unknown_format(entry: ConfigEntry) -> InvalidConfigError:
    fix = "End a folder's name with /, or give the format, as in name[.yaml]."
    return entry.invalid("it is not a known kind of file", fix)
