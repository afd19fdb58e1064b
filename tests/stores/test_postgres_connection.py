"""What one PostgreSQL connection knows about a request whose caller has stopped waiting."""

import time
from contextlib import closing
from types import SimpleNamespace

import psycopg
import pytest

from seawall.core.durations import SECOND
from seawall.stores.postgres_connection import BEGIN, COMMIT, open_connection
from seawall.stores.postgres_options import connection_options
from tests.support.servers import until

ONE, WAIT = ("SELECT 1", ()), ("SELECT pg_advisory_xact_lock(17)", ())
FAIL = "SELECT 1 / (random() * 0)", ()
# Its commit waits as `WAIT` does.
ADD = "INSERT INTO slow VALUES (1)", ()
SLOW_TABLE = [
    "CREATE TEMP TABLE slow (n int)",
    """CREATE FUNCTION pg_temp.wait() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock(17); RETURN NULL; END'""",
    """CREATE CONSTRAINT TRIGGER wait AFTER INSERT ON slow INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION pg_temp.wait()""",
]


class Session:
    """A connection whose clock stands still, and another that holds the lock of `WAIT`."""

    def __init__(self, url, clock):
        self.clock, self.other = clock, psycopg.connect(url, autocommit=True)
        self.other.execute("SELECT pg_advisory_lock(17)")
        self.it = open_connection(connection_options(url))

    def run(self, *commands, seconds=30, **options):
        return self.it.exchange(commands, self.clock.now() + seconds * SECOND, **options)

    def give_up_on(self, *commands, **options):
        with pytest.raises(TimeoutError):
            self.run(*commands, seconds=0, **options)
        waits = "SELECT FROM pg_locks WHERE NOT granted AND pid = %s", [self.it.backend_pid]
        until(lambda: self.other.execute(*waits).rowcount)
        assert not self.it.drain(self.clock.now() + SECOND // 100)

    def finish(self):
        self.other.execute("SELECT pg_advisory_unlock(17)")
        assert self.it.drain(self.clock.now() + 30 * SECOND)

    def close(self):
        self.other.close()
        self.it.close()


@pytest.fixture
def session(postgres, clock, monkeypatch):
    clock.advance("1h")
    now = SimpleNamespace(monotonic_ns=clock.now)
    monkeypatch.setattr("seawall.stores.postgres_connection.time", now)
    with closing(Session(postgres.url, clock)) as session:
        yield session


def test_it_knows_when_only_the_commit_is_left(session, clock):
    session.run(*((sql, ()) for sql in SLOW_TABLE))

    for earlier, commands, commits, is_committing in [
        ([], [ADD], True, True),
        ([], [ADD], False, False),
        ([], [ADD, WAIT], True, False),
        ([], [BEGIN, ADD, COMMIT], True, True),
        ([], [BEGIN, ADD, COMMIT], False, False),
        ([], [BEGIN, WAIT, COMMIT], True, False),
        ([BEGIN, ADD], [COMMIT], True, True),
    ]:
        session.run(*earlier)
        clock.advance(2)  # It no longer knows that the server has no standby.

        session.give_up_on(*commands, commits=commits)

        assert session.it.is_committing == is_committing, commands
        assert not (session.it.is_commit_unreported or session.it.is_reusable)
        session.finish()
        assert session.it.is_reusable
        session.other.execute("SELECT pg_advisory_lock(17)")


def test_a_commit_is_reported_only_if_the_server_has_a_standby(postgres, session, clock):
    def is_unreported():
        clock.advance(2)
        assert session.run(ONE) == session.run(ONE, commits=True) == [[(1,)]]
        return session.it.is_commit_unreported

    assert is_unreported()
    session.run(*((sql, ()) for sql in SLOW_TABLE))
    session.give_up_on(ADD, commits=True)
    assert not session.it.is_committing
    session.it.mark_committing()
    assert session.it.is_committing
    session.finish()

    postgres.require_standby()
    try:
        until(lambda: not is_unreported(), 10)
    finally:
        postgres.require_standby(False)


@pytest.mark.parametrize("commands", [[WAIT, FAIL], [BEGIN, WAIT]], ids=["failed", "open"])
def test_it_cannot_be_used_again_after_a_late_error_or_in_a_transaction(session, commands):
    session.give_up_on(*commands)

    session.finish()

    assert not session.it.is_reusable


def test_an_error_leaves_nothing_in_flight_and_a_warning_is_no_error(session):
    assert session.run(("DO 'BEGIN RAISE WARNING ''careful''; END'", ())) == [[]]

    with pytest.raises(psycopg.errors.DivisionByZero):
        session.run(FAIL)

    assert (session.it.in_flight, session.it.is_broken) == (False, False)


def test_it_notices_that_the_server_has_ended_its_session(session):
    assert (session.it.is_stale, session.it.in_flight, session.it.round_trip) == (False, False, 0)

    session.other.execute("SELECT pg_terminate_backend(%s)", [session.it.backend_pid])

    until(lambda: session.it.is_stale)
    for _ in range(2):
        with pytest.raises(psycopg.OperationalError):
            session.run(ONE)
    assert session.it.is_broken


def test_a_request_that_is_half_sent_is_never_completed(postgres, session, clock):
    clock.advance(2)
    postgres.pause()
    try:
        with pytest.raises(TimeoutError):
            session.run(("SELECT $1", ["x" * 16_000_000]), seconds=0, commits=True)
        session.it.mark_committing()
    finally:
        postgres.resume()

    assert (session.it.drain(clock.now() + 30 * SECOND), session.it.is_committing) == (False, False)


def test_a_listener_waits_for_a_notification(postgres):
    with closing(open_connection(connection_options(postgres.url))) as listener:
        listener.exchange([("LISTEN news", ())], time.monotonic_ns() + 30 * SECOND)
        start = time.monotonic_ns()
        assert listener.notifications(SECOND // 50) == set()
        assert time.monotonic_ns() - start >= SECOND // 50

        postgres.sql("NOTIFY news, 'jobs'")

        assert listener.notifications(30 * SECOND) == {"jobs"}
