"""The pytest fixtures that come with seawall."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from seawall.config import Registry


@pytest.fixture
def isolated_registry() -> Iterator["Registry"]:
    """An empty default registry for one test. Fill it with `seawall.configure`."""
    from seawall.testing import registry

    with registry.isolated_registry() as isolated:
        yield isolated
