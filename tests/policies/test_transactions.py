"""Real Django, in a process of its own, because its settings cannot be undone."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest

import seawall
from seawall import Hedge, OutsideTransaction, Pipeline, Retry, ThreadPoolBulkhead, TimeLimiter
from tests.support import django_site as site


@pytest.fixture(scope="module")
def django(tmp_path_factory):
    """Calls a function in the Django process, with empty tables."""
    folder = str(tmp_path_factory.mktemp("django"))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, site.set_up, (folder,)) as process:
        yield lambda fn, *args: process.submit(site.afresh, fn, *args).result()


GUARDS = {
    "time limiter": lambda: TimeLimiter("a", timeout_duration=60),
    "pool": lambda: ThreadPoolBulkhead("a"),
    "hedge": lambda: Hedge("a", delay=60),
    "nested": lambda: Pipeline(Hedge("a", delay=60), TimeLimiter("a", timeout_duration=60)),
}
every_guard = pytest.mark.parametrize("kind", GUARDS)


def write_inside_and_after_a_transaction(kind):
    guard = GUARDS[kind]()
    guard.call(site.insert, "before")
    with (
        pytest.raises(OutsideTransaction, match=r"'default' was used .* inline=True"),
        site.atomic(),
    ):
        guard.call(site.insert, "escaped")
    guard.call(site.insert, "after")
    return site.rows()


@every_guard
def test_a_write_cannot_escape(django, kind):
    assert django(write_inside_and_after_a_transaction, kind) == ["before", "after"]


def do_anything_else(kind):
    def work():
        site.insert("audit", using="other")
        return site.connections["default"].vendor, threading.current_thread().name[:7]

    with site.atomic():
        return GUARDS[kind]().call(work), site.rows("other")


@every_guard
def test_anything_else_is_allowed(django, kind):
    assert django(do_anything_else, kind) == (("sqlite", "seawall"), ["audit"])


def try_other_ways_out():
    limiter, ran = GUARDS["time limiter"](), []
    with site.atomic():
        for way in (
            site.rows,
            lambda: site.transaction.on_commit(lambda: ran.append("early")),
            site.atomic()(lambda: ran.append("own transaction")),
        ):
            with pytest.raises(OutsideTransaction):
                limiter.call(way)
    site.transaction.set_autocommit(False)
    with pytest.raises(OutsideTransaction):
        limiter.call(site.insert, "manual")
    site.transaction.set_autocommit(True)
    return ran


def test_reads_hooks_and_manual_transactions_are_covered(django):
    assert django(try_other_ways_out) == []


def roll_back_an_inline_call():
    with site.atomic():
        TimeLimiter("a", inline=True).call(site.insert, "inline")
        inside = site.rows()
        site.transaction.set_rollback(True)
    return inside, site.rows()


def test_an_inline_call_stays_in_the_transaction(django):
    assert django(roll_back_an_inline_call) == (["inline"], [])


def hide_it_behind_a_retry_and_a_fallback():
    retry = Retry("a")
    guard = Pipeline(retry, GUARDS["time limiter"](), fallback=lambda error, name: None)
    with site.logged() as lines, site.atomic():
        guard.call(site.insert, "hidden")
    return retry.metrics.failed_calls_without_retry, lines


def test_it_is_not_retried_and_a_fallback_does_not_silence_it(django):
    failed_at_once, lines = django(hide_it_behind_a_retry_and_a_fallback)

    assert failed_at_once == 1
    assert ["outside the atomic() block" in line for line in lines] == [True]


def check_health_in_a_transaction():
    health = seawall.Health()
    health.add("database", lambda: site.rows() == [], timeout=60)
    with site.atomic():
        return health.run().status


def test_a_health_check_is_no_part_of_the_callers_transaction(django):
    assert django(check_health_in_a_transaction) == "UP"


def break_a_threads_connection():
    with ThreadPoolBulkhead("a", max_thread_pool_size=1) as pool:
        pool.call(lambda: (site.rows(), site.connections["default"].connection.close()))
        return pool.call(site.rows)


def test_a_reused_thread_does_not_keep_a_broken_connection(django):
    assert django(break_a_threads_connection) == []


def test_the_middleware_moves_a_request_with_its_transaction(django):
    assert django(site.visit, "/keep", "/undo") == (["200 OK", "400 Bad Request"], ["keep"])


def test_django_may_be_imported_and_not_configured():
    code = "import django.db, seawall; seawall.TimeLimiter('a', timeout_duration=60).call(print, 1)"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"


def use_the_standard_pipeline_in_a_transaction():
    guard = seawall.standard("a")
    with site.atomic():
        guard.call(site.insert, "undone")
        inside = guard.call(site.rows)
        unrelated = guard.call(threading.current_thread) is threading.current_thread()
        site.transaction.set_rollback(True)
    guard.call(site.insert, "kept")
    return inside, unrelated, site.rows()


def test_the_standard_pipeline_keeps_queries_in_the_transaction(django):
    assert django(use_the_standard_pipeline_in_a_transaction) == (["undone"], False, ["kept"])


def leave_a_manual_transaction_open():
    limiter = GUARDS["time limiter"]()

    def write(name, end):
        site.transaction.set_autocommit(False)
        site.insert(name)
        end()

    with pytest.raises(OutsideTransaction, match="autocommit off"):
        limiter.call(write, "lost", lambda: None)
    limiter.call(write, "kept", site.transaction.commit)
    return site.rows()


def test_a_manual_transaction_that_is_left_open_is_reported(django):
    assert django(leave_a_manual_transaction_open) == ["kept"]
