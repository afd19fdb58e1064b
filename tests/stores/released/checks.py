"""What this release must find in a store that the last one filled as `write.py` does.

`facts` has the jobs and runs as the last release read them, and the key of each call that it made.
"""

import pytest

import seawall
from seawall.policies.overrides import fleet_status, release_override
from tests.stores.released.application import TEXT
from tests.support.servers import until


def differences(actual, expected, path=""):
    """What `actual` has lost. It may have more fields, and word a history's lines differently."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected.keys() - ({"text"} if "kind" in expected else set()):
            yield from differences(actual.get(key, "missing"), expected[key], f"{path}/{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for n, pair in enumerate(zip(actual, expected, strict=True)):
            yield from differences(*pair, f"{path}/{n}")
    elif actual != (pytest.approx(expected, abs=1e-3) if type(expected) is float else expected):
        yield f"{path}: {actual!r} != {expected!r}"


def assert_reads_as_before(app, facts):
    records = app.records()
    assert (len(facts["jobs"]), len(facts["runs"])) == (11, 15)
    lost = list(differences(records, {kind: facts[kind] for kind in records}))
    assert not lost, lost


def assert_work_finishes(app, facts, calls, was_killed=True, delayed=("due in a month",)):
    """`app` adds the name and the key of each call to `calls`."""
    run = app.order.get
    job = {
        name: app.mail.get(each["id"])
        for name, each in facts["jobs"].items()
        if each["queue"] == "mail"
    }
    assert app.paused.stats().paused
    assert app.send.options(key="taken").enqueue("again") == job["succeeded"]

    app.paused.resume()
    assert app.mail.retry_dead() == 1
    run("waiting").approve("clerk")
    run("undo gave up").retry()
    run("pivot in doubt").retry()
    run("stuck past the pivot").retry()
    with seawall.Worker(app.mail, app.paused, app.order, app.old_order):
        if was_killed:  # Its only attempt went down with the worker, and may have charged.
            assert run("in the pivot").wait(60) == "needs_attention"
            run("in the pivot").retry()
        ends = {name: run(name).wait(60) for name in facts["runs"]}
        until(lambda: app.mail.stats().depth == len(delayed) and not app.mail.stats().running)
        until(lambda: len(app.paused.jobs("succeeded")) == 2)

    undone = {name for name, status in ends.items() if status != "completed"}
    assert undone == {"compensated", "in an undo", "undo gave up"}
    assert {ends[name] for name in undone} == {"compensated"}
    assert {name: each.state for name, each in job.items() if each.state != "succeeded"} == {
        "asked to stop": "cancelled",
        "cancelled": "cancelled",
        "expired": "expired",
        **dict.fromkeys(delayed, "delayed"),
    }
    assert len(calls) == len(dict(calls))
    repeated = {name: key for name, key in calls if name in facts["keys"]}
    assert repeated == {name: facts["keys"][name] for name in repeated}
    assert set(repeated) == {
        "dead",
        "running",
        "to be retried",
        "in a group screen",
        "in a step pack",
        "to be retried pack",
        "in the pivot charge",
        "past the pivot ship",
        "in an undo unreserve",
        "undo gave up unreserve",
        "pivot in doubt charge",
        "stuck past the pivot ship",
    }


def assert_shared_state_holds(app):
    store = app.store
    limiters, breaker, bulkhead = app.policies()

    def only_the_long_lease_is_held():
        return [(each.name, each.holder) for each in seawall.leaders(store)] == [("held", "host:1")]

    until(only_the_long_lease_is_held)
    for name, fence in (("resigned", 3), ("lapsed", 2), ("new", 1)):
        with seawall.LeaderElection(name, store).lead(timeout=30) as term:
            assert term.fence == fence
    for limiter in limiters:
        limiter.acquire(40)
        with pytest.raises(seawall.RequestNotPermitted):
            limiter.acquire()
    until(lambda: breaker.state == "OPEN")
    assert bulkhead.call(lambda: bulkhead.metrics.available_concurrent_calls) == 1
    overrides = fleet_status(app.shared).overrides
    assert (overrides["payments"].reason, overrides["search"].state) == (TEXT, "DISABLED")
    release_override(app.shared, "payments")
    assert list(fleet_status(app.shared).overrides) == ["search"]
