import threading

import pytest

import seawall
from tests.work.execution.subjects import SUBJECTS


@pytest.fixture
def store(tmp_path):
    """The executor uses no store, so most of its tests need only one engine."""
    with seawall.connect(tmp_path / "store.db") as store:
        yield store


@pytest.fixture(params=SUBJECTS)
def subject(request, store):
    return SUBJECTS[request.param](store)


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()
