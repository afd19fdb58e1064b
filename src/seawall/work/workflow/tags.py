"""Checks *tags*: names and values, such as `{"customer": 17}`, by which users find workflow runs.

`Workflow.start` and the searches call `check_tags`. Values are stored as text.
"""

from collections.abc import Mapping
from typing import TypeAlias

from seawall.core.errors import ConfigError
from seawall.work.ids import Id, check_id

Tags: TypeAlias = Mapping[str, Id]

MAX_TAGS = 20
_MAX_NAME_LENGTH = 64


def check_tags(tags: Tags | None) -> dict[str, str]:
    """Return `tags` with their values as text, or raise `ConfigError`."""
    if tags is None:
        return {}
    if not isinstance(tags, Mapping) or len(tags) > MAX_TAGS:
        raise ConfigError(f"tags must be a dict of at most {MAX_TAGS} names and their values")
    for name in tags:
        is_text = isinstance(name, str) and name.isprintable()
        # `seawall runs list --tag NAME=VALUE` must be able to say every name.
        if not is_text or not 0 < len(name) <= _MAX_NAME_LENGTH or "=" in name:
            raise ConfigError(
                f"a tag's name must be printable text of 1 to {_MAX_NAME_LENGTH} characters, "
                "without '='"
            )
    return {str.__str__(name): check_id(f"the tag {name!r}", it) for name, it in tags.items()}
