"""The SQL of leases: whose statement changes one, and for how long it holds."""

import psycopg
import pytest

from seawall.core.durations import SECOND
from seawall.core.waits import block
from seawall.stores import leases
from seawall.stores.base import LockTimeout
from seawall.stores.caller_transaction import batch_in_transaction
from seawall.stores.leases import LeaseHandle
from tests.support.stores import on

TIMEOUT = 30 * SECOND
IF_CURRENT = f"SELECT 1 WHERE {leases.CURRENT}"


def handle(store, name="x", id="mine", seconds=60):
    return LeaseHandle(store, name, "holder", id, seconds * SECOND)


def term(name="x", fence=1):
    return {"term_name": name, "term_fence": fence}


def seconds_left(store):
    return {each.name: each.expires_in for each in leases.held(store)}


@on("sqlite")
def test_a_lease_holds_until_the_moment_that_it_expires(frozen):
    store, other = frozen.store, handle(frozen.store, id="other")
    handle(store).acquire(TIMEOUT)

    frozen.advance(60_000_000 - 1)
    assert (other.held_by_other_for(TIMEOUT), store.execute(IF_CURRENT, term())) == (1000, [(1,)])
    assert other._replace(name="y").held_by_other_for(TIMEOUT) == 0
    frozen.advance(1)
    assert (other.held_by_other_for(TIMEOUT), store.execute(IF_CURRENT, term())) == (0, [])
    frozen.advance(1)
    assert other.held_by_other_for(TIMEOUT) == 0


@on("sqlite")
def test_a_late_statement_never_shortens_a_lease(frozen):
    handle(frozen.store).acquire(TIMEOUT)
    late = handle(frozen.store, seconds=1)

    assert (late.renew(1, TIMEOUT), late.acquire(TIMEOUT)) == (True, 2)
    assert seconds_left(frozen.store) == {"x": 60}


@on("sqlite")
def test_a_statement_changes_only_the_lease_of_its_own_name_and_term(frozen):
    store = frozen.store
    for name in "xy":
        handle(store, name).acquire(TIMEOUT)

    assert not handle(store, id="other", seconds=90).renew(1, TIMEOUT)
    assert handle(store, seconds=80).renew(1, TIMEOUT)
    assert seconds_left(store) == {"x": 80, "y": 60}
    handle(store).release(TIMEOUT)
    assert seconds_left(store) == {"y": 60}
    assert [store.execute(IF_CURRENT, term(name)) for name in "xy"] == [[], [(1,)]]


@on("postgres")
def test_a_leaders_write_keeps_a_successor_out_until_it_has_committed(store):
    def write(execute):
        assert execute(IF_CURRENT, term())
        with pytest.raises(LockTimeout):
            store.execute("SELECT 1 FROM {leases} FOR NO KEY UPDATE NOWAIT")

    handle(store).acquire(TIMEOUT)

    store.transaction(write)


@on("postgres")
def test_in_a_callers_transaction_only_the_current_term_counts(site, store):
    handle(store).acquire(TIMEOUT)
    handle(store, "released").acquire(TIMEOUT)
    handle(store, "released").release(TIMEOUT)

    for each, rows in [
        (term(), [(1,)]),
        (term(fence=2), []),
        (term("released"), []),
        (term("y"), []),
    ]:
        with psycopg.connect(site.url) as conn:
            assert block(batch_in_transaction(store, conn, [], [(IF_CURRENT, each)])) == [rows]


@on("postgres")
def test_a_transaction_is_checked_against_the_lease_of_its_own_election(site, store):
    handle(store, "a").acquire(TIMEOUT)
    for _ in range(2):
        handle(store, "b").acquire(TIMEOUT)

    with psycopg.connect(site.url) as conn:
        block(batch_in_transaction(store, conn, [], [(IF_CURRENT, term("b", 2))]))

    assert store.read("SELECT count(*) FROM {term_checks}") == [(0,)]
