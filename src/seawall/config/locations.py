"""Works out the paths of the files that Spring Boot would load with a configuration file.

`loader.py` uses it, and does the reading. For `application.yml`, a *sibling* is
`application.properties`, the file of the *profile* `prod` is `application-prod.yml`, and a
*location* is one item of its key `spring.config.import`. Lists are in order of precedence, lowest
("weakest") first. `shown` is a path as error messages show it.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from seawall.config.files import FORMATS

# The name that Spring looks for in a folder, and its formats, weakest first.
_DEFAULT_NAME = "application"
_SPRING_SUFFIXES = (".yaml", ".yml", ".properties")
# One letter before the colon is a Windows drive.
_LOCATION = re.compile(r"(optional:)?(?:([a-zA-Z][\w*-]+):)?(.*?)(?:\[(\.\w+)\])?", re.DOTALL)


class File(NamedTuple):
    """A configuration file, and the format to read it in.

    `path` is absolute, so it stays valid if the working directory changes. Symlinks in it are
    not resolved.
    """

    path: Path
    shown: Path
    format: str

    def sibling(self, name: str, format: str) -> "File":
        return File(self.path.with_name(name), self.shown.with_name(name), format)


class Folder(NamedTuple):
    """A folder that relative imports start from."""

    path: Path
    shown: Path

    @classmethod
    def of(cls, file: File) -> "Folder":
        return cls(file.path.parent, file.shown.parent)

    def file(self, name: str, format: str = "") -> File:
        path = Path(os.path.normpath(self.path / name))
        return File(path, Path(os.path.normpath(self.shown / name)), format or path.suffix.lower())


class Location(NamedTuple):
    """One item of `spring.config.import`. `format` is the hint in `name[.yaml]`."""

    optional: bool
    scheme: str
    name: str
    format: str

    @classmethod
    def parse(cls, text: str) -> "Location":
        match = _LOCATION.fullmatch(text)
        assert match is not None  # Every part of the pattern may be empty.
        optional, scheme, name, format = match.groups("")
        scheme = scheme.lower()
        if scheme == "classpath":
            name = name.lstrip("/")
        elif scheme == "file" and name.startswith("//"):
            name = name[2:]
        return cls(bool(optional), scheme, name, format.lower())

    @property
    def is_folder(self) -> bool:
        return self.name.endswith(("/", os.sep)) or not self.name

    def expand(self, start: Folder) -> list[str]:
        """Returns the name once for each folder that its `*` stands for, in alphabetical order."""
        before, star, after = self.name.partition("*/")
        if not star:
            return [self.name]
        return [f"{before}{name}/{after}" for name in subfolders(start.path / before)]

    def files(self, start: Folder) -> list[File]:
        """Returns the files that the location may mean, weakest first."""
        if self.is_folder:
            suffixes = [_DEFAULT_NAME + suffix for suffix in _SPRING_SUFFIXES]
            return [start.file(name + it) for name in self.expand(start) for it in suffixes]
        return [start.file(name, self.format) for name in self.expand(start)]


def with_siblings(file: File) -> list[File]:
    """Return `application.yml` and its other formats, lowest precedence first."""
    if file.path.stem != _DEFAULT_NAME or file.format not in _SPRING_SUFFIXES:
        return [file]
    return [
        file if suffix == file.format else file.sibling(_DEFAULT_NAME + suffix, suffix)
        for suffix in _SPRING_SUFFIXES
    ]


def profile_files(files: Sequence[File], profiles: Sequence[str]) -> list[File]:
    """Return the possible `application-<profile>` files, lowest precedence first."""
    found: dict[Path, File] = {}
    for profile in filter(re.compile(r"[\w.+@-]+").fullmatch, profiles):
        for file in files:
            has_suffix = file.path.suffix.lower() == file.format
            names = (
                {f"{file.path.stem}-{profile}{suffix}": suffix for suffix in FORMATS}
                if has_suffix
                else {f"{file.path.name}-{profile}": file.format}
            )
            for variant in map(file.sibling, names, names.values()):
                found.setdefault(variant.path, variant)
    return list(found.values())


def subfolders(folder: Path) -> list[str]:
    """Returns the names of the folders in `folder`, without Kubernetes' own, such as `..data`."""
    _, names, _ = next(os.walk(folder), ("", [], []))
    return sorted(name for name in names if not name.startswith(".."))


def config_tree(folder: Path) -> Iterator[Path]:
    """Yields `folder` and all below it, as a mounted ConfigMap or Secret has them."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith(".."))
        yield Path(parent)
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith(".."))
