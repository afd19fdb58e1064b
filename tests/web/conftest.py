from contextlib import ExitStack

import pytest

from tests.web.servers import Service


@pytest.fixture
def start(tmp_path):
    """Takes the command of a server, and returns its `Service`."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: Service(tmp_path, stack, *arguments, **options)
