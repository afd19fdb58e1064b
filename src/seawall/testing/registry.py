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
    called in the block. The configuration may leave out the policies of functions that the block
    neither decorates nor calls. A policy that `sources` mark as shared needs no `store` here:
    without one, it keeps its state in this process.
    """
    with temporary_default():
        # The flag lets the shared policies of `sources` work without a store.
        default_registry().is_isolated = bool(sources)
        yield configure(*sources, **options) if sources or options else default_registry()
