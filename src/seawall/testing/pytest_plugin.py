"""The pytest fixtures that come with seawall.

pytest loads this module in every project that has seawall installed, so it imports the helpers only
when a fixture is used. The *default registry* holds the policies that decorators such as
`@seawall.retry("name")` use.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from seawall.config import Registry
    from seawall.testing import IsolatedStore


@pytest.fixture
def isolated_registry() -> Iterator["Registry"]:
    """An empty default registry for one test. Fill it with `seawall.configure`."""
    from seawall.testing import registry

    with registry.isolated_registry() as isolated:
        yield isolated


@pytest.fixture
def isolated_store() -> Iterator["IsolatedStore"]:
    """Point every store at an empty one for one test. Its `advance` lets time pass."""
    from seawall.testing import store

    with store.isolated_store() as isolated:
        yield isolated
