"""`isolated_registry`, which gives a test its own default registry.

The *default registry* holds the policies that `seawall.configure` loads, and that decorators such
as `@seawall.retry("name")` use. Without isolation, a breaker that one test opens would still be
open in the next.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from seawall.config import Registry, configure, default_registry
from seawall.config.default import temporary_default
from seawall.config.sources import Source


@contextmanager
def isolated_registry(*sources: Source, **options: Any) -> Iterator[Registry]:
    """Give the decorators a fresh default registry within a block, then put the old one back.

    The arguments are those of `configure`. With none, the registry is empty until `configure` is
    called in the block. It needs to define only the policies of the functions that the block
    decorates or calls. Without a `store`, policies that `sources` mark as shared count in this
    process.
    """
    with temporary_default():
        default_registry().is_isolated = bool(sources)
        yield configure(*sources, **options) if sources or options else default_registry()
