"""The relay does what the tests and benchmarks that rely on it assume."""

import time

import psycopg
import pytest

from tests.support.relay import Relay
from tests.support.servers import until


@pytest.fixture
def relay(postgres):
    with Relay(postgres.port) as relay:
        yield relay


@pytest.fixture
def db(relay, postgres):
    with psycopg.connect(relay.url(postgres.url), autocommit=True) as db:
        yield db


def seconds(db, sql):
    started = time.monotonic()
    db.execute(sql)
    return time.monotonic() - started


def test_it_counts_round_trips_and_connections(relay, db):
    before = relay.counts()
    for _ in range(3):
        db.execute("SELECT repeat('x', 3000000)")
    after = relay.counts()
    assert after.round_trips - before.round_trips == 3
    assert after.received - before.received > 9_000_000
    assert (after.opened, after.open, after.peak) == (1, 1, 1)
    db.close()
    until(lambda: relay.counts().open == 0)


def test_it_adds_latency_and_limits_bandwidth(relay, db):
    relay.shape(rtt=0.05)
    assert seconds(db, "SELECT 1") >= 0.05
    relay.shape(bandwidth=1e6)
    assert seconds(db, "SELECT repeat('x', 100000)") >= 0.1


@pytest.mark.parametrize(("fault", "arrives"), [("black_hole", True), ("strand", False)])
def test_a_silenced_connection_hears_nothing(relay, db, postgres, fault, arrives):
    def answered():
        db.pgconn.consume_input()
        return not db.pgconn.is_busy()

    getattr(relay, fault)()
    db.pgconn.send_query(b"SELECT 1")
    time.sleep(0.1)
    assert not answered()
    relay.heal()
    psycopg.connect(relay.url(postgres.url)).close()
    assert until(answered) if arrives else not answered()
    db.close()


def test_a_reply_is_cut_after_the_commit(relay, db, postgres):
    db.execute("CREATE TABLE relayed (n int)")
    relay.cut_replies()
    with pytest.raises(psycopg.OperationalError):
        db.execute("INSERT INTO relayed VALUES (1)")
    with psycopg.connect(relay.url(postgres.url)) as other:
        other.execute("INSERT INTO relayed VALUES (2)")
        assert other.execute("SELECT n FROM relayed ORDER BY n").fetchall() == [(1,), (2,)]
        other.execute("DROP TABLE relayed")
    assert relay.counts().cuts == 1
