"""A check that uses an ORM's connection recovers when the server has dropped it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tests.health import django_checks


def test_django(postgres):
    """In a process of its own, because Django's settings cannot be undone."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, django_checks.set_up, (postgres.url,)) as process:

        def statuses(kind, max_age):
            arguments = postgres.url, kind, max_age
            return process.submit(django_checks.statuses_after_a_drop, *arguments).result()

        for kind in django_checks.CHECKS:
            assert statuses(kind, max_age=0) == ["UP", "UP", "UP"], kind
        # A connection that is kept shows the drop once.
        assert statuses("plain", max_age=None)[::2] == ["UP", "UP"]
